"""`loom dispatch`."""

from __future__ import annotations

import shlex
import sys
from typing import Any

import click

from loomfile.commands.detach import Opened, detached
from loomfile.commands.options import json_option
from loomfile.commands.up import announce_run, make_current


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
@click.option("--from", "relay", metavar="RUN", help="Start from this run's files, setup and conversation.")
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

    def send(opened: Opened | None) -> int:
        from loomfile.ops.dispatch import Task, discard, prepare, preview
        from loomfile.views.console import say

        target = prepare(Task(prompt, **fields), say, **sources)
        try:
            if dry_run:
                return _show_preview(preview(target), as_json)
            return make_current(target, opened, as_json=as_json and wait, wait=True)
        finally:
            discard(target.open_project())

    return send(None) if wait or dry_run else detached(send, announce_run(as_json))


def _show_preview(preview: dict[str, Any], as_json: bool) -> int:
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.text import duration

    if as_json:
        emit_json(preview)
        return 0
    lines = [f"Command: {shlex.join(preview['command'])}", f"Folder:  {preview['cwd']}"]
    lines += [f"Timeout: {duration(preview['timeout'])}", *(f"Verify:  {one}" for one in preview["verify"])]
    lines += ["Files:   with the changes of the earlier run"] * preview["relays_files"]
    emit_text("\n".join([*lines, "", preview["prompt"]]))
    return 0
