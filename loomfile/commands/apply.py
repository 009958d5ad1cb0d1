"""`loom apply`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, reading_options, run_argument
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("apply")
@run_argument
@click.option("--branch", metavar="NAME", help="Commit the changes to this new branch, and leave the checkout alone.")
@click.option(
    "--unfinished",
    is_flag=True,
    help="Take the successful stages' and items' changes from a run that has not succeeded.",
)
@click.option("--force", is_flag=True, help="Apply it even if it takes away work of yours.")
@click.option("--undo", is_flag=True, help="Take the last apply back.")
@reading_options
def apply(target: Target, branch: str | None, unfinished: bool, force: bool, undo: bool, as_json: bool) -> None:
    """Merge the run's result into the checkout, wholly or not at all."""
    from loomfile.ops import apply as applying
    from loomfile.views import summary
    from loomfile.views.console import emit_json, say

    project = target.project_to_read()
    if undo:
        if branch is not None or unfinished or force:
            raise UsageError("--undo takes the last apply back, so it goes with no --branch, --unfinished or --force")
        applied, paths = applying.undo(project, target.run, say)
        if as_json:
            return emit_json({"run": applied.run, "files": paths, "branch": applied.branch or None})
        return summary.undone(applied, paths)
    if project.rehearsal and not target.rehearsal:
        raise UsageError(
            "there is only a rehearsal, whose changes were scripted", "To apply them anyway, add --rehearsal."
        )
    paths = applying.apply(project, target.run, branch=branch, unfinished=unfinished, force=force, say=say)
    if as_json:
        return emit_json({"files": paths, "branch": branch if paths else None})
    return summary.applied(paths, branch, whole=not unfinished)
