"""plan, up, run, down."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from loomfile.cli.detach import Opened, detached

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.log import Record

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


@command("plan")
@click.argument("stages", nargs=-1)
@var_option
@reuse_options
@keep_option
@replace_option
@json_option
def plan(target: Target, variables: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Say what `loom up` would run and reuse, and why."""
    from loomfile.ops.opening import Options
    from loomfile.ops.plan import plan as forecast
    from loomfile.spec.variables import parse_vars
    from loomfile.views.console import emit_json, emit_text, say
    from loomfile.views.tables import plan_text

    forecasts, notes = forecast(target, Options(variables=parse_vars(variables), **given))
    stages = {name: one._asdict() for name, one in forecasts.items()}
    for note in notes:
        say(f"loom: {note}")
    if as_json:
        emit_json({"stages": stages})
    else:
        emit_text(plan_text(stages))


@command("up")
@click.argument("stages", nargs=-1)
@run_option
@reuse_options
@running_options
def up(target: Target, **given: Any) -> int:
    """Make every stage current, or only STAGES and what they need."""
    return _up(target, **given)


@command("run")
@click.option("--stage", "stages", multiple=True, required=True, metavar="STAGE", help="The stage to run.")
@click.option("--downstream", is_flag=True, help="Carry on with the stages after it.")
@running_options
def run(target: Target, **given: Any) -> int:
    """Run one stage afresh, from its needs' recorded results."""
    return _up(target, fresh=True, **given)


def _up(target: Target, detach: bool, as_json: bool, **given: Any) -> int:
    if not detach:
        return make_current(target, None, as_json=as_json, **given)
    given["wait"] = True
    return detached(lambda opened: make_current(target, opened, as_json=False, **given), announce_run(as_json))


def announce_run(as_json: bool) -> Callable[[str], None]:
    def announce(run: str) -> None:
        click.echo(f"It goes on by itself. Watch it with `loom attach {run}`.", err=True)
        click.echo(f'{{"run": "{run}"}}' if as_json else run)

    return announce


def make_current(
    target: Target,
    opened: Opened | None,
    *,
    as_json: bool,
    variables: tuple[str, ...] = (),
    plain: bool = False,
    **given: Any,
) -> int:
    from loomfile.ops.opening import Options
    from loomfile.ops.up import up as run_pipeline
    from loomfile.spec.variables import parse_vars
    from loomfile.views import closing, github
    from loomfile.views.watching import watcher

    asked = Options(variables=parse_vars(variables), opened=opened, **given)
    progress, asker = watcher(plain=plain or as_json or opened is not None), None
    if at_terminal() and not as_json and not opened:
        from loomfile.views.asking import TerminalAsker

        asker = TerminalAsker(target.line(rehearsal=asked.rehearse is not None), progress)
        asked.offer_keep = _offer_keep
    listener = _print_event if as_json else progress if opened else github.wrap(progress)
    try:
        line, state, finals, code = run_pipeline(target, asked, [listener], asker)
    finally:
        progress.close()
    if not opened:
        github.finish(line, state, target.load)
    if not as_json:
        progress.summary(line, state)
        closing.next_steps(line, state, applying=asked.apply)
    try:
        if asked.apply and not code:
            from loomfile.ops.apply import apply
            from loomfile.views.console import say

            closing.applied(apply(line, state.id, unfinished=True, say=say))
    finally:  # last, since a reader that goes away ends the command
        if not code and not as_json:
            closing.handoffs(line, state, asked.stages if asked.stages and not asked.downstream else finals)
    return code


def _print_event(event: Record) -> None:
    from loomfile.views.console import emit_json

    with suppress(OSError):  # a reader that went away is no reason to stop the run
        emit_json(event, indent=None)


def _offer_keep(changes: str) -> bool:
    from loomfile.views.console import say

    say(f"{changes} since the last run, so agents that read those files would be called again.")
    return click.confirm("Keep their replies and only check them again (--keep)?", default=False, err=True)


@command("down")
@run_argument
@run_option
@rehearsal_option
def down(target: Target) -> None:
    """Stop the run and all its processes. Finished work is kept."""
    from loomfile.ops.down import down as stop
    from loomfile.views.console import say

    line = target.live_line()
    state = stop(line, lambda message: say(f"loom: {message}"))
    say(f"Run {state.id} is cancelled; `{line.command('up')}` continues it." if state else "Nothing is running.")


COMMANDS = (plan, up, run, down)
