"""diff, apply, check, clean."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.cli.common import at_terminal, command, json_option, run_argument, run_option
from loomfile.cli.watching import read, reading_options
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("diff")
@click.argument("stage", required=False)
@click.option("--stat", is_flag=True, help="Only the files and their counts of lines.")
@click.option("--from-base", is_flag=True, help="All that the run changed, whatever the checkout holds now.")
@reading_options
def diff(target: Target, stage: str | None, stat: bool, from_base: bool, as_json: bool) -> None:
    """Print what `loom apply` would change, or what one stage changed."""
    from loomfile.model.secrets import MASK
    from loomfile.ops.diff import diff as compare
    from loomfile.ops.inspect import relative
    from loomfile.views.console import emit, emit_json, say

    line, state = read(target)
    repo, trees, notes = compare(line, state, stage, from_base=from_base)
    patch = repo.diff_to_show(*trees, *(("--stat",) if stat else ()))
    for note in notes:
        say(f"loom: {note}")
    if MASK.spans(patch):
        say(f"loom: a secret is masked in this patch, so it is not exact; `{line.command('apply')}` is")
    if as_json:
        files = relative(state, list(repo.differences(*trees)))
        emit_json({"run": state.id, "stage": stage, "files": files, "diff": patch.decode(errors="replace")})
    else:
        emit([patch])


@command("apply")
@run_argument
@click.option("--branch", metavar="NAME", help="Commit the changes to this new branch, and leave the checkout alone.")
@click.option(
    "--unfinished",
    is_flag=True,
    help="Take the successful stages' and items' changes from a run that has not succeeded.",
)
@click.option("--force", is_flag=True, help="Apply it even if it takes away work of yours.")
@click.option("--undo", is_flag=True, help="Take the last apply back.")
@reading_options
def apply(target: Target, branch: str | None, unfinished: bool, force: bool, undo: bool, as_json: bool) -> None:
    """Merge the run's result into the checkout, wholly or not at all."""
    from loomfile.ops import apply as applying
    from loomfile.views import closing
    from loomfile.views.console import emit_json, say

    line = target.line_to_read()
    if undo:
        if branch is not None or unfinished or force:
            raise UsageError("--undo takes the last apply back, so it goes with no --branch, --unfinished or --force")
        applied, paths = applying.undo(line, target.run, say)
        if as_json:
            return emit_json({"run": applied.run, "files": paths, "branch": applied.branch or None})
        return closing.undone(applied, paths)
    if line.rehearsal and not target.rehearsal:
        raise UsageError(
            "there is only a rehearsal, whose changes were scripted", "To apply them anyway, add --rehearsal."
        )
    paths = applying.apply(line, target.run, branch=branch, unfinished=unfinished, force=force, say=say)
    if as_json:
        return emit_json({"files": paths, "branch": branch if paths else None})
    return closing.applied(paths, branch, whole=not unfinished)


@command("check")
@json_option
def check(target: Target, as_json: bool) -> int:
    """Exit 0 if the lock file shows this checkout to be a run's result."""
    from loomfile.ops.check import check as compare
    from loomfile.views.console import emit_json, emit_text, say

    if target.project:
        raise UsageError("a line of runs named with -p writes no lock file, so there is nothing to check")
    problem = compare(target)
    if as_json:
        emit_json({"ok": problem is None, "why": problem})
    elif problem:
        say(f"loom: {problem}")
    else:
        emit_text(f"{target.line().lock_file.name} records a successful run, and this checkout is its result")
    return 1 if problem else 0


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
    from loomfile.views.words import count

    def may_lose(runs: list[str]) -> bool:
        held = "changes that were never applied, or work that --force took"
        question = f"Only these runs hold {held}: {', '.join(runs)}\nDrop them too?"
        return yes or (at_terminal() and click.confirm(question, default=False, err=True))

    lines = [line for line in (target.line(), target.line(rehearsal=True)) if line.folder.exists()]
    cleaned = [drop(line, keep=0 if everything else keep, may_lose=may_lose) for line in lines]
    dropped, spared = ([run for one in cleaned for run in one[part]] for part in (0, 1))
    worktrees = remove_worktrees(target.line()) if lines else 0
    if as_json:
        emit_json({"dropped": dropped, "kept_unapplied": spared, "worktrees": worktrees})
        return
    say(f"Dropped {count(len(dropped), 'run')} and {count(worktrees, 'idle worktree')}.")
    if spared:
        say(f"Kept for their unapplied changes: {', '.join(spared)}")
        say(f"See them with `{target.line().command('diff STAGE --run ID')}`; --yes drops them.")


COMMANDS = (diff, apply, check, clean)
