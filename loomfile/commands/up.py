"""`loom up`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.detach import Opened, detached
from loomfile.commands.options import at_terminal, command, progress_view, reuse_options, run_option, running_options

if TYPE_CHECKING:
    from loomfile.ops.target import Target
    from loomfile.state.events import Event


@command("up")
@click.argument("stages", nargs=-1)
@run_option
@reuse_options
@running_options
def up(target: Target, **given: Any) -> int:
    """Make every stage current, or only STAGES and what they need."""
    return start(target, **given)


def start(target: Target, detach: bool, as_json: bool, **given: Any) -> int:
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
    from loomfile.integrations import github
    from loomfile.ops.resume import Options
    from loomfile.ops.up import up as run_pipeline
    from loomfile.spec.variables import parse_vars
    from loomfile.views import summary

    asked = Options(variables=parse_vars(variables), opened=opened, **given)
    progress, asker = progress_view(plain=plain or as_json or opened is not None), None
    if at_terminal() and not as_json and not opened:
        from loomfile.views.approvals import TerminalAsker

        asker = TerminalAsker(target.open_project(rehearsal=asked.rehearse is not None), progress)
    listener = _print_event if as_json else progress if opened else github.wrap(progress)
    try:
        project, state, finals, code = run_pipeline(target, asked, [listener], asker)
    finally:
        progress.close()
    if not opened:
        github.finish(project, state, target.load)
    if not as_json:
        progress.summary(project, state)
        summary.next_steps(project, state, applying=asked.apply)
    try:
        if asked.apply and not code:
            from loomfile.ops.apply import apply
            from loomfile.views.console import say

            summary.applied(apply(project, state.id, unfinished=True, say=say))
    finally:  # last, since a reader that goes away ends the command
        if not code and not as_json:
            summary.handoffs(project, state, asked.stages if asked.stages and not asked.downstream else finals)
    return code


def _print_event(event: Event) -> None:
    from loomfile.state.events import to_json
    from loomfile.views.console import emit_json

    with suppress(OSError):  # a reader that went away is no reason to stop the run
        emit_json(to_json(event), indent=None)
