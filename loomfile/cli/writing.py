"""validate, config, schema."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from loomfile.cli.common import command, json_option
from loomfile.model.errors import FileError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("validate")
@json_option
def validate(target: Target, as_json: bool) -> int:
    """Check the pipeline file, and report every mistake in it."""
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.words import count

    try:
        pipeline = target.load()
    except FileError as error:
        if as_json:
            emit_json({"valid": False, "mistakes": [asdict(mistake) for mistake in error.mistakes]})
        raise
    if as_json:
        emit_json({"valid": True, "mistakes": [], "stages": list(pipeline.nodes)})
    else:
        emit_text(f"{os.path.relpath(pipeline.path)} is valid: {count(len(pipeline.nodes), 'stage')}")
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
