"""Bringing a run's result home: into the checkout, or onto a new branch."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.files import Files
from loomfile.workspace.base import Say
from loomfile.workspace.git import Git
from loomfile.workspace.repo import SNAPSHOT_AUTHOR, Repo
from loomfile.workspace.scan import snapshot_checkout
from loomfile.workspace.undo import Undo


def apply_to_checkout(repo: Repo, base: Files, origin: Files, result: Files, retry: str, say: Say) -> list[str]:
    """As uncommitted changes, wholly or not at all. Returns the paths that changed."""
    undo = Undo(repo)
    with undo.locked() as lock:
        if undo.recover():
            say("An earlier apply was interrupted half-way, so your files were first put back as they were.")
        old, new = _before_and_after(repo, base, origin, result, retry)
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
    return list(repo.differences(old, new))


def _before_and_after(repo: Repo, base: Files, origin: Files, result: Files, retry: str) -> tuple[str, str]:
    """The checkout's tree, and what it is to become."""
    now = snapshot_checkout(repo)
    # The checkout may have held an earlier result when the run began. Where the user has taken that back
    # since, this one is applied afresh.
    earlier = repo.differences(origin.tree, base.tree)
    undone = {
        path: entry.split() for path, entry in earlier.items() if path not in repo.differences(base.tree, now.tree)
    }
    merge = repo.transplant(repo.edit_tree(origin.tree, undone) if undone else origin.tree, result.tree, now.tree)
    if not merge.clean:
        raise LoomError(
            f"the run and your checkout both changed {', '.join(merge.conflicts)}; nothing was applied",
            f"Put the run's changes on a branch with `{retry} --branch NAME`, or undo yours and apply again.",
        )
    changes = repo.differences(now.tree, merge.tree)
    for path in changes:
        if obstacle := _obstacle(repo.root, path, changes):
            raise LoomError(
                f"{obstacle}; nothing was applied",
                f"Clear that and apply again, or put the run's changes on a branch with `{retry} --branch NAME`.",
            )
    return now.tree, merge.tree


def _obstacle(root: Path, path: str, changes: Mapping[str, str]) -> str | None:
    """`git apply` meets these only when it has written, or deleted, part of the files."""
    place = next(up for up in Path(path).parents if os.path.lexists(root / up))
    if (root / place).is_symlink() or not (root / place).is_dir():
        return None if str(place) in changes else f"{place}, which git does not track, is in the way of {path}"
    if not os.access(root / place, os.W_OK):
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
    repo: Repo, base: Files, result: Files, branch: str, message: str, say: Say = lambda said: None
) -> list[str]:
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
    tip = result.head or base.head
    if tip and tip != base.head and (why := _objection_to_commits(repo, base, tip, result)):
        say(f"The stages' commits {why}, so their changes go on the branch as one commit.")
        tip = base.head
    if _tree_of(repo, tip) != merge.tree:
        git = repo.git
        if git.optional("var", "GIT_AUTHOR_IDENT") is None or git.optional("var", "GIT_COMMITTER_IDENT") is None:
            git = git.with_env(**{name: value for name, value in SNAPSHOT_AUTHOR.items() if "DATE" not in name})
        sign = ("-S",) if git.optional("config", "--type=bool", "commit.gpgSign") == "true" else ()
        tip = git("commit-tree", *sign, *(("-p", tip) if tip else ()), merge.tree, stdin=os.fsencode(message))
    repo.git("update-ref", ref, str(tip), "")
    return paths


def _objection_to_commits(repo: Repo, base: Files, tip: str, result: Files) -> str | None:
    if base.head and repo.git.optional("merge-base", "--is-ancestor", base.head, tip) is None:
        return "do not build on the commit that the run began at"
    start, touched = _tree_of(repo, base.head), repo.touched(base.head, tip)
    if any(touched & repo.differences(start, tree).keys() for tree in (base.tree, base.staged or start)):
        return "hold uncommitted work of yours"
    return "hold artifacts" if touched & result.artifacts.keys() else None


def _tree_of(repo: Repo, commit: str | None) -> str:
    return repo.git("rev-parse", f"{commit}^{{tree}}") if commit else repo.git("mktree")
