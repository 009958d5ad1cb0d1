"""`loom ask`."""

from __future__ import annotations

import sys

import click

from loomfile.commands.options import duration, json_option


@click.command("ask")
@click.argument("question")
@click.option("--choice", "choices", multiple=True, help="An answer to choose from.")
@click.option("--timeout", "seconds", type=duration, default="1h", show_default=True, help="How long to wait.")
@json_option
def ask(question: str, choices: tuple[str, ...], seconds: float, as_json: bool) -> int:
    """From inside a stage: ask a person, and print the answer.

    Exits 1 if they say no, or nobody answers in time.
    """
    from loomfile.ops.approvals import ask as put_question
    from loomfile.views.console import emit_json, say

    answer = put_question(question, choices, seconds)
    assert answer
    if as_json:
        emit_json({"approved": answer.approved, "choice": answer.choice, "message": answer.message, "by": answer.by})
    elif answer.approved:  # data for the stage, so exact rather than masked
        sys.stdout.buffer.write(f"{answer.choice or answer.message or 'yes'}\n".encode(errors="surrogateescape"))
        if answer.choice and answer.message:
            say(f"{answer.by} added: {answer.message}")
    else:
        say(f"{answer.by} said no{': ' + answer.message if answer.message else ''}")
    return 0 if answer.approved else 1
