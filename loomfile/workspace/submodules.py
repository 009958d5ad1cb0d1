"""Checks out submodules for a stage to read, and names changes inside one, which belong to another repository."""

import os
import shlex
from pathlib import Path

from loomfile.model.snapshot import from_folder, some_of
from loomfile.workspace.base import Say
from loomfile.workspace.folders import is_cache_or_dependency, remove
from loomfile.workspace.git import Git, nul_joined
from loomfile.workspace.repo import SUBMODULE, Repo


def _submodules(listing: dict[str, str]) -> dict[str, str]:
    return {path: entry.split()[2] for path, entry in listing.items() if entry.startswith(SUBMODULE)}


def populate(repo: Repo, tree: str, root: Path, *, keep_ignored: bool) -> None:
    """Clones into `root` the submodules that the checkout has, borrowing its objects. `setup` may have built there."""
    if not (root / ".gitmodules").exists():
        return
    for path, commit in _submodules(repo.listing(tree)).items():
        in_checkout = (repo.root / path / ".git").exists()
        if not (root / path / ".git").exists():  # `workspace.setup` may have fetched one that the checkout lacks
            remove(root / path)
            if not in_checkout:
                (root / path).mkdir(parents=True)
                continue
            Git(root)("clone", "--quiet", "--shared", "--no-checkout", str(repo.root / path), path)
            # A push from there must not reach the user's own clone.
            origin = Git(repo.root / path).optional("config", "remote.origin.url") or os.devnull
            Git(root / path)("remote", "set-url", "origin", origin)
        git = Git(root / path)
        git("checkout", "--quiet", "--force", "--detach", commit)
        git("clean", "-ffdq" if keep_ignored else "-ffdqx")
        if in_checkout:
            populate(
                Repo(Git(repo.root / path), repo.root / path, None, repo.common_dir),
                commit,
                root / path,
                keep_ignored=keep_ignored,
            )


def _is_edited(folder: Path, commit: str) -> bool:
    if not (folder / ".git").exists():
        return folder.is_dir() and any(folder.iterdir())
    git = Git(folder)
    return git("rev-parse", "HEAD") != commit or bool(git("status", "--porcelain", "--untracked-files=normal"))


def edited(repo: Repo, tree: str, root: Path) -> list[str]:
    """Returns the submodules below `root` that differ from the commits that the tree names."""
    if not (root / ".gitmodules").exists():
        return []
    return [path for path, commit in _submodules(repo.listing(tree)).items() if _is_edited(root / path, commit)]


def edited_files(root: Path, submodule: str) -> list[str]:
    """Returns a submodule's changed and untracked files, from `root`."""
    if not (root / submodule / ".git").exists():
        return []
    git = Git(root / submodule)
    changed = git.fields("diff", "-z", "--name-only", "--no-renames", "HEAD")
    return [
        f"{submodule}/{path}" for path in (*changed, *git.fields("ls-files", "-z", "--others", "--exclude-standard"))
    ]


def report_edits(repo: Repo, tree: str, root: Path, outer: Git, patch: Path, say: Say) -> list[str]:
    """Names what a stage changed in the submodules below `root`, and saves it as a patch. Returns those submodules.

    Caches, and new files that the outer repository would ignore, are not named.
    """
    paths, names, diffs = edited(repo, tree, root), [], b""
    for path in paths:
        if not (root / path / ".git").exists():
            names += [f"{path}/{name}" for name in os.listdir(root / path) if not is_cache_or_dependency(f"{name}/")]
            continue
        git, commit = Git(root / path), _submodules(repo.listing(tree))[path]
        new = (f"{path}/{name}" for name in git.fields("ls-files", "-z", "--others", "--exclude-standard"))
        if real := _not_litter(outer, list(new)):
            added = nul_joined(name.removeprefix(f"{path}/") for name in real)
            git.attempt("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul", stdin=added)
        changed = git.fields("diff", "-z", "--name-only", "--no-renames", commit)
        names += [f"{path}/{name}" for name in changed] or [path] * (git("rev-parse", "HEAD") != commit)
        diffs += git.output(
            "diff-index", "-p", "--binary", f"--src-prefix=a/{path}/", f"--dst-prefix=b/{path}/", commit
        )
    if names:
        said = some_of([from_folder(name, repo.prefix) for name in names], 10)
        cure = ""
        if diffs:
            patch.write_bytes(diffs)
            cure = f". To take them, run this at the top of your checkout: git apply {shlex.quote(str(patch))}"
        say(f"its changes inside a submodule are left out of its result and its checks: {said}{cure}")
    return paths


def _not_litter(outer: Git, paths: list[str]) -> list[str]:
    if not (paths := [path for path in paths if not is_cache_or_dependency(path)]):
        return []
    git = Git(outer.cwd, outer.env, options=("--no-literal-pathspecs",))  # which `check-ignore` refuses
    found = git.attempt("check-ignore", "--no-index", "-z", "--stdin", stdin=nul_joined(f"./{path}" for path in paths))
    ignored = set(os.fsdecode(found.stdout).split("\0"))
    return [path for path in paths if f"./{path}" not in ignored]
