"""Options that several commands share, and finding the pipeline or run that they name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from functools import reduce, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from loomfile.model.durations import DURATION_HINT, to_seconds

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.journal import RunState
    from loomfile.state.project import Project
    from loomfile.views.progress import Progress

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
Callback = Callable[..., Any]


def options(*decorators: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    return lambda callback: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), callback)


target_options = options(
    click.option(
        "-f",
        "--file",
        "files",
        multiple=True,
        metavar="FILE",
        help="The pipeline file. Further ones are merged over it.",
    ),
    click.option("-p", "--project", metavar="NAME", help="A separate line of runs."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_option = click.option(
    "--run", "run", metavar="ID", help="A run, from any folder, by its id or the start or end of it."
)
run_argument = click.argument("run_id", required=False, metavar="[RUN]")
plain_option = click.option("--plain", is_flag=True, help="Prefixed lines with all output, in place of the live view.")
rehearsal_option = click.option("--rehearsal", is_flag=True, help="The rehearsals, rather than the real runs.")


def duration(written: str) -> float:
    if not (seconds := to_seconds(written)):
        raise ValueError(DURATION_HINT)
    return seconds


def remember_target(files: tuple[str, ...], project: str | None) -> None:
    click.get_current_context().obj = (files, project)


def command(name: str) -> Callable[[Callback], click.Command]:
    """Makes a command whose callback gets a Target first. `-f` and `-p` work before the command or after it."""

    def decorate(callback: Callback) -> click.Command:
        @wraps(callback)
        def with_target(files: tuple[str, ...], project: str | None, rehearsal: bool = False, **rest: Any) -> Any:
            from loomfile.ops.target import Target

            earlier_files, earlier_project = click.get_current_context().obj
            project = earlier_project if project is None else project
            run = rest.pop("run_id", None) or rest.get("run")
            if not run and RUN_ID.fullmatch(rest.get("stage") or ""):  # `loom logs ID`
                run, rest["stage"] = rest["stage"], None
            rest.pop("run", None)
            target: Target = Target(earlier_files + files, project, rehearsal, run)
            return callback(target, **rest)

        return click.command(name)(target_options(with_target))

    return decorate


def progress_view(*, plain: bool) -> Progress:
    """Returns the live table at a capable terminal, and plain lines anywhere else."""
    from loomfile.views.progress import Progress
    from loomfile.views.text import in_ci_log

    if plain or not sys.stderr.isatty() or os.environ.get("TERM", "dumb") in ("dumb", "unknown") or in_ci_log():
        return Progress()
    from loomfile.views.live import LiveView

    return LiveView()


def at_terminal() -> bool:
    """Whether a person can be asked. A background job of a shell would be stopped for reading the terminal."""
    try:
        return os.isatty(0) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and os.isatty(2)


var_option = click.option(
    "--var", "variables", multiple=True, metavar="NAME=VALUE", help="Set a var; NAME=@FILE reads it."
)


reuse_options = options(
    click.option("--force", is_flag=True, help="Start a new run that reuses nothing."),
    click.option("--restart", is_flag=True, help="Start a new run, even if the last is unfinished."),
)


keep_option = click.option("--keep", is_flag=True, help="Keep agents' replies though files changed. Checks still run.")


replace_option = click.option(
    "--replace", is_flag=True, help="Start from before the applied result, so that the new one replaces it."
)


running_options = options(
    var_option,
    keep_option,
    replace_option,
    click.option("-j", "--jobs", type=click.IntRange(1), default=8, show_default=True, help="Most stages at once."),
    click.option("-d", "--detach", is_flag=True, help="Print the run's id and return; the run goes on by itself."),
    click.option("--fail-fast", is_flag=True, help="Stop the other branches when a stage fails."),
    click.option("--wait", is_flag=True, help="Wait for approvals from another process rather than exit 3."),
    click.option("--approve", multiple=True, metavar="STAGE[=CHOICE]", help="Answer one asking in advance."),
    click.option("--apply", is_flag=True, help="Apply the result to the checkout on success."),
    click.option(
        "--rehearse",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Take agents' replies from this file.",
    ),
    plain_option,
    click.option("--json", "as_json", is_flag=True, help="Print one JSON event a line."),
)


reading_options = options(run_option, rehearsal_option, json_option)


def read(target: Target) -> tuple[Project, RunState]:
    from loomfile.state.journal import find_run
    from loomfile.views.console import say

    project = target.project_to_read()
    state = find_run(project, target.run)
    if project.rehearsal:
        say("loom: this is a rehearsal; its agents' replies were scripted")
    elif not target.run and (target.open_project(rehearsal=True).current() or "") > state.id:
        say("loom: this is the last real run; add --rehearsal for the rehearsal since")
    return project, state
