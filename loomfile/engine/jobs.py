"""From an intent to recorded work: the one path for a process that this engine starts or takes over.

The order on disk is intent, spawn, snapshot, record, done. Whatever step a crash interrupts, the next
engine finds the intent without its `done` and goes through the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import trio

from loomfile.engine.follow import LOOK_SECONDS, Follower
from loomfile.engine.turns import Turns
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.model.work import Work
from loomfile.process.jobs import End
from loomfile.process.runner import Keeper
from loomfile.process.slots import Slot
from loomfile.reuse.keys import differences
from loomfile.sites.base import Kept, Site
from loomfile.sites.local import LocalSite
from loomfile.sites.machine import Machine
from loomfile.state.journal import Journal
from loomfile.state.line import Line
from loomfile.state.store import Store
from loomfile.workspace.base import Workspace
from loomfile.workspace.pool import cache_folder

if TYPE_CHECKING:
    from loomfile.cluster.cluster import Cluster


class Adopted(NamedTuple):
    intent: Work
    site: Site
    recorded: trio.Event


def slot_for(cli: str) -> Slot:
    return Slot(cache_folder().parent / "limits", cli)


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
        self.machine = Machine(line, workspace, keeper, journal.notice, lambda _: line.job(self.new_id()))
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
            work = f"{self.journal.state.id}/{next(self._numbers)}"
            try:
                self.line.job(work).mkdir()
            except FileExistsError:
                continue
            return work

    def cluster(self, address: str) -> "Cluster":
        from loomfile.cluster.cluster import Cluster

        if address not in self.clusters:
            self.clusters[address] = Cluster(address, self.machine)
        return self.clusters[address]

    async def leave_clusters(self) -> None:
        with trio.CancelScope(shield=True):
            for cluster in self.clusters.values():
                await cluster.link.close(in_use=bool(self.journal.state.open_jobs))

    async def execute(self, intent: Work, site: Site, timeout: float | None) -> Work:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.workspace.pins.add([intent.change.before, intent.change.after])
        self.journal.record("job", work=intent.to_json(), sync=intent.kind == "agent")
        await site.start(timeout)
        return await self._conclude(intent, site)

    def adopt_open_jobs(self, nursery: trio.Nursery) -> None:
        state = self.journal.state
        for intent in [Work.from_json(state.jobs[work]) for work in sorted(state.open_jobs)]:
            site: Site
            held = ExitStack()
            if intent.site:
                from loomfile.cluster.site import RemoteSite

                site = RemoteSite.resume(self.cluster(intent.site[0]), intent, giving_up=self.giving_up)
                if intent.cli:  # no keeper here has held its place under `limits`
                    held.enter_context(closing(slot_for(intent.cli))).try_to_start(None)
            else:
                site = LocalSite(self.machine, intent.stage, self.workspace.resume(intent.place))
            self.adopted[intent.slot] = Adopted(intent, site, trio.Event())
            self.turns.seize(alone=self.workspace.mode == "in-place" and intent.may_edit and intent.kind != "shell")
            held.callback(self.turns.give_back)
            held.callback(site.release)
            nursery.start_soon(self._take_over, intent, site, held)

    async def _take_over(self, intent: Work, site: Site, held: ExitStack) -> None:
        with held, self.guarded():
            if recorded := self.store.works.get(intent.id):
                await self._done(recorded, site)
            elif (await self._conclude(intent, site)).reason is Reason.LOST:
                whose = f"its process on {site.host}" if site.host else "its process"
                again = "" if intent.kind == "shell" or self.giving_up else ", so it has to run again"
                self.journal.notice(f"{whose} was lost{again}", intent.stage)
        self.adopted.pop(intent.slot).recorded.set()

    async def settle(self, slot: str, *, stop: bool) -> None:
        """Wait until a process that was taken over is recorded."""
        if slot in self.adopted:
            intent, site, recorded = self.adopted[slot]
            try:
                if not stop:
                    await recorded.wait()
            finally:
                if not recorded.is_set() and not self.leaving:
                    with trio.CancelScope(shield=True):
                        await site.stop(intent.id)
            await recorded.wait()

    async def _conclude(self, intent: Work, site: Site) -> Work:
        if intent.may_edit:
            self._writers.add(intent.id)
            self._beside_writers = dict.fromkeys(self._beside_writers, True)
        else:
            self._beside_writers[intent.id] = bool(self._writers)
        try:
            return await self._follow(intent, site)
        finally:
            self._writers.discard(intent.id)
            self._beside_writers.pop(intent.id, None)

    async def _follow(self, intent: Work, site: Site) -> Work:
        follower = Follower(intent, self.line, self.journal.tell)

        async def watch() -> None:
            await follower.until_nothing_is_to_come()
            await site.stop(intent.id)

        try:
            if (end := await _end_at_once(intent, site)) is None:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(watch)
                    end = await site.wait(intent.id)
                    nursery.cancel_scope.cancel()
        except BaseException as error:
            if not self.leaving and not _has_fault(error):
                # It may have finished just now, and then its work is kept like any other.
                with trio.CancelScope(shield=True):
                    await self._record(follower, await site.stop(intent.id), site)
            raise
        return await self._record(follower, end, site)

    async def _record(self, follower: Follower, end: End, site: Site) -> Work:
        work = follower.finish(end)
        for call in follower.denied:
            self.journal.notice(f"{work.cli} was denied: {call}", work.stage)
        with trio.CancelScope(shield=True):
            if work.kind == "verify" or end.cause == "unstarted":
                await site.disturb()
            else:
                work = await self._capture(work, site)
        if follower.edits_denied and work.may_edit and not work.reason and not work.change.digest:
            hint = "Allow them with `permissions: full`, or in the CLI's own settings."
            work = work._replace(reason=Reason.DENIED, error="every edit that it tried was denied", hint=hint)
        if end.cause != "unstarted":
            self.workspace.pins.add([work.change.after])
            self.store.add(work)
        await self._done(work, site)
        return work

    async def _capture(self, work: Work, site: Site) -> Work:
        so_far = work.change
        try:
            kept = Kept(work.artifacts, work.writes if work.kind == "agent" else None)
            change, notices = await site.capture(so_far.after, kept)
            work = work._replace(notices=tuple(notices) if work.kind == "agent" else ())
            if change.paths and self.workspace.mode == "in-place" and self._beside_writers.get(work.id):
                notices.append(
                    "files changed while it ran beside a stage that may write; they are put down to that one"
                )
                change = so_far
            elif so_far.before != so_far.after:
                change = self.workspace.chain(so_far, change, work.stage)
            elif (last := self.store.latest(work.slot)) and not last.reason and self._same_definition(last, work):
                change = self.workspace.repeat(last.change, change)
        except StageError as error:
            return work if work.reason else work._replace(reason=error.reason, error=error.message, hint=error.hint)
        if work.artifacts and not change.after.artifacts and not work.reason:
            notices.append("`artifacts` matches no file")
        for notice in notices:
            self.journal.notice(notice, work.stage)
        return work._replace(change=change)

    def _same_definition(self, one: Work, other: Work) -> bool:
        return not differences(self.store.key_of(one), self.store.key_of(other), ("prompt files", "linked files"))

    async def _done(self, work: Work, site: Site) -> None:
        usage = work.usage._asdict() if work.usage != Usage() else None
        self.journal.record("done", work=work.id, stage=work.stage, kind=work.kind, seconds=work.seconds, usage=usage)
        await site.done(work.id)


async def _end_at_once(intent: Work, site: Site) -> End | None:
    """A short script on this machine costs less than a task to watch it."""
    if not intent.site:
        with trio.move_on_after(LOOK_SECONDS / 2):
            return await site.wait(intent.id)
    return None


def _has_fault(error: BaseException) -> bool:
    """Anything but a cancellation."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Exception) is not None
    return isinstance(error, Exception)
