"""`loom edit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.going_on import go_on, going_on_options
from loomfile.commands.options import command
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.requests import RevisionRequest


@command("edit")
@click.argument("stage")
@click.argument("argv", nargs=-1, metavar="[-- COMMAND]")
@going_on_options
def edit(target: Target, stage: str, argv: tuple[str, ...], **given: Any) -> int:
    """Change a stage's result by hand, in your shell or with COMMAND, and go on with the run."""
    from loomfile.ops.places import find_place
    from loomfile.ops.visits import changed_files, shell_command, visit
    from loomfile.views.console import say

    place = find_place(target, stage, say)
    if place.why_not_kept:
        look = place.project.command(f"shell {place.state.items.argument(place.stage.name)}")
        raise UsageError(f"{stage} cannot be edited: {place.why_not_kept}", f"`{look}` lets you look at its files.")

    def decide(request: RevisionRequest, code: int) -> RevisionRequest | None:
        files = changed_files(place, request)
        if argv and code:
            stay = "stay in your folder, and are no edit" if place.state.invocation.in_place else "were dropped"
            say(f"The command exited with code {code}" + (f", so its changes to {files} {stay}." if files else "."))
            return None
        if not files:
            say("Nothing was changed.")
        return request if files else None

    request, code = visit(place, "edit", shell_command(argv), decide)
    return go_on(target, [request], **given) if request else code if argv else 0
