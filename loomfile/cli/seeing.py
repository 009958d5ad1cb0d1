"""graph, report, ui."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.cli.common import command, json_option, run_argument
from loomfile.cli.watching import read, reading_options
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target

COMMENT_BYTES = 65_000  # GitHub refuses a longer comment or description


@command("graph")
@click.option("--format", "form", type=click.Choice(["text", "mermaid", "dot"]), help="Default: text.")
@json_option
def graph(target: Target, form: str | None, as_json: bool) -> None:
    """Draw the pipeline's stages, and what each waits for."""
    from loomfile.views import graph, lanes, outline
    from loomfile.views.console import emit_json, emit_text

    if form and as_json:
        raise UsageError("--json and --format each choose the form", "Give one of them.")
    boxes = outline.of_pipeline(target.load().graph)
    if as_json:
        emit_json(graph.as_json(boxes))
    else:
        emit_text({"text": lanes.as_text, "mermaid": graph.as_mermaid, "dot": graph.as_dot}[form or "text"](boxes))


@command("report")
@run_argument
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page to this file instead.",
)
@reading_options
def report(target: Target, html: Path | None, as_json: bool) -> None:
    """Write a run up: Markdown for a pull request, or a web page."""
    from loomfile.views.console import emit, emit_json, say

    line, state = read(target)
    if html:
        from loomfile.web.page import write_report

        write_report(line, state.id, html)
        emit_json({"run": state.id, "html": str(html)}) if as_json else say(f"Wrote {html}")
    else:
        from loomfile.views import markdown

        text = markdown.report(line, state, limit=COMMENT_BYTES)
        emit_json({"run": state.id, "markdown": text}) if as_json else emit([text.encode()])


@command("ui")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@json_option
def ui(target: Target, port: int, as_json: bool) -> None:
    """Watch, approve and cancel your runs in a browser."""
    from loomfile.views.console import emit_json, emit_text, say
    from loomfile.web.server import serve

    def announce(url: str) -> None:
        emit_json({"url": url}, indent=None) if as_json else emit_text(url)
        say("Whoever has this address can answer your approvals. Ctrl-C closes the page; runs go on.")

    serve(target, port, announce)


COMMANDS = (report, ui)
