"""status, attach, logs, show, history."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.cli.common import (
    at_terminal,
    command,
    json_option,
    options,
    plain_option,
    rehearsal_option,
    run_argument,
    run_option,
)
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.journal import RunState
    from loomfile.state.line import Line

reading_options = options(run_option, rehearsal_option, json_option)


def read(target: Target) -> tuple[Line, RunState]:
    from loomfile.state.journal import find_run
    from loomfile.views.console import say

    line = target.line_to_read()
    state = find_run(line, target.run)
    if line.rehearsal:
        say("loom: this is a rehearsal; its agents' replies were scripted")
    elif not target.run and (target.line(rehearsal=True).current() or "") > state.id:
        say("loom: this is the last real run; add --rehearsal for the rehearsal since")
    return line, state


@command("status")
@run_argument
@reading_options
def status(target: Target, as_json: bool) -> None:
    """Show how the last run and each of its stages stand."""
    from loomfile.ops import inspect
    from loomfile.views.console import emit_json, emit_text

    line, state = read(target)
    if as_json:
        emit_json(inspect.status(line, state))
    else:
        from loomfile.views.tables import status_text

        emit_text(status_text(line, inspect.status(line, state)))


@command("attach")
@run_argument
@run_option
@rehearsal_option
@plain_option
def attach(target: Target, plain: bool) -> int:
    """Replay a run and follow it. Ctrl-C only detaches."""
    from loomfile.ops.attach import follow
    from loomfile.ops.inspect import EXIT_CODES
    from loomfile.views import closing
    from loomfile.views.asking import TerminalAsker
    from loomfile.views.console import say
    from loomfile.views.watching import watcher

    line, state = read(target)
    progress = watcher(plain=plain)
    asks = at_terminal() and "LOOM_STAGE" not in os.environ
    try:
        with contextlib.closing(progress):
            state = follow(
                line, target.run and state.id, progress, TerminalAsker(line, progress).offer_open_asks if asks else None
            )
    except KeyboardInterrupt:
        say(f"Detached; the run goes on. `loom down {state.id}` stops it.")
        raise
    progress.summary(line, state)
    closing.next_steps(line, state, applying=False)
    if not (code := EXIT_CODES.get(state.status, 0)):
        closing.handoffs(line, state, state.ending.get("finals", ()))
    return code


@command("logs")
@click.argument("stage", required=False)
@click.option("--follow", "-F", is_flag=True, help="Go on until the stage or the run ends. Ctrl-C only detaches.")
@click.option("--raw", is_flag=True, help="An agent's event stream as the CLI wrote it.")
@reading_options
def logs(target: Target, stage: str | None, follow: bool, raw: bool, as_json: bool) -> None:
    """Print what a stage's processes printed, or all stages'."""
    from loomfile.ops.inspect import jobs_of
    from loomfile.views.console import emit_json
    from loomfile.views.logs import as_json as job_json
    from loomfile.views.logs import follow_logs, print_logs

    line, state = read(target)
    if follow and as_json:
        raise UsageError("--follow prints text", "For events as JSON, use `loom up --json`.")
    if as_json:
        jobs = jobs_of(line, state, stage)
        emit_json({"run": state.id, "jobs": [job_json(line, name, work, job, raw=raw) for name, work, job in jobs]})
    elif follow and state.status == "running":
        from loomfile.ops.attach import growing_logs

        follow_logs(line, growing_logs(line, state, stage), stage, raw=raw)
    else:
        print_logs(line, jobs_of(line, state, stage), stage, raw=raw)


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

    line, state = read(target)
    stage = inspect.find_stage(state, stage) if stage else inspect.last_stage(state)
    record = state.stages[stage]
    if artifacts:
        from loomfile.ops.results import fetch_artifacts

        written = [str(artifacts / path) for path in fetch_artifacts(line, state, stage, artifacts)]
        emit_json({"artifacts": written}) if as_json else emit_text("\n".join(written))
    elif as_json:
        emit_json(inspect.show(line, state, stage))
    elif stage in state.open_asks:
        from loomfile.views.asking import describe, how_to_answer

        emit_text(f"{describe(line, record)}\n{how_to_answer(line, record)}")
    elif "id" in record:
        from loomfile.state.envelope import envelope

        emit(envelope(record, line.blobs, state.sitting["prefix"]))
    else:
        emit_text(f"{stage} is {record['status']}, and has no envelope")


@command("history")
@click.option("-n", "--last", "most", type=click.IntRange(1), default=20, show_default=True, help="How many runs.")
@rehearsal_option
@json_option
def history(target: Target, most: int, as_json: bool) -> None:
    """List past runs, and each stage's median time and usage."""
    from loomfile.ops import inspect
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.tables import history_text

    line = target.line_to_read()
    past = inspect.history(line, most)
    if as_json:
        emit_json({**past, "rehearsal": line.rehearsal})
    else:
        emit_text(("Rehearsals\n\n" if line.rehearsal else "") + history_text(past) if past["runs"] else "No runs yet.")


COMMANDS = (status, attach, logs, show, history)
