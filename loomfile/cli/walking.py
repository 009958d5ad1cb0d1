"""dispatch, ps, ask."""

from __future__ import annotations

import shlex
import sys
from typing import Any

import click

from loomfile.cli.common import duration, json_option
from loomfile.cli.detach import Opened, detached
from loomfile.cli.running import announce_run, make_current


@click.command("dispatch")
@click.argument("prompt", required=False)
@click.option("--cli", help="The agent CLI. Default: `cli` in your config file.")
@click.option("--model", help="The model. Default: the CLI's under `models` in your config file.")
@click.option("--permissions", type=click.Choice(["read-only", "edit", "full"]), help="Default: edit.")
@click.option("--flag", "flags", multiple=True, metavar="NAME[=VALUE]", help="A flag for the CLI: max_turns=10.")
@click.option("--cwd", metavar="DIR", help="The folder to work on. Default: this one.")
@click.option("--verify", multiple=True, metavar="COMMAND", help="A shell command that must pass after each reply.")
@click.option("--setup", multiple=True, metavar="COMMAND", help="Prepares the worktree, such as `npm ci`.")
@click.option("--timeout", metavar="DURATION", help="Such as 20m. Default: 1h.")
@click.option("--from", "relay", metavar="RUN", help="Start from this run's handoff and file changes.")
@click.option("--replay", metavar="RUN", help="Send that dispatched task again; other options replace its own.")
@click.option("--wait", is_flag=True, help="Stay until it ends, and print the reply.")
@click.option("--dry-run", is_flag=True, help="Show what would be sent, and send nothing.")
@json_option
def dispatch(prompt: str | None, wait: bool, dry_run: bool, as_json: bool, **given: Any) -> int:
    """Hand one task to an agent, with no file. PROMPT may be - for stdin."""
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode(errors="surrogateescape")
    sources = {name: given.pop(name) for name in ("relay", "replay")}
    fields: dict[str, Any] = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}

    def work(opened: Opened | None) -> int:
        from loomfile.ops.dispatch import Task, discard, prepare, preview
        from loomfile.views.console import say

        target = prepare(Task(prompt, **fields), say, **sources)
        try:
            if dry_run:
                return _show_preview(preview(target), as_json)
            return make_current(target, opened, as_json=as_json and wait, wait=True)
        finally:
            discard(target.line())

    return work(None) if wait or dry_run else detached(work, announce_run(as_json))


def _show_preview(preview: dict[str, Any], as_json: bool) -> int:
    from loomfile.views import words
    from loomfile.views.console import emit_json, emit_text

    if as_json:
        emit_json(preview)
        return 0
    lines = [f"Command: {shlex.join(preview['command'])}", f"Folder:  {preview['cwd']}"]
    lines += [f"Timeout: {words.duration(preview['timeout'])}", *(f"Verify:  {one}" for one in preview["verify"])]
    lines += ["Files:   with the changes of the earlier run"] * preview["relays_files"]
    emit_text("\n".join([*lines, "", preview["prompt"]]))
    return 0


@click.command("ps")
@click.option("-a", "--all", "ended_too", is_flag=True, help="Ended runs too.")
@json_option
def ps(ended_too: bool, as_json: bool) -> None:
    """List your running and waiting runs, in every repository."""
    from loomfile.ops.ps import list_runs
    from loomfile.views.console import emit_json, emit_text, say
    from loomfile.views.tables import runs_text

    runs, problems = list_runs(ended_too=ended_too)
    for problem in problems:
        say(f"loom: {problem}")
    if as_json:
        emit_json({"runs": runs})
    else:
        emit_text(runs_text(runs) if runs else "No runs." if ended_too else "Nothing is running or waiting.")


@click.command("ask")
@click.argument("question")
@click.option("--choice", "choices", multiple=True, help="An answer to choose from.")
@click.option("--timeout", "seconds", type=duration, default="1h", show_default=True, help="How long to wait.")
@json_option
def ask(question: str, choices: tuple[str, ...], seconds: float, as_json: bool) -> int:
    """From inside a stage: ask a person, and print the answer.

    Exits 1 if they say no, or nobody answers in time.
    """
    from loomfile.ops.ask import ask as put_question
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
