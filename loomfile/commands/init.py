"""`loom init`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option
from loomfile.model.errors import UsageError
from loomfile.ops.init.templates import template_names

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("init")
@click.option(
    "--template",
    metavar="NAME",
    shell_complete=lambda ctx, param, typed: [name for name in template_names() if name.startswith(typed)],
    help="Start from an example, such as relay or pr-review. `--template list` lists them.",
)
@json_option
def init(target: Target, template: str | None, as_json: bool) -> None:
    """Write a pipeline for this repository. Overwrites nothing."""
    from loomfile.ops.init.templates import descriptions
    from loomfile.ops.init.writing import write_pipeline
    from loomfile.views.console import emit_json, emit_text, say

    if template == "list":
        rows = (f"{name:<16} {about}" for name, about in descriptions().items())
        return emit_json({"templates": descriptions()}) if as_json else emit_text("\n".join(rows))
    if target.files[1:] or target.project_name:
        raise UsageError("`loom init` writes one file, so it takes one -f at most, and no -p")
    made = write_pipeline(Path(os.path.abspath(target.files[0] if target.files else "loom.yaml")), template)
    if as_json:
        return emit_json(made._asdict())
    say(f"Wrote {', '.join(made.files)}.")
    facts = {"Agents": ", ".join(made.clis), "Setup": "; ".join(made.setup), "Tests": made.test}
    say("\n".join([*(f"  {name + ':':<7} {fact}" for name, fact in facts.items() if fact), *made.notes]))
    return say(f"Read it, then run `{made.next}`.")
