"""What stages and their tools leave in a folder: recognising caches and dependencies, and deleting."""

import os
import re
import shutil
from pathlib import Path

_CACHES = (
    r"__pycache__|[^/]*_cache|[^/]*\.cache|\.[^/]*-cache|\.idea|\.vscode|\.hypothesis|[^/]*\.egg-info"
    r"|\.tox|\.nox|\.gradle|\.turbo|\.nyc_output|htmlcov|\.vite|\.vite-temp|\.vitest"
)
_DEPENDENCIES = r"node_modules|\.venv|venv|site-packages|\.yarn|\.pnpm-store|\.bundle|\.terraform"
_FILES = r"[^/]*\.(py[co]|sw[op]|tsbuildinfo)|\.coverage(\.[^/]*)?|\.DS_Store|\.eslintcache"
_CACHE = re.compile(rf"(^|/)(({_CACHES})/|({_FILES})$)")
_DEPENDENCY = re.compile(rf"(^|/)({_DEPENDENCIES})/")


def is_cache(path: str) -> bool:
    """Whether a tool made this path for itself, so that it is nobody's work. A folder's path ends in `/`."""
    return bool(_CACHE.search(path))


def is_cache_or_dependency(path: str) -> bool:
    """Whether the path is a cache, or an installed dependency."""
    return is_cache(path) or bool(_DEPENDENCY.search(path))


def is_tagged_cache(folder: str) -> bool:
    """Whether the folder says that it is a cache, as Cargo's does. So does a virtualenv, which is none."""
    is_tagged = any(os.path.exists(f"{folder}/{tag}") for tag in ("CACHEDIR.TAG", ".rustc_info.json"))
    return is_tagged and not os.path.exists(f"{folder}/pyvenv.cfg")


def remove(path: Path) -> None:
    """Deletes a file, a link or a whole folder, even a read-only one. A missing path is no error."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:  # Go's module cache, for one, is made read-only
        path.chmod(0o700)
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)
