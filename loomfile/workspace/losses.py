"""Finds the user's uncommitted work that a result would undo, as after an agent's `git checkout .`."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from loomfile.model.snapshot import Snapshot
from loomfile.workspace.repo import SUBMODULE, Repo

_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? .*\n((?:[-+\\].*\n)*)", re.MULTILINE)
_WORD = re.compile(rb"[\w\x80-\xff]+")
_PLACEHOLDER = re.compile(rb"TODO|FIXME|NotImplemented")  # written to be replaced
_EMPTY_BLOBS = {hashlib.new(name, b"blob 0\0").hexdigest() for name in ("sha1", "sha256")}


class Hunk(NamedTuple):
    start: int  # the number of old lines before it
    end: int
    lines: tuple[bytes, ...]  # each with its + or -


def lost_work(repo: Repo, base: Snapshot, result: Snapshot, paths: Iterable[str]) -> dict[str, str]:
    """Returns those of `paths` in which the result undoes what was uncommitted in `base`, each with how."""
    head = repo.tree_of(base.head)
    uncommitted, changed = repo.differences(head, base.tree), repo.differences(base.tree, result.tree)
    if not (shared := [path for path in paths if path in uncommitted and path in changed]):
        return {}
    from_head, lost = repo.differences(head, result.tree), {}
    renamed = repo.renames(base.tree, result.tree)
    for path in shared:
        if path not in from_head:
            lost[path] = "deletes your untracked file" if uncommitted[path].endswith("A") else "undoes your edit"
        elif changed[path].endswith("D") and path not in renamed:
            lost[path] = "deletes it, with your edit"
        elif uncommitted[path].endswith("A") and changed[path].split()[1] in _EMPTY_BLOBS:
            lost[path] = "empties your untracked file"
        elif _is_edit(uncommitted[path]) and _is_edit(from_head[path]):
            mode, _, committed = repo.listing(head)[path].split()
            (my_mode, mine, _), (their_mode, theirs, _) = uncommitted[path].split(), from_head[path].split()
            if my_mode != mode == their_mode:
                lost[path] = "undoes your change of its mode"
            elif _drops_a_hunk(repo, committed, mine, theirs):
                lost[path] = "undoes an edit of yours"
    return lost


def _is_edit(entry: str) -> bool:
    return entry.endswith("M") and not entry.startswith(SUBMODULE)


def _hunks(repo: Repo, old: str, new: str) -> list[Hunk]:
    options = ("-U0", "--inter-hunk-context=0", "--no-color", "--no-ext-diff", "--no-textconv")
    hunks = []
    for first, count, body in _HUNK.findall(repo.git.output("diff", *options, old, new)):
        start = int(first) if count == b"0" else int(first) - 1
        lines = tuple(line for line in body.split(b"\n") if line[1:].strip())
        hunks.append(Hunk(start, start + int(count or 1), lines))
    return hunks


def _drops_a_hunk(repo: Repo, committed: str, mine: str, theirs: str) -> bool:
    """Whether lines that the user had edited are as committed again. Those that were rewritten or moved are not."""
    my_hunks, their_hunks = _hunks(repo, committed, mine), _hunks(repo, committed, theirs)
    touching = {number: hunk for hunk in their_hunks for number in range(hunk.start, hunk.end + 1)}
    missing = Counter(line for hunk in my_hunks for line in hunk.lines)
    missing -= Counter(line for hunk in their_hunks for line in hunk.lines)
    old_words = set(_WORD.findall(next(repo.contents([committed]))))
    for hunk in my_hunks:
        near = {touching[number] for number in range(hunk.start, hunk.end + 1) if number in touching}
        if any(line in missing for line in hunk.lines) and not _is_rewritten(hunk, near, old_words):
            return True
    return False


def _is_rewritten(hunk: Hunk, near: Collection[Hunk], old_words: set[bytes]) -> bool:
    """Whether the result's hunks at those lines build on the user's, rather than add something else there."""
    if not near:
        return False
    text = b"\n".join(hunk.lines)
    if any(other.end > other.start for other in near) or _PLACEHOLDER.search(text):
        return True
    own_words = set(_WORD.findall(text)) - old_words
    kept = own_words.intersection(word for other in near for line in other.lines for word in _WORD.findall(line))
    return 3 * len(kept) >= len(own_words)
