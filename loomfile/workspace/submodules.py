"""Checks out submodules for a stage to read, and refuses changes inside one, which belong to another repository."""

from pathlib import Path

from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git, GitError
from loomfile.workspace.repo import SUBMODULE, Repo


def _submodules(listing: dict[str, str]) -> dict[str, str]:
    return {path: entry.split()[2] for path, entry in listing.items() if entry.startswith(SUBMODULE)}


def populate(repo: Repo, tree: str, root: Path) -> None:
    """Clones into `root` the submodules that the checkout has, borrowing its objects."""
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
        git = Git(root / path)
        git("checkout", "--quiet", "--force", "--detach", commit)
        git("clean", "-ffdq")
        if in_checkout:
            populate(Repo(Git(repo.root / path), repo.root / path, None, repo.common_dir), commit, root / path)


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


def refuse_edits(repo: Repo, tree: str, root: Path) -> None:
    """Raises GitError if a submodule below `root` was changed."""
    if paths := edited(repo, tree, root):
        raise GitError(
            f"it changed the submodule {paths[0]}, and loom carries no changes inside a submodule",
            "Run a pipeline in the submodule itself, or set `workspace: {mode: in-place}`.",
        )
