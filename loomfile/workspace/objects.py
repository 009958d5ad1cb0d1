"""git's directories as files: making an empty one, and sharing the objects of one with another."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

_FOLDER = re.compile(r"[0-9a-f]{2}|pack")
_FILE = re.compile(r"[0-9a-f]{38,62}|[\w-]+-[0-9a-f]{40,64}\.(pack|idx|promisor)")


def format_settings(object_format: str, *, bare: bool) -> str:
    """Returns the start of a repository's config file."""
    start = f"[core]\n\trepositoryformatversion = {int(object_format != 'sha1')}\n\tbare = {str(bare).lower()}\n"
    return start if object_format == "sha1" else f"{start}[extensions]\n\tobjectformat = {object_format}\n"


def make_folders(git_dir: Path, alternates: list[str]) -> None:
    """Makes the folders that git needs. It reads the objects in `alternates` as its own."""
    for name in ("refs", "objects/info", "objects/pack"):
        (git_dir / name).mkdir(parents=True, exist_ok=True)
    (git_dir / "objects/info/alternates").write_bytes(b"".join(os.fsencode(path) + b"\n" for path in alternates))


def object_files(objects: Path) -> set[str]:
    """Returns the loose objects and the packs in a folder of objects, as paths from it."""
    found: set[str] = set()
    for folder in filter(_FOLDER.fullmatch, _names(objects)):
        found.update(f"{folder}/{name}" for name in _names(f"{objects}/{folder}") if _FILE.fullmatch(name))
    return found


def _names(folder: Path | str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:  # `git gc` removes the empty ones
        return []


def share_files(names: set[str], source: Path, target: Path) -> None:
    """Gives `target` these files of `source`, which never change: as hard links, or else as copies."""
    for folder in {os.path.dirname(name) for name in names}:
        (target / folder).mkdir(parents=True, exist_ok=True)
    for name in sorted(names, reverse=True):  # a pack before its index, by which git finds it
        with suppress(FileNotFoundError):  # `git gc` has just packed it
            _share(f"{source}/{name}", f"{target}/{name}")


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError:
        draft = f"{target}.{os.urandom(4).hex()}.tmp"
        shutil.copy(source, draft)
        os.replace(draft, target)
