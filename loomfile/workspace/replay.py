"""Makes a stage's commits again on a HEAD that has moved since."""

import re
from collections.abc import Mapping

from loomfile.model.snapshot import OWN_REFS, Change, Snapshot
from loomfile.workspace.repo import Repo

# These describe the old commit. The author, the committer and their dates stay, so a replay always gives the same id.
_OLD_HEADERS = re.compile(rb"^(tree|parent|gpgsig[\w-]*) .*\n( .*\n)*", re.MULTILINE)


def replay_commits(repo: Repo, change: Change, onto: Snapshot) -> Change | None:
    """Returns the change as if the stage had found the HEAD and index of `onto`, or None if its commits do not apply.

    Its files stay as they are, for `Workspace.rebase` to merge.
    """
    before, after = change.before, change.after
    if not (after.head and onto.head) or repo.leaves_history(before.head, after.head):
        return None
    if _holds_withdrawn_work(repo, change, onto):
        return None
    made = (after.head, *([f"^{before.head}"] if before.head else []))
    replayed = {before.head or "": onto.head}
    for line in repo.git("rev-list", "--reverse", "--topo-order", "--parents", *made, "--").splitlines():
        commit, *parents = line.split()
        first = parents[0] if parents else ""
        if first not in replayed:
            return None
        merge = repo.rebase_tree(repo.tree_of(first or None), repo.tree_of(commit), repo.tree_of(replayed[first]))
        if not merge.clean:
            return None
        replayed[commit] = _commit_like(repo, commit, merge.tree, [replayed.get(one, one) for one in parents or [""]])
    head = replayed[after.head]
    index = repo.rebase_tree(repo.tree_of(after.head), after.staged or repo.tree_of(after.head), repo.tree_of(head))
    made_refs = {name: target for name, target in after.refs.items() - before.refs.items() if target}
    moved = {name: _moved(repo, target, replayed) for name, target in made_refs.items() if name.startswith(OWN_REFS)}
    staged = index.tree if index.clean else repo.tree_of(head)
    after = after._replace(head=head, staged=staged, refs={**after.refs, **moved})
    return change._replace(before=before._replace(head=onto.head, staged=onto.staged), after=after)


def _holds_withdrawn_work(repo: Repo, change: Change, onto: Snapshot) -> bool:
    """Whether its commits hold an uncommitted file of the user's that the user has since deleted."""
    since = repo.differences(change.before.tree, onto.tree)
    return any(since.get(path, "").endswith("D") for path in repo.committed_work(change.before, change.after.head))


def _moved(repo: Repo, target: str, replayed: Mapping[str, str]) -> str:
    """Returns where a branch or tag points once the commits are replayed. An annotated tag is made again, unsigned."""
    commit = repo.git.optional("rev-parse", "--quiet", "--verify", f"{target}^{{commit}}") or target
    if commit == target or commit not in replayed:
        return replayed.get(target, target)
    tag = repo.git.output("cat-file", "tag", target).partition(b"-----BEGIN ")[0]
    content = tag.replace(commit.encode(), replayed[commit].encode(), 1)
    return repo.git("hash-object", "-t", "tag", "-w", "--stdin", stdin=content)


def _commit_like(repo: Repo, commit: str, tree: str, parents: list[str]) -> str:
    headers, _, message = repo.git.output("cat-file", "commit", commit).partition(b"\n\n")
    start = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in parents)]).encode()
    content = start + _OLD_HEADERS.sub(b"", headers + b"\n") + b"\n" + message
    return repo.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=content)
