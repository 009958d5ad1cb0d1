"""`loom report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options, run_argument

if TYPE_CHECKING:
    from loomfile.ops.target import Target


COMMENT_BYTES = 65_000  # GitHub refuses a longer comment or description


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

    project, state = read(target)
    if html:
        from loomfile.integrations.web.page import write_report

        write_report(project, state.id, html)
        emit_json({"run": state.id, "html": str(html)}) if as_json else say(f"Wrote {html}")
    else:
        from loomfile.views import markdown

        text = markdown.report(project, state, limit=COMMENT_BYTES)
        emit_json({"run": state.id, "markdown": text}) if as_json else emit([text.encode()])
