"""A run's file changes and artifacts, for `loom diff`, `loom show` and the page."""

from pathlib import Path
from typing import NamedTuple

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.snapshot import Change, some_of
from loomfile.model.status import Status
from loomfile.ops.apply import preview, result_of
from loomfile.ops.inspect import find_stage, is_of_stage, note_on_waiting_revisions
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.workspace.repo import Repo


def trees_to_compare(project: Project, state: RunState, stage: str | None) -> tuple[str, str]:
    if stage is None:
        return state.base.tree, result_of(project, state).tree
    name = find_stage(state, stage)
    record = state.stages[name]
    if record.ask and record.ask.trees:  # what the person is asked about
        return record.ask.trees
    change = record.result.change if record.result.job_ids else _last_change(project, state, name)
    return change.before.tree, change.after.tree


def _last_change(project: Project, state: RunState, name: str) -> Change:
    """Returns the last change of a stage that has no result, such as one that was cancelled."""
    jobs = JobStore(project.results).jobs
    made = [jobs[job_id] for job_id, job in state.jobs.items() if job.stage == name and job_id in jobs]
    return next((job.change for job in reversed(made) if job.kind != "verify"), Change.none(state.base))


def _unfinished_with_changes(project: Project, state: RunState) -> list[str]:
    if state.invocation.in_place:
        return []
    jobs = JobStore(project.results).jobs
    wrote = {intent.stage for job_id, intent in state.jobs.items() if job_id in jobs and jobs[job_id].change.paths}
    return [name for name in state.names() if name in wrote and state.stages[name].status is not Status.SUCCEEDED]


def fetch_artifacts(project: Project, state: RunState, stage: str, folder: Path) -> list[str]:
    change = state.stages[find_stage(state, stage)].result.change
    made = {path: entry for path, entry in change.after.artifacts.items() if path in change.artifacts}
    if not made:
        raise LoomError(f"{stage} made no artifacts")
    if taken := [path for path in made if (folder / path).exists()]:
        raise UsageError(f"{folder / taken[0]} exists already", "Name another folder.")
    Repo.open(project.pipeline.parent).write_artifacts(made, folder.absolute())
    return list(made)


class Diff(NamedTuple):
    repo: Repo
    trees: tuple[str, str]
    notes: list[str]


def edits(project: Project, state: RunState, stage: str) -> list[tuple[str, Diff]]:
    """Returns each edit that a person has made to a stage in any run, with a line on who made it and how it stands."""
    store, found = JobStore(project.results), []
    is_its = is_of_stage(state, store, stage)
    for job in store.jobs.values():
        if job.kind == "edit" and job.revision and (job.node == stage or is_its(job)):
            trees = job.change.before.tree, job.change.after.tree
            stands = (
                ", undone" if store.marked("retired", job) else ", left behind" * bool(store.marked("left behind", job))
            )
            shown = state.items.shown(stage) if is_its(job) else job.stage
            heading = f"{job.revision.by}'s {job.revision.action} of {shown} in run {job.run}{stands}"
            found.append((heading, Diff(Repo.containing(project.pipeline.parent, *trees), trees, [])))
    if not found:
        raise LoomError(f"nobody has edited {state.items.shown(stage)}")
    return found


def diff(project: Project, state: RunState, stage: str | None, *, from_base: bool = False) -> Diff:
    """Returns what `loom apply` would do to the checkout, or what a run or a stage changed."""
    trees = trees_to_compare(project, state, stage)
    repo, notes = Repo.containing(project.pipeline.parent, *trees), list[str]()
    notes += filter(None, [note_on_waiting_revisions(project, state)])
    if stage is not None:
        return Diff(repo, trees, notes)
    if state.status is not Status.SUCCEEDED:
        notes.append(f"the run has not succeeded ({state.status}); these are its changes so far")
        if left_out := _unfinished_with_changes(project, state):
            shown = project.command(f"diff {state.items.argument(left_out[0])}")
            names = some_of([state.items.shown(name) for name in left_out])
            notes.append(f"the unfinished changes of {names} are kept apart; see `{shown}`")
    if from_base or state.invocation.in_place:
        return Diff(repo, trees, notes)
    old, new, refusal, _ = preview(project, state, repo)
    if refusal:
        notes.append(f"`{project.command('apply')}` would refuse these changes, because {refusal}")
    elif old == new and trees[0] != trees[1]:
        notes.append(f"the checkout has all of the run's changes; `{project.command('diff --from-base')}` shows them")
    return Diff(repo, (old, new), notes)
