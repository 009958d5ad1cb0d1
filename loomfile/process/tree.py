"""Finds a job's processes and ends them: SIGTERM, a grace period, SIGKILL."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property

import psutil

from loomfile.process import marks

GRACE_SECONDS = 5.0


class ProcessTable:
    """The processes that this user may signal, listed once, when first needed."""

    def __init__(self, reaping: bool = False) -> None:
        # A zombie may have forked after the list was made. Its reaper counts it, and so looks again.
        self._reaper = os.getpid() if reaping else None

    @cached_property
    def _index(self) -> dict[int | str, list[psutil.Process]]:
        """Returns each process under its markers, its parent's id and its session's id."""
        index: dict[int | str, list[psutil.Process]] = defaultdict(list)
        for pid in set(psutil.pids()) - {0, os.getpid()}:
            with suppress(OSError, psutil.Error):
                os.kill(pid, 0)
                process = psutil.Process(pid)
                with process.oneshot():
                    parent, dead = process.ppid(), _is_dead(process)
                if not dead or parent == self._reaper:
                    keys: list[int | str] = [parent, os.getsid(pid), marks.limit_of(pid), *_markers(process)]
                    for key in keys:
                        index[key].append(process)
        return index

    def descendants(self, keys: Iterable[int | str]) -> set[psutil.Process]:
        """Returns the processes with these markers, parents or sessions, and all that descend from them."""
        found: set[psutil.Process] = set()
        pending = list(keys)
        while pending:
            fresh = set(self._index.get(pending.pop(), ())) - found
            found |= fresh
            pending += (process.pid for process in fresh)
        return found


class Sweep:
    """Ends one process tree, in steps that never wait.

    Processes are held with their start times, so one that takes over a dead member's id is not signalled.
    """

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._members: set[psutil.Process] = set()
        self._kill_at: float | None = None

    @property
    def is_stuck(self) -> bool:
        """Whether SIGKILL has had no effect, as on a process that waits for a dead network drive."""
        return self._kill_at is not None and time.monotonic() > self._kill_at + GRACE_SECONDS

    def step(self, table: ProcessTable, roots: Collection[int] = (), group: int | None = None) -> bool:
        """Signals the tree, and returns whether it is gone. It includes the children and the sessions of `roots`."""
        overdue = self._kill_at is not None and time.monotonic() >= self._kill_at
        living = {process for process in self._members if _is_alive(process)}
        if living and not overdue:
            return False  # what they start now is their way of cleaning up
        self._members = living | table.descendants([*self._markers, *roots, *(process.pid for process in living)])
        self._kill_at = self._kill_at or time.monotonic() + GRACE_SECONDS
        # A suspended process acts on SIGTERM only once it is continued.
        for number in (signal.SIGKILL,) if overdue else (signal.SIGTERM, signal.SIGCONT):
            self._signal(number, group)
        return not self._members

    def _signal(self, number: int, group: int | None) -> None:
        if group and self._members:
            # This reaches even a child that was forked after the process table was read.
            with suppress(OSError):
                os.killpg(group, number)
        for process in self._members:
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) != group:
                    process.send_signal(number)


def _markers(process: psutil.Process) -> list[str]:
    try:
        return process.environ().get(marks.VARIABLE, "").split()
    except (OSError, psutil.Error):
        return []


def _is_dead(process: psutil.Process) -> bool:
    # Linux calls a process a zombie once its first thread has ended, though others may run on.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and not _is_dead(process)
    except psutil.Error:
        return False
