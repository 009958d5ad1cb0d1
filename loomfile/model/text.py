"""Text of any size: short text is held in place, long text in a file named by its content."""

import re
from typing import TypedDict

# Sequences that a terminal acts on.
ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~])?")


class Blob(TypedDict):
    blob: str
    size: int


Text = str | Blob
