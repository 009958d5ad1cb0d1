"""Where the projects of a folder are kept: in git's directory, which `git clean` leaves alone, or else in `.loom/`."""

import os
from contextlib import suppress
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.state.log import write_whole

NAME = ".loom"


def find_home(folder: Path) -> Path:
    """Returns the folder that holds the projects of the pipelines in `folder`.

    Projects that are still in `.loom/` are moved there. A `.loom` that the user has put on another disk stays in use.
    """
    shown = folder / NAME
    if os.path.islink(shown) or os.path.ismount(shown) or not (home := _home_in_git(folder.resolve())):
        return shown
    with suppress(OSError):  # a project that cannot be moved is used where it is
        for entry in list(os.scandir(shown)):
            if entry.is_dir(follow_symlinks=False) and os.path.isdir(f"{entry.path}/runs"):
                make_private(home)
                os.rename(entry.path, home / entry.name)
                show(home / entry.name, shown / entry.name)
    return home


def _home_in_git(folder: Path) -> Path | None:
    """Finds git's directory as git does. Starting git for that would slow every command."""
    ceilings = os.environ.get("GIT_CEILING_DIRECTORIES", "").split(os.pathsep)
    for top in (folder, *folder.parents):
        if top != folder and str(top) in ceilings:
            return None
        git_dir = top / ".git"
        if os.path.isfile(git_dir):
            git_dir = top / os.fsdecode(git_dir.read_bytes()).removeprefix("gitdir: ").rstrip("\r\n")
        if os.path.lexists(git_dir / "HEAD"):
            below = "" if top == folder else f"-{digest(str(folder.relative_to(top)))[:12]}"
            return git_dir.resolve() / "loom" / f"projects{below}"
    return None


def make_private(home: Path) -> None:
    home.parent.mkdir(mode=0o700, exist_ok=True)
    home.mkdir(mode=0o700, exist_ok=True)


def show(project: Path, link: Path) -> None:
    """Makes `link`, in a `.loom/` that git ignores, lead to the project's folder."""
    link.parent.mkdir(mode=0o700, exist_ok=True)
    if not (link.parent / ".gitignore").exists():
        write_whole(link.parent / ".gitignore", b"*\n")
    if link == project:
        if link.is_symlink() and not link.exists():  # git's directory has been deleted
            link.unlink()
        return
    target = os.path.relpath(project, link.parent.resolve())
    if not link.is_symlink() or os.readlink(link) != target:
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):  # another command was first
            link.symlink_to(target)
