"""Comparing diffs that were made on different files."""

import re

_POSITIONS = re.compile(r"^(index [0-9a-f]+\.\.[0-9a-f]+|@@ -[\d,]+ \+[\d,]+ @@).*$", re.MULTILINE)


def without_positions(text: str) -> str:
    """Returns the text less the blob ids and hunk headings of any diff in it, which an edit elsewhere changes."""
    return _POSITIONS.sub("", text)
