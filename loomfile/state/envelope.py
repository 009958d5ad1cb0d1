"""An envelope: Markdown with YAML front matter, whose body is the stage's handoff."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from loomfile.model.snapshot import from_folder
from loomfile.state.blobs import Blobs


def front_matter(result: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """From a journalled result."""
    return {
        "id": result["id"],
        "stage": result["stage"],
        "status": str(result["status"]),
        "reason": str(result["reason"]) if "reason" in result else None,
        "cli": result.get("cli"),
        "model": result.get("model"),
        "parents": list(result.get("parents", ())),
        "outputs": result.get("outputs", {}),
        "files": [from_folder(path, prefix) for path in result["change"].get("paths", ())],
        "usage": result.get("usage", {}),
    }


class _Dumper(yaml.CSafeDumper):
    """YAML cannot hold a file name that is not UTF-8, so its odd bytes are spelled out."""


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_str(text.encode(errors="backslashreplace").decode()))


def dump_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def envelope(result: Mapping[str, Any], blobs: Blobs, prefix: str) -> Iterator[bytes]:
    yield f"---\n{dump_yaml(front_matter(result, prefix))}---\n".encode()
    yield from blobs.chunks(result.get("handoff", ""))
    yield b"\n"
