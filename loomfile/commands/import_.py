"""`loom import`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("import")
@click.argument("archive", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def import_(target: Target, archive: Path, as_json: bool) -> None:
    """Restore an exported run here, waiting approvals included."""
    from loomfile.ops.importing import import_run
    from loomfile.views import summary
    from loomfile.views.console import emit_json, say

    project, state, notes = import_run(target, archive)
    for note in notes:
        say(f"loom: {note}")
    if as_json:
        emit_json({"run": state.id, "status": state.status, "waiting": list(state.open_asks)})
    else:
        say(f"Imported run {state.id} ({state.status}).")
        summary.next_steps(project, state, applying=False)
