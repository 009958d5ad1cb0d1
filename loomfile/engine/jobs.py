"""From an intent to recorded work: the one path for a process that this engine starts or takes over.

The order on disk is intent, spawn, snapshot, record, done. Whatever step a crash interrupts, the next
engine finds the intent without its `done` and goes through the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import trio

from loomfile.engine.follow import LOOK_SECONDS, Follower
from loomfile.engine.turns import Turns
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.model.work import Work
from loomfile.process.jobs import End, Job
from loomfile.process.runner import Keeper
from loomfile.reuse.keys import differences
from loomfile.state.journal import Journal
from loomfile.state.line import Line
from loomfile.state.store import Store
from loomfile.workspace.base import Place, Workspace

T = TypeVar("T")


class Jobs:
    def __init__(
        self, line: Line, journal: Journal, store: Store, workspace: Workspace, keeper: Keeper, turns: Turns
    ) -> None:
        self.line = line
        self.journal = journal
        self.store = store
        self.workspace = workspace
        self.keeper = keeper
        self.turns = turns
        self.adopted: dict[str, tuple[Work, trio.Event]] = {}  # by slot, while they are being followed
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
            work = f"{self.journal.state.id}/{next(self._numbers)}"
            try:
                self.line.job(work).mkdir()
            except FileExistsError:
                continue
            return work

    async def offload(self, function: Callable[[], T]) -> T:
        """Worktrees take a while to arrange; in place there is one folder, and looks at it must not overlap."""
        return function() if self.workspace.mode == "in-place" else await trio.to_thread.run_sync(function)

    async def execute(self, intent: Work, job: Job, place: Place) -> Work:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.workspace.pins.add([intent.change.before, intent.change.after])
        place.claim(job.folder)
        self.journal.record("job", work=intent.to_json(), sync=intent.kind == "agent")
        with trio.CancelScope(shield=True):
            await self.keeper.start(job)
        return await self._conclude(intent, place)

    def adopt_open_jobs(self, nursery: trio.Nursery) -> None:
        state = self.journal.state
        for intent in [Work.from_json(state.jobs[work]) for work in sorted(state.open_jobs)]:
            self.adopted[intent.slot] = (intent, trio.Event())
            self.turns.seize(alone=self.workspace.mode == "in-place" and intent.may_edit and intent.kind != "shell")
            nursery.start_soon(self._take_over, intent)

    async def _take_over(self, intent: Work) -> None:
        place = self.workspace.resume(intent.place)
        try:
            with self.guarded():
                if recorded := self.store.works.get(intent.id):
                    self._done(recorded, place)
                else:
                    await self._conclude(intent, place)
        finally:
            self.turns.give_back()
        self.adopted.pop(intent.slot)[1].set()

    async def settle(self, slot: str, *, stop: bool) -> None:
        """Wait until a process that was taken over is recorded."""
        if slot in self.adopted:
            intent, recorded = self.adopted[slot]
            try:
                if not stop:
                    await recorded.wait()
            finally:
                if not recorded.is_set() and not self.leaving:
                    with trio.CancelScope(shield=True):
                        await self.keeper.stop(self.line.job(intent.id))
            await recorded.wait()

    async def _conclude(self, intent: Work, place: Place) -> Work:
        if intent.may_edit:
            self._writers.add(intent.id)
            self._beside_writers = dict.fromkeys(self._beside_writers, True)
        else:
            self._beside_writers[intent.id] = bool(self._writers)
        try:
            return await self._follow(intent, place)
        finally:
            self._writers.discard(intent.id)
            self._beside_writers.pop(intent.id, None)

    async def _follow(self, intent: Work, place: Place) -> Work:
        folder, follower = self.line.job(intent.id), Follower(intent, self.line, self.journal.tell)

        async def watch() -> None:
            await follower.until_nothing_is_to_come()
            await self.keeper.stop(folder)

        try:
            if (end := await self._end_at_once(folder)) is None:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(watch)
                    end = await self.keeper.wait(folder)
                    nursery.cancel_scope.cancel()
        except BaseException as error:
            if not self.leaving and not _has_fault(error):
                # It may have finished just now, and then its work is kept like any other.
                with trio.CancelScope(shield=True):
                    await self._record(follower, await self.keeper.stop(folder), place)
            raise
        return await self._record(follower, end, place)

    async def _end_at_once(self, folder: Path) -> End | None:
        """A short script costs less than a task to watch it."""
        with trio.move_on_after(LOOK_SECONDS / 2):
            return await self.keeper.wait(folder)
        return None

    async def _record(self, follower: Follower, end: End, place: Place) -> Work:
        work = follower.finish(end)
        for call in follower.denied:
            self.journal.notice(f"{work.cli} was denied: {call}", work.stage)
        with trio.CancelScope(shield=True):
            work = await self._capture(work, place)
        if follower.edits_denied and work.may_edit and not work.reason and not work.change.digest:
            hint = "Allow them with `permissions: full`, or in the CLI's own settings."
            work = work._replace(reason=Reason.DENIED, error="every edit that it tried was denied", hint=hint)
        if end.cause != "unstarted":
            self.workspace.pins.add([work.change.after])
            self.store.add(work)
        self._done(work, place)
        return work

    async def _capture(self, work: Work, place: Place) -> Work:
        if work.kind == "verify":
            place.disturb()
            return work
        so_far, notices = work.change, list[str]()
        artifacts = self.workspace.globs(work.artifacts) if work.artifacts else None
        try:
            change = await self.offload(partial(place.capture, so_far.after, work.stage, artifacts, notices.append))
            if change.paths and self.workspace.mode == "in-place" and self._beside_writers.get(work.id):
                notices.append(
                    "files changed while it ran beside a stage that may write; they are put down to that one"
                )
                change = so_far
            elif so_far.before != so_far.after:
                change = self.workspace.chain(so_far, change, work.stage)
            elif (last := self.store.latest(work.slot)) and not last.reason and not differences(last.key, work.key):
                change = self.workspace.repeat(last.change, change)
        except StageError as error:
            return work if work.reason else work._replace(reason=error.reason, error=error.message, hint=error.hint)
        if artifacts and not change.after.artifacts and not work.reason:
            notices.append("`artifacts` matches no file")
        for notice in notices:
            self.journal.notice(notice, work.stage)
        return work._replace(change=change)

    def _done(self, work: Work, place: Place) -> None:
        usage = work.usage._asdict() if work.usage != Usage() else None
        self.journal.record("done", work=work.id, stage=work.stage, kind=work.kind, seconds=work.seconds, usage=usage)
        place.claim(None)


def _has_fault(error: BaseException) -> bool:
    """Anything but a cancellation."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is not None
    return isinstance(error, Exception)
