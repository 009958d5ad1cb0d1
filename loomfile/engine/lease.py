"""What a stage holds while it works: a place in its CLI's queue, a turn under `-j`, and a site.

They are always taken in that order, so no two stages can each hold what the other waits for.
"""

from contextlib import ExitStack
from functools import partial

import trio

from loomfile.engine import placing
from loomfile.engine.jobs import permit_for
from loomfile.engine.run import Run
from loomfile.executors.base import Executor
from loomfile.executors.local import LocalExecutor
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.spec.runs_on import Demands

QUEUE_LOOK_SECONDS = 0.1


class Lease:
    def __init__(self, run: Run, stage: str) -> None:
        self._run, self._stage = run, stage
        self._held = ExitStack()
        self._cli: str | None = None
        self._executor: Executor | None = None
        self._locks: tuple[int, ...] = ()
        self._last_root = ""

    async def take(
        self, snapshot: Snapshot, demands: Demands | None, *, alone: bool, cli: str | None, prefer: JobRecord | None
    ) -> Executor:
        """The stage keeps them through all its rounds. `prefer` is a work whose worktree would be best."""
        run = self._run
        if self._executor and self._executor.gone:
            self.leave()
        if cli and cli != self._cli:
            self.leave()
            await self._queue_for(cli)
        if self._executor is None:
            if demands and not run.jobs.limiter.has_room(alone=False):
                most = run.jobs.limiter.most
                run.say_once(f"stages on a cluster count towards `-j {most}`; raise it to run more at once")
            await run.jobs.limiter.take(alone=run.in_place and alone)
            self._held.callback(run.jobs.limiter.give_back)
            self._executor = await self._find_executor(snapshot, demands, prefer)
            self._held.callback(self._executor.release)
        return self._executor

    async def _find_executor(self, snapshot: Snapshot, demands: Demands | None, prefer: JobRecord | None) -> Executor:
        run, machine = self._run, self._run.jobs.machine
        if demands:
            from loomfile.integrations.ray.executor import RayExecutor

            return await RayExecutor.take(
                run.jobs.cluster(placing.address(run)), self._stage, demands, snapshot, prefer
            )
        workdir = await machine.offload(
            partial(run.workspace.take, snapshot, prefer.placement.workdir if prefer else self._last_root)
        )
        self._last_root = str(workdir.root)
        return LocalExecutor(machine, self._stage, workdir, self._locks)

    async def _queue_for(self, cli: str) -> None:
        run, limit = self._run, self._run.limits.processes.get(cli)
        # Only as many as could run stand in the machine's queue; the rest of a fan-out waits here.
        room = run.queues.setdefault(cli, trio.Semaphore(min(limit or run.jobs.limiter.most, run.jobs.limiter.most)))
        await room.acquire()
        self._held.callback(room.release)
        permit = permit_for(cli)
        self._held.callback(permit.close)
        if not permit.try_to_start(limit):
            run.journal.notice(f"queued: the limit is {limit} {cli} at once on this machine", self._stage)
            with run.jobs.limiter.busy():
                while not permit.try_to_start(limit):
                    await trio.sleep(QUEUE_LOOK_SECONDS)
        self._cli, self._locks = cli, (permit.fd,)

    def leave(self) -> None:
        self._held.close()
        self._cli, self._executor, self._locks = None, None, ()
