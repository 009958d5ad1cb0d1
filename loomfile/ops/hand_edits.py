"""Tells the user's edits from the stages', in place, when an engine died before it could record the files."""

import os
from pathlib import Path

from loomfile.model.snapshot import Snapshot
from loomfile.process import status_file
from loomfile.process.jobs import probe
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.workspace.base import Workspace


def left_by_dead_run(project: Project, workspace: Workspace, run: RunState, now: Snapshot) -> Snapshot:
    """Returns today's files less the edits made since the run's last process ended.

    While one still runs, or if its end is unknown, every change may be its doing.
    """
    repo, quiet_since = workspace.repo, run.updated
    for folder in map(project.job, run.open_jobs):
        if (end := probe(folder)) is None or end.cause == "lost":
            return now
        if end.cause != "unstarted":
            quiet_since = max(quiet_since, (folder / status_file.NAME).stat().st_mtime)
    seen = _last_seen(run)
    if not workspace.pins.holds(seen):
        return now
    earlier = repo.differences(now.tree, seen.tree)
    edits = {path: entry.split() for path, entry in earlier.items() if _modified(repo.root / path) > quiet_since}
    if not edits:
        return now
    tree = repo.edit_tree(now.tree, edits)
    return Snapshot(tree, repo.commit(tree, "checkout"))


def _last_seen(run: RunState) -> Snapshot:
    """Returns the files as the run's last job left them or, if that is still open, found them."""
    last = next(reversed(run.jobs.values()), None)
    if last is None:
        return run.origin
    results = (stage.result for stage in run.stages.values() if last.id in stage.job_ids and stage.result.change.paths)
    return next((result.change.after for result in results), last.change.after)


def _modified(path: Path) -> float:
    """Returns when the file was last written or, for one that is gone, when its folder was."""
    return next(one for one in (path, *path.parents) if os.path.lexists(one)).lstat().st_mtime
