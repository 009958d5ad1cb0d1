"""A project's files, as a stage would find them."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Toolchain(NamedTuple):
    setup: tuple[str, ...] = ()
    test: str | None = None
    notes: tuple[str, ...] = ()


class Survey:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        above = [folder, *folder.parents]
        top = next((index for index, each in enumerate(above) if (each / ".git").exists()), None)
        self.in_git = top is not None
        self._up_to_root = above[: (top or 0) + 1]
        self.root = self._up_to_root[-1]

    def text(self, name: str | Path) -> str:
        path = self.folder / name
        return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""

    def has(self, name: str | Path) -> bool:
        """Whether the file would be in a worktree, as an ignored one is not."""
        return (self.folder / name).is_file() and not self.ignores(name)

    def lock(self, name: str) -> Path | None:
        """Finds a lock file here or above, since a monorepo keeps it at the top."""
        return next((folder / name for folder in self._up_to_root if self.has(folder / name)), None)

    def ignores(self, name: str | Path) -> bool:
        asking = ["git", "--no-optional-locks", "check-ignore", "-q", str(name)]
        return self.in_git and not subprocess.call(asking, cwd=self.folder, stderr=subprocess.DEVNULL)
