"""`loom graph`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("graph")
@click.option("--format", "form", type=click.Choice(["text", "mermaid", "dot"]), help="Default: text.")
@json_option
def graph(target: Target, form: str | None, as_json: bool) -> None:
    """Draw the pipeline's stages, and what each waits for."""
    from loomfile.views import graph, outline
    from loomfile.views.console import emit_json, emit_text

    if form and as_json:
        raise UsageError("--json and --format each choose the form", "Give one of them.")
    boxes = outline.of_pipeline(target.load().graph)
    if as_json:
        emit_json(graph.as_json(boxes))
    else:
        emit_text({"text": graph.as_text, "mermaid": graph.as_mermaid, "dot": graph.as_dot}[form or "text"](boxes))
