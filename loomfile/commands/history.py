"""`loom history`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option, rehearsal_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("history")
@click.option("-n", "--last", "most", type=click.IntRange(1), default=20, show_default=True, help="How many runs.")
@rehearsal_option
@json_option
def history(target: Target, most: int, as_json: bool) -> None:
    """List past runs, and each stage's median time and usage."""
    from loomfile.ops import inspect
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.tables import history_text

    project = target.project_to_read()
    past = inspect.history(project, most)
    if as_json:
        emit_json({**past, "rehearsal": project.rehearsal})
    else:
        emit_text(
            ("Rehearsals\n\n" if project.rehearsal else "") + history_text(past) if past["runs"] else "No runs yet."
        )
