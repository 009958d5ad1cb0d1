"""`loom ps`."""

from __future__ import annotations

import click

from loomfile.commands.options import json_option


@click.command("ps")
@click.option("-a", "--all", "ended_too", is_flag=True, help="Ended runs too.")
@json_option
def ps(ended_too: bool, as_json: bool) -> None:
    """List your running and waiting runs, in every repository."""
    from loomfile.ops.ps import list_runs
    from loomfile.views.console import emit_json, emit_text, say
    from loomfile.views.tables import runs_text

    runs, problems = list_runs(ended_too=ended_too)
    for problem in problems:
        say(f"loom: {problem}")
    if as_json:
        emit_json({"runs": runs})
    else:
        emit_text(runs_text(runs) if runs else "No runs." if ended_too else "Nothing is running or waiting.")
