"""Bringing a run's result home: into the checkout, or onto a new branch."""

import os

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.files import Files
from loomfile.workspace.repo import SNAPSHOT_AUTHOR, Repo
from loomfile.workspace.scan import snapshot_checkout


def apply_to_checkout(repo: Repo, origin: Files, result: Files, retry: str) -> list[str]:
    """As uncommitted changes, wholly or not at all. Returns the paths that changed."""
    now = snapshot_checkout(repo)
    merge = repo.transplant(origin.tree, result.tree, now.tree)
    if not merge.clean:
        raise LoomError(
            f"the run and your checkout both changed {', '.join(merge.conflicts)}; nothing was applied",
            f"Put the run's changes on a branch with `{retry} --branch NAME`, or undo yours and apply again.",
        )
    if patch := repo.diff(now.tree, merge.tree, "-p", "--binary", "--no-renames"):
        done = repo.git.attempt("apply", "--whitespace=nowarn", "--no-ignore-whitespace", stdin=patch)
        if done.returncode:
            raise LoomError(f"git refused the changes: {os.fsdecode(done.stderr).strip()}", "Clear that and retry.")
    return list(repo.differences(now.tree, merge.tree))


def commit_to_branch(repo: Repo, base: Files, result: Files, branch: str, message: str) -> list[str]:
    """The run's changes and none of the user's, on top of the commit that the run began at."""
    ref = f"refs/heads/{branch}"
    if branch.startswith("-") or branch == "HEAD" or repo.git.optional("check-ref-format", ref) is None:
        raise UsageError(f"`{branch}` is not a valid branch name")
    if repo.git.optional("rev-parse", "--quiet", "--verify", ref) or repo.git.optional("symbolic-ref", "HEAD") == ref:
        raise UsageError(f"the branch {branch} exists already", "Name a new one.")
    start = _tree_of(repo, base.head)
    merge = repo.transplant(base.tree, result.tree, start)
    if not merge.clean:
        raise LoomError(
            f"the run's changes to {', '.join(merge.conflicts)} build on changes of yours that were not committed",
            "Apply them to the checkout instead, or commit yours and run again.",
        )
    paths = list(repo.differences(start, merge.tree))
    if not paths:
        return []
    # Stages' own commits are kept unless they took in uncommitted work of the user's.
    theirs = repo.differences(start, base.tree).keys() | repo.differences(start, base.staged or start).keys()
    own_commits = result.head and base.head and result.head != base.head
    tip = base.head
    if own_commits:
        touched = repo.git.fields(
            "log", "-z", "-m", "--format=", "--name-only", "--no-renames", f"{tip}..{result.head}"
        )
        tip = tip if theirs & set(touched) else result.head
    if _tree_of(repo, tip) != merge.tree:
        git = repo.git
        if git.optional("var", "GIT_AUTHOR_IDENT") is None or git.optional("var", "GIT_COMMITTER_IDENT") is None:
            git = git.with_env(**{name: value for name, value in SNAPSHOT_AUTHOR.items() if "DATE" not in name})
        sign = ("-S",) if git.optional("config", "--type=bool", "commit.gpgSign") == "true" else ()
        tip = git("commit-tree", *sign, *(("-p", tip) if tip else ()), merge.tree, stdin=os.fsencode(message))
    repo.git("update-ref", ref, str(tip), "")
    return paths


def _tree_of(repo: Repo, commit: str | None) -> str:
    return repo.git("rev-parse", f"{commit}^{{tree}}") if commit else repo.git("mktree")
