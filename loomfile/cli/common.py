"""Options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import reduce, wraps
from typing import TYPE_CHECKING, Any

import click

from loomfile.model.durations import DURATION_HINT, to_seconds

if TYPE_CHECKING:
    from loomfile.ops.target import Target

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
    """The callback gets a Target first; `-f` and `-p` work before the command or after it."""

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


def at_terminal() -> bool:
    """A job in the background of a shell would be stopped for reading it."""
    import os

    try:
        return os.isatty(0) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and os.isatty(2)
