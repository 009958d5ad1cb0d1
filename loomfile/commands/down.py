"""`loom down`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomfile.commands.options import command, rehearsal_option, run_argument, run_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("down")
@run_argument
@run_option
@rehearsal_option
def down(target: Target) -> None:
    """Stop the run and all its processes. Finished work is kept."""
    from loomfile.ops.down import down as stop
    from loomfile.views.console import say

    project = target.live_project()
    state = stop(project, lambda message: say(f"loom: {message}"))
    say(f"Run {state.id} is cancelled; `{project.command('up')}` continues it." if state else "Nothing is running.")
