"""`loom chat`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.going_on import go_on, going_on_options
from loomfile.commands.options import command
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("chat")
@click.argument("stage")
@going_on_options
def chat(target: Target, stage: str, **given: Any) -> int:
    """Talk to a stage's agent in its own interface, and go on with the run."""
    from loomfile.ops import chat as chatting
    from loomfile.ops.places import find_place
    from loomfile.views.console import say

    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError("`loom chat` needs a terminal", "Without one, use `loom revise STAGE -m TEXT`.")
    request, code = chatting.chat(find_place(target, stage, say))
    if code:
        say(f"The agent's CLI exited with code {code}.")
    if request is None:
        say("The agent said nothing new, and nothing was changed.")
        return 1 if code else 0
    return go_on(target, [request], **given)
