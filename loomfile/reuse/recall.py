"""Finding recorded work that still stands. `plan` and `up` both decide here, so they cannot disagree."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loomfile.model.files import Files, some_of
from loomfile.model.status import VERDICTS, Reason
from loomfile.model.work import Work, WorkKind
from loomfile.reuse.environment import Environment
from loomfile.reuse.keys import Key, differences, files_changed
from loomfile.reuse.selection import Mode
from loomfile.state.store import Store
from loomfile.workspace.base import Workspace
from loomfile.workspace.losses import lost_work
from loomfile.workspace.scan import is_looms_own


class Wanted(NamedTuple):
    kind: WorkKind
    stage: str
    slot: str
    key: Key
    files: Files
    reads: tuple[str, ...] | None
    mode: Mode
    tolerated: bool  # under allow_failure
    uncached: str = ""  # why only this run's own work counts
    fallbacks: Sequence[str] = ()
    writes: tuple[str, ...] | None = None
    minds_head: Callable[[], bool] = bool  # asked only once HEAD has moved, since it renders the prompt again
    version_1_key: Callable[[], Key] = dict


class Recalled(NamedTuple):
    work: Work | None  # with its change laid on today's files
    why: str = ""  # why nothing is current; with a work, why that one is stale and taken all the same
    kept: bool = False  # by --keep


@dataclass
class Memory:
    store: Store
    workspace: Workspace
    environment: Environment
    run: str
    of_this_run: set[str]  # the works that it has made or reused
    force: bool = False
    keep: bool = False
    made: set[str] = field(default_factory=set)  # by this engine, or taken over by it
    adopted: set[str] = field(default_factory=set)
    fresh: set[str] = field(default_factory=set)  # made by this same command, before it had to wait
    # In place, later stages rewrite the files that earlier ones read, which does not outdate those.
    trusted: set[str] = field(default_factory=set)
    unsettled: set[str] = field(default_factory=set)  # trusted for this run, though the user has edited since

    def recall(self, wanted: Wanted) -> Recalled:
        works = self._candidates(wanted)
        whys = []
        for lenient in (False, True) if self.keep and wanted.kind == "agent" else (False,):
            for work in works:
                why = self.objection(work, wanted, lenient=lenient) or self._spent(work, wanted)
                if not why and (laid := self._lay(work, wanted)):
                    return Recalled(laid, kept=lenient)
                whys.append(why or self._why_unlaid(work, wanted))
        why = whys[0] if whys else "it has not run before"
        takes_stale = wanted.mode is Mode.RECORDED and wanted.kind != "verify"  # an old check says nothing of new files
        return Recalled(self.last_success(wanted) if takes_stale else None, why)

    def whole_key(self, wanted: Wanted) -> Key:
        """With the files, which take longer to digest than to compare. In place, the `left` mark stands for them."""
        if self.workspace.mode == "in-place":
            return wanted.key
        return {**wanted.key, "files": self.workspace.read_digest(wanted.files, wanted.reads)}

    def last_success(self, wanted: Wanted) -> Work | None:
        for work in self.store.in_slot(wanted.slot):
            if not work.reason and (work.kind != "agent" or self.store.marked("passed", work)):
                return self._lay(work, wanted)
        return None

    def _candidates(self, wanted: Wanted) -> Sequence[Work]:
        works = self.store.in_slot(wanted.slot)
        if wanted.kind != "shell" and self.workspace.mode != "in-place":
            return works
        # What these did to the world cannot be undone, so only the latest counts, or the reply it broke off from.
        return [work for work in works[:2] if work is works[0] or (works[0].reason and work.id == works[0].parent)]

    def disallowed(self, work: Work, mode: Mode) -> str:
        if mode is Mode.FRESH and work.id not in self.fresh and (work.id not in self.made or work.id in self.adopted):
            return "asked for by name"
        return "--force" if self.force and work.run != self.run else ""

    def objection(self, work: Work, wanted: Wanted, *, lenient: bool = False) -> str:
        """Why this work, finished or not, does not answer today's inputs."""
        if why := self.disallowed(work, wanted.mode):
            return why
        if (
            wanted.uncached
            and wanted.mode is not Mode.RECORDED
            and work.run != self.run
            and work.id not in self.adopted
        ):
            return wanted.uncached
        if self.store.marked("retired", work):
            return "it has run with other inputs since"
        if changed := differences(self.store.key_of(work), wanted.key):
            return ", ".join(changed)
        if work.id not in self.of_this_run and (why := self.surroundings_changed(work, wanted)):
            return why
        if work.fallback and work.fallback not in wanted.fallbacks:
            return f"its reply is from {work.fallback}, which is no longer a fallback"
        same_upstream = work.change.before.history == wanted.files.history
        if same_upstream and (lenient or work.id in self.trusted):
            return ""
        return self.files_objection(work, wanted) or self._head_objection(work, wanted)

    def surroundings_changed(self, work: Work, wanted: Wanted) -> str:
        """Says how the environment, secrets, or branches and tags differ from those that a script ran with."""
        then, now = self.store.key_of(work), wanted.key
        if then.get("environment") != now.get("environment"):
            names = self.environment.changed_since(then.get("environment"))
            return f"{files_changed(names)} in the environment" if names else "its last environment is not known here"
        if then.get("secrets") != now.get("secrets"):
            return "a secret that it may use changed"
        if now.get("refs") not in (then.get("refs"), self.store.marked("refs", work)):
            return "a branch or tag changed, and it uses git"
        return ""

    def _then(self, work: Work) -> Files:
        """The files on which the work was last known to be current."""
        if left := self.store.marked("left", work):
            return Files.from_json(left)
        return work.change.after._replace(artifacts={}) if self.workspace.mode == "in-place" else work.change.before

    def _head_objection(self, work: Work, wanted: Wanted) -> str:
        repo, marked = self.workspace.repo, self.store.marked("head", work)
        then, now = marked or self._then(work).head, wanted.files.head
        if self.workspace.mode == "in-place":  # there stages move the user's HEAD, which does not outdate them
            then = marked
            now = repo.head() if then and wanted.minds_head() else then
        if then == now:
            return ""
        if undone := self._undone_commits(work, now):
            return f"it undid your work in {some_of(undone)}, which you have committed since"
        if not wanted.minds_head() or repo.same_commits(then, now) or self._adds_only_locks(then, now):
            return ""
        return "HEAD changed, and its prompt speaks of git"

    def _undone_commits(self, work: Work, head: str | None) -> list[str]:
        """The files that it put back to the old HEAD. On today's HEAD, `loom apply` could not tell that any more."""
        repo, (before, after, paths, *_) = self.workspace.repo, work.change
        if not paths or self.workspace.mode == "in-place" or not all(map(self.workspace.pins.holds, (before, after))):
            return []
        committed = repo.differences(repo.tree_of(before.head), repo.tree_of(head))
        return list(lost_work(repo, before, after, (path for path in paths if path in committed)))

    def _adds_only_locks(self, then: str | None, now: str | None) -> bool:
        repo = self.workspace.repo
        if not (then and now and repo.descends(now, then) and all(map(is_looms_own, repo.touched(then, now)))):
            return False
        commits = ("rev-list", "--count", f"{then}..{now}")
        return repo.git(*commits) == repo.git(*commits, "--", ".")  # none of them is empty

    def files_objection(self, work: Work, wanted: Wanted) -> str:
        workspace, then, now = self.workspace, self._then(work), wanted.files
        in_place = workspace.mode == "in-place"
        if in_place and (gone := [p for p in work.change.artifacts if not os.path.lexists(workspace.repo.root / p)]):
            return f"{gone[0]} is gone"
        if (then.tree, then.artifacts) == (now.tree, now.artifacts):
            return ""
        if overwritten := self._overwritten(work, wanted):
            return files_changed(overwritten)
        # The digest also sees past a prompt file that has left the pipeline.
        if not in_place and work.key.get("files") == workspace.read_digest(now, wanted.reads):
            return ""
        if not workspace.pins.holds(then):
            return "its snapshot is gone from the repository"
        artifacts = {*then.artifacts, *now.artifacts}
        changed = workspace.changed(then.tree, now.tree, wanted.reads) + [
            path
            for path in sorted(artifacts)
            if then.artifacts.get(path, ())[:2] != now.artifacts.get(path, ())[:2]
            and workspace.counts(path, wanted.reads)
        ]
        return files_changed(changed) if changed else ""

    def _overwritten(self, work: Work, wanted: Wanted) -> list[str]:
        """The files that it wrote, or names in `writes`, that are neither as it found them nor as it left them."""
        workspace, then, after = self.workspace, self._then(work), work.change.after
        if wanted.reads is None or not (work.change.paths or wanted.writes):
            return []
        if not (workspace.pins.holds(then) and workspace.pins.holds(after)):
            return []
        wrote, named = set(work.change.paths), workspace.globs(wanted.writes or ())
        changed = [path for path in workspace.changed(then.tree, wanted.files.tree) if path in wrote or path in named]
        return [path for path in changed if path in workspace.repo.differences(after.tree, wanted.files.tree)]

    def _spent(self, work: Work, wanted: Wanted) -> str:
        """A failure is still wanted while it has not been reported, or as a verdict that is tolerated."""
        if not work.reason:
            return ""
        if work.reason is Reason.CANCELLED:
            return "it was cancelled last time"
        if work.reason is Reason.LOST:
            return "its end is unknown"
        unreported = not self.store.marked("closed", work) and (work.run == self.run or work.id in self.adopted)
        if unreported or self.is_final(work, work.reason, wanted.tolerated):
            return ""
        return f"it failed last time ({work.reason})"

    def is_final(self, work: Work, reason: Reason, tolerated: bool) -> bool:
        """Whether a failure that was reported stands, rather than being tried again."""
        return work.id in self.made or (tolerated and reason in VERDICTS and not work.is_outage)

    def _lay(self, work: Work, wanted: Wanted) -> Work | None:
        change = self.workspace.lay(work.change, wanted.files, wanted.stage)
        return None if change is None else work._replace(change=change, key=self.store.key_of(work))

    def _why_unlaid(self, work: Work, wanted: Wanted) -> str:
        before, after = work.change.before, work.change.after
        if after.head != before.head != wanted.files.head:
            return "HEAD changed, and it commits"
        if not self.workspace.pins.holds(after):
            return "its snapshot is gone from the repository"
        return "its changes no longer apply"
