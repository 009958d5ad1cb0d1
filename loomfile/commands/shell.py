"""`loom shell`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.going_on import go_on
from loomfile.commands.options import at_terminal, command, run_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.requests import RevisionRequest


@command("shell")
@click.argument("stage")
@click.argument("argv", nargs=-1, metavar="[-- COMMAND]")
@click.option("--before", is_flag=True, help="The files that it was given, rather than those it left.")
@run_option
def shell(target: Target, stage: str, argv: tuple[str, ...], before: bool) -> int:
    """Look at a stage's files, in your shell or with COMMAND. Nothing is kept unless you say so."""
    from loomfile.ops.places import find_place
    from loomfile.ops.visits import changed_files, shell_command, visit
    from loomfile.views.console import say

    place = find_place(target, stage, say, before=before)

    def decide(request: RevisionRequest, code: int) -> RevisionRequest | None:
        if not (files := changed_files(place, request)):
            return None
        question = f"You changed {files}. Keep that as the result of {stage}?"
        if at_terminal() and not place.why_not_kept and click.confirm(question, default=False, err=True):
            return request._replace(action="edit")
        stay = "stay in your folder, since stages run in place" if place.state.invocation.in_place else "were dropped"
        say(f"Your changes to {files} {stay}.")
        return None

    request, code = visit(place, "save", shell_command(argv), decide)
    return go_on(target, [request], detach=False, as_json=False) if request else code if argv else 0
