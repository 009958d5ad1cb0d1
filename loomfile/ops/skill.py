"""`loom skill install`. Each copy ends in a digest of itself, which tells an old copy from an edited one."""

import hashlib
import os
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path

from loomfile.state.log import write_whole

SKILL = Path(__file__).with_name("SKILL.md")
STAMP = b"\n<!-- `loom skill install` updates this file until it is edited. "
FOLDERS = {"claude": ".claude", "cursor": ".agents", "codex": ".agents", "copilot": ".agents"}


class Outcome(StrEnum):
    WRITTEN = "written"
    CURRENT = "current"
    UPDATED = "updated"
    REPLACED = "replaced"
    KEPT = "kept"


def install(agents: Sequence[str], *, user: bool, may_replace: Callable[[Path], bool]) -> dict[Path, Outcome]:
    folders = dict.fromkeys(FOLDERS[agent] for agent in agents or FOLDERS)
    paths = [_place(folder, user) / "skills/loom/SKILL.md" for folder in folders]
    return {path: _install(path, may_replace) for path in paths}


def _place(folder: str, user: bool) -> Path:
    if user:
        moved = folder == ".claude" and os.environ.get("CLAUDE_CONFIG_DIR")
        return Path(moved) if moved else Path.home() / folder
    here = Path.cwd()
    return next((top for top in (here, *here.parents) if (top / ".git").exists()), here) / folder


def stamped(text: bytes) -> bytes:
    return text + STAMP + f"{hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _install(path: Path, may_replace: Callable[[Path], bool]) -> Outcome:
    wanted = stamped(SKILL.read_bytes())
    found = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else None  # git may have converted it
    if found == wanted:
        return Outcome.CURRENT
    if found is None:
        outcome = Outcome.WRITTEN
    elif found == stamped(found.rpartition(STAMP)[0]):
        outcome = Outcome.UPDATED
    elif may_replace(path):
        outcome = Outcome.REPLACED
    else:
        return Outcome.KEPT
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, wanted)
    return outcome
