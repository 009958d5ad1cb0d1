"""From an intent to recorded work: the one path for a process that this engine starts or takes over.

The order on disk is intent, spawn, snapshot, record, done. Whatever step a crash interrupts, the next
engine finds the intent without its `done` and goes through the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import trio

from loomfile.cache.keys import differences
from loomfile.engine.follow import LOOK_SECONDS, Follower
from loomfile.engine.limits import JobLimiter
from loomfile.executors.base import CaptureGlobs, Executor
from loomfile.executors.local import LocalExecutor
from loomfile.executors.machine import Machine
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.process.jobs import End
from loomfile.process.permits import CliPermit
from loomfile.process.runner import Keeper
from loomfile.state.journal import Journal
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.workspace.base import Workspace
from loomfile.workspace.pool import cache_folder

if TYPE_CHECKING:
    from loomfile.integrations.ray.cluster import Cluster


class Adopted(NamedTuple):
    intent: JobRecord
    executor: Executor
    recorded: trio.Event


def permit_for(cli: str) -> CliPermit:
    return CliPermit(cache_folder().parent / "limits", cli)


class Jobs:
    def __init__(
        self,
        project: Project,
        journal: Journal,
        store: JobStore,
        workspace: Workspace,
        keeper: Keeper,
        limiter: JobLimiter,
    ) -> None:
        self.project = project
        self.journal = journal
        self.store = store
        self.workspace = workspace
        self.keeper = keeper
        self.limiter = limiter
        self.machine = Machine(project, workspace, keeper, journal.notice, lambda _: project.job(self.new_id()))
        self.adopted: dict[str, Adopted] = {}  # by slot, while they are being followed
        self.clusters: dict[str, Cluster] = {}  # by address
        self.giving_up = False  # on processes in a cluster that cannot be reached
        self.leaving = False  # loom itself has failed: running stages go on, for the next engine to take over
        self._numbers = count(1)
        self._writers: set[str] = set()  # in place, who changed a file is known only while one stage may
        self._beside_writers: dict[str, bool] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault cancels every other task; this tells them that nobody asked for their processes to stop."""
        try:
            yield
        except Exception:
            self.leaving = True
            raise

    def new_id(self) -> str:
        """Makes its folder too."""
        while True:
            job_id = f"{self.journal.state.id}/{next(self._numbers)}"
            try:
                self.project.job(job_id).mkdir()
            except FileExistsError:
                continue
            return job_id

    def cluster(self, address: str) -> "Cluster":
        from loomfile.integrations.ray.cluster import Cluster

        if address not in self.clusters:
            self.clusters[address] = Cluster(address, self.machine)
        return self.clusters[address]

    async def leave_clusters(self) -> None:
        with trio.CancelScope(shield=True):
            for cluster in self.clusters.values():
                await cluster.link.close(in_use=bool(self.journal.state.open_jobs))

    async def execute(self, intent: JobRecord, executor: Executor, timeout: float | None) -> JobRecord:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.workspace.pins.add([intent.change.before, intent.change.after])
        self.journal.record("job", work=intent.to_json(), sync=intent.kind == "agent")
        await executor.start(timeout)
        return await self._conclude(intent, executor)

    def adopt_open_jobs(self, nursery: trio.Nursery) -> None:
        state = self.journal.state
        for intent in [JobRecord.from_json(state.jobs[job_id]) for job_id in sorted(state.open_jobs)]:
            executor: Executor
            held = ExitStack()
            if intent.placement.remote:
                from loomfile.integrations.ray.executor import RayExecutor

                executor = RayExecutor.resume(
                    self.cluster(intent.placement.remote[0]), intent, giving_up=self.giving_up
                )
                if intent.call.cli:  # no keeper here has held its place under `limits`
                    held.enter_context(closing(permit_for(intent.call.cli))).try_to_start(None)
            else:
                executor = LocalExecutor(self.machine, intent.stage, self.workspace.resume(intent.placement.workdir))
            self.adopted[intent.instance_id] = Adopted(intent, executor, trio.Event())
            self.limiter.seize(
                alone=self.workspace.mode == "in-place" and intent.placement.may_edit and intent.kind != "shell"
            )
            held.callback(self.limiter.give_back)
            held.callback(executor.release)
            nursery.start_soon(self._take_over, intent, executor, held)

    async def _take_over(self, intent: JobRecord, executor: Executor, held: ExitStack) -> None:
        with held, self.guarded():
            if recorded := self.store.jobs.get(intent.id):
                await self._done(recorded, executor)
            elif (await self._conclude(intent, executor)).outcome.reason is Reason.LOST:
                whose = f"its process on {executor.host}" if executor.host else "its process"
                again = "" if intent.kind == "shell" or self.giving_up else ", so it has to run again"
                self.journal.notice(f"{whose} was lost{again}", intent.stage)
        self.adopted.pop(intent.instance_id).recorded.set()

    async def settle(self, instance_id: str, *, stop: bool) -> None:
        """Wait until a process that was taken over is recorded."""
        if instance_id in self.adopted:
            intent, executor, recorded = self.adopted[instance_id]
            try:
                if not stop:
                    await recorded.wait()
            finally:
                if not recorded.is_set() and not self.leaving:
                    with trio.CancelScope(shield=True):
                        await executor.stop(intent.id)
            await recorded.wait()

    async def _conclude(self, intent: JobRecord, executor: Executor) -> JobRecord:
        if intent.placement.may_edit:
            self._writers.add(intent.id)
            self._beside_writers = dict.fromkeys(self._beside_writers, True)
        else:
            self._beside_writers[intent.id] = bool(self._writers)
        try:
            return await self._follow(intent, executor)
        finally:
            self._writers.discard(intent.id)
            self._beside_writers.pop(intent.id, None)

    async def _follow(self, intent: JobRecord, executor: Executor) -> JobRecord:
        follower = Follower(intent, self.project, self.journal.tell)

        async def watch() -> None:
            await follower.until_nothing_is_to_come()
            await executor.stop(intent.id)

        try:
            if (end := await _end_at_once(intent, executor)) is None:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(watch)
                    end = await executor.wait(intent.id)
                    nursery.cancel_scope.cancel()
        except BaseException as error:
            if not self.leaving and not _has_fault(error):
                # It may have finished just now, and then its work is kept like any other.
                with trio.CancelScope(shield=True):
                    await self._record(follower, await executor.stop(intent.id), executor)
            raise
        return await self._record(follower, end, executor)

    async def _record(self, follower: Follower, end: End, executor: Executor) -> JobRecord:
        job = follower.finish(end)
        for call in follower.denied:
            self.journal.notice(f"{job.call.cli} was denied: {call}", job.stage)
        with trio.CancelScope(shield=True):
            if job.kind == "verify" or end.cause == "unstarted":
                await executor.mark_dirty()
            else:
                job = await self._capture(job, executor)
        if follower.edits_denied and job.placement.may_edit and not job.outcome.reason and not job.change.digest:
            hint = "Allow them with `permissions: full`, or in the CLI's own settings."
            job = job.with_outcome(reason=Reason.DENIED, error="every edit that it tried was denied", hint=hint)
        if end.cause != "unstarted":
            self.workspace.pins.add([job.change.after])
            self.store.add(job)
        await self._done(job, executor)
        return job

    async def _capture(self, job: JobRecord, executor: Executor) -> JobRecord:
        so_far = job.change
        try:
            kept = CaptureGlobs(job.placement.artifacts, job.call.writes if job.kind == "agent" else None)
            change, notices = await executor.capture(so_far.after, kept)
            job = job.with_outcome(notices=tuple(notices) if job.kind == "agent" else ())
            if change.paths and self.workspace.mode == "in-place" and self._beside_writers.get(job.id):
                notices.append(
                    "files changed while it ran beside a stage that may write; they are put down to that one"
                )
                change = so_far
            elif so_far.before != so_far.after:
                change = self.workspace.chain(so_far, change, job.stage)
            elif (
                (last := self.store.latest(job.instance_id))
                and not last.outcome.reason
                and self._same_definition(last, job)
            ):
                change = self.workspace.repeat(last.change, change)
        except StageError as error:
            return (
                job
                if job.outcome.reason
                else job.with_outcome(reason=error.reason, error=error.message, hint=error.hint)
            )
        if job.placement.artifacts and not change.after.artifacts and not job.outcome.reason:
            notices.append("`artifacts` matches no file")
        for notice in notices:
            self.journal.notice(notice, job.stage)
        return job._replace(change=change)

    def _same_definition(self, one: JobRecord, other: JobRecord) -> bool:
        return not differences(self.store.key_of(one), self.store.key_of(other), ("prompt files", "linked files"))

    async def _done(self, job: JobRecord, executor: Executor) -> None:
        usage = job.outcome.usage._asdict() if job.outcome.usage != Usage() else None
        self.journal.record(
            "done", work=job.id, stage=job.stage, kind=job.kind, seconds=job.outcome.seconds, usage=usage
        )
        await executor.done(job.id)


async def _end_at_once(intent: JobRecord, executor: Executor) -> End | None:
    """A short script on this machine costs less than a task to watch it."""
    if not intent.placement.remote:
        with trio.move_on_after(LOOK_SECONDS / 2):
            return await executor.wait(intent.id)
    return None


def _has_fault(error: BaseException) -> bool:
    """Anything but a cancellation."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is not None
    return isinstance(error, Exception)
