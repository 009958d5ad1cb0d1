"""`loom.lock`: what ran and on what, made to be committed. It holds no time, path, reply or secret."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from loomfile.model.errors import UsageError
from loomfile.model.secrets import MASK
from loomfile.state.envelope import dump_yaml
from loomfile.state.events import StageEnded
from loomfile.state.journal import RunState, StageState
from loomfile.state.log import FORMAT, check_format, write_whole
from loomfile.state.project import Project

HEADER = "# Written by loom. Commit it; `loom check` compares it with the checkout.\n"
# These parts of a key differ between machines or commits, or could give a secret away.
LOCAL_PARTS = frozenset(
    {"head", "refs", "environment", "secrets", "env_file", "inherited", "after"}
    | {"ignored files", "linked files", "submodules", "told", "withheld", "stages' refs"}
)


def read_lock(path: Path) -> dict[str, Any] | None:
    try:
        data = yaml.load(path.read_bytes(), Loader=yaml.CSafeLoader)
    except FileNotFoundError:
        return None
    except yaml.YAMLError:
        data = None
    if not isinstance(data, dict) or "version" not in data:
        return {}
    check_format(path, data["version"])
    return data


def refuse_newer_lock(path: Path) -> None:
    """Raises if the lock file cannot be replaced. A large one is slow to parse, so its first lines usually decide."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder, so the lock file cannot be written")
    if path.exists() and not path.read_bytes().startswith(f"{HEADER}version: {FORMAT}\n".encode()):
        read_lock(path)


def write_lock(
    project: Project,
    state: RunState,
    digests: dict[str, str | None],
    private: Mapping[str, set[str]],
    *,
    secret_files: bool,
) -> None:
    """Writes the lock file, less the digests from which a secret could be guessed.

    `private` has the parts of each stage's key that hold one. A result that holds one, in its text or in
    `secret_files`, can reach any later key or envelope, so then all of those are left out.
    """
    has_digests = not secret_files and not any(_holds_secret(project, stage.result) for stage in state.stages.values())
    stages = {name: _entry(state.stages[name], private.get(name, set()), has_digests) for name in state.names()}
    status = "partial" if state.end.partial and state.status == "succeeded" else str(state.status)
    data = (HEADER + dump_yaml({"version": FORMAT, "status": status, **digests, "stages": stages})).encode()
    if not project.lock_file.exists() or project.lock_file.read_bytes() != data:
        write_whole(project.lock_file, data, drafts=project.folder)


def _holds_secret(project: Project, result: StageEnded) -> bool:
    if not MASK.fingerprints:
        return False
    texts = [result.text, result.handoff, json.dumps(result.outputs)]
    return any(
        MASK.finds(project.blobs.chunks(text)) for at, text in enumerate(texts) if text and text not in texts[:at]
    )


def _entry(stage: StageState, private: set[str], has_digests: bool) -> dict[str, Any]:
    result = stage.result
    key = {part: value for part, value in result.key.items() if part not in LOCAL_PARTS | private}
    entry = {
        "status": str(stage.status),
        "reason": str(result.reason or ""),
        "key": has_digests and key,
        "cli": result.cli,
        "cli_version": result.version,
        "model": result.model and MASK(result.model),
        "envelope": has_digests and result.id,
        "files": list(result.change.paths),
        "answered_by": result.by,
        "revisions": [{"action": revision.action, "by": revision.by} for revision in result.revisions],
    }
    return {name: value for name, value in entry.items() if value}
