"""Merging the files of branches that meet, with their true ancestry."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot, ref_in_words, some_of
from loomfile.workspace.base import Say
from loomfile.workspace.git import GitError
from loomfile.workspace.repo import Merge, Repo


class Conflict(NamedTuple):
    paths: tuple[str, ...]
    ours: str  # the stages that changed them
    theirs: str
    tree: str  # both sides, between conflict markers

    def __str__(self) -> str:
        where = some_of(self.paths, 10)
        return f"{self.ours} and {self.theirs} made conflicting changes to {where or 'the same folder'}"


def merge_trees(repo: Repo, ours: Snapshot, theirs: Snapshot) -> str | Conflict:
    if ours.commit == theirs.commit:
        return ours.tree
    merge = repo.merge(ours.commit, theirs.commit)
    return merge.tree if merge.clean else _describe(repo, merge, ours.commit, theirs.commit)


def _describe(repo: Repo, merge: Merge, ours: str, theirs: str) -> Conflict:
    def authors(side: str, other: str) -> str:
        log = ("log", "--no-merges", "--format=%s", f"{other}..{side}", "--")
        labels = repo.git(*log, *merge.conflicts[:100]) or repo.git(*log)
        return ", ".join(dict.fromkeys(reversed(labels.splitlines()))) or "a merge"

    names = {ours: authors(ours, theirs), theirs: authors(theirs, ours)}
    # git labels the markers with commit ids. Names tell more, and stay the same from run to run.
    relabelled = {}
    for path in merge.conflicts:
        mode, kind, blob = repo.listing(merge.tree).get(path, "- - -").split()
        if kind == "blob":
            content = repo.git.output("cat-file", "blob", blob)
            for commit, name in names.items():
                content = content.replace(commit.encode(), os.fsencode(name))
            relabelled[path] = (mode, repo.git("hash-object", "-w", "--stdin", stdin=content))
    return Conflict(merge.conflicts, names[ours], names[theirs], repo.edit_tree(merge.tree, relabelled))


def combine(repo: Repo, ours: Snapshot, theirs: Snapshot, tree: str, base: Snapshot, say: Say) -> Snapshot:
    """Returns both sides as one, given their merged tree."""
    same = ours.commit == theirs.commit and tree == ours.tree
    commit = ours.commit if same else repo.commit(tree, "merge", ours.commit, theirs.commit)
    artifacts = dict(ours.artifacts)
    for path, entry in theirs.artifacts.items():
        rival = artifacts.get(path, entry)
        if rival.generation == entry.generation and rival != entry:
            say(f"two stages made different artifacts at {path}; the later one in the file is kept")
        artifacts[path] = entry if entry.generation >= rival.generation else rival
    folders = tuple(sorted({*ours.folders, *theirs.folders}))
    head, staged = _merge_git_state(repo, ours, theirs, base)
    shared = ours.branch if ours.branch == theirs.branch else ""
    refs = _merge_refs(repo, ours.refs, theirs.refs, shared, say)
    branches = {side.branch for side in (ours, theirs) if side.branch and refs[f"refs/heads/{side.branch}"] == head}
    if head and shared:
        refs[f"refs/heads/{shared}"], branches = head, {shared}
    branch = branches.pop() if len(branches) == 1 else ""
    return Snapshot(tree, commit, head, staged, artifacts, merge_histories(ours, theirs), folders, refs, branch)


def _merge_refs(
    repo: Repo, ours: Mapping[str, str], theirs: Mapping[str, str], shared: str, say: Say
) -> dict[str, str]:
    """Returns the refs of both sides. `shared` is a branch that both are on, which is left to the caller."""
    refs = {**ours, **theirs}
    for name in ours.keys() & theirs.keys() - {f"refs/heads/{shared}"}:
        mine, other = ours[name], theirs[name]
        if mine == other:
            continue
        if not (mine and other):
            refs[name] = ""
        elif repo.descends(mine, other):
            refs[name] = mine
        elif not repo.descends(other, mine) and ref_in_words(name):
            say(f"two stages left {ref_in_words(name)} at different commits; the later one in the file is kept")
    return dict(sorted(refs.items()))


def merge_histories(*sides: Snapshot) -> str:
    histories = sorted({side.history for side in sides} - {""})
    return digest(histories) if histories[1:] else "".join(histories)


def _merge_git_state(repo: Repo, ours: Snapshot, theirs: Snapshot, base: Snapshot) -> tuple[str | None, str | None]:
    states = {(side.head, side.staged) for side in (ours, theirs)} - {(base.head, base.staged)}
    if len(states) < 2:
        return states.pop() if states else (base.head, base.staged)
    if not (ours.head and theirs.head) or ours.head == theirs.head:
        return ours.head or theirs.head, None
    for older, newer in ((ours, theirs), (theirs, ours)):
        if repo.descends(str(newer.head), str(older.head)):
            return newer.head, newer.staged
    merge = repo.merge(ours.head, theirs.head)
    # Where the commits conflict, the merged files show how that was settled, as uncommitted changes.
    tree = merge.tree if merge.clean else f"{ours.head}^{{tree}}"
    try:
        return repo.commit(tree, "Merge the commits of parallel stages", ours.head, theirs.head), None
    except GitError as error:
        raise GitError(f"the commits of parallel stages cannot be merged: {error.message}") from None
