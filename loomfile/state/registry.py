"""Where this user's runs are, across all repositories, so that an id names a run from any folder."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from loomfile.model.digest import digest
from loomfile.state.log import write_whole
from loomfile.state.project import Project


class Entry(NamedTuple):
    project: Project
    files: tuple[str, ...]  # as its last `loom up` was given them


def user_folder(variable: str, default: str) -> Path:
    chosen = os.environ.get(variable, "")
    return (Path(chosen) if os.path.isabs(chosen) else Path.home() / default) / "loom"


def folder() -> Path:
    return user_folder("XDG_STATE_HOME", ".local/state") / "lines"


def register(project: Project, files: Sequence[str]) -> None:
    fields = {"pipeline": str(project.pipeline), "project": project.name, "rehearsal": project.rehearsal}
    data = json.dumps({**fields, "files": [os.path.abspath(file) for file in files]}).encode()
    path = folder() / f"{digest(str(project.folder))}.json"
    if not path.exists() or path.read_bytes() != data:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, data)


def entries() -> Iterator[Entry]:
    """Yields every registered project, and forgets those whose state has been deleted."""
    for path in folder().glob("*.json"):
        try:
            found = json.loads(path.read_bytes())
        except FileNotFoundError:
            continue
        project = Project(Path(found["pipeline"]), found["project"], found["rehearsal"])
        if os.path.isdir(project.folder):
            yield Entry(project, tuple(found["files"]))
        else:
            path.unlink(missing_ok=True)
