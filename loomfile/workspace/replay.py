"""Makes a stage's commits again on a checkout that has changed since."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from loomfile.model.snapshot import OWN_REFS, Change, Snapshot, from_folder, some_of
from loomfile.workspace.repo import Repo

# These describe the old commit. The author, the committer and their dates stay, so a replay always gives the same id.
_OLD_HEADERS = re.compile(rb"^(tree|parent|gpgsig[\w-]*) .*\n( .*\n)*", re.MULTILINE)


class Replayed(NamedTuple):
    change: Change
    notices: Sequence[str] = ()  # of how its commits differ from those that the stage made


def replay_commits(repo: Repo, change: Change, onto: Snapshot) -> Replayed | None:
    """Returns the change as if the stage had found the HEAD and index of `onto`, or None if its commits do not apply.

    Its files stay as they are, for `Workspace.rebase` to merge.
    """
    before, after = change.before, change.after
    replay = _Replay(repo, before, onto)
    if before.head == after.head:
        return Replayed(replay.with_index(change))
    if before.head == onto.head and not replay.outdated_in(after):
        return Replayed(change)
    if not (after.head and onto.head) or repo.leaves_history(before.head, after.head):
        return None
    commits, notices = _commits_on(repo, before.head, after.head), list[str]()
    if (replayed := replay.one_by_one(commits)) is None:
        if (replayed := replay.as_one(commits, after.head)) is None:
            return None
        notices.append("its commits no longer apply one by one, so they are made again as one")
    if outdated := [from_folder(path, repo.prefix) for path in replay.outdated_in(after)]:
        notices.append(f"{some_of(outdated)} changed after it had committed that, so its commits follow the change")
    head = replayed[after.head]
    old = repo.tree_of(after.head)
    staged = replay.carry(old, after.staged or old, repo.tree_of(head)) or repo.tree_of(head)
    made_refs = {name: target for name, target in after.refs.items() - before.refs.items() if target}
    moved = {name: _moved(repo, target, replayed) for name, target in made_refs.items() if name.startswith(OWN_REFS)}
    after = after._replace(head=head, staged=staged, refs={**after.refs, **moved})
    return Replayed(change._replace(before=before._replace(head=onto.head, staged=onto.staged), after=after), notices)


def uses_git(change: Change) -> bool:
    """Whether the stage has committed or staged anything."""
    return (change.before.head, change.before.staged) != (change.after.head, change.after.staged)


def holds_deleted_work(repo: Repo, change: Change, onto: Snapshot) -> bool:
    """Whether its commits or index hold a file that it found uncommitted, and that has been deleted since."""
    since = repo.differences(change.before.tree, onto.tree)
    outdated = _Replay(repo, change.before, onto).outdated_in(change.after)
    return any(since.get(path, "").endswith("D") for path in outdated)


def _commits_on(repo: Repo, base: str | None, tip: str) -> dict[str, list[str]]:
    """Returns the commits that build on `base`, oldest first, with their parents. Those of a merged branch stay."""
    made = (f"{base}..{tip}", "--ancestry-path") if base else (tip,)
    lines = repo.git("rev-list", "--reverse", "--topo-order", "--parents", *made, "--").splitlines()
    return {commit: parents or [""] for commit, *parents in map(str.split, lines)}


class _Replay:
    """Takes the trees of a stage's commits and index from the files that it was given to today's.

    `git add -A` also takes the files that were uncommitted when the stage began. Where those have been edited, deleted
    or committed since, it is made to take them as they are today, with the stage's own edits.
    """

    def __init__(self, repo: Repo, before: Snapshot, onto: Snapshot) -> None:
        self._repo, self._before, self._onto = repo, before, onto
        self._start = start = repo.tree_of(before.head)
        uncommitted = {path for tree in (before.tree, before.staged or start) for path in repo.differences(start, tree)}
        since = {*repo.differences(before.tree, onto.tree), *repo.differences(start, repo.tree_of(onto.head))}
        self._outdated = uncommitted & since

    def outdated_in(self, after: Snapshot) -> list[str]:
        """Returns the files that it committed or staged as it found them, and that have changed since."""
        repo, before = self._repo, self._before
        if not self._outdated:
            return []
        taken = repo.touched(before.head, after.head) if after.head and after.head != before.head else set()
        taken.update(repo.differences(before.staged or self._start, after.staged or self._start))
        return sorted(taken & self._outdated & repo.differences(before.tree, self._onto.tree).keys())

    def with_index(self, change: Change) -> Change:
        """Returns a change that has no commits with what it staged in today's index."""
        old, new, onto = self._before.staged, change.after.staged, self._onto.staged
        if not (old and new and onto and self.outdated_in(change.after)):
            return change
        staged = self.carry(old, new, onto) or onto
        return change._replace(before=self._before._replace(staged=onto), after=change.after._replace(staged=staged))

    def one_by_one(self, commits: Mapping[str, Sequence[str]]) -> dict[str, str] | None:
        """Returns each commit's new id, or None if one does not apply."""
        repo, replayed = self._repo, {self._before.head or "": self._onto.head or ""}
        for commit, parents in commits.items():
            ours = next(parent for parent in parents if parent in replayed)  # the others are of a branch that it merged
            tree = self.carry(repo.tree_of(ours or None), repo.tree_of(commit), repo.tree_of(replayed[ours]))
            if tree is None:
                return None
            replayed[commit] = _commit_like(repo, [commit], tree, [replayed.get(one, one) for one in parents])
        return replayed

    def as_one(self, commits: Mapping[str, Sequence[str]], tip: str) -> dict[str, str] | None:
        """Returns, for each commit, the id of one that has all their changes; or None if that does not apply."""
        repo, base, head = self._repo, self._before.head or "", self._onto.head or ""
        if (tree := self.carry(self._start, repo.tree_of(tip), repo.tree_of(head))) is None:
            return None
        merged = [one for parents in commits.values() for one in parents if one not in commits and one != base]
        commit = _commit_like(repo, list(commits), tree, list(dict.fromkeys([head, *merged])))
        return {base: head, **dict.fromkeys(commits, commit)}

    def carry(self, old: str, new: str, onto: str) -> str | None:
        """Applies the difference between two of the stage's trees to one of today's. Returns None for a conflict."""
        repo, given = self._repo, self._before.tree
        taken = self._outdated & repo.differences(old, new).keys()
        merge = repo.rebase_tree(old, self._with(new, taken, old), onto)
        today = repo.rebase_tree(given, self._with(given, taken, new), self._onto.tree)
        if not merge.clean:
            return None
        # A commit that puts such a file back to HEAD's takes it out again.
        put_back = taken - repo.differences(self._start, new).keys()
        if not today.clean and not put_back.issuperset(today.conflicts):
            return None
        return self._with(self._with(merge.tree, taken, today.tree), put_back, repo.tree_of(self._onto.head))

    def _with(self, tree: str, paths: Collection[str], source: str) -> str:
        """Returns the tree with these paths as `source` has them."""
        differences = self._repo.differences(tree, source) if paths else {}
        entries = {path: differences[path].split() for path in paths if path in differences}
        return self._repo.edit_tree(tree, entries) if entries else tree


def _moved(repo: Repo, target: str, replayed: Mapping[str, str]) -> str:
    """Returns where a branch or tag points once the commits are replayed. An annotated tag is made again, unsigned."""
    commit = repo.git.optional("rev-parse", "--quiet", "--verify", f"{target}^{{commit}}") or target
    if commit == target or commit not in replayed:
        return replayed.get(target, target)
    tag = repo.git.output("cat-file", "tag", target).partition(b"-----BEGIN ")[0]
    content = tag.replace(commit.encode(), replayed[commit].encode(), 1)
    return repo.git("hash-object", "-t", "tag", "-w", "--stdin", stdin=content)


def _commit_like(repo: Repo, commits: Sequence[str], tree: str, parents: Sequence[str]) -> str:
    """Makes a commit with the messages of these, and the author and dates of the last."""
    parts = [repo.git.output("cat-file", "commit", commit).partition(b"\n\n") for commit in commits]
    headers, message = parts[-1][0], b"\n".join(part[2] for part in parts)
    start = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in parents)]).encode()
    content = start + _OLD_HEADERS.sub(b"", headers + b"\n") + b"\n" + message
    return repo.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=content)
