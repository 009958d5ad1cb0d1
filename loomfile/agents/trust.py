"""Whether the user has told a CLI to trust their checkout. A worktree has another path, so loom passes that on.

Each function returns None for a call that runs in place, where the CLI looks this up itself, or if nothing is said.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from loomfile.agents.adapter import Call
from loomfile.agents.stream import Fields, parse

_COMMENT_LINES = re.compile(r"^\s*//.*$", re.M)


def read_json(call: Call, path: Path) -> Fields:
    """Returns a settings file, in which whole lines may be comments."""
    return Fields(parse(_COMMENT_LINES.sub("", call.disk.read(path))))


def nearest(call: Call, decisions: Mapping[str, object]) -> bool | None:
    """Returns the decision for the user's folder, or else for the nearest one above it."""
    folders = (call.users_cwd, *call.users_cwd.parents) if call.checkout else ()
    found = (decisions.get(str(folder)) for folder in folders)
    return next((decision for decision in found if isinstance(decision, bool)), None)


def in_trusted_folders(call: Call, path: Path) -> bool | None:
    """Returns the decision in a trustedFolders.json, as Gemini and Qwen write it."""
    levels = read_json(call, path).raw
    decisions = {str(Path(folder).parent): True for folder, level in levels.items() if level == "TRUST_PARENT"}
    decisions |= {folder: level != "DO_NOT_TRUST" for folder, level in levels.items()}
    return nearest(call, decisions)
