"""Submodules are there for a stage to read. Changes inside one belong to another repository."""

from pathlib import Path

from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git, GitError
from loomfile.workspace.repo import SUBMODULE, Repo


def _submodules(listing: dict[str, str]) -> dict[str, str]:
    return {path: entry.split()[2] for path, entry in listing.items() if entry.startswith(SUBMODULE)}


def populate(repo: Repo, tree: str, root: Path) -> None:
    """Clone those that the checkout has, borrowing its objects."""
    if not (root / ".gitmodules").exists():
        return
    for path, commit in _submodules(repo.listing(tree)).items():
        if not (repo.root / path / ".git").exists():
            continue
        if not (root / path / ".git").exists():
            remove(root / path)
            Git(root)("clone", "--quiet", "--shared", "--no-checkout", str(repo.root / path), path)
        git = Git(root / path)
        git("checkout", "--quiet", "--force", "--detach", commit)
        git("clean", "-ffdq")
        populate(Repo(Git(repo.root / path), repo.root / path, None, repo.common_dir), commit, root / path)


def refuse_edits(repo: Repo, tree: str, root: Path) -> None:
    if not (root / ".gitmodules").exists():
        return
    for path, commit in _submodules(repo.listing(tree)).items():
        git = Git(root / path)
        if (root / path / ".git").exists() and (git("rev-parse", "HEAD") != commit or git("status", "-s")):
            raise GitError(
                f"it changed the submodule {path}, and loom carries no changes inside a submodule",
                "Run a pipeline in the submodule itself, or set `workspace: {mode: in-place}`.",
            )
