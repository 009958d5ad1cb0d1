"""Text of any size: short text is held inline, long text in a file named by its content."""

import re
from typing import NotRequired, TypedDict

# Sequences that a terminal acts on.
ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~])?")


class Blob(TypedDict):
    """A reference to long text in a file."""

    blob: str
    size: int
    likeness: NotRequired[str]  # its digest `normalize_paths`, where that differs


Text = str | Blob


# Which worktree and branch a stage got, and the folder of its script: tools print these, and they differ by chance.
_VARYING_PATHS = re.compile(
    rb"/loom/worktrees/[^/\n]{1,300}/\d+/|/runs/\d{8}-\d{6}-[0-9a-f]+/(\d+|inputs/[0-9a-f]+)|\bloom-task-[0-9a-f]{10}\b"
)


def normalize_paths(data: bytes) -> bytes:
    """Returns the data with the paths that differ by chance replaced, so that its digest is the same in each run.

    Stored keys and digests depend on exactly what is replaced.
    """
    return (
        _VARYING_PATHS.sub(b"/*/", data)
        if b"/loom/worktrees/" in data or b"/runs/" in data or b"loom-task-" in data
        else data
    )


def stable_id(text: Text) -> str:
    """Returns what stands for a text in a digest: short text itself, or a blob's digest `normalize_paths`."""
    return text if isinstance(text, str) else text.get("likeness", text["blob"])
