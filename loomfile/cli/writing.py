"""validate, config, schema."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from loomfile.cli.common import command, json_option
from loomfile.model.errors import FileError, Mistake, UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("validate")
@click.argument("each", nargs=-1, metavar="[FILE]...")
@json_option
def validate(target: Target, each: tuple[str, ...], as_json: bool) -> int:
    """Check the pipeline file, or each FILE, and report every mistake."""
    from loomfile.ops.target import Target
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.words import count

    if each and target.files:
        raise UsageError("-f merges files into one pipeline, and FILE arguments are checked one by one", "Use either.")
    mistakes: list[Mistake] = []
    stages: list[str] = []
    for one in [Target((file,)) for file in each] or [target]:
        try:
            pipeline = one.load()
        except FileError as error:
            mistakes += error.mistakes
            continue
        stages += pipeline.nodes
        if not as_json:
            emit_text(f"{os.path.relpath(pipeline.path)} is valid: {count(len(pipeline.nodes), 'stage')}")
    if as_json:
        found = {"valid": not mistakes, "mistakes": [asdict(mistake) for mistake in mistakes]}
        emit_json(found if mistakes else {**found, "stages": stages})
    if mistakes:
        raise FileError(mistakes)
    return 0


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


@click.command("schema")
@json_option
def schema(as_json: bool) -> None:
    """Print the JSON Schema of pipeline files, for editors."""
    from loomfile.spec.schema import json_schema
    from loomfile.views.console import emit_json

    emit_json(json_schema())


COMMANDS = (validate, config, schema)
