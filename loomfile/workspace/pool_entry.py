"""One place in the pool: a git worktree, an index of loom's own, and a record of what is kept there."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from loomfile.model.snapshot import Snapshot
from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_among

# The rest of a worktree's git folder is what some stage left: a lock, half a merge, a sparse pattern.
GIT_DIR_ESSENTIALS = frozenset({"HEAD", "commondir", "gitdir", "index", "reftable", "refs", "logs", "modules"})


class PoolEntry:
    def __init__(self, repo: Repo, folder: Path, hold: tuple[int, ...]) -> None:
        self.repo = repo
        self.folder = folder
        self.root = folder / repo.root.name  # some tools name a project after its folder
        self.hold = hold
        self._adopt(read_state(folder))

    def _adopt(self, state: dict[str, Any]) -> None:
        self.state = state
        self.kept = frozenset((*state.get("copied", ()), *state.get("made", ())))
        self._above_kept = {f"{parent}/" for path in self.kept for parent in Path(path).parents}
        self.git_dir = Path(state.get("git_dir", self.folder / "missing"))
        located = {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(self.root)}
        self.real = Git(self.root, located, self.hold, self.repo.worktree_options)
        self.git = self.real.with_env(GIT_INDEX_FILE=str(self.folder / "index"))

    def save(self, **changes: Any) -> None:
        (self.folder / "state.tmp").write_text(json.dumps(self.state | changes))
        (self.folder / "state.tmp").replace(self.folder / "state.json")
        self._adopt(self.state | changes)

    def is_sound(self) -> bool:
        try:
            return (self.root / ".git").read_text() == self.state.get("link") and (self.git_dir / "HEAD").exists()
        except (OSError, ValueError):
            return False

    def create(self, snapshot: Snapshot) -> None:
        self.remove()
        with (self.folder.parent / "lock").open("ab") as lock:  # git cannot add two at once
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileExistsError):
                (self.folder.parent / "repository").symlink_to(self.repo.root)
            git = Git(self.repo.root, {"GIT_DIR": str(self.repo.common_dir)}, (*self.hold, lock.fileno()))
            git("worktree", "add", "-q", "-f", "-f", "--detach", "--no-checkout", str(self.root), snapshot.commit)
        git_dir = Git(self.root)("rev-parse", "--absolute-git-dir")
        self.save(git_dir=git_dir, link=(self.root / ".git").read_text())

    def remove(self) -> None:
        registered = "git_dir" in self.state
        for path in (self.folder / "state.json", self.folder / "index", self.root):
            remove(path)
        if registered:
            self.repo.git.optional("worktree", "remove", "-f", "-f", str(self.root))
        self._adopt({})

    def clear_git_dir(self) -> None:
        for name in set(os.listdir(self.git_dir)) - GIT_DIR_ESSENTIALS:
            remove(self.git_dir / name)
        (self.folder / "index.lock").unlink(missing_ok=True)

    def is_kept(self, path: str) -> bool:
        return is_among(path, self.kept)

    def clear(self, path: str) -> None:
        if self.is_kept(path) or path.rstrip("/") in self.kept:
            return
        if path not in self._above_kept:
            remove(self.root / path)
            return
        for entry in list(os.scandir(self.root / path)):
            self.clear(path + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))


def read_state(slot: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((slot / "state.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}
