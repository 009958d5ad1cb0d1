"""`loom diff`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options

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
    from loomfile.ops.inspect import relative
    from loomfile.ops.results import diff as compare
    from loomfile.views.console import emit, emit_json, say

    project, state = read(target)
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
