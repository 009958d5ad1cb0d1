"""The user's settings files, as adapters read them: on this machine, or on a node of a cluster."""

from collections.abc import Callable
from pathlib import Path

from loomfile.agents.adapter import Disk
from loomfile.engine.clis import Ask


class LocalDisk(Disk):
    """This machine's files."""

    def read(self, path: Path) -> str:
        try:
            return path.read_text("utf-8", errors="replace") if path.is_file() else ""
        except (OSError, ValueError):
            return ""

    def has(self, path: Path) -> bool:
        try:
            return path.exists()
        except OSError:
            return False

    def find(self, folder: Path, pattern: str) -> list[Path]:
        try:
            return sorted(folder.glob(pattern))
        except OSError:
            return []


class NodeDisk(Disk):
    """A node's files. Adapters cannot wait for the network, so `fetch` gets them beforehand.

    The node's worktree is not filled yet by then, so the checkout stands in for it.
    """

    def __init__(self, worktree: Path, checkout: Path) -> None:
        self._worktree, self._checkout = worktree, checkout
        self._texts: dict[Path, str] = {}

    def read(self, path: Path) -> str:
        if path.is_relative_to(self._worktree):
            return LocalDisk().read(self._checkout / path.relative_to(self._worktree))
        return self._texts.setdefault(path, "")

    async def fetch(self, consult: Callable[[], object], ask: Ask) -> None:
        """Gets the files that `consult` reads."""
        consult()
        for path in self._texts:
            answer = await ask(["cat", str(path)])
            self._texts[path] = answer[1] if answer and answer[0] == 0 else ""
