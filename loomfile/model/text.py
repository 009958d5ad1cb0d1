"""Text of any size: short text is held in place, long text in a file named by its content."""

from typing import TypedDict


class Blob(TypedDict):
    blob: str
    size: int


Text = str | Blob
