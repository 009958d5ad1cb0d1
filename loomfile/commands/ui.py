"""`loom ui`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("ui")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@json_option
def ui(target: Target, port: int, as_json: bool) -> None:
    """Watch, approve and cancel your runs in a browser."""
    from loomfile.integrations.web.server import serve
    from loomfile.views.console import emit_json, emit_text, say

    def announce(url: str) -> None:
        emit_json({"url": url}, indent=None) if as_json else emit_text(url)
        say("Whoever has this address can answer your approvals. Ctrl-C closes the page; runs go on.")

    serve(target, port, announce)
