"""In place: which of a run's scripts cannot run again on a changed checkout, because later stages have worked on.

Such a script would see that work, and answer another question than it first did: a list would lose the items that
are half done, and an early round's check would judge a later round's files.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence

from loomfile.cache.mentions import named_in
from loomfile.cache.scripts import is_plain, may_find_files
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.state.store import JobStore
from loomfile.workspace.base import Workspace


class LaterWork:
    def __init__(
        self,
        store: JobStore,
        workspace: Workspace,
        used: Container[str],
        open_jobs: Iterable[JobRecord],
        lists: Container[str],
        scripts: Mapping[str, str],
    ) -> None:
        """`used` are the run's jobs so far. `lists` are the stages from which a `for_each` takes its items.

        `scripts` has the text of each stage whose script is no template.
        """
        self._workspace, self._lists, self._scripts = workspace, lists, scripts
        jobs = [job for job in store.jobs.values() if job.id in used]
        jobs += [self._with_work_so_far(job) for job in open_jobs if job.id not in store.jobs]
        self._order = {job.id: number for number, job in enumerate(jobs)}
        self._writers = [job for job in reversed(jobs) if job.change.paths]

    def _with_work_so_far(self, intent: JobRecord) -> JobRecord:
        """Puts all that has changed since an agent started down to it, since its engine died before recording that."""
        workspace, start = self._workspace, intent.change.after
        if intent.kind != "agent" or not (intent.placement.may_edit and workspace.pins.holds(start)):
            return intent
        now = workspace.checkout()
        return intent._replace(change=Change(start, now, tuple(workspace.repo.differences(start.tree, now.tree))))

    def has_built_on(
        self, script: JobRecord, now: Snapshot, reads: tuple[str, ...] | None, edited: Sequence[str]
    ) -> bool:
        """Whether files that the script reads still hold what a later job wrote. The user has changed `edited`."""
        workspace, then = self._workspace, script.change.after
        if script.id not in self._order:
            return False
        later = [job for job in self._writers if self._order[job.id] > self._order[script.id]]
        if not (later := [job for job in later if self._counts(job, script)]):
            return False
        changed = set(workspace.changed(then.tree, now.tree, reads))
        text, root = self._scripts.get(script.node, ""), str(workspace.repo.root)
        if named_in(text, edited, root) and is_plain(text) and not may_find_files(text):
            changed = set(named_in(text, changed, root))  # `cat spec.md` sees nothing else
        return any(self._wrote_since(job, then, [p for p in job.change.paths if p in changed]) for job in later)

    def _counts(self, writer: JobRecord, script: JobRecord) -> bool:
        """Whether the writer's work holds the script back. What a build or a formatter wrote is not to stop a check."""
        return writer.kind in ("agent", "edit") or script.node in self._lists or _in_another_round(writer, script)

    def _wrote_since(self, job: JobRecord, then: Snapshot, paths: Sequence[str]) -> bool:
        # A reply's paths include those of the replies before it, which the script may have seen.
        workspace, after = self._workspace, job.change.after
        if not (paths and workspace.pins.holds(after)):
            return bool(paths)
        return not workspace.repo.differences(then.tree, after.tree).keys().isdisjoint(paths)


def _in_another_round(job: JobRecord, other: JobRecord) -> bool:
    return any(
        other.instance_id.startswith(job.instance_id[: found.start() + 1])
        and not other.instance_id.startswith(job.instance_id[: found.end()])
        for found in re.finditer(r"#\d+\.", job.instance_id)
    )
