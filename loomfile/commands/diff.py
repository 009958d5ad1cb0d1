"""`loom diff`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.journal import RunState
    from loomfile.state.project import Project


@command("diff")
@click.argument("stage", required=False)
@click.option("--stat", is_flag=True, help="Only the files and their counts of lines.")
@click.option("--from-base", is_flag=True, help="All that the run changed, whatever the checkout holds now.")
@click.option("--edits", is_flag=True, help="What people have changed by hand in STAGE, in any run.")
@reading_options
def diff(target: Target, stage: str | None, stat: bool, from_base: bool, edits: bool, as_json: bool) -> None:
    """Print what `loom apply` would change, or what one stage changed."""
    from loomfile.model.secrets import MASK
    from loomfile.ops.inspect import relative
    from loomfile.ops.results import diff as compare
    from loomfile.views.console import emit, emit_json, say

    project, state = read(target)
    if edits:
        _print_edits(project, state, stage, stat=stat, as_json=as_json)
        return
    repo, trees, notes = compare(project, state, stage, from_base=from_base)
    patch = repo.diff_to_show(*trees, *(("--stat",) if stat else ()))
    for note in notes:
        say(f"loom: {note}")
    if MASK.spans(patch):
        say(f"loom: a secret is masked in this patch, so it is not exact; `{project.command('apply')}` is")
    if as_json:
        files = relative(state, list(repo.differences(*trees)))
        emit_json({"run": state.id, "stage": stage, "files": files, "diff": patch.decode(errors="replace")})
    else:
        emit([patch])


def _print_edits(project: Project, state: RunState, stage: str | None, *, stat: bool, as_json: bool) -> None:
    from loomfile.ops.inspect import find_stage
    from loomfile.ops.results import edits
    from loomfile.views.console import emit, emit_json, say

    if stage is None:
        raise UsageError("--edits needs a stage")
    with suppress(UsageError):  # it may have left the pipeline since it was edited
        stage = find_stage(state, stage)
    options = ("--stat",) if stat else ()
    patches = [(about, one.repo.diff_to_show(*one.trees, *options)) for about, one in edits(project, state, stage)]
    if as_json:
        emit_json({"edits": [{"about": about, "diff": patch.decode(errors="replace")} for about, patch in patches]})
        return
    for about, patch in patches:
        say(f"loom: {about}")
        emit([patch])
