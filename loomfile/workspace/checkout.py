"""Applies a run's result: to the checkout, or to a new branch."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.snapshot import Snapshot
from loomfile.workspace.base import Say
from loomfile.workspace.git import Git, nul_joined
from loomfile.workspace.repo import SNAPSHOT_AUTHOR, Merge, Repo
from loomfile.workspace.undo import Undo


def merge_into(repo: Repo, now: Snapshot, base: Snapshot, origin: Snapshot, result: Snapshot) -> Merge:
    """Returns what the checkout is to become. `origin` is what it held when the run began."""
    # That may have been an earlier result. Where the user has taken it back since, this one is applied afresh.
    earlier = repo.differences(origin.tree, base.tree)
    undone = {
        path: entry.split() for path, entry in earlier.items() if path not in repo.differences(base.tree, now.tree)
    }
    return repo.rebase_tree(repo.edit_tree(origin.tree, undone) if undone else origin.tree, result.tree, now.tree)


def obstacle(repo: Repo, old: str, new: str) -> str | None:
    """Returns what keeps the checkout from being changed from one tree to the other, or None."""
    changes = repo.differences(old, new)
    return next(filter(None, (_obstacle(repo.root, path, changes) for path in changes)), None)


def write(repo: Repo, lock: int, old: str, new: str, retry: str) -> None:
    """Changes the checkout from one tree to the other, wholly or not at all. `lock` is from `Undo.locked`."""
    undo = Undo(repo)
    if patch := repo.diff(old, new, "-p", "--binary", "--no-renames"):
        with undo.on_failure(old, new, retry):
            (file := undo.folder / "patch").write_bytes(patch)  # a pipe would end early if loom were killed
            git = Git(repo.root, repo.git.env, (lock,))
            done = git.attempt("apply", "--whitespace=nowarn", "--no-ignore-whitespace", str(file))
            if done.returncode or b"unable to unlink" in done.stderr:  # of which git only warns
                why = signal.strsignal(-done.returncode) if done.returncode < 0 else os.fsdecode(done.stderr)
                raise LoomError(
                    f"git could not write the changes, so nothing was applied: {why}".strip(),
                    "Clear that and retry.",
                )


def ignored_in_checkout(repo: Repo, paths: list[str]) -> list[str]:
    """Returns those of these files that git neither tracks nor would add."""
    if not paths or repo.git_dir is None:
        return []
    git = Git(repo.root, repo.git.env, options=("--no-literal-pathspecs",))  # which `check-ignore` refuses
    found = git.attempt("check-ignore", "-z", "--stdin", stdin=nul_joined(f"./{path}" for path in paths))
    return [path.removeprefix("./") for path in os.fsdecode(found.stdout).split("\0")[:-1]]


def _obstacle(root: Path, path: str, changes: Mapping[str, str]) -> str | None:
    """Returns what keeps one path from being written. `git apply` would find it only after changing other files."""
    ancestor = next(up for up in Path(path).parents if os.path.lexists(root / up))
    if (root / ancestor).is_symlink() or not (root / ancestor).is_dir():
        return None if str(ancestor) in changes else f"{ancestor}, which git does not track, is in the way of {path}"
    if not os.access(root / ancestor, os.W_OK):
        return f"the folder of {path} is read-only"
    if not changes[path].endswith("A"):
        return None if os.path.lexists(root / path) else f"{path} is outside your sparse checkout"
    if not os.path.lexists(root / path) or any(str(up) in changes for up in Path(path).parents):
        return None
    # A folder that the changes empty makes way for a file.
    leaving = {left for one in changes if one.startswith(f"{path}/") for left in (root / one, *(root / one).parents)}
    if stays := next((one for one in (root / path, *(root / path).rglob("*")) if one not in leaving), None):
        return f"{stays.relative_to(root)}, which git does not track, is in the way"
    return None


def commit_to_branch(
    repo: Repo, base: Snapshot, result: Snapshot, branch: str, message: str, say: Say = lambda said: None
) -> list[str]:
    """Commits the run's changes, and none of the user's, to a new branch. Returns the paths that changed.

    The branch starts from the commit that the run began at.
    """
    ref = f"refs/heads/{branch}"
    if branch.startswith("-") or branch == "HEAD" or repo.git.optional("check-ref-format", ref) is None:
        raise UsageError(f"`{branch}` is not a valid branch name")
    if repo.git.optional("rev-parse", "--quiet", "--verify", ref) or repo.git.optional("symbolic-ref", "HEAD") == ref:
        raise UsageError(f"the branch {branch} exists already", "Name a new one.")
    start = repo.tree_of(base.head)
    merge = repo.rebase_tree(base.tree, result.tree, start)
    if not merge.clean:
        raise LoomError(
            f"the run's changes to {', '.join(merge.conflicts)} build on changes of yours that were not committed",
            "Apply them to the checkout instead, or commit yours and run again.",
        )
    paths = list(repo.differences(start, merge.tree))
    if not paths:
        return []
    tip = result.head or base.head
    if tip and tip != base.head and (why := _why_commits_are_unusable(repo, base, tip, result)):
        say(f"The stages' commits {why}, so their changes go on the branch as one commit.")
        tip = base.head
    if repo.tree_of(tip) != merge.tree:
        git = repo.git
        if git.optional("var", "GIT_AUTHOR_IDENT") is None or git.optional("var", "GIT_COMMITTER_IDENT") is None:
            git = git.with_env(**{name: value for name, value in SNAPSHOT_AUTHOR.items() if "DATE" not in name})
        sign = ("-S",) if git.optional("config", "--type=bool", "commit.gpgSign") == "true" else ()
        tip = git("commit-tree", *sign, *(("-p", tip) if tip else ()), merge.tree, stdin=os.fsencode(message))
    _give_to_user(repo, str(tip))
    repo.user_git("update-ref", ref, str(tip), "")
    return paths


def _give_to_user(repo: Repo, commit: str) -> None:
    """Copies a commit, with what it adds to the user's history, from the store into their repository."""
    options = ("--objects", "--missing=allow-promisor", commit, "--not", "--all")
    objects = repo.git.output("rev-list", *options)
    repo.user_git("index-pack", "--stdin", stdin=repo.git.output("pack-objects", "--stdout", "--quiet", stdin=objects))
    if repo.user_git.optional("rev-list", "--quiet", *options) is None:
        raise LoomError(
            "the stages' commits build on history that your shallow clone lacks; nothing was committed",
            "Run `git fetch --unshallow`, and apply again.",
        )


def _why_commits_are_unusable(repo: Repo, base: Snapshot, tip: str, result: Snapshot) -> str | None:
    if repo.leaves_history(base.head, tip):
        return "do not build on the commit that the run began at"
    if repo.committed_work(base, tip):
        return "hold uncommitted work of yours"
    return "hold artifacts" if repo.touched(base.head, tip) & result.artifacts.keys() else None
