"""A run's file changes and artifacts, as they were recorded."""

from pathlib import Path

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.files import Change, Files
from loomfile.ops.inspect import find_stage
from loomfile.state.journal import RunState
from loomfile.state.line import Line
from loomfile.state.store import Store
from loomfile.workspace.repo import Repo


def trees_to_compare(line: Line, state: RunState, stage: str | None) -> tuple[str, str]:
    if stage is None:
        return state.base.tree, result_of(line, state).tree
    name = find_stage(state, stage)
    record = state.stages[name]
    if "ask" in record and "files" in record:  # what the person is asked about
        return record["base"], record["files"]["tree"]
    change = Change.from_json(record["change"]) if record.get("works") else _last_change(line, state, name)
    return change.before.tree, change.after.tree


def _last_change(line: Line, state: RunState, name: str) -> Change:
    """Of a stage that has no result, such as one that was cancelled."""
    works = Store(line.results).works
    made = [works[work] for work, job in state.jobs.items() if job["stage"] == name and work in works]
    return next((work.change for work in reversed(made) if work.kind != "verify"), Change.none(state.base))


def result_of(line: Line, state: RunState) -> Files:
    if result := state.result:
        return result
    why = state.ending.get("error") or f"it is {state.status}"
    raise LoomError(
        f"run {state.id} has no result: {why}", f"`{line.command('diff STAGE')}` shows one stage's changes."
    )


def fetch_artifacts(line: Line, state: RunState, stage: str, folder: Path) -> list[str]:
    record = state.stages[find_stage(state, stage)]
    change = Change.from_json(record["change"]) if "change" in record else Change.none(state.base)
    made = {path: entry for path, entry in change.after.artifacts.items() if path in change.artifacts}
    if not made:
        raise LoomError(f"{stage} made no artifacts")
    if taken := [path for path in made if (folder / path).exists()]:
        raise UsageError(f"{folder / taken[0]} exists already", "Name another folder.")
    Repo.open(line.pipeline.parent).write_artifacts(made, folder.absolute())
    return list(made)
