"""`loom schema`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import json_option

if TYPE_CHECKING:
    pass


@click.command("schema")
@json_option
def schema(as_json: bool) -> None:
    """Print the JSON Schema of pipeline files, for editors."""
    from loomfile.spec.schema import json_schema
    from loomfile.views.console import emit_json

    emit_json(json_schema())
