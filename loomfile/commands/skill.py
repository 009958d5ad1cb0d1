"""`loom skill`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import at_terminal, json_option

if TYPE_CHECKING:
    from pathlib import Path


@click.group("skill")
def skill() -> None:
    """Teach your editor's agent to write and run pipelines."""


@skill.command("install")
@click.option(
    "--for",
    "agents",
    multiple=True,
    type=click.Choice(["claude", "cursor", "codex", "copilot"]),
    help="Only for this agent. Default: all four.",
)
@click.option("--user", is_flag=True, help="For all your projects, rather than this repository.")
@click.option("--force", is_flag=True, help="Replace a copy that has been edited.")
@json_option
def install(agents: tuple[str, ...], user: bool, force: bool, as_json: bool) -> int:
    """Write loom's SKILL.md where the agents look for it. Exits 1 if it kept an edited copy."""
    from loomfile.ops.skill import Outcome, install
    from loomfile.views.console import emit_json, emit_text, say

    def may_replace(path: Path) -> bool:
        return force or (at_terminal() and click.confirm(f"{path} has been edited. Replace it?", err=True))

    outcomes = install(agents, user=user, may_replace=may_replace)
    if as_json:
        emit_json({"files": {str(path): outcome for path, outcome in outcomes.items()}})
    else:
        emit_text("\n".join(f"{outcome:<9} {path}" for path, outcome in outcomes.items()))
    if kept := Outcome.KEPT in outcomes.values():
        say("loom: a copy that has been edited was kept; --force replaces it")
    return int(kept)
