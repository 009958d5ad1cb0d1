"""The keeper holds six descriptors for each job, and macOS allows a process 256 until it asks for more.

Jobs must inherit the user's own limit, and a spawn takes only descriptors below it. So those that the keeper
holds for long are moved up, and the lowest stay free.
"""

import fcntl
import os
import resource
from contextlib import suppress

_LOW = 32
_WANTED = 10240  # the most that every macOS grants
_USUAL, _HARD = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_limit() -> None:
    if 0 <= _USUAL < _WANTED:
        _set_limit(_HARD if 0 <= _HARD < _WANTED else _WANTED)


def restore_limit() -> None:
    _set_limit(_USUAL)


def _set_limit(soft: int) -> None:
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, _HARD))


def park(fd: int) -> int:
    try:
        parked = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _LOW)
    except OSError:
        return fd
    os.close(fd)
    return parked


def close(fds: list[int]) -> None:
    while fds:
        with suppress(OSError):
            os.close(fds.pop())
