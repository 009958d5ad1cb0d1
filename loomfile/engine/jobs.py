"""From an intent to a recorded job: the one path for a process that this invocation starts or takes over.

The order on disk is intent, spawn, snapshot, record, done. Whatever step a crash interrupts, the next
invocation finds the intent without its `done` and goes through the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple

import trio

from loomfile.cache.job_cache import JobCache
from loomfile.cache.keys import differences
from loomfile.engine.backends import Backend, Backends
from loomfile.engine.follow import Follower
from loomfile.engine.limits import JobLimiter
from loomfile.engine.watchdog import Watchdog
from loomfile.executors.base import CaptureGlobs, Executor
from loomfile.executors.machine import Machine
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Reason
from loomfile.process.jobs import LOST, End
from loomfile.process.runner import Keeper
from loomfile.spec.settings import Limits
from loomfile.state.events import (
    JobEnded,
    JobStarted,
)
from loomfile.state.journal import Journal
from loomfile.state.project import Project


class Adopted(NamedTuple):
    """A process that an earlier invocation left."""

    intent: JobRecord
    executor: Executor
    recorded: trio.Event


class JobRunner:
    def __init__(
        self, project: Project, journal: Journal, cache: JobCache, keeper: Keeper, limiter: JobLimiter, limits: Limits
    ) -> None:
        self.project = project
        self.journal = journal
        self.cache = cache
        self.workspace = cache.rules.workspace
        self.limiter = limiter
        self.watchdog = Watchdog(journal.state, limits)
        machine = Machine(project, self.workspace, keeper, journal.notice, lambda _: project.job(self.new_id()))
        self.backends = Backends(machine, journal.notice_once)
        self.adopted: dict[str, Adopted] = {}  # by instance id, while they are being followed
        self.has_crashed = False  # loom itself has failed: running stages go on, for the next invocation to take over
        self._numbers = count(1)
        # Who changed a file in a shared folder is known only while one stage may.
        self._writers: set[str] = set()
        self._beside_writers: dict[str, bool] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Notes a fault in loom, so that the tasks which it cancels leave their processes running."""
        try:
            yield
        except Exception:
            self.has_crashed = True
            raise

    def new_id(self) -> str:
        """Returns an unused job id, and makes its folder."""
        while True:
            job_id = f"{self.journal.state.id}/{next(self._numbers)}"
            try:
                self.project.job(job_id).mkdir()
            except FileExistsError:
                continue
            return job_id

    def record_without_process(self, job: JobRecord) -> JobRecord:
        """Records a job that a person has done, under a new id. A plan only holds it in memory."""
        store = self.cache.store
        job = job._replace(id=self.new_id() if store.writable else f"{self.journal.state.id}/0{len(store.jobs)}")
        if store.writable:
            self.workspace.pins.add([job.change.before, job.change.after])
        self.cache.record(job)
        return job

    async def execute(self, intent: JobRecord, executor: Executor, timeout: float | None) -> JobRecord:
        """Journals the intent, starts the prepared process, and returns its record."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.workspace.pins.add([intent.change.before, intent.change.after])
        self.journal.record(JobStarted(intent), sync=intent.kind == "agent")
        await executor.start(timeout)
        return await self._conclude(intent, executor)

    def adopt_open_jobs(self, nursery: trio.Nursery, *, giving_up: bool) -> None:
        """Follows the processes that an earlier invocation left. `giving_up` counts those out of reach as lost."""
        state, store = self.journal.state, self.cache.store
        for intent in state.jobs.values():
            if intent.kind == "agent" and (last := store.latest(intent.instance_id)):
                self._spare_worktree(last)
        for intent in [state.jobs[job_id] for job_id in sorted(state.open_jobs)]:
            held = ExitStack()
            executor = self.backends.reattach(intent, held, giving_up=giving_up)
            self.adopted[intent.instance_id] = Adopted(intent, executor, trio.Event())
            may_write = intent.placement.may_edit and intent.kind != "shell"
            self.limiter.seize(alone=self.workspace.must_run_alone(may_write=may_write))
            held.callback(self.limiter.release)
            held.callback(executor.release)
            nursery.start_soon(self._take_over, intent, executor, held, giving_up)

    async def _take_over(self, intent: JobRecord, executor: Executor, held: ExitStack, giving_up: bool) -> None:
        with held, self.guarded():
            if recorded := self.cache.store.jobs.get(intent.id):
                await self._done(recorded, executor)
            elif (await self._conclude(intent, executor)).outcome.reason is Reason.LOST:
                whose = f"its process on {executor.host}" if executor.host else "its process"
                self.journal.notice(f"{whose} was lost", intent.stage)
        self.adopted.pop(intent.instance_id).recorded.set()

    async def wait_for_adopted(self, instance_id: str, *, stop: bool) -> None:
        """Waits until a process that was taken over is recorded."""
        if instance_id in self.adopted:
            intent, executor, recorded = self.adopted[instance_id]
            try:
                if not stop:
                    await recorded.wait()
            finally:
                if not recorded.is_set() and not self.has_crashed:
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
        try:
            end, why_stopped = await self._wait(intent, executor, follower)
        except BaseException as error:
            if not self.has_crashed and _is_cancellation(error):
                # It may have finished just now, and then it is kept like any other.
                with trio.CancelScope(shield=True):
                    await self._record(intent, follower, await executor.stop(intent.id), executor)
            raise
        return await self._record(intent, follower, end, executor, why_stopped)

    async def _wait(self, intent: JobRecord, executor: Executor, follower: Follower) -> tuple[End, StageError | None]:
        """Returns how the job's process ended, and why the watchdog stopped it. Its output is shown meanwhile."""
        if executor.short_job_seconds:  # a short script costs less than a task to watch it
            with trio.move_on_after(executor.short_job_seconds):
                return await executor.wait(intent.id), None
        why_stopped = None

        async def follow() -> None:
            await follower.until_nothing_is_to_come()
            await executor.stop(intent.id)

        async def watch() -> None:
            nonlocal why_stopped
            why_stopped = await self.watchdog.watch(intent, self.project.job(intent.id), follower)
            await executor.stop(intent.id)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow)
            if intent.kind == "agent":
                nursery.start_soon(watch)
            end = await executor.wait(intent.id)
            nursery.cancel_scope.cancel()
        return end, why_stopped

    async def _record(
        self, intent: JobRecord, follower: Follower, end: End, executor: Executor, why_stopped: StageError | None = None
    ) -> JobRecord:
        if is_gone := end.cause != "unstarted" and not await executor.holds_files_of(intent.id):
            self.journal.notice("its worktree was removed, and its changes with it", intent.stage)
            end = LOST
        job = follower.finish(end)
        if is_gone:
            job = job.with_outcome(conversation=None)  # it would speak of files that are not there
        elif why_stopped and job.outcome.reason is Reason.CANCELLED:
            job = job.with_outcome(reason=why_stopped.reason, error=why_stopped.message, hint=why_stopped.hint)
        for call in follower.denied:
            self.journal.notice(f"{job.call.cli} was denied: {call}", job.stage)
        with trio.CancelScope(shield=True):
            if job.kind == "verify" or end.cause == "unstarted" or is_gone:
                await executor.mark_dirty()
            else:
                job = await self._capture(job, executor)
        if follower.edits_denied and job.placement.may_edit and not job.outcome.reason and not job.change.digest:
            hint = "Allow them with `permissions: full`, or in the CLI's own settings."
            job = job.with_outcome(reason=Reason.DENIED, error="every edit that it tried was denied", hint=hint)
        if end.cause != "unstarted":
            self.workspace.pins.add([job.change.after])
            self.cache.record(job)
            self._spare_worktree(job)
        await self._done(job, executor)
        return job

    def _spare_worktree(self, job: JobRecord) -> None:
        if job.outcome.reason and job.outcome.conversation:
            self.workspace.spare(job.placement.workdir)

    async def _capture(self, job: JobRecord, executor: Executor) -> JobRecord:
        """Returns the job with its file changes, added to those of the replies before it."""
        so_far, is_agent = job.change, job.kind == "agent"
        try:
            globs = CaptureGlobs(job.placement.artifacts, job.call.writes if is_agent else None)
            change, notices = await executor.capture(so_far.after, globs)
            job = job.with_outcome(notices=tuple(notices))
            if self.workspace.is_ambiguous(change, beside_writer=self._beside_writers.get(job.id, False)):
                notices.append(
                    "files changed while it ran beside a stage that may write; they are put down to that one"
                )
                change = so_far
            elif so_far.before != so_far.after:
                change = self.workspace.chain(so_far, change, job.stage)
            elif last := self._last_alike(job):
                change = self.workspace.repeat(last.change, change)
        except StageError as error:
            if job.outcome.reason:
                return job
            return job.with_outcome(reason=error.reason, error=error.message, hint=error.hint)
        if job.placement.artifacts and not change.after.artifacts and not job.outcome.reason:
            notices.append("`artifacts` matches no file")
        for notice in notices:
            self.journal.notice(notice, job.stage)
        return job._replace(change=change)

    def _last_alike(self, job: JobRecord) -> JobRecord | None:
        """Returns the instance's last job, if that succeeded with the same definition and needs."""
        store = self.cache.store
        if not (last := store.latest(job.instance_id)) or last.outcome.reason:
            return None
        files = ("prompt files", "linked files", "submodules")
        return None if differences(store.key_of(last), store.key_of(job), files) else last

    async def _done(self, job: JobRecord, executor: Executor) -> None:
        self.journal.record(JobEnded(job.id, job.stage, job.kind, job.outcome.seconds, job.outcome.usage))
        await executor.done(job.id)


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is None
    return not isinstance(error, Exception)


class Lease:
    """What a stage holds through all its rounds: a permit for its CLI, room under `-j`, and an executor.

    They are always taken in that order, so no two stages can each hold what the other waits for. For the same
    reason, a stage must release its lease before it waits for a job that takes another.
    """

    def __init__(self, runner: JobRunner, stage: str) -> None:
        self._runner, self._stage = runner, stage
        self._held = ExitStack()
        self._cli: str | None = None
        self._executor: Executor | None = None
        self._locks: tuple[int, ...] = ()
        self._last_root = ""

    async def acquire(
        self, backend: Backend, snapshot: Snapshot, *, may_write: bool, cli: str | None, prefer: JobRecord | None
    ) -> Executor:
        """Returns the stage's executor, waiting for one if it has none. `prefer` is a job whose worktree is best."""
        limiter = self._runner.limiter
        if self._executor and self._executor.gone:
            self.release()
        if cli and cli != self._cli:
            self.release()
            await self._queue_for(cli, backend.config.limits.processes.get(cli))
        if self._executor is None:
            if not limiter.has_room(alone=False):
                backend.note_wait(limiter)
            await limiter.acquire(alone=self._runner.workspace.must_run_alone(may_write=may_write))
            self._held.callback(limiter.release)
            self._executor = await backend.acquire(self._stage, snapshot, prefer, self._last_root, self._locks)
            self._last_root = str(self._executor.root)
            self._held.callback(self._executor.release)
        return self._executor

    async def _queue_for(self, cli: str, limit: int | None) -> None:
        def say_queued() -> None:
            self._runner.journal.notice(f"queued: the limit is {limit} {cli} at once on this machine", self._stage)

        self._locks = (await self._runner.limiter.acquire_permit(cli, limit, self._held, say_queued),)
        self._cli = cli

    def release(self) -> None:
        self._held.close()
        self._cli, self._executor, self._locks = None, None, ()
