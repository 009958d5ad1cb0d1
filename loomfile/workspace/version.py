"""Whether git is new enough."""

import re
from pathlib import Path

from loomfile.workspace.git import Git

OLDEST_GIT = (2, 38)  # the first with `merge-tree --write-tree`


def git_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", Git(Path("/"))("version"))[:3]))
