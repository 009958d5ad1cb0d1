"""What a stage holds while it works: a place in its CLI's queue, a turn under `-j`, and a worktree.

They are always taken in that order, so no two stages can each hold what the other waits for.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import trio

from loomfile.engine.run import Run
from loomfile.model.files import Files
from loomfile.process.slots import Slot
from loomfile.workspace.base import Place
from loomfile.workspace.pool import cache_folder

QUEUE_LOOK_SECONDS = 0.1


class Seat:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._held = ExitStack()
        self._cli: str | None = None
        self._place: Place | None = None
        self.locks: tuple[int, ...] = ()  # for the keeper, so that they last as long as the process

    async def take(
        self, files: Files, *, alone: bool, cli: str | None, prefer: str, say: Callable[[str], None]
    ) -> Place:
        """The stage keeps them through all its rounds."""
        run = self._run
        if cli and cli != self._cli:
            prefer = prefer or (str(self._place.root) if self._place else "")
            self.leave()
            await self._queue_for(cli, say)
        if self._place is None:
            await run.jobs.turns.take(alone=run.in_place and alone)
            self._held.callback(run.jobs.turns.give_back)
            self._place = await run.jobs.offload(partial(run.workspace.take, files, prefer))
            self._held.callback(self._place.release)
            self.locks += self._place.hold
        return self._place

    async def _queue_for(self, cli: str, say: Callable[[str], None]) -> None:
        run, limit = self._run, self._run.limits.processes.get(cli)
        # Only as many as could run stand in the machine's queue; the rest of a fan-out waits here.
        room = run.queues.setdefault(cli, trio.Semaphore(min(limit or run.jobs.turns.most, run.jobs.turns.most)))
        await room.acquire()
        self._held.callback(room.release)
        slot = Slot(cache_folder().parent / "limits", cli)
        self._held.callback(slot.close)
        if not slot.try_to_start(limit):
            say(f"queued: the limit is {limit} {cli} at once on this machine")
            with run.jobs.turns.busy():
                while not slot.try_to_start(limit):
                    await trio.sleep(QUEUE_LOOK_SECONDS)
        self._cli, self.locks = cli, (slot.fd,)

    def leave(self) -> None:
        self._held.close()
        self._cli, self._place, self.locks = None, None, ()
