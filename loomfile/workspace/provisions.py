"""What a worktree has besides a stage's files: copies of ignored files, and what `workspace.setup` made.

Both are kept between stages, and are in no snapshot.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.model.snapshot import from_folder, some_of
from loomfile.workspace import submodules
from loomfile.workspace.base import Say, SetupInputs
from loomfile.workspace.folders import is_cache, is_cache_or_dependency, is_tagged_cache, remove
from loomfile.workspace.pool_entry import PoolEntry
from loomfile.workspace.scan import ignored_paths, is_among, is_folder


class Provisions(NamedTuple):
    """What a pipeline wants in each of its worktrees."""

    base_tree: str = ""
    copied: Sequence[str] = ()
    copy: str = ""  # digests
    setup: str = ""
    source: Path = Path()  # the folder to copy from


class Provided:
    """What one worktree has been given, as its record has it.

    For each command of `setup` that has run, the record holds its inputs and the ignored paths that it made.
    """

    def __init__(self, entry: PoolEntry) -> None:
        self._entry, self._root = entry, entry.root
        self._changed: list[str] | None = None  # of the paths that `setup` made; None once another process has run
        self._given_up: set[str] = set()  # files among them that are a stage's own
        self.load()

    def load(self) -> None:
        state = self._entry.state
        self._steps: list[dict[str, Any]] = state.get("steps", [])
        self.kept = frozenset((*state.get("copied", ()), *state.get("made", ())))
        self._above_kept = {f"{parent}/" for path in self.kept for parent in Path(path).parents}

    def _save(self, **changes: Any) -> None:
        self._entry.save(**changes)
        self.load()

    def is_kept(self, path: str) -> bool:
        """Whether `copy` or `setup` made the path, so that it stays between stages."""
        return path not in self._given_up and is_among(path, self.kept)

    def note_process(self) -> None:
        self._changed, self._given_up = None, set()

    def compare(self, say: Say) -> list[str]:
        """Returns the paths that `setup` made and that are not as it left them. The first look says which."""
        if self._changed is None:
            made = self._entry.state.get("contents", {}).items()
            self._changed = [path for path, then in made if not self._is_cache(path) and self._content(path) != then]
            if names := some_of([from_folder(path, self._entry.repo.prefix) for path in self._changed]):
                say(f"{names} changed after workspace.setup made it, so it is made anew without that change")
        return self._changed

    def written_since(self, moment_ns: int, say: Say) -> list[str]:
        """Returns the files written since then among those that `setup` made, less caches."""
        files = (file for path in self.compare(say) for file in self._files(path))
        return [file for file in files if os.lstat(f"{self._root}/{file}").st_ctime_ns >= moment_ns]

    def give_up(self, files: Iterable[str]) -> None:
        """Lets these files into the stage's result."""
        self._given_up.update(files)

    def clear(self, path: str) -> None:
        """Removes a path, except for what is kept at or below it."""
        if self.is_kept(path) or path.rstrip("/") in self.kept:
            return
        if path not in self._above_kept:
            remove(self._root / path)
            return
        for entry in list(os.scandir(self._root / path)):
            self.clear(path + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))

    def drop_others(self, wanted: Provisions) -> bool:
        """Stops keeping what another pipeline, or an earlier version of this one, asked for.

        Returns whether there was any.
        """
        old_setup, old_copy = self._entry.state.get("setup"), self._entry.state.get("copy")
        if old_setup != wanted.setup:
            remove(self._entry.setup_hooks)
            self._save(setup=wanted.setup, made=[], steps=[], settings=[])
        if old_copy != wanted.copy:
            self._save(copy=None, copied=[], stamps={})
        return (old_setup, old_copy) != (wanted.setup, wanted.copy)

    def copy_in(self, wanted: Provisions) -> None:
        """Copies in the files that are missing or changed."""
        stale, state = self.stale_copies(wanted), self._entry.state
        for path in stale:
            (self._root / path).parent.mkdir(parents=True, exist_ok=True)
            remove(self._root / path)
            with suppress(FileNotFoundError):  # the user has deleted it since the run began
                shutil.copy2(wanted.source / path, self._root / path, follow_symlinks=False)
        if stale or state.get("copy") != wanted.copy:
            undone = not set(stale).isdisjoint(state.get("edited", ()))  # setup has to edit it again
            steps = [] if undone else self._steps
            self._save(copy=wanted.copy, copied=list(wanted.copied), stamps=self._stamps(wanted.copied), steps=steps)

    def stale_copies(self, wanted: Provisions) -> list[str]:
        """Returns the copies that were never made, or that a stage has changed or deleted."""
        old = self._entry.state.get("stamps", {})
        return [path for path, stamp in self._stamps(wanted.copied).items() if old.get(path) != stamp]

    def _stamps(self, paths: Sequence[str]) -> dict[str, str]:
        return {path: _stamp(f"{self._root}/{path}") for path in paths}

    def first_due(self, inputs: Sequence[SetupInputs], forced_in: str, say: Say) -> int:
        """Returns the first command of `setup` that has to run, and removes what that and the later ones made.

        `forced_in` is a run, which then has them all run once.
        """
        steps = self._steps
        is_forced = bool(forced_in) and forced_in != self._entry.state.get("forced_in")
        changed = [] if is_forced else self.compare(say)
        self._changed, self._given_up = [], set()
        current = (step["inputs"] == list(wanted) for step, wanted in zip(steps, inputs, strict=False))
        first = 0 if is_forced or changed else [*current, False].index(False)
        if first == len(inputs):
            return first
        # A build's old output would hide that its source is gone. Dependencies stay while their manifests do.
        same_manifests = first < len(steps) and steps[first]["inputs"][0] == inputs[first].manifests
        keeps_dependencies = same_manifests and not changed
        earlier = {path for step in steps[:first] for path in step["made"]}
        made = self._entry.state.get("made", [])
        spared = [
            path for path in made if self._is_cache(path) or (keeps_dependencies and is_cache_or_dependency(path))
        ]
        kept = earlier if is_forced else earlier.union(spared)
        self._save(steps=steps[:first], made=sorted(kept), contents={}, forced_in=forced_in)
        for path in set(made) - kept:
            self.clear(path)
        return first

    def step_done(self, inputs: SetupInputs, copied: Sequence[str], artifacts: Iterable[str]) -> None:
        """Records that the next command of `setup` has run, and keeps what it made."""
        state, stamps = self._entry.state, self._stamps(copied)
        foreign = {*copied, *artifacts}
        untracked = (*chain(*ignored_paths(self._entry.git)), *submodules.untracked(self._entry.git))
        made = [path for path in untracked if path not in foreign]
        earlier = {path for step in self._steps for path in step["made"]}
        step = {"inputs": list(inputs), "made": [path for path in made if path not in earlier]}
        edited = {*state.get("edited", ()), *(path for path in copied if stamps[path] != state["stamps"].get(path))}
        contents = {path: self._content(path) for path in made if not self._is_cache(path)}
        self._save(steps=[*self._steps, step], made=made, contents=contents, stamps=stamps, edited=sorted(edited))

    def _is_cache(self, path: str) -> bool:
        return is_cache(path) or is_tagged_cache(f"{self._root}/{path}")

    def _content(self, path: str) -> str:
        """Returns a digest of the sizes and times of the files at or below a path."""
        stamps = sorted(f"{file} {_stamp(f'{self._root}/{file}')}" for file in self._files(path))
        return hashlib.sha256(os.fsencode("\0".join(stamps))).hexdigest()

    def _files(self, path: str) -> Iterator[str]:
        """Yields the files at or below a path, less caches, copies and artifacts."""
        state, top = self._entry.state, path.rstrip("/")
        skipped = {*state.get("artifacts", ()), *state.get("copied", ())}
        if not is_folder(self._root, top):
            yield from [top] * os.path.lexists(self._root / top)
            return
        folders = [top]
        while folders:
            folder = folders.pop()
            with suppress(OSError), os.scandir(f"{self._root}/{folder}") as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders += [f"{folder}/{entry.name}"] * (not is_cache(f"{entry.name}/"))
                    elif not is_cache(entry.name) and (file := f"{folder}/{entry.name}") not in skipped:
                        yield file


def _stamp(path: str) -> str:
    # Not the time of the inode's change: pnpm and uv link the same files into every worktree.
    try:
        stat = os.lstat(path)
    except OSError:
        return ""
    return f"{stat.st_mode} {stat.st_size} {stat.st_mtime_ns}"
