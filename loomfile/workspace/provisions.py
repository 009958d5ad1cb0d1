"""What `workspace.copy` and `workspace.setup` put in a worktree. It stays between stages, and is in no snapshot."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.workspace.folders import remove
from loomfile.workspace.scan import (
    ignored_paths,
)
from loomfile.workspace.slot import Slot


class Provisions(NamedTuple):
    """What a pipeline wants in each of its worktrees, besides a stage's files."""

    base_tree: str = ""
    copied: Sequence[str] = ()
    copy: str = ""  # digests
    setup: str = ""
    source: Path = Path()  # the folder to copy from


def forget_others(slot: Slot, wanted: Provisions) -> bool:
    """Stop keeping what another pipeline, or an earlier version of this one, asked for. Says if there was any."""
    had = (slot.state.get("setup"), slot.state.get("copy"))
    if had[0] != wanted.setup:
        slot.save(setup=wanted.setup, made=[], set_up=None)
    if had[1] != wanted.copy:
        slot.save(copy=None, copied=[], stamps={})
    return had != (wanted.setup, wanted.copy)


def copy_in(slot: Slot, wanted: Provisions) -> None:
    spoilt = spoilt_copies(slot, wanted)
    for path in spoilt:
        (slot.root / path).parent.mkdir(parents=True, exist_ok=True)
        remove(slot.root / path)
        with suppress(FileNotFoundError):  # the user has deleted it since the run began
            shutil.copy2(wanted.source / path, slot.root / path, follow_symlinks=False)
    if spoilt or slot.state.get("copy") != wanted.copy:
        old, stamps = slot.state.get("stamps", {}), _stamps(slot, wanted.copied)
        undone = any(stamps.get(path) != stamp for path, stamp in old.items())  # setup had edited one
        set_up = None if undone else slot.state.get("set_up")
        slot.save(copy=wanted.copy, copied=list(wanted.copied), stamps=stamps, set_up=set_up)


def spoilt_copies(slot: Slot, wanted: Provisions) -> list[str]:
    """Those that were never made, or that a stage has changed or deleted."""
    old = slot.state.get("stamps", {})
    return [path for path, stamp in _stamps(slot, wanted.copied).items() if old.get(path) != stamp]


def _stamps(slot: Slot, paths: Sequence[str]) -> dict[str, str]:
    stamps = dict.fromkeys(paths, "")
    for path in paths:
        with suppress(OSError):
            stat = os.lstat(f"{slot.root}/{path}")
            stamps[path] = f"{stat.st_mode} {stat.st_size} {stat.st_mtime_ns}"
    return stamps


def needs_setup(slot: Slot, wanted: str) -> bool:
    made = slot.state.get("made", ())
    if slot.state.get("set_up") == wanted and all(os.path.lexists(slot.root / path) for path in made):
        return False
    slot.save(set_up=None)  # one that is cut short counts for nothing
    return True


def setup_done(slot: Slot, wanted: str, copied: Sequence[str], artifacts: Iterable[str]) -> None:
    foreign = {*slot.state.get("copied", ()), *artifacts}
    made = [path for paths in ignored_paths(slot.git) for path in paths if path not in foreign]
    slot.save(set_up=wanted, made=made, stamps=_stamps(slot, copied))
