"""`loom approve`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option, options, rehearsal_option, run_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


answer_options = options(
    click.argument("stage", required=False),
    click.option("-m", "--message", default="", help="What you have to say. It becomes the gate's text."),
    run_option,
    rehearsal_option,
    json_option,
)


@command("approve")
@click.option("--choice", help="One of the gate's choices.")
@answer_options
def approve(target: Target, stage: str | None, choice: str | None, message: str, as_json: bool) -> None:
    """Say yes to a waiting approval, or answer a stage's question."""
    give_answer(target, stage, True, message, choice, as_json)


def give_answer(
    target: Target, stage: str | None, approved: bool, message: str, choice: str | None, as_json: bool
) -> None:
    from loomfile.ops.approvals import answer, refuse_inside_stage
    from loomfile.views.console import emit_json, say
    from loomfile.views.text import first_line

    refuse_inside_stage()
    project = target.live_project()
    live = project.is_live()
    ask, label, again = answer(project, stage, approved=approved, message=message, choice=choice)
    if as_json:
        emit_json({"stage": ask.stage, "label": label, "approved": approved, "choice": choice, "live": live})
        return
    say(f"{'Approved' if approved else 'Rejected'} {label}: {first_line(ask.question)}")
    if not approved and ask.revise:
        say(f"Your message goes back to {ask.revise}." if message.strip() else "With no -m, nothing is sent back.")
    say("The run goes on." if live else f"Go on with `{project.command(again)}`.")
