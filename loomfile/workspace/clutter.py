"""What lies in a checkout without being part of the user's work: editors' files, and other git worktrees."""

import re
from pathlib import Path

# In order: Vim's swap files; backups; Emacs; Kate; JetBrains; LibreOffice; Finder.
_EDITORS_FILE = re.compile(
    r"(^|/)(\.[^/]*\.sw[g-p]|\.sw[g-p]|[^/]+\.sw[op]|[^/]+~|\.#[^/]+|#[^/]+#|\.[^/]+\.kate-swp"
    r"|[^/]+___jb_(tmp|old)___|\.~lock\.[^/]+#|\.DS_Store)$"
)


def is_editors_file(path: str) -> bool:
    """Whether an editor or a file manager keeps this file for itself."""
    return bool(_EDITORS_FILE.search(path))


def is_linked_worktree(folder: Path) -> bool:
    """Whether `git worktree add` made the folder. A submodule's `.git` is a file too, but points into `modules`."""
    try:
        return Path((folder / ".git").read_text(errors="replace").strip()).parent.name == "worktrees"
    except OSError:
        return False


def without_clutter(root: Path, differences: dict[str, str]) -> list[str]:
    """Returns the changed paths less the clutter, which a repository may track and an older snapshot may hold."""
    deleted = [path for path, entry in differences.items() if entry.endswith("D")]
    folders = {folder for path in deleted for folder in Path(path).parents[:-1]}
    worktrees = tuple(f"{folder}/" for folder in folders if is_linked_worktree(root / folder))
    return [path for path in differences if not is_editors_file(path) and not path.startswith(worktrees)]
