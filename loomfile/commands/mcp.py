"""`loom mcp`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command
from loomfile.model.errors import MissingExtra

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("mcp")
@click.option("--allow-approve", is_flag=True, help="Add tools that approve and reject in your name.")
def mcp(target: Target, allow_approve: bool) -> None:
    """Serve loom's commands to an agent, as MCP tools on stdio."""
    try:
        from loomfile.integrations.mcp.server import serve
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "mcp":
            raise
        raise MissingExtra("mcp") from None
    serve(target, allow_approve=allow_approve)
