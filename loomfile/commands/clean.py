"""`loom clean`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import at_terminal, command, json_option, run_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("clean")
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=1,
    show_default=True,
    help="How many of the newest runs to keep.",
)
@run_option
@click.option("--all", "everything", is_flag=True, help="Keep no run and no recorded result.")
@click.option("-y", "--yes", is_flag=True, help="Drop unapplied work without asking.")
@json_option
def clean(target: Target, keep: int, everything: bool, yes: bool, as_json: bool) -> None:
    """Drop old runs, their snapshots, and idle worktrees."""
    from loomfile.ops.clean import clean as drop
    from loomfile.ops.clean import remove_worktrees
    from loomfile.views.console import emit_json, say
    from loomfile.views.text import count

    def may_lose(runs: list[str]) -> bool:
        held = "changes that were never applied, or work that --force took"
        question = f"Only these runs hold {held}: {', '.join(runs)}\nDrop them too?"
        return yes or (at_terminal() and click.confirm(question, default=False, err=True))

    projects = [
        project for project in (target.open_project(), target.open_project(rehearsal=True)) if project.folder.exists()
    ]
    cleaned = [drop(project, keep=0 if everything else keep, may_lose=may_lose) for project in projects]
    dropped, spared = ([run for one in cleaned for run in one[part]] for part in (0, 1))
    worktrees = remove_worktrees(target.open_project()) if projects else 0
    if as_json:
        emit_json({"dropped": dropped, "kept_unapplied": spared, "worktrees": worktrees})
        return
    say(f"Dropped {count(len(dropped), 'run')} and {count(worktrees, 'idle worktree')}.")
    if spared:
        say(f"Kept for their unapplied changes: {', '.join(spared)}")
        say(f"See them with `{target.open_project().command('diff STAGE --run ID')}`; --yes drops them.")
