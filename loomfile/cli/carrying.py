"""export, import."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.cli.common import command, json_option
from loomfile.cli.watching import read, reading_options

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("export")
@click.argument("archive", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@reading_options
def export(target: Target, archive: Path, as_json: bool) -> None:
    """Write the run to one file, for `loom import` in another clone."""
    from loomfile.ops.export import export as write
    from loomfile.views.console import emit_json, say

    state = write(read(target)[0], target.run, archive)
    size = archive.stat().st_size
    if as_json:
        emit_json({"run": state.id, "status": state.status, "file": str(archive), "bytes": size})
    else:
        say(f"Exported run {state.id} ({state.status}) to {archive}, {size:,} bytes.")


@command("import")
@click.argument("archive", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def import_(target: Target, archive: Path, as_json: bool) -> None:
    """Restore an exported run here, waiting approvals included."""
    from loomfile.ops.importing import import_run
    from loomfile.views import closing
    from loomfile.views.console import emit_json, say

    line, state, notes = import_run(target, archive)
    for note in notes:
        say(f"loom: {note}")
    if as_json:
        emit_json({"run": state.id, "status": state.status, "waiting": list(state.open_asks)})
    else:
        say(f"Imported run {state.id} ({state.status}).")
        closing.next_steps(line, state, applying=False)


COMMANDS = (export, import_)
