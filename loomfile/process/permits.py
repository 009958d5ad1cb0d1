"""Limits how many calls of an agent CLI run at once, across all of this user's runs on the machine.

Each CLI has a queue, whose entries are locked files named by when they were made. Whoever runs the process holds the
lock, so an entry is freed however its holder ends, and no pid is involved.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from loomfile.process import locks


class CliPermit:
    """One call's entry in a CLI's queue."""

    def __init__(self, queues: Path, cli: str) -> None:
        self._queue = queues / f"{quote(cli, safe='')}.queue"
        self._queue.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._name = f"{time.time_ns()}-{os.urandom(4).hex()}"
        with self._queue_locked():
            self.fd = os.open(self._queue / self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            locks.lock(self.fd)

    def try_to_start(self, limit: int | None) -> bool:
        """Marks the call as running if fewer than `limit` are running or have waited longer. Returns whether it did."""
        with self._queue_locked():
            ahead = sum(running or name < self._name for name, running in self._others())
            if limit is not None and ahead >= limit:
                return False
            os.ftruncate(self.fd, 1)  # a file that is not empty means "running"
        return True

    def close(self) -> None:
        """Closes this copy of the lock. A keeper may hold it longer; whoever next finds it free removes the file."""
        os.close(self.fd)

    def _others(self) -> Iterator[tuple[str, bool]]:
        """Yields each other live entry's name and whether it is running, and removes the dead ones."""
        for name in set(os.listdir(self._queue)) - {self._name}:
            with (self._queue / name).open("rb") as file:
                if locks.try_lock(file, shared=True):
                    (self._queue / name).unlink()
                else:
                    yield name, os.fstat(file.fileno()).st_size > 0

    @contextmanager
    def _queue_locked(self) -> Iterator[None]:
        fd = os.open(self._queue, os.O_RDONLY)
        try:
            locks.lock(fd)
            yield
        finally:
            locks.unlock(fd)  # a child being forked by another thread may have a copy
            os.close(fd)
