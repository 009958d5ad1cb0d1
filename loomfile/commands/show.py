"""`loom show`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("show")
@click.argument("stage", required=False)
@click.option(
    "--artifacts",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write its artifacts into this folder.",
)
@reading_options
def show(target: Target, stage: str | None, artifacts: Path | None, as_json: bool) -> None:
    """Print a stage's envelope, or the question that it asks."""
    from loomfile.ops import inspect
    from loomfile.views.console import emit, emit_json, emit_text

    project, state = read(target)
    stage = inspect.find_stage(state, stage) if stage else inspect.last_stage(state)
    record = state.stages[stage]
    if artifacts:
        from loomfile.ops.results import fetch_artifacts

        written = [str(artifacts / path) for path in fetch_artifacts(project, state, stage, artifacts)]
        emit_json({"artifacts": written}) if as_json else emit_text("\n".join(written))
    elif as_json:
        emit_json(inspect.show(project, state, stage))
    elif ask := state.open_asks.get(stage):
        from loomfile.views.approvals import describe, how_to_answer

        emit_text(f"{describe(project, ask, state.items)}\n{how_to_answer(project, ask, state.items)}")
    elif record.has_result:
        from loomfile.state.envelope import envelope

        emit(envelope(record.result, project.blobs, state.invocation.prefix, state.items.as_json(stage)))
    else:
        emit_text(f"{state.items.shown(stage)} is {record.status}, and has no envelope")
