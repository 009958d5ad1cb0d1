"""`loom export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options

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
