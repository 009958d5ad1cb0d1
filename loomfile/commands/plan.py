"""`loom plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from loomfile.commands.options import command, json_option, keep_option, replace_option, reuse_options, var_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("plan")
@click.argument("stages", nargs=-1)
@var_option
@reuse_options
@keep_option
@replace_option
@json_option
def plan(target: Target, variables: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Say what `loom up` would run and reuse, and why."""
    from loomfile.ops.plan import plan as forecast
    from loomfile.ops.resume import Options
    from loomfile.spec.variables import parse_vars
    from loomfile.state.events import usage_json
    from loomfile.views.console import emit_json, emit_text, say
    from loomfile.views.tables import plan_text

    forecasts, notes, items = forecast(target, Options(variables=parse_vars(variables), **given))
    stages = {
        name: one._asdict() | {"last_usage": usage_json(one.last_usage) or None} | items.as_json(name)
        for name, one in forecasts.items()
    }
    for note in notes:
        say(f"loom: {note}")
    if as_json:
        emit_json({"stages": stages})
    else:
        emit_text(plan_text(stages, items))
