"""An envelope: Markdown with YAML front matter, whose body is the stage's handoff."""

from collections.abc import Iterator
from typing import Any

import yaml

from loomfile.model.snapshot import from_folder
from loomfile.state.blobs import Blobs
from loomfile.state.events import StageEnded, usage_json


def front_matter(result: StageEnded, prefix: str) -> dict[str, Any]:
    return {
        "id": result.id,
        "stage": result.stage,
        "status": str(result.status),
        "reason": str(result.reason) if result.reason else None,
        "cli": result.cli,
        "model": result.model,
        "parents": list(result.parents),
        "outputs": result.outputs,
        "files": [from_folder(path, prefix) for path in result.change.paths],
        "usage": usage_json(result.usage),
    }


class _Dumper(yaml.CSafeDumper):
    """Escapes the bytes of a file name that is not UTF-8, which YAML cannot hold."""


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_str(text.encode(errors="backslashreplace").decode()))


def dump_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def envelope(result: StageEnded, blobs: Blobs, prefix: str) -> Iterator[bytes]:
    yield f"---\n{dump_yaml(front_matter(result, prefix))}---\n".encode()
    yield from blobs.chunks(result.handoff)
    yield b"\n"
