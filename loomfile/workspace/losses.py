"""Finding the user's uncommitted work that a result would take away, as after an agent's `git checkout .`."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from loomfile.model.files import Files
from loomfile.workspace.repo import SUBMODULE, Repo

_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? .*\n((?:[-+\\].*\n)*)", re.MULTILINE)


class Hunk(NamedTuple):
    start: int  # the number of old lines before it
    end: int
    lines: list[bytes]  # each with its + or -


def lost_work(repo: Repo, base: Files, result: Files, paths: Iterable[str]) -> dict[str, str]:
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
        elif _is_edit(uncommitted[path]) and _is_edit(from_head[path]):
            committed = repo.listing(head)[path].split()[2]
            mine, theirs = (_hunks(repo, committed, entry.split()[1]) for entry in (uncommitted[path], from_head[path]))
            if _drops_a_hunk(mine, theirs):
                lost[path] = "undoes an edit of yours"
    return lost


def _is_edit(entry: str) -> bool:
    return entry.endswith("M") and not entry.startswith(SUBMODULE)


def _hunks(repo: Repo, old: str, new: str) -> list[Hunk]:
    options = ("-U0", "--inter-hunk-context=0", "--no-color", "--no-ext-diff", "--no-textconv")
    hunks = []
    for first, count, body in _HUNK.findall(repo.git.output("diff", *options, old, new)):
        start = int(first) if count == b"0" else int(first) - 1
        hunks.append(Hunk(start, start + int(count or 1), [line for line in body.split(b"\n") if line[1:].strip()]))
    return hunks


def _drops_a_hunk(mine: list[Hunk], theirs: list[Hunk]) -> bool:
    """Whether a place that the user had edited is as committed again. One that was rewritten or moved is not."""
    touched = {place for hunk in theirs for place in range(hunk.start, hunk.end + 1)}
    missing = Counter(line for hunk in mine for line in hunk.lines) - Counter(line for h in theirs for line in h.lines)
    untouched = (hunk for hunk in mine if touched.isdisjoint(range(hunk.start, hunk.end + 1)))
    return any(line in missing for hunk in untouched for line in hunk.lines)
