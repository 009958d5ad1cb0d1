"""What a stage holds while it works: a place in its CLI's queue, a turn under `-j`, and a site.

They are always taken in that order, so no two stages can each hold what the other waits for.
"""

from contextlib import ExitStack
from functools import partial

import trio

from loomfile.engine import placing
from loomfile.engine.jobs import slot_for
from loomfile.engine.run import Run
from loomfile.model.files import Files
from loomfile.model.work import Work
from loomfile.sites.base import Site
from loomfile.sites.local import LocalSite
from loomfile.spec.runs_on import Demands

QUEUE_LOOK_SECONDS = 0.1


class Seat:
    def __init__(self, run: Run, stage: str) -> None:
        self._run, self._stage = run, stage
        self._held = ExitStack()
        self._cli: str | None = None
        self._site: Site | None = None
        self._locks: tuple[int, ...] = ()
        self._last_root = ""

    async def take(
        self, files: Files, demands: Demands | None, *, alone: bool, cli: str | None, prefer: Work | None
    ) -> Site:
        """The stage keeps them through all its rounds. `prefer` is a work whose worktree would be best."""
        run = self._run
        if self._site and self._site.gone:
            self.leave()
        if cli and cli != self._cli:
            self.leave()
            await self._queue_for(cli)
        if self._site is None:
            if demands and not run.jobs.turns.has_room(alone=False):
                most = run.jobs.turns.most
                run.say_once(f"stages on a cluster count towards `-j {most}`; raise it to run more at once")
            await run.jobs.turns.take(alone=run.in_place and alone)
            self._held.callback(run.jobs.turns.give_back)
            self._site = await self._find_site(files, demands, prefer)
            self._held.callback(self._site.release)
        return self._site

    async def _find_site(self, files: Files, demands: Demands | None, prefer: Work | None) -> Site:
        run, machine = self._run, self._run.jobs.machine
        if demands:
            from loomfile.cluster.site import RemoteSite

            return await RemoteSite.take(run.jobs.cluster(placing.address(run)), self._stage, demands, files, prefer)
        place = await machine.offload(partial(run.workspace.take, files, prefer.place if prefer else self._last_root))
        self._last_root = str(place.root)
        return LocalSite(machine, self._stage, place, self._locks)

    async def _queue_for(self, cli: str) -> None:
        run, limit = self._run, self._run.limits.processes.get(cli)
        # Only as many as could run stand in the machine's queue; the rest of a fan-out waits here.
        room = run.queues.setdefault(cli, trio.Semaphore(min(limit or run.jobs.turns.most, run.jobs.turns.most)))
        await room.acquire()
        self._held.callback(room.release)
        slot = slot_for(cli)
        self._held.callback(slot.close)
        if not slot.try_to_start(limit):
            run.journal.notice(f"queued: the limit is {limit} {cli} at once on this machine", self._stage)
            with run.jobs.turns.busy():
                while not slot.try_to_start(limit):
                    await trio.sleep(QUEUE_LOOK_SECONDS)
        self._cli, self._locks = cli, (slot.fd,)

    def leave(self) -> None:
        self._held.close()
        self._cli, self._site, self._locks = None, None, ()
