"""Who may run now: the `-j` limit, stages that run alone in place, and clocks that skip the waiting."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio


class JobLimiter:
    """First come, first served. Also knows when nothing is left to do but wait for people."""

    def __init__(self, jobs: int) -> None:
        self.most = jobs
        self._running = 0
        self._alone = False
        self._queue = trio.StrictFIFOLock()
        self._freed = trio.Event()
        self._busy = 0
        self._went_idle = trio.Event()

    async def take(self, *, alone: bool) -> None:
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
        """Without asking, for a process that is running already."""
        self._running += 1
        self._busy += 1
        self._alone |= alone

    def give_back(self) -> None:
        self._running -= 1
        self._alone &= self._running > 0
        self._freed.set()
        self._rest()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """For a wait that ends by itself."""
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
        from trio.testing import wait_all_tasks_blocked

        while True:
            # Between one stage's end and the next one's start nobody has a turn, but some task is awake.
            await wait_all_tasks_blocked()
            if not self._busy:
                return
            await self._went_idle.wait()


class TimeBudget:
    """Runs while any process that it covers does."""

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
