"""`loom diff`: what `loom apply` would do to the checkout, or what a run or a stage changed."""

from typing import NamedTuple

from loomfile.model.status import Status
from loomfile.ops.apply import preview
from loomfile.ops.results import trees_to_compare
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.workspace.repo import Repo


class Diff(NamedTuple):
    repo: Repo
    trees: tuple[str, str]
    notes: list[str]


def diff(project: Project, state: RunState, stage: str | None, *, from_base: bool = False) -> Diff:
    trees = trees_to_compare(project, state, stage)
    repo, notes = Repo.holding(project.pipeline.parent, *trees), list[str]()
    if stage is not None:
        return Diff(repo, trees, notes)
    if state.status is not Status.SUCCEEDED:
        notes.append(f"the run has not succeeded ({state.status}); these are its changes so far")
    if from_base or state.invocation.in_place:
        return Diff(repo, trees, notes)
    old, new, refusal, _ = preview(project, state, repo)
    if refusal:
        notes.append(f"`{project.command('apply')}` would refuse these changes, because {refusal}")
    elif old == new and trees[0] != trees[1]:
        notes.append(f"the checkout has all of the run's changes; `{project.command('diff --from-base')}` shows them")
    return Diff(repo, (old, new), notes)
