"""`loom attach`."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from loomfile.commands.options import (
    at_terminal,
    command,
    plain_option,
    progress_view,
    read,
    rehearsal_option,
    run_argument,
    run_option,
)

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("attach")
@run_argument
@run_option
@rehearsal_option
@plain_option
def attach(target: Target, plain: bool) -> int:
    """Replay a run and follow it. Ctrl-C only detaches."""
    from loomfile.ops.attach import follow
    from loomfile.ops.inspect import EXIT_CODES
    from loomfile.views import summary
    from loomfile.views.approvals import TerminalAsker
    from loomfile.views.console import say

    project, state = read(target)
    progress = progress_view(plain=plain)
    asks = at_terminal() and "LOOM_STAGE" not in os.environ
    try:
        with contextlib.closing(progress):
            state = follow(
                project,
                target.run and state.id,
                progress,
                TerminalAsker(project, progress).offer_open_asks if asks else None,
            )
    except KeyboardInterrupt:
        say(f"Detached; the run goes on. `loom down {state.id}` stops it.")
        raise
    progress.summary(project, state)
    summary.next_steps(project, state, applying=False)
    if not (code := EXIT_CODES.get(state.status, 0)):
        summary.handoffs(project, state, state.finals)
    return code
