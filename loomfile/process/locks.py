"""File locks, by `flock`.

A lock belongs to an open file, so a child that inherits the descriptor holds it too, and the kernel frees it when
the last holder ends, however that happens. The keeper imports this module, which therefore imports little.
"""

from __future__ import annotations

import fcntl

TYPE_CHECKING = False  # importing `typing` would delay the first job
if TYPE_CHECKING:
    from typing import IO


def lock(file: int | IO[bytes], *, shared: bool = False) -> None:
    """Takes the lock, and waits for it if need be."""
    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(file: int | IO[bytes], *, shared: bool = False) -> bool:
    """Takes the lock unless that would mean waiting. Returns whether it did."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: int | IO[bytes]) -> None:
    """Frees the lock for every copy of the descriptor, which closing one copy does not."""
    fcntl.flock(file, fcntl.LOCK_UN)
