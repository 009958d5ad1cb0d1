"""Which files a prompt names."""

import posixpath
import re
from collections.abc import Iterable


def named_in(prompt: str, paths: Iterable[str], root: str) -> list[str]:
    """Returns the paths, given from `root`, that the prompt names in full or by their last parts."""
    return [path for path in paths if posixpath.basename(path) in prompt and _pattern(path, root).search(prompt)]


def _pattern(path: str, root: str) -> re.Pattern[str]:
    parts = path.split("/")
    names = [f"{root}/{path}", *("/".join(parts[start:]) for start in range(len(parts)))]
    # Only ASCII continues a name, since some languages put no space around a word.
    return re.compile(rf"(?<![\w./-])(\.{{0,2}}/)*({'|'.join(map(re.escape, names))})(?![\w/-]|\.\w)", re.ASCII)
