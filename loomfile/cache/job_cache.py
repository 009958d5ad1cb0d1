"""Finding recorded work that still stands. `plan` and `up` both decide here, so they cannot disagree."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loomfile.cache.environment import Environment
from loomfile.cache.keys import Key, differences, files_changed
from loomfile.model.job import JobKind, JobRecord
from loomfile.model.snapshot import Snapshot, some_of
from loomfile.model.status import VERDICTS, Mode, Reason
from loomfile.state.store import JobStore
from loomfile.workspace.base import Workspace
from loomfile.workspace.losses import lost_work
from loomfile.workspace.scan import is_looms_own


class JobSpec(NamedTuple):
    kind: JobKind
    stage: str
    instance_id: str
    key: Key
    snapshot: Snapshot
    reads: tuple[str, ...] | None
    mode: Mode
    tolerated: bool  # under allow_failure
    uncached: str = ""  # why only this run's own work counts
    fallbacks: Sequence[str] = ()
    writes: tuple[str, ...] | None = None
    minds_head: Callable[[], bool] = bool  # asked only once HEAD has moved, since it renders the prompt again
    version_1_key: Callable[[], Key] = dict


class Lookup(NamedTuple):
    job: JobRecord | None  # with its change laid on today's files
    why: str = ""  # why nothing is current; with a work, why that one is stale and taken all the same
    kept: bool = False  # by --keep


@dataclass
class JobCache:
    store: JobStore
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

    def lookup(self, spec: JobSpec) -> Lookup:
        jobs = self._candidates(spec)
        whys = []
        for lenient in (False, True) if self.keep and spec.kind == "agent" else (False,):
            for job in jobs:
                why = self.stale_reason(job, spec, lenient=lenient) or self._spent(job, spec)
                if not why and (laid := self._lay(job, spec)):
                    return Lookup(laid, kept=lenient)
                whys.append(why or self._why_unlaid(job, spec))
        why = whys[0] if whys else "it has not run before"
        takes_stale = spec.mode is Mode.RECORDED and spec.kind != "verify"  # an old check says nothing of new files
        return Lookup(self.last_success(spec) if takes_stale else None, why)

    def whole_key(self, spec: JobSpec) -> Key:
        """With the files, which take longer to digest than to compare. In place, the `left` mark stands for them."""
        if self.workspace.mode == "in-place":
            return spec.key
        return {**spec.key, "files": self.workspace.read_digest(spec.snapshot, spec.reads)}

    def last_success(self, spec: JobSpec) -> JobRecord | None:
        for job in self.store.of_instance(spec.instance_id):
            if not job.outcome.reason and (job.kind != "agent" or self.store.marked("passed", job)):
                return self._lay(job, spec)
        return None

    def _candidates(self, spec: JobSpec) -> Sequence[JobRecord]:
        jobs = self.store.of_instance(spec.instance_id)
        if spec.kind != "shell" and self.workspace.mode != "in-place":
            return jobs
        # What these did to the world cannot be undone, so only the latest counts, or the reply it broke off from.
        return [job for job in jobs[:2] if job is jobs[0] or (jobs[0].outcome.reason and job.id == jobs[0].call.parent)]

    def disallowed(self, job: JobRecord, mode: Mode) -> str:
        if mode is Mode.FRESH and job.id not in self.fresh and (job.id not in self.made or job.id in self.adopted):
            return "asked for by name"
        return "--force" if self.force and job.run != self.run else ""

    def stale_reason(self, job: JobRecord, spec: JobSpec, *, lenient: bool = False) -> str:
        """Why this work, finished or not, does not answer today's inputs."""
        if why := self.disallowed(job, spec.mode):
            return why
        if spec.uncached and spec.mode is not Mode.RECORDED and job.run != self.run and job.id not in self.adopted:
            return spec.uncached
        if self.store.marked("retired", job):
            return "it has run with other inputs since"
        if changed := differences(self.store.key_of(job), spec.key):
            return ", ".join(changed)
        if job.id not in self.of_this_run and (why := self.surroundings_changed(job, spec)):
            return why
        if job.call.fallback and job.call.fallback not in spec.fallbacks:
            return f"its reply is from {job.call.fallback}, which is no longer a fallback"
        same_upstream = job.change.before.history == spec.snapshot.history
        if same_upstream and (lenient or job.id in self.trusted):
            return ""
        return self.files_objection(job, spec) or self._head_objection(job, spec)

    def surroundings_changed(self, job: JobRecord, spec: JobSpec) -> str:
        """Says how the environment, secrets, or branches and tags differ from those that a script ran with."""
        then, now = self.store.key_of(job), spec.key
        if then.get("environment") != now.get("environment"):
            names = self.environment.changed_since(then.get("environment"))
            return f"{files_changed(names)} in the environment" if names else "its last environment is not known here"
        if then.get("secrets") != now.get("secrets"):
            return "a secret that it may use changed"
        if now.get("refs") not in (then.get("refs"), self.store.marked("refs", job)):
            return "a branch or tag changed, and it uses git"
        return ""

    def _then(self, job: JobRecord) -> Snapshot:
        """The files on which the work was last known to be current."""
        if left := self.store.marked("left", job):
            return Snapshot.from_json(left)
        return job.change.after._replace(artifacts={}) if self.workspace.mode == "in-place" else job.change.before

    def _head_objection(self, job: JobRecord, spec: JobSpec) -> str:
        repo, marked = self.workspace.repo, self.store.marked("head", job)
        then, now = marked or self._then(job).head, spec.snapshot.head
        if self.workspace.mode == "in-place":  # there stages move the user's HEAD, which does not outdate them
            then = marked
            now = repo.head() if then and spec.minds_head() else then
        if then == now:
            return ""
        if undone := self._undone_commits(job, now):
            return f"it undid your work in {some_of(undone)}, which you have committed since"
        if not spec.minds_head() or repo.same_commits(then, now) or self._adds_only_locks(then, now):
            return ""
        return "HEAD changed, and its prompt speaks of git"

    def _undone_commits(self, job: JobRecord, head: str | None) -> list[str]:
        """The files that it put back to the old HEAD. On today's HEAD, `loom apply` could not tell that any more."""
        repo, (before, after, paths, *_) = self.workspace.repo, job.change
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

    def files_objection(self, job: JobRecord, spec: JobSpec) -> str:
        workspace, then, now = self.workspace, self._then(job), spec.snapshot
        in_place = workspace.mode == "in-place"
        if in_place and (gone := [p for p in job.change.artifacts if not os.path.lexists(workspace.repo.root / p)]):
            return f"{gone[0]} is gone"
        if (then.tree, then.artifacts) == (now.tree, now.artifacts):
            return ""
        if overwritten := self._overwritten(job, spec):
            return files_changed(overwritten)
        # The digest also sees past a prompt file that has left the pipeline.
        if not in_place and job.key.get("files") == workspace.read_digest(now, spec.reads):
            return ""
        if not workspace.pins.holds(then):
            return "its snapshot is gone from the repository"
        artifacts = {*then.artifacts, *now.artifacts}
        changed = workspace.changed(then.tree, now.tree, spec.reads) + [
            path
            for path in sorted(artifacts)
            if then.artifacts.get(path, ())[:2] != now.artifacts.get(path, ())[:2]
            and workspace.counts(path, spec.reads)
        ]
        return files_changed(changed) if changed else ""

    def _overwritten(self, job: JobRecord, spec: JobSpec) -> list[str]:
        """The files that it wrote, or names in `writes`, that are neither as it found them nor as it left them."""
        workspace, then, after = self.workspace, self._then(job), job.change.after
        if spec.reads is None or not (job.change.paths or spec.writes):
            return []
        if not (workspace.pins.holds(then) and workspace.pins.holds(after)):
            return []
        wrote, named = set(job.change.paths), workspace.globs(spec.writes or ())
        changed = [path for path in workspace.changed(then.tree, spec.snapshot.tree) if path in wrote or path in named]
        return [path for path in changed if path in workspace.repo.differences(after.tree, spec.snapshot.tree)]

    def _spent(self, job: JobRecord, spec: JobSpec) -> str:
        """A failure is still wanted while it has not been reported, or as a verdict that is tolerated."""
        if not job.outcome.reason:
            return ""
        if job.outcome.reason is Reason.CANCELLED:
            return "it was cancelled last time"
        if job.outcome.reason is Reason.LOST:
            return "its end is unknown"
        unreported = not self.store.marked("closed", job) and (job.run == self.run or job.id in self.adopted)
        if unreported or self.is_final(job, job.outcome.reason, spec.tolerated):
            return ""
        return f"it failed last time ({job.outcome.reason})"

    def is_final(self, job: JobRecord, reason: Reason, tolerated: bool) -> bool:
        """Whether a failure that was reported stands, rather than being tried again."""
        return job.id in self.made or (tolerated and reason in VERDICTS and not job.is_outage)

    def _lay(self, job: JobRecord, spec: JobSpec) -> JobRecord | None:
        change = self.workspace.rebase(job.change, spec.snapshot, spec.stage)
        return None if change is None else job._replace(change=change, key=self.store.key_of(job))

    def _why_unlaid(self, job: JobRecord, spec: JobSpec) -> str:
        before, after = job.change.before, job.change.after
        if after.head != before.head != spec.snapshot.head:
            return "HEAD changed, and it commits"
        if not self.workspace.pins.holds(after):
            return "its snapshot is gone from the repository"
        return "its changes no longer apply"
