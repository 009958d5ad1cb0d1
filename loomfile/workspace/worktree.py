"""One pooled worktree: putting a stage's files there, and reading back what it made of them.

loom tracks the files with an index of its own, so a stage may do as it likes with the real one.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.snapshot import Change, Snapshot, from_folder, some_of
from loomfile.workspace import provisions, submodules
from loomfile.workspace.base import Say
from loomfile.workspace.by_products import is_by_product, is_cache
from loomfile.workspace.folders import remove
from loomfile.workspace.git import GitError
from loomfile.workspace.git_state import GitState
from loomfile.workspace.globs import Globs
from loomfile.workspace.pool_entry import PoolEntry
from loomfile.workspace.provisions import Provisions
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import (
    empty_folders,
    files_within,
    ignored_among,
    is_among,
    is_folder,
    is_gone,
    is_looms_own,
    not_ignored,
    record,
    unrecorded,
    untracked_matching,
)


class Leftovers(NamedTuple):
    """What the last stage left there, which spares the next a look at every file."""

    tree: str
    litter: list[str]  # ignored paths


class Worktree:
    def __init__(self, repo: Repo, folder: Path, lock: int | None) -> None:
        self.repo = repo
        self.hold: tuple[int, ...] = () if lock is None else (lock,)
        self.entry = PoolEntry(repo, folder, self.hold)
        self.root = self.entry.root
        self.busy = False
        self.provisions = Provisions()
        self.holds: Snapshot | None = None  # what is there, if that is known to the last file
        self._left: Leftovers | None = None
        self._git_state = GitState(self.entry)

    def enter(self, snapshot: Snapshot) -> Snapshot:
        if self.holds is None or self.holds._replace(commit="", history="") != snapshot._replace(commit="", history=""):
            self.holds = None
            try:
                self._arrange(snapshot)
            except (GitError, PermissionError):  # the last stage may have left it in any state
                self.entry.remove()
                self._arrange(snapshot)
        self.holds = snapshot
        return snapshot

    def _arrange(self, snapshot: Snapshot) -> None:
        left, self._left = self._left, None
        if not self.entry.is_sound():
            left, self._git_state = None, GitState(self.entry)
            self.entry.create(snapshot)
        self.entry.clear_git_dir()
        if provisions.forget_others(self.entry, self.provisions):
            left = None
        for path in self.entry.state.get("artifacts", ()):  # those in kept folders, which nothing else clears
            if not is_gone(self.root, path):
                remove(self.root / path)
        if left is None or left.tree != snapshot.tree:
            self.entry.git("read-tree", "--reset", "-u", snapshot.tree)
            left = Leftovers(snapshot.tree, self.entry.git.fields("ls-files", "-z", "--others", "--directory"))
        for path in left.litter:
            self.entry.clear(path)
        submodules.populate(self.repo, snapshot.tree, self.root)
        provisions.copy_in(self.entry, self.provisions)
        if snapshot.artifacts:
            self.repo.write_artifacts(snapshot.artifacts, self.root)
        self._note_artifacts(snapshot.artifacts)
        for folder in snapshot.folders:
            with suppress(OSError):  # a file has taken its place
                (self.root / folder).mkdir(parents=True, exist_ok=True)
        self._git_state.materialize(snapshot, self.provisions.base_tree)

    def _note_artifacts(self, paths: Iterable[str]) -> None:
        if (kept := sorted(filter(self.entry.is_kept, paths))) != self.entry.state.get("artifacts", []):
            self.entry.save(artifacts=kept)

    def capture(self, before: Snapshot, label: str, artifacts: Globs | None, writes: Globs | None, say: Say) -> Change:
        entered, self.holds, self._left = self.holds, None, None
        (self.entry.folder / "index.lock").unlink(missing_ok=True)
        if not self.root.is_dir():
            raise GitError("it deleted its own worktree, so its changes are gone")
        submodules.refuse_edits(self.repo, before.tree, self.root)
        self._remove_nested(self.repo.folders(before.tree), say)
        after = self._git_state.read(before, say)
        changed, others = unrecorded(self.entry.git, "--directory")
        others += [f"{path}/" for path in changed if is_folder(self.root, path)]  # git omits one in a file's place
        others = [path for path in others if not self.entry.is_kept(path)]
        if entered and after == before and not (changed or others or before.artifacts or before.folders or artifacts):
            self.holds = (
                entered if self.entry.is_sound() and not provisions.spoilt_copies(self.entry, self.provisions) else None
            )
            return Change.none(before)
        after = after._replace(folders=empty_folders(self.entry.git, [path for path in others if path.endswith("/")]))

        def is_artifact(path: str) -> bool:
            return path in before.artifacts or (artifacts is not None and path in artifacts)

        unignored = [path for path in not_ignored(self.entry.git, others) if not self.entry.is_kept(path)]
        added = [*files_within(self.root, unignored), *self._git_state.forced(before, after)]
        if writes is not None:
            rest = set(others).difference(added)
            ignored = [path for path in self._ignored_work(sorted(rest)) if not is_artifact(path)]
            if named := _named_in(writes, ignored):
                names = some_of([from_folder(path, self.repo.prefix) for path in named], 10)
                say(f"new files that git ignores are in its result, since `writes` names them: {names}")
            added += named
            _tell_of_left_out(sorted(set(ignored).difference(added)), self.repo.prefix, say)
        self._remove_nested([path[:-1] for path in unignored if path.endswith("/")], say)
        ordinary = [[p for p in paths if not is_artifact(p) and not is_looms_own(p)] for paths in (changed, added)]
        after = after._replace(tree=record(self.entry.git, *ordinary))
        litter = set(others).difference(ordinary[1])
        if ordinary[0] == changed and not any(is_among(path, litter) for path in ordinary[1]):
            self._left = Leftovers(after.tree, sorted(litter))
        if artifacts is not None or before.artifacts:
            ignored = untracked_matching(self.entry.git, artifacts.as_excludes()) if artifacts else []
            found = {*before.artifacts, *changed, *(path for path in ignored if self._is_stages_own(path))}
            found = {path for path in found if is_artifact(path) and not (self.root / path).is_dir()}
            after = after._replace(artifacts=self.repo.read_artifacts(self.entry.real, found, before.artifacts))
            self._note_artifacts(after.artifacts)
        return self.repo.change(before, after, label)

    def _ignored_work(self, untracked: list[str]) -> list[str]:
        """The ignored files among these, less caches and what loom, `copy` and `setup` made."""
        found = ignored_among(self.entry.git, [path for path in untracked if not is_cache(path)])
        files = (path for path in found if not path.endswith("/") and not is_cache(path))
        return [path for path in files if not is_looms_own(path) and not self.entry.is_kept(path)]

    def _is_stages_own(self, path: str) -> bool:
        """In a folder that `setup` made, only if it was written after the claim that precedes each process."""
        return (
            not self.entry.is_kept(path)
            or os.lstat(self.root / path).st_ctime_ns >= os.lstat(self.entry.folder / "claim").st_ctime_ns
        )

    def _remove_nested(self, folders: Sequence[str], say: Say) -> None:
        for folder in folders:
            nested = f"{self.root}/{folder}/.git"
            if os.path.lexists(nested) and os.path.realpath(nested) == nested:  # never beyond a symlink
                say(f"{folder}/ is a nested git repository: its files travel, and its .git does not")
                remove(Path(nested))

    def mark_dirty(self) -> None:
        self.holds = self._left = None

    def needs_setup(self, wanted: str) -> bool:
        return provisions.needs_setup(self.entry, wanted)

    def setup_done(self, wanted: str) -> None:
        entered, self.holds = self.holds, None
        provisions.setup_done(self.entry, wanted, self.provisions.copied, entered.artifacts if entered else ())

    def claim(self, owner: Path | None) -> None:
        (self.entry.folder / "claim").unlink(missing_ok=True)
        if owner:
            (self.entry.folder / "claim").symlink_to(owner)

    def environment(self, python_path: str) -> dict[str, str]:
        """Has Python find in the worktree what was installed, editable, from the checkout."""
        hook = str(Path(__file__).with_name("python_hook"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, (hook, python_path))),
            "LOOM_CHECKOUT": str(self.repo.root),
            "LOOM_WORKTREE": str(self.root),
        }

    def release(self) -> None:
        self.busy = False


def _named_in(writes: Globs, ignored: list[str]) -> list[str]:
    """`web/**` does not mean web/node_modules/, unless a pattern names such a folder too."""
    with_dependencies = any(map(is_by_product, writes.patterns))
    return [path for path in ignored if writes.singles_out(path) and (with_dependencies or not is_by_product(path))]


def _tell_of_left_out(ignored: list[str], prefix: str, say: Say) -> None:
    if ignored:
        # A large build folder is not to hide the one source file.
        in_each_folder = Counter(path.partition("/")[0] for path in ignored)
        ignored.sort(key=lambda path: (is_by_product(path), in_each_folder[path.partition("/")[0]]))
        names = some_of([from_folder(path, prefix) for path in ignored], 10)
        say(
            f"new files that git ignores are left out of its result and its checks: {names}. "
            "To keep one, name it in `writes`, or add it with `git add -f`"
        )
