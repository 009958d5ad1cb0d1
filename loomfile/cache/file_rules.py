"""Whether the files and HEAD that a job saw are still today's, in worktrees and in place.

Three marks in the results log say when a job was last current, where that is later than its own record:
`left` holds the files, `head` the commit, and `refs` a digest of the branches and tags.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from loomfile.cache.keys import TOLD, Key, files_changed
from loomfile.cache.later_work import LaterWork
from loomfile.model.job import JobKind, JobRecord
from loomfile.model.snapshot import Change, Snapshot, some_of
from loomfile.state.store import JobStore
from loomfile.workspace.base import Workspace
from loomfile.workspace.losses import lost_work
from loomfile.workspace.replay import Replayed, holds_deleted_work, replay_commits, uses_git
from loomfile.workspace.scan import is_looms_own

COPIED = "ignored files"  # the part of a key that has those of `workspace.copy`


class FileInputs(NamedTuple):
    """The files that a job is given, and which of them count."""

    snapshot: Snapshot
    reads: tuple[str, ...] | None = None
    writes: tuple[str, ...] | None = None
    minds_head: Callable[[], bool] = bool  # asked only once HEAD has moved, since it renders the prompt again
    named_in_prompt: Callable[[Sequence[str]], Sequence[str]] = lambda paths: ()  # returns those that it names
    told: Callable[[], str] = str  # see `keys.TOLD`


class FileRules(ABC):
    def __init__(self, store: JobStore, workspace: Workspace) -> None:
        self.store = store
        self.workspace = workspace

    def with_files(self, key: Key, files: FileInputs) -> Key:
        """Returns the key to record. Files are left out until then, being quicker to compare than to digest."""
        parts = {"files": self._files_digest(files), TOLD: files.told()}
        return {**key, **{part: value for part, value in parts.items() if value}}

    @abstractmethod
    def _files_digest(self, files: FileInputs) -> str:
        """Returns the digest of the files that count, if keys hold one."""

    @abstractmethod
    def _why_changes_are_void(self, job: JobRecord, files: FileInputs, changed: Sequence[str]) -> str:
        """Says why a reply's changes cannot stand on today's files, for a reason that `rebase` does not see."""

    @abstractmethod
    def _last_current_on(self, job: JobRecord) -> Snapshot:
        """Returns the files on which the job was current when it was recorded."""

    @abstractmethod
    def head_changed(self, job: JobRecord, files: FileInputs) -> str:
        """Says how HEAD outdates the job, if it does."""

    def key_parts(self, reads: tuple[str, ...] | None) -> dict[str, object]:
        """Returns what `reads` adds to a key."""
        return {}

    def candidates(self, kind: JobKind, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
        """Returns those of an instance's jobs, given newest first, that may serve as a job of this kind."""
        return _latest(jobs) if kind == "shell" else jobs

    def trusts(self, job: JobRecord) -> bool:
        """Whether the job stands for this run although its files have changed."""
        return False

    def is_built_on(self, job: JobRecord, files: FileInputs) -> bool:
        """Whether it is a script that would see later stages' work if it ran again on the changed checkout."""
        return False

    def edited_since(self, answer: JobRecord) -> list[str]:
        """Returns the files that have changed under an approval's answer, in a way that its key does not show."""
        return []

    def on_todays_head(self, change: Change, snapshot: Snapshot, *, is_carried: bool) -> Replayed | None:
        """Returns the change with its commits made for today's checkout, or None if they do not apply.

        Only a reply that its run has carried to a changed checkout moves to another HEAD.
        """
        return Replayed(change)

    def can_record_again(self) -> bool:
        """Whether a reply that is kept can be recorded on today's files."""
        return True

    def note_used(self, job: JobRecord) -> None:  # noqa: B027
        """Notes that a result of this run rests on the job."""

    def note_ran(self, job: JobRecord) -> None:  # noqa: B027
        """Notes that a stage has just run the job."""

    def note_stale(self, job: JobRecord) -> None:  # noqa: B027
        """Notes that the job was used although its files have changed."""

    def note_first_copies(self, replies: Iterable[JobRecord], key: Key) -> None:  # noqa: B027
        """Keeps this run's replies current when `workspace.copy` first brings files that they read."""

    def note_end(self, used: Collection[JobRecord], result: Snapshot | None) -> None:  # noqa: B027
        """Notes the files with which the run has ended."""

    def files_changed(self, job: JobRecord, files: FileInputs) -> str:
        """Names the changed files that outdate the job, if there are any."""
        workspace, then, now = self.workspace, self._then(job), files.snapshot
        if (then.tree, then.artifacts) == (now.tree, now.artifacts):
            return ""
        if overwritten := self._overwritten(job, files):
            return files_changed(overwritten)
        # The digest also sees past a prompt file that has left the pipeline.
        if "files" in job.key and job.key["files"] == self._files_digest(files):
            return ""
        if not workspace.pins.holds(then):
            return "its snapshot is gone from the repository"
        changed = self._changed(then, now, files.reads)
        return files_changed(changed) if changed else ""

    def outdated_by_move(self, job: JobRecord, files: FileInputs) -> str:
        """Says why a reply is not kept when its run goes on with a changed checkout, if it is not."""
        workspace, then, after, now = self.workspace, self._then(job), job.change.after, files.snapshot
        if not (workspace.pins.holds(then) and workspace.pins.holds(after)):
            return "its snapshot is gone from the repository"
        # The user may have taken over the reply's own version of a file.
        taken = set(job.change.paths).difference(workspace.repo.differences(after.tree, now.tree))
        changed = [path for path in self._changed(then, now, None) if path not in taken]
        if files.reads and (read := [path for path in self._changed(then, now, files.reads) if path not in taken]):
            return f"{files_changed(read)}, which it `reads`"
        if named := files.named_in_prompt(changed):
            return f"{files_changed(named)}, which its prompt names"
        return self._why_changes_are_void(job, files, changed)

    def _changed(self, then: Snapshot, now: Snapshot, reads: tuple[str, ...] | None) -> list[str]:
        changed = self.workspace.changed(then.tree, now.tree, reads)
        for path in sorted({*then.artifacts, *now.artifacts}):
            differs = then.artifacts.get(path, ())[:2] != now.artifacts.get(path, ())[:2]
            if differs and self.workspace.counts(path, reads):
                changed.append(path)
        return changed

    def _then(self, job: JobRecord) -> Snapshot:
        left = self.store.marked("left", job)
        return Snapshot.from_json(left) if left else self._last_current_on(job)

    def _overwritten(self, job: JobRecord, files: FileInputs) -> list[str]:
        """Returns the files that it wrote, or names in `writes`, that are neither as it found nor as it left them."""
        workspace, then, after, now = self.workspace, self._then(job), job.change.after, files.snapshot
        if files.reads is None or not (job.change.paths or files.writes):
            return []
        if not (workspace.pins.holds(then) and workspace.pins.holds(after)):
            return []
        wrote, named = set(job.change.paths), workspace.globs(files.writes or ())
        changed = [path for path in workspace.changed(then.tree, now.tree) if path in wrote or path in named]
        return [path for path in changed if path in workspace.repo.differences(after.tree, now.tree)]

    def _other_commits(self, then: str | None, now: str | None) -> str:
        """Says that HEAD has changed, unless it differs only by dates or by commits of lock files."""
        repo = self.workspace.repo
        if then == now or repo.same_commits(then, now):
            return ""
        if then and now and repo.descends(now, then) and all(map(is_looms_own, repo.touched(then, now))):
            commits = ("rev-list", "--count", f"{then}..{now}")
            if repo.git(*commits) == repo.git(*commits, "--", "."):  # none of them is empty
                return ""
        return "HEAD changed, and its prompt speaks of git"


class WorktreeRules(FileRules):
    """A job is current on the files that it was given, and any of an agent's earlier replies may be reused."""

    def _files_digest(self, files: FileInputs) -> str:
        return self.workspace.read_digest(files.snapshot, files.reads)

    def _why_changes_are_void(self, job: JobRecord, files: FileInputs, changed: Sequence[str]) -> str:
        return self._undoes_commits(job, files.snapshot.head)

    def on_todays_head(self, change: Change, snapshot: Snapshot, *, is_carried: bool) -> Replayed | None:
        repo, pins, before = self.workspace.repo, self.workspace.pins, change.before
        if not uses_git(change) or (before.tree, before.head) == (snapshot.tree, snapshot.head):
            return Replayed(change)
        if not (pins.holds(before) and pins.holds(change.after)):
            return None
        may_move = before.head in (change.after.head, snapshot.head)
        if is_carried or (may_move and holds_deleted_work(repo, change, snapshot)):
            return replay_commits(repo, change, snapshot)
        return Replayed(change)

    def _last_current_on(self, job: JobRecord) -> Snapshot:
        return job.change.before

    def note_first_copies(self, replies: Iterable[JobRecord], key: Key) -> None:
        for job in replies if COPIED in key else ():
            if COPIED not in (then := self.store.key_of(job)):
                self.store.mark("key", [job], {**then, COPIED: key[COPIED]})

    def head_changed(self, job: JobRecord, files: FileInputs) -> str:
        then, now = self.store.marked("head", job) or self._then(job).head, files.snapshot.head
        if then == now:
            return ""
        return self._undoes_commits(job, now) or (self._other_commits(then, now) if files.minds_head() else "")

    def _undoes_commits(self, job: JobRecord, head: str | None) -> str:
        """Names the files that it put back to the old HEAD. On today's HEAD, `loom apply` could not tell that."""
        repo, pins, change = self.workspace.repo, self.workspace.pins, job.change
        if not (change.paths and pins.holds(change.before) and pins.holds(change.after)):
            return ""
        committed = repo.differences(repo.tree_of(change.before.head), repo.tree_of(head))
        lost = lost_work(repo, change.before, change.after, (path for path in change.paths if path in committed))
        return f"it undid your work in {some_of(list(lost))}, which you have committed since" if lost else ""


class InPlaceRules(FileRules):
    """A job is current on the files that its run left, since later stages rewrite what earlier ones read."""

    def __init__(
        self,
        store: JobStore,
        workspace: Workspace,
        carried: Iterable[str] = (),
        edited: bool = False,
        later_work: LaterWork | None = None,
    ) -> None:
        """`carried` are the jobs of the run so far. `edited` says that the user changed files while it waited.

        `later_work` is given once the checkout has changed under the run.
        """
        super().__init__(store, workspace)
        self._later_work = later_work
        self._trusted = set(carried)
        self._stale: set[str] = set()
        self._rewritten: set[str] = set()  # the files that this invocation's stages have changed
        if edited:  # replies and answers stand, as with --keep, and all else runs again
            kinds = {one: store.jobs[one].kind for one in self._trusted if one in store.jobs}
            self._stale = {one for one, kind in kinds.items() if kind == "agent"}
            self._trusted = {one for one, kind in kinds.items() if kind in ("agent", "approval")}
        self._ahead = {one for one in self._trusted if one in store.jobs}  # those that the walk has yet to reach

    def _files_digest(self, files: FileInputs) -> str:
        return ""

    def _why_changes_are_void(self, job: JobRecord, files: FileInputs, changed: Sequence[str]) -> str:
        """Names what it wrote and is no longer there. An edit of the user's on top of its lines takes nothing away."""
        repo, change, now = self.workspace.repo, job.change, files.snapshot
        if gone := self._missing_artifact(job):
            return gone
        if not (touched := [path for path in changed if path in change.paths]):
            return ""
        merge = repo.rebase_tree(change.before.tree, change.after.tree, now.tree)
        absent = repo.differences(now.tree, merge.tree).keys() - set(merge.conflicts)
        overwritten = {
            path for path in merge.conflicts if path in self._rewritten or path not in repo.listing(now.tree)
        }
        undone = [path for path in touched if path in absent or path in overwritten]
        return f"its changes to {some_of(undone)} are gone" if undone else ""

    def edited_since(self, answer: JobRecord) -> list[str]:
        if self.trusts(answer) or not self.store.marked("left", answer):
            return []
        return self.workspace.changed(self._then(answer).tree, self.workspace.checkout().tree)

    def _last_current_on(self, job: JobRecord) -> Snapshot:
        return job.change.after._replace(artifacts={})

    def head_changed(self, job: JobRecord, files: FileInputs) -> str:
        then = self.store.marked("head", job)  # at its run's end, since stages move the user's own HEAD
        return self._other_commits(then, self.workspace.repo.head()) if then and files.minds_head() else ""

    def key_parts(self, reads: tuple[str, ...] | None) -> dict[str, object]:
        return {"reads": reads is not None and [reads]}

    def candidates(self, kind: JobKind, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
        return _latest(jobs)

    def trusts(self, job: JobRecord) -> bool:
        return job.id in self._trusted

    def is_built_on(self, job: JobRecord, files: FileInputs) -> bool:
        if self._later_work is None or job.kind not in ("shell", "verify") or self._missing_artifact(job):
            return False
        then = self._then(job)
        if not all(map(self.workspace.pins.holds, (then, job.change.after))):
            return False
        edited = self._changed(then, files.snapshot, None)
        is_undone = bool(job.change.paths and self._why_changes_are_void(job, files, edited))
        return not is_undone and self._later_work.has_built_on(job, files.snapshot, files.reads, edited)

    def can_record_again(self) -> bool:
        return False

    def note_used(self, job: JobRecord) -> None:
        self._trusted.add(job.id)
        self._ahead.discard(job.id)

    def note_ran(self, job: JobRecord) -> None:
        """Stops trusting the later jobs whose files it has overwritten."""
        self._rewritten.update(job.change.paths)
        if self._ahead and job.change.paths:
            written = set(self.workspace.repo.differences(job.change.before.tree, job.change.after.tree))
            self._trusted -= {one for one in self._ahead if not written.isdisjoint(self.store.jobs[one].change.paths)}

    def note_stale(self, job: JobRecord) -> None:
        self._stale.add(job.id)

    def note_end(self, used: Collection[JobRecord], result: Snapshot | None) -> None:
        assert result
        current = [job for job in used if job.id not in self._stale]
        self.note_left(current, result)
        if replies := [job for job in current if job.kind == "agent"]:
            self.store.mark("head", replies, self.workspace.repo.head())

    def note_left(self, jobs: Iterable[JobRecord], files: Snapshot) -> None:
        """Notes that the jobs were current on these files."""
        if self.store.writable:
            self.workspace.pins.add([files])
        self.store.mark("left", jobs, files.to_json())

    def files_changed(self, job: JobRecord, files: FileInputs) -> str:
        return self._missing_artifact(job) or super().files_changed(job, files)

    def _missing_artifact(self, job: JobRecord) -> str:
        gone = [path for path in job.change.artifacts if not os.path.lexists(self.workspace.repo.root / path)]
        return f"{gone[0]} is gone" if gone else ""


def _latest(jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
    """Returns the latest job, and the reply that it broke off from. What it did cannot be undone."""
    if jobs[1:] and jobs[0].outcome.reason and jobs[1].id == jobs[0].call.parent:
        return jobs[:2]
    return jobs[:1]
