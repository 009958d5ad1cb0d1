"""Checks out submodules for a stage to read, and names changes inside one, which belong to another repository."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from loomfile.model.snapshot import from_folder, some_of
from loomfile.workspace.base import Say
from loomfile.workspace.folders import is_cache_or_dependency, remove
from loomfile.workspace.git import Git, nul_joined
from loomfile.workspace.git_template import GitTemplate, packed_refs, write_ref
from loomfile.workspace.objects import make_folders
from loomfile.workspace.repo import SUBMODULE, Repo
from loomfile.workspace.scan import ignored_paths


def _submodules(listing: dict[str, str]) -> dict[str, str]:
    return {path: entry.split()[2] for path, entry in listing.items() if entry.startswith(SUBMODULE)}


def populate(repo: Repo, tree: str, root: Path) -> None:
    """Checks out in `root` the submodules that the checkout has, each with a new git directory like the user's."""
    if not (root / ".gitmodules").exists():
        return
    for path, commit in _submodules(repo.listing(tree)).items():
        folder, in_checkout = root / path, (repo.root / path / ".git").exists()
        if not (folder / ".git").exists():  # `workspace.setup` may have fetched one that the checkout lacks
            remove(folder)
            folder.mkdir(parents=True)
        if in_checkout:
            _make_git_directory(*_users(repo.root / path), folder, commit)
        if (folder / ".git").exists():
            Git(folder)("checkout", "--quiet", "--force", "--detach", commit)
        if in_checkout:
            populate(_users(repo.root / path)[0], commit, folder)


@cache
def _users(folder: Path) -> tuple[Repo, GitTemplate]:
    repo = Repo.open(folder, with_store=False)
    return repo, GitTemplate(repo)


def _make_git_directory(users: Repo, template: GitTemplate, folder: Path, commit: str) -> None:
    git_dir = folder / ".git"
    if git_dir.is_symlink() or not git_dir.is_dir():
        remove(git_dir)
        git_dir.mkdir()
    for name in set(os.listdir(git_dir)) - {"index"}:
        remove(git_dir / name)
    make_folders(git_dir, [str(users.common_dir / "objects")])
    template.copy_files(git_dir, folder)
    (git_dir / "config").write_bytes(template.config())
    (git_dir / "packed-refs").write_bytes(packed_refs(template.refs))
    with suppress(FileNotFoundError):
        shutil.copyfile(users.common_dir / "shallow", git_dir / "shallow")
    write_ref(git_dir, "HEAD", commit)


def paths_in(git: Git) -> list[str]:
    """Returns the submodules in the index that are checked out."""
    if not (git.cwd / ".gitmodules").exists():
        return []
    entries = (entry.partition("\t") for entry in git.fields("ls-files", "-z", "--stage"))
    return [path for entry, _, path in entries if entry.startswith(SUBMODULE) and (git.cwd / path / ".git").exists()]


def untracked(git: Git) -> Iterator[str]:
    """Yields the untracked files and folders, ignored or not, inside the submodules at any depth."""
    for path in paths_in(git):
        inner = Git(git.cwd / path)
        yield from (f"{path}/{name}" for name in chain(*ignored_paths(inner), untracked(inner)))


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


def report_edits(
    repo: Repo, tree: str, root: Path, not_litter: Callable[[list[str]], list[str]], patch: Path, say: Say
) -> list[str]:
    """Names what a stage changed in the submodules below `root`, and saves it as a patch. Returns those submodules."""
    paths, names, diffs = edited(repo, tree, root), [], b""
    for path in paths:
        if not (root / path / ".git").exists():
            names += [f"{path}/{name}" for name in os.listdir(root / path) if not is_cache_or_dependency(f"{name}/")]
            continue
        git, commit = Git(root / path), _submodules(repo.listing(tree))[path]
        new = (f"{path}/{name}" for name in git.fields("ls-files", "-z", "--others", "--exclude-standard"))
        if real := not_litter(list(new)):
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
