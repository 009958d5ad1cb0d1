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
    from loomfile.state.project import Project


@cache
def _stored(file: str, changed: int) -> frozenset[Fingerprint]:
    with open(file, "rb") as stored:
        return frozenset(Fingerprint(*entry) for entry in json.load(stored))


def load_masks(project: Project) -> frozenset[Fingerprint]:
    """Adds the secrets of the project's earlier runs to MASK, and returns their fingerprints."""
    return _load(project.folder)


def load_masks_of_job(job: Path) -> None:
    """Loads the masks in a process of loom's own that runs as a stage and knows only PROJECT/runs/RUN/N."""
    _load(job.parent.parent.parent)


def _load(folder: Path) -> frozenset[Fingerprint]:
    file = f"{folder}/masks.json"
    try:
        known = _stored(file, os.stat(file).st_mtime_ns)
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    MASK.add(known)
    return known


def hide_secrets(values: Iterable[str]) -> set[Fingerprint]:
    """Masks these values in this process only, and returns their fingerprints."""
    MASK.add(new := Mask(values).fingerprints)
    return new


def learn_secrets(project: Project, values: Iterable[str]) -> None:
    """Masks these values in this process and in the project's later commands."""
    learn_fingerprints(project, hide_secrets(values))


def learn_fingerprints(project: Project, new: set[Fingerprint]) -> None:
    MASK.add(new)
    if not new <= (known := load_masks(project)):
        write_whole(project.folder / "masks.json", json.dumps(sorted(known | new)).encode())
