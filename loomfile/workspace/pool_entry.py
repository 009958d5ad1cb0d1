"""One folder of the pool: a worktree, its git directory, an index of loom's own, and a record of what is kept there."""

import json
import os
from pathlib import Path
from typing import Any

from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git
from loomfile.workspace.repo import Repo

_OWN_NAMES = frozenset({"index", "claim", "left", "lock", "state.json", "loom.git", "loom.hooks", "loom.build"})


class PoolEntry:
    def __init__(self, repo: Repo, folder: Path, hold: tuple[int, ...], root: Path | None = None) -> None:
        """`root` is given for a worktree that was made when the repository had another name."""
        self.repo = repo
        self.folder = folder
        self.hold = hold
        name = repo.root.name  # some tools name a project after its folder
        self.root = root or folder / (f"{name}-worktree" if name in _OWN_NAMES else name)
        self.git_dir = folder / "loom.git"
        self.setup_hooks = folder / "loom.hooks"  # those that `workspace.setup` installed
        self.build_folder = folder / "loom.build"
        self.state = read_state(folder)
        # A stage may rewrite its `.git` and its config, so loom works on its files through the user's repository.
        located = {"GIT_DIR": str(repo.git_dir or repo.common_dir), "GIT_WORK_TREE": str(self.root)}
        git = Git(self.root, repo.git.env | located, hold, repo.worktree_options)
        self.git = git.with_env(GIT_INDEX_FILE=str(folder / "index"))
        self.stage_index = git.with_env(GIT_INDEX_FILE=str(self.git_dir / "index"))
        self._link = os.fsencode(f"gitdir: {self.git_dir}\n")

    def save(self, **changes: Any) -> None:
        """Updates the record, on disk too."""
        (self.folder / "state.tmp").write_text(json.dumps(self.state | changes))
        (self.folder / "state.tmp").replace(self.folder / "state.json")
        self.state = self.state | changes

    def is_intact(self) -> bool:
        """Whether the worktree exists, and is still linked to its git directory."""
        try:
            return (self.root / ".git").read_bytes() == self._link and (self.folder / "state.json").exists()
        except OSError:
            return False

    def create(self) -> None:
        self.remove()
        self.root.mkdir()
        (self.root / ".git").write_bytes(self._link)
        self.save()

    def remove(self) -> None:
        for name in ("state.json", "index", "index.lock"):
            remove(self.folder / name)
        for path in (self.root, self.git_dir, self.setup_hooks, self.build_folder):
            remove(path)
        self.state = {}

    def claim(self, owner: Path | None) -> None:
        """Claims it for a job's folder. A claim that ends is kept as `left`, until the files are put back."""
        claim = self.folder / "claim"
        if owner:
            claim.unlink(missing_ok=True)
            claim.symlink_to(owner)
        elif claim.is_symlink():
            claim.replace(self.folder / "left")

    def was_left_by(self, owner: Path) -> bool:
        return (self.folder / "left").resolve() == owner.resolve()

    def forget_last_job(self) -> None:
        (self.folder / "left").unlink(missing_ok=True)

    def is_claimed_by(self, owner: Path) -> bool:
        """Whether the job with that folder has the claim, which it may have made before the repository moved."""
        if claimant := claim_owner(self.folder):
            return claimant == owner.resolve()
        claim = self.folder / "claim"
        return claim.is_symlink() and claim.readlink().parts[-4:] == owner.parts[-4:]


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "state.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def claim_owner(folder: Path) -> Path | None:
    """Returns the job folder that claims a worktree, if it still exists."""
    try:
        owner = (folder / "claim").readlink()
    except FileNotFoundError:
        return None
    return owner.resolve() if owner.exists() else None
