"""Git LFS keeps contents outside git's objects. This finds those that snapshots need, and links them where needed."""

import re
from collections.abc import Iterable
from pathlib import Path

from loomfile.workspace.git import Git, line_joined
from loomfile.workspace.objects import share_files

LONGEST_POINTER = 200
_POINTER = re.compile(rb"^version https://git-lfs\S+\noid sha256:((\w\w)(\w\w)\w{60})$", re.MULTILINE)


def storage(users: Git, common_dir: Path) -> Path | None:
    """Returns the folder of the user's large files, if they use LFS."""
    if not (common_dir / "lfs").is_dir():
        return None
    return common_dir / (users.optional("config", "--type=path", "lfs.storage") or "lfs") / "objects"


def stored_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in folder.glob("*/*/*")}


def named_by(git: Git, objects: Iterable[str]) -> set[str]:
    """Returns the large files that the pointers among these objects name, as paths in a folder of them."""
    sizes = git("cat-file", "--batch-check=%(objectname) %(objecttype) %(objectsize)", stdin=line_joined(objects))
    blobs = (line.split() for line in sizes.splitlines() if " blob " in line)
    small = [name for name, _, size in blobs if int(size) <= LONGEST_POINTER]
    found = _POINTER.findall(git.output("cat-file", "--batch", stdin=line_joined(small)))
    return {b"/".join((first, second, name)).decode() for name, first, second in found}


def reachable(git: Git, revisions: Iterable[str]) -> set[str]:
    """Returns the large files in these revisions, which are given as to `git rev-list`."""
    options = ("--objects", "--no-object-names", "--missing=allow-any", "--stdin")
    return named_by(git, git("rev-list", *options, stdin=line_joined(revisions)).split())


def share_missing(names: set[str], source: Path, target: Path) -> None:
    share_files({name for name in names if not (target / name).exists()}, source, target)
