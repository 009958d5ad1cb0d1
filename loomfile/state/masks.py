"""The secrets that this process knows of. Whatever it prints, reports or sends goes through MASK."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from loomfile.model.secrets import MASK, Fingerprint, Mask
from loomfile.state.log import write_whole

if TYPE_CHECKING:
    from loomfile.state.line import Line


@cache
def _stored(file: str, changed: int) -> frozenset[Fingerprint]:
    with open(file, "rb") as stored:
        return frozenset(Fingerprint(*entry) for entry in json.load(stored))


def recall_secrets(line: Line) -> frozenset[Fingerprint]:
    """Those that its runs have had."""
    return _recall(line.folder)


def recall_secrets_of_job(job: Path) -> None:
    """For a process of loom's own that runs as a stage, and knows only its folder: LINE/runs/RUN/N."""
    _recall(job.parent.parent.parent)


def _recall(folder: Path) -> frozenset[Fingerprint]:
    file = f"{folder}/masks.json"
    try:
        known = _stored(file, os.stat(file).st_mtime_ns)
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    MASK.add(known)
    return known


def hide_secrets(values: Iterable[str]) -> set[Fingerprint]:
    """In this process only."""
    MASK.add(new := Mask(values).fingerprints)
    return new


def learn_secrets(line: Line, values: Iterable[str]) -> None:
    """In later commands too."""
    learn_fingerprints(line, hide_secrets(values))


def learn_fingerprints(line: Line, new: set[Fingerprint]) -> None:
    MASK.add(new)
    if not new <= (known := recall_secrets(line)):
        write_whole(line.folder / "masks.json", json.dumps(sorted(known | new)).encode())
