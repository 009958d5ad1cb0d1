"""`loom status`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomfile.commands.options import command, read, reading_options, run_argument

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("status")
@run_argument
@reading_options
def status(target: Target, as_json: bool) -> None:
    """Show how the last run and each of its stages stand."""
    from loomfile.ops import inspect
    from loomfile.views.console import emit_json, emit_text, say

    project, state = read(target)
    if note := inspect.note_on_waiting_revisions(project, state):
        say(f"loom: {note}")
    if as_json:
        emit_json(inspect.status(project, state))
    else:
        from loomfile.views.tables import status_text

        emit_text(status_text(project, inspect.status(project, state), state.items))
