"""An envelope: Markdown with YAML front matter, whose body is the stage's handoff."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from loomfile.model.job import Revision
from loomfile.model.snapshot import from_folder
from loomfile.state.blobs import Blobs
from loomfile.state.events import StageEnded, usage_json


def revision_json(revision: Revision) -> dict[str, str]:
    message = {"message": revision.message} if revision.message else {}
    return {"action": revision.action, "by": revision.by, **message}


def front_matter(result: StageEnded, prefix: str) -> dict[str, Any]:
    revisions = {"revisions": list(map(revision_json, result.revisions))} if result.revisions else {}
    return {
        "id": result.id,
        "stage": result.stage,
        "status": str(result.status),
        "reason": str(result.reason) if result.reason else None,
        "cli": result.cli,
        "model": result.model,
        **revisions,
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


def envelope(result: StageEnded, blobs: Blobs, prefix: str, item: Mapping[str, Any] | None = None) -> Iterator[bytes]:
    """Yields the envelope. `item` has the fields that name its item, where a person is to read it."""
    fields = {"id": result.id, "stage": result.stage, **(item or {})} | front_matter(result, prefix)
    yield f"---\n{dump_yaml(fields)}---\n".encode()
    yield from blobs.chunks(result.handoff)
    yield b"\n"
