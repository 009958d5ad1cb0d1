"""`loom logs`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, read, reading_options
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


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

    project, state = read(target)
    if follow and as_json:
        raise UsageError("--follow prints text", "For events as JSON, use `loom up --json`.")
    if as_json:
        jobs = jobs_of(project, state, stage)
        emit_json({"run": state.id, "jobs": [job_json(project, job, raw=raw) for job in jobs]})
    elif follow and state.status == "running":
        from loomfile.ops.attach import growing_logs

        follow_logs(project, growing_logs(project, state, stage), stage, raw=raw)
    else:
        print_logs(project, jobs_of(project, state, stage), stage, raw=raw)
