"""What the commands that revise a stage share: the options of the run that follows, and starting it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.options import options, plain_option, run_option
from loomfile.commands.up import start

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.requests import RevisionRequest

going_on_options = options(
    run_option,
    click.option("-j", "--jobs", type=click.IntRange(1), default=8, show_default=True, help="Most stages at once."),
    click.option("-d", "--detach", is_flag=True, help="Print the run's id and return; the run goes on by itself."),
    click.option("--wait", is_flag=True, help="Wait for approvals from another process rather than exit 3."),
    click.option("--approve", multiple=True, metavar="STAGE[=CHOICE]", help="Answer one asking in advance."),
    click.option("--apply", is_flag=True, help="Apply the result to the checkout on success."),
    plain_option,
    click.option("--json", "as_json", is_flag=True, help="Print one JSON event a line."),
)


def go_on(target: Target, requests: Sequence[RevisionRequest], **given: Any) -> int:
    """Has a live engine carry the requests out, or else goes on with the run as `loom up` does."""
    from loomfile.ops.revise import hand_to_live_engine
    from loomfile.views.console import emit_json, say

    project = target.live_project()
    if not hand_to_live_engine(project, requests):
        return start(target, **given)
    unused = [f"--{name}" for name in ("apply", "approve") if given.get(name)]
    without = f", without {' and '.join(unused)}" if unused else ""
    say(f"The run is live, and takes this up{without}. Watch it with `{project.command('attach')}`.")
    if given.get("as_json"):
        emit_json({"run": requests[0].run, "live": True}, indent=None)
    elif given.get("detach"):
        click.echo(requests[0].run)
    return 0
