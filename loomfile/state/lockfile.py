"""`loom.lock`: what ran and on what, made to be committed. It holds no time, path, reply or secret."""

from pathlib import Path
from typing import Any

import yaml

from loomfile.model.errors import UsageError
from loomfile.state.envelope import dump_yaml
from loomfile.state.journal import RunState
from loomfile.state.line import Line
from loomfile.state.log import FORMAT, Record, check_format, write_whole

HEADER = "# Written by loom. Commit it; `loom check` compares it with the checkout.\n"
# These parts of a key differ between machines or commits, or could give a secret away.
LOCAL_PARTS = frozenset({"head", "env_file", "inherited", "ignored files", "after"})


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


def write_lock(line: Line, state: RunState, digests: dict[str, str | None]) -> None:
    stages = {name: _entry(state.stages[name]) for name in state.names()}
    status = "partial" if state.ending.get("partial") and state.status == "succeeded" else str(state.status)
    data = (HEADER + dump_yaml({"version": FORMAT, "status": status, **digests, "stages": stages})).encode()
    if not line.lock_file.exists() or line.lock_file.read_bytes() != data:
        write_whole(line.lock_file, data, drafts=line.folder)


def _entry(stage: Record) -> dict[str, Any]:
    entry = {
        "status": str(stage["status"]),
        "reason": str(stage.get("reason", "")),
        "key": {part: value for part, value in stage.get("key", {}).items() if part not in LOCAL_PARTS},
        "cli": stage.get("cli"),
        "cli_version": stage.get("version"),
        "model": stage.get("model"),
        "envelope": stage.get("id"),
        "files": list(stage.get("change", {}).get("paths", ())),
        "answered_by": stage.get("by"),
    }
    return {name: value for name, value in entry.items() if value}
