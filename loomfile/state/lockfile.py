"""`loom.lock`: what ran and on what, made to be committed. It holds no time, path, reply or secret."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from loomfile.model.errors import UsageError
from loomfile.model.secrets import MASK
from loomfile.state.envelope import dump_yaml
from loomfile.state.journal import RunState
from loomfile.state.log import FORMAT, Record, check_format, write_whole
from loomfile.state.project import Project

HEADER = "# Written by loom. Commit it; `loom check` compares it with the checkout.\n"
# These parts of a key differ between machines or commits, or could give a secret away.
LOCAL_PARTS = frozenset(
    {"head", "refs", "environment", "secrets", "env_file", "inherited", "after"}
    | {"ignored files", "linked files", "submodules"}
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
    """Look at its first lines only: a large lock takes longer to parse than a run takes to start."""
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
    """Writes it, less the digests from which a secret could be guessed.

    `private` has the parts of each stage's key that hold one. A result that holds one, in its text or in
    `secret_files`, can reach any later key or envelope, so then all of those are left out.
    """
    has_digests = not secret_files and not any(_holds_secret(project, stage) for stage in state.stages.values())
    stages = {name: _entry(state.stages[name], private.get(name, set()), has_digests) for name in state.names()}
    status = "partial" if state.ending.get("partial") and state.status == "succeeded" else str(state.status)
    data = (HEADER + dump_yaml({"version": FORMAT, "status": status, **digests, "stages": stages})).encode()
    if not project.lock_file.exists() or project.lock_file.read_bytes() != data:
        write_whole(project.lock_file, data, drafts=project.folder)


def _holds_secret(project: Project, stage: Record) -> bool:
    if not MASK.fingerprints:
        return False
    texts = [stage.get("text", ""), stage.get("handoff", ""), json.dumps(stage.get("outputs"))]
    return any(
        MASK.finds(project.blobs.chunks(text)) for at, text in enumerate(texts) if text and text not in texts[:at]
    )


def _entry(stage: Record, private: set[str], has_digests: bool) -> dict[str, Any]:
    key = {part: value for part, value in stage.get("key", {}).items() if part not in LOCAL_PARTS | private}
    entry = {
        "status": str(stage["status"]),
        "reason": str(stage.get("reason", "")),
        "key": has_digests and key,
        "cli": stage.get("cli"),
        "cli_version": stage.get("version"),
        "model": stage.get("model") and MASK(stage["model"]),
        "envelope": has_digests and stage.get("id"),
        "files": list(stage.get("change", {}).get("paths", ())),
        "answered_by": stage.get("by"),
    }
    return {name: value for name, value in entry.items() if value}
