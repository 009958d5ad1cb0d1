"""Feeds recorded or made-up streams to an adapter's reader."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loomfile.agents.adapter import Reply, Schema
from loomfile.agents.registry import builtin
from loomfile.model.usage import Usage

STREAMS = Path(__file__).parent / "streams"
RECORDED = sorted(folder.name for folder in STREAMS.iterdir() if folder.is_dir())
NOTHING = Usage()


def lines(cli: str, case: str) -> list[bytes]:
    return (STREAMS / cli / f"{case}.jsonl").read_bytes().splitlines(keepends=True)


def line(event: Any) -> bytes:
    return json.dumps(event).encode() + b"\n"


def read(
    cli: str,
    stream: Iterable[bytes],
    exit_code: int = 0,
    stderr: str = "",
    earlier: Usage = NOTHING,
    schema: Schema | None = None,
) -> Reply:
    reader = builtin(cli).reader(earlier, schema)
    for each in stream:
        reader.feed(each)
    return reader.finish(exit_code, stderr)


def replay(cli: str, case: str, exit_code: int = 0, **options: Any) -> Reply:
    stderr = STREAMS / cli / f"{case}.stderr"
    return read(cli, lines(cli, case), exit_code, stderr.read_text() if stderr.exists() else "", **options)


def activity(cli: str, case: str) -> list[str]:
    reader = builtin(cli).reader(NOTHING)
    return [seen for each in lines(cli, case) for seen in reader.feed(each)]
