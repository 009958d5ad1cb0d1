"""Limits on running jobs: `-j`, each CLI's `limits`, stages that run alone, and time budgets."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import trio

from loomfile.process.permits import CliPermit
from loomfile.workspace.pool import cache_folder

PERMIT_POLL_SECONDS = 0.1


def permit_for(cli: str) -> CliPermit:
    return CliPermit(cache_folder().parent / "limits", cli)


class JobLimiter:
    """Admits stages in the order in which they ask, and knows when nothing is left to do but wait for people."""

    def __init__(self, jobs: int) -> None:
        self.most = jobs
        self._running = 0
        self._alone = False
        self._queue = trio.StrictFIFOLock()
        self._freed = trio.Event()
        self._busy = 0
        self._went_idle = trio.Event()
        self._cli_queues: dict[str, trio.Semaphore] = {}

    async def acquire_permit(self, cli: str, limit: int | None, held: ExitStack, queued: Callable[[], None]) -> int:
        """Waits until the machine has room for this CLI, and returns the lock that its process must hold."""
        # Only as many as could run stand in the machine's queue; the rest of a fan-out waits here.
        room = self._cli_queues.setdefault(cli, trio.Semaphore(min(limit or self.most, self.most)))
        await room.acquire()
        held.callback(room.release)
        permit = permit_for(cli)
        held.callback(permit.close)
        if not permit.try_to_start(limit):
            queued()
            with self.busy():
                while not permit.try_to_start(limit):
                    await trio.sleep(PERMIT_POLL_SECONDS)
        return permit.fd

    async def acquire(self, *, alone: bool) -> None:
        if not self._queue.locked() and self.has_room(alone=alone):
            self.seize(alone=alone)
            return
        async with self._queue:
            while not self.has_room(alone=alone):
                self._freed = trio.Event()
                await self._freed.wait()
            self.seize(alone=alone)

    def has_room(self, *, alone: bool) -> bool:
        return not self._alone and self._running < (1 if alone else self.most)

    def seize(self, *, alone: bool) -> None:
        """Counts a process without waiting for room, as for one that is running already."""
        self._running += 1
        self._busy += 1
        self._alone |= alone

    def release(self) -> None:
        self._running -= 1
        self._alone &= self._running > 0
        self._freed.set()
        self._rest()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Counts a wait that ends by itself as work, so that `idle` does not return during it."""
        self._busy += 1
        try:
            yield
        finally:
            self._rest()

    def _rest(self) -> None:
        self._busy -= 1
        if not self._busy:
            self._went_idle.set()
            self._went_idle = trio.Event()

    async def idle(self) -> None:
        """Returns once no stage is running or about to."""
        from trio.testing import wait_all_tasks_blocked

        while True:
            # Between one stage's end and the next one's start nobody is counted, but some task is awake.
            await wait_all_tasks_blocked()
            if not self._busy:
                return
            await self._went_idle.wait()


class TimeBudget:
    """A `timeout`, which runs down while any process that it covers is running."""

    def __init__(self, limit: float | None) -> None:
        self.limit = limit or math.inf
        self._used = 0.0
        self._since = 0.0
        self._running = 0

    @property
    def left(self) -> float:
        return self.limit - self._used - (trio.current_time() - self._since if self._running else 0)

    @contextmanager
    def ticking(self) -> Iterator[None]:
        if not self._running:
            self._since = trio.current_time()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._used += trio.current_time() - self._since
