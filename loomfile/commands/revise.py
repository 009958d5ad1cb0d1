"""`loom revise`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.going_on import go_on, going_on_options
from loomfile.commands.options import command
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("revise")
@click.argument("stage")
@click.option("-m", "--message", default="", help="What the agent is to change.")
@click.option("--failed", is_flag=True, help="Tell every agent inside STAGE that has failed.")
@click.option("--model", help="The model for this turn.")
@click.option("--cli", help="The agent CLI for this turn.")
@click.option("--undo", is_flag=True, help="Drop the stage's last revision, edit or chat.")
@going_on_options
def revise(
    target: Target, stage: str, message: str, failed: bool, model: str | None, cli: str | None, undo: bool, **given: Any
) -> int:
    """Give an agent one more turn on its own files, and go on with the run."""
    from loomfile.ops import revise as revising

    if not undo:
        return go_on(target, revising.revise(target, stage, message, failed=failed, cli=cli, model=model), **given)
    if message or failed or model or cli:
        raise UsageError("--undo drops the last revision, so it goes with no -m, --failed, --model or --cli")
    return go_on(target, revising.undo(target, stage), **given)
