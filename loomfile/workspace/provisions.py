"""What `workspace.copy` and `workspace.setup` put in a worktree. It stays between stages, and is in no snapshot."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.workspace.folders import remove
from loomfile.workspace.pool_entry import PoolEntry
from loomfile.workspace.scan import (
    ignored_paths,
)


class Provisions(NamedTuple):
    """What a pipeline wants in each of its worktrees, besides a stage's files."""

    base_tree: str = ""
    copied: Sequence[str] = ()
    copy: str = ""  # digests
    setup: str = ""
    source: Path = Path()  # the folder to copy from


def forget_others(entry: PoolEntry, wanted: Provisions) -> bool:
    """Stop keeping what another pipeline, or an earlier version of this one, asked for. Says if there was any."""
    had = (entry.state.get("setup"), entry.state.get("copy"))
    if had[0] != wanted.setup:
        entry.save(setup=wanted.setup, made=[], set_up=None)
    if had[1] != wanted.copy:
        entry.save(copy=None, copied=[], stamps={})
    return had != (wanted.setup, wanted.copy)


def copy_in(entry: PoolEntry, wanted: Provisions) -> None:
    spoilt = spoilt_copies(entry, wanted)
    for path in spoilt:
        (entry.root / path).parent.mkdir(parents=True, exist_ok=True)
        remove(entry.root / path)
        with suppress(FileNotFoundError):  # the user has deleted it since the run began
            shutil.copy2(wanted.source / path, entry.root / path, follow_symlinks=False)
    if spoilt or entry.state.get("copy") != wanted.copy:
        old, stamps = entry.state.get("stamps", {}), _stamps(entry, wanted.copied)
        undone = any(stamps.get(path) != stamp for path, stamp in old.items())  # setup had edited one
        set_up = None if undone else entry.state.get("set_up")
        entry.save(copy=wanted.copy, copied=list(wanted.copied), stamps=stamps, set_up=set_up)


def spoilt_copies(entry: PoolEntry, wanted: Provisions) -> list[str]:
    """Those that were never made, or that a stage has changed or deleted."""
    old = entry.state.get("stamps", {})
    return [path for path, stamp in _stamps(entry, wanted.copied).items() if old.get(path) != stamp]


def _stamps(entry: PoolEntry, paths: Sequence[str]) -> dict[str, str]:
    stamps = dict.fromkeys(paths, "")
    for path in paths:
        with suppress(OSError):
            stat = os.lstat(f"{entry.root}/{path}")
            stamps[path] = f"{stat.st_mode} {stat.st_size} {stat.st_mtime_ns}"
    return stamps


def needs_setup(entry: PoolEntry, wanted: str) -> bool:
    made = entry.state.get("made", ())
    if entry.state.get("set_up") == wanted and all(os.path.lexists(entry.root / path) for path in made):
        return False
    entry.save(set_up=None)  # one that is cut short counts for nothing
    return True


def setup_done(entry: PoolEntry, wanted: str, copied: Sequence[str], artifacts: Iterable[str]) -> None:
    foreign = {*entry.state.get("copied", ()), *artifacts}
    made = [path for paths in ignored_paths(entry.git) for path in paths if path not in foreign]
    entry.save(set_up=wanted, made=made, stamps=_stamps(entry, copied))
