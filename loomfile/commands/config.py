"""`loom config`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomfile.commands.options import command, json_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("config")
@json_option
def config(target: Target, as_json: bool) -> None:
    """Print the pipeline with overrides merged and defaults applied."""
    from loomfile.state.envelope import dump_yaml
    from loomfile.views.console import emit_json, emit_text

    merged = target.load().config
    if as_json:
        emit_json(merged)
    else:
        emit_text(dump_yaml(merged).rstrip("\n"))
