"""Serving the tools on stdin and stdout."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from inspect import getdoc
from typing import Any

import psutil
import trio
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from loomfile import __version__
from loomfile.integrations.mcp.paging import text_page
from loomfile.integrations.mcp.tools import Tools
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.secrets import MASK, Mask, secrets_in
from loomfile.ops.approvals import refuse_inside_stage
from loomfile.ops.target import Target
from loomfile.process import marks
from loomfile.state import mailbox
from loomfile.views.console import say

Tool = Callable[..., Awaitable[str]]

INSTRUCTIONS = """\
loom runs pipelines of coding agents, shell checks and approvals (loom.yaml) in git worktrees.
`start` and `dispatch` return a run's id at once. Follow it with `status` and its `wait`, then read `show` and `diff`.
To correct an agent's result, `revise` it rather than start again.
When a run is waiting, tell the user its question: they answer with `loom approve` or `loom reject`.
In a git repository the checkout changes only when they run `loom apply`."""
STAGE_VARIABLES = ("LOOM_STAGE", "LOOM_RUN", mailbox.VARIABLE, marks.VARIABLE)


def serve(default: Target, *, allow_approve: bool) -> None:
    _rejoin_stage()
    tools = Tools(default)
    reading: list[Tool] = [tools.validate, tools.plan, tools.list_runs, tools.status]
    reading += [tools.logs, tools.show, tools.diff]
    acting: list[Tool] = [tools.start, tools.dispatch, tools.revise, tools.cancel, tools.ask]
    if allow_approve:
        try:
            refuse_inside_stage()
            acting += [tools.approve, tools.reject]
        except UsageError as error:  # a stage's agent inherits the user's servers, and may need the other tools
            say(f"loom: --allow-approve is left out: {error.message}")

    server = MCPServer("loom", instructions=INSTRUCTIONS, version=__version__, log_level="WARNING")
    for tool in (*reading, *acting):
        hints = ToolAnnotations(read_only_hint=tool in reading)
        server.add_tool(_explained(tool), description=getdoc(tool), annotations=hints, structured_output=False)
    trio.run(server.run_stdio_async)


def _explained(tool: Tool) -> Tool:
    """Wraps a tool so that loom's errors reach the model. The SDK shows the text only of a ToolError."""

    @wraps(tool)
    async def call(**arguments: Any) -> str:
        try:
            return await tool(**arguments)
        except (LoomError, OSError) as error:
            raise ToolError(text_page(str(error))) from None

    return call


def _rejoin_stage() -> None:
    """Takes the stage's variables and secrets from a parent process, if the server runs inside a stage.

    Codex and the SDK's clients start a server with almost no environment, but the agent above it has the stage's.
    """
    if "LOOM_STAGE" in os.environ:
        return
    for parent in psutil.Process().parents():
        with suppress(psutil.Error, OSError):  # another user's, or just ended
            if "LOOM_STAGE" in (env := parent.environ()):
                os.environ.update({name: env[name] for name in STAGE_VARIABLES if name in env})
                MASK.add(Mask(secrets_in(env)).fingerprints)
                return
