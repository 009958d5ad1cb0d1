"""`loom run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.options import command, running_options
from loomfile.commands.up import start

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("run")
@click.option("--stage", "stages", multiple=True, required=True, metavar="STAGE", help="The stage to run.")
@click.option("--downstream", is_flag=True, help="Carry on with the stages after it.")
@running_options
def run(target: Target, **given: Any) -> int:
    """Run one stage afresh, from its needs' recorded results."""
    return start(target, fresh=True, **given)
