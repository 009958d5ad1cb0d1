"""`loom validate`."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from loomfile.commands.options import command, json_option
from loomfile.model.diagnostics import Diagnostic, FileError
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("validate")
@click.argument("each", nargs=-1, metavar="[FILE]...")
@json_option
def validate(target: Target, each: tuple[str, ...], as_json: bool) -> int:
    """Check the pipeline file, or each FILE, and report every mistake."""
    from loomfile.ops.target import Target
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.text import count

    if each and target.files:
        raise UsageError("-f merges files into one pipeline, and FILE arguments are checked one by one", "Use either.")
    mistakes: list[Diagnostic] = []
    stages: list[str] = []
    for one in [Target((file,)) for file in each] or [target]:
        try:
            pipeline = one.load()
        except FileError as error:
            mistakes += error.diagnostics
            continue
        stages += pipeline.nodes
        if not as_json:
            emit_text(f"{os.path.relpath(pipeline.path)} is valid: {count(len(pipeline.nodes), 'stage')}")
    if as_json:
        found = {"valid": not mistakes, "mistakes": [asdict(diagnostic) for diagnostic in mistakes]}
        emit_json(found if mistakes else {**found, "stages": stages})
    if mistakes:
        raise FileError(mistakes)
    return 0
