"""One pooled worktree: materializes a stage's files there, and captures what the stage made of them.

`PoolEntry` is what lasts on disk, `GitState` is the HEAD and index that a stage sees, and `Worktree` is the `WorkDir`
that uses both. loom tracks the files with an index of its own, so a stage may do as it likes with the real one.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.model.snapshot import Change, Snapshot, from_folder, some_of
from loomfile.process import locks
from loomfile.workspace import submodules
from loomfile.workspace.base import Say
from loomfile.workspace.folders import is_cache, is_cache_or_dependency, remove
from loomfile.workspace.git import Git, GitError, nul_joined
from loomfile.workspace.globs import Globs
from loomfile.workspace.repo import SUBMODULE, Repo, set_entries
from loomfile.workspace.scan import (
    empty_folders,
    files_within,
    ignored_among,
    ignored_paths,
    is_among,
    is_folder,
    is_gone,
    is_looms_own,
    not_ignored,
    record,
    unrecorded,
    untracked_matching,
)

# The rest of a worktree's git folder is what some stage left: a lock, half a merge, a sparse pattern.
GIT_DIR_ESSENTIALS = frozenset({"HEAD", "commondir", "gitdir", "index", "reftable", "refs", "logs", "modules"})

UNBORN = "refs/worktree/unborn"


class Provisions(NamedTuple):
    """What a pipeline wants in each of its worktrees, besides a stage's files.

    What `workspace.copy` and `workspace.setup` put there is kept between stages, and is in no snapshot.
    """

    base_tree: str = ""
    copied: Sequence[str] = ()
    copy: str = ""  # digests
    setup: str = ""
    source: Path = Path()  # the folder to copy from


class PoolEntry:
    """One folder of the pool: a git worktree, an index of loom's own, and a record of what is kept there."""

    def __init__(self, repo: Repo, folder: Path, hold: tuple[int, ...]) -> None:
        self.repo = repo
        self.folder = folder
        self.root = folder / repo.root.name  # some tools name a project after its folder
        self.hold = hold
        self._load(read_state(folder))

    def _load(self, state: dict[str, Any]) -> None:
        self.state = state
        self.kept = frozenset((*state.get("copied", ()), *state.get("made", ())))
        self._above_kept = {f"{parent}/" for path in self.kept for parent in Path(path).parents}
        self.git_dir = Path(state.get("git_dir", self.folder / "missing"))
        located = {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(self.root)}
        self.stage_git = Git(self.root, located, self.hold, self.repo.worktree_options)
        # `stage_git` uses the index that a stage sees, and `git` the one of loom's own.
        self.git = self.stage_git.with_env(GIT_INDEX_FILE=str(self.folder / "index"))

    def save(self, **changes: Any) -> None:
        """Updates the record, on disk too."""
        (self.folder / "state.tmp").write_text(json.dumps(self.state | changes))
        (self.folder / "state.tmp").replace(self.folder / "state.json")
        self._load(self.state | changes)

    def is_intact(self) -> bool:
        """Whether the worktree exists, and is still linked to its git folder."""
        try:
            return (self.root / ".git").read_text() == self.state.get("link") and (self.git_dir / "HEAD").exists()
        except (OSError, ValueError):
            return False

    def create(self, snapshot: Snapshot) -> None:
        self.remove()
        with (self.folder.parent / "lock").open("ab") as lock:  # git cannot add two at once
            locks.lock(lock)
            with suppress(FileExistsError):
                (self.folder.parent / "repository").symlink_to(self.repo.root)
            git = Git(self.repo.root, {"GIT_DIR": str(self.repo.common_dir)}, (*self.hold, lock.fileno()))
            git("worktree", "add", "-q", "-f", "-f", "--detach", "--no-checkout", str(self.root), snapshot.commit)
        git_dir = Git(self.root)("rev-parse", "--absolute-git-dir")
        self.save(git_dir=git_dir, link=(self.root / ".git").read_text())

    def remove(self) -> None:
        registered = "git_dir" in self.state
        for path in (self.folder / "state.json", self.folder / "index", self.root):
            remove(path)
        if registered:
            self.repo.git.optional("worktree", "remove", "-f", "-f", str(self.root))
        self._load({})

    def clear_git_dir(self) -> None:
        """Removes what a stage left in the worktree's git folder."""
        for name in set(os.listdir(self.git_dir)) - GIT_DIR_ESSENTIALS:
            remove(self.git_dir / name)
        (self.folder / "index.lock").unlink(missing_ok=True)

    def is_kept(self, path: str) -> bool:
        """Whether `copy` or `setup` made the path, so that it stays between stages."""
        return is_among(path, self.kept)

    def clear(self, path: str) -> None:
        """Removes a path, except for what is kept at or below it."""
        if self.is_kept(path) or path.rstrip("/") in self.kept:
            return
        if path not in self._above_kept:
            remove(self.root / path)
            return
        for entry in list(os.scandir(self.root / path)):
            self.clear(path + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))

    def drop_other_provisions(self, wanted: Provisions) -> bool:
        """Stops keeping what another pipeline, or an earlier version of this one, asked for.

        Returns whether there was any.
        """
        old_setup, old_copy = self.state.get("setup"), self.state.get("copy")
        if old_setup != wanted.setup:
            self.save(setup=wanted.setup, made=[], set_up=None)
        if old_copy != wanted.copy:
            self.save(copy=None, copied=[], stamps={})
        return (old_setup, old_copy) != (wanted.setup, wanted.copy)

    def copy_in(self, wanted: Provisions) -> None:
        """Copies in the files of `workspace.copy` that are missing or changed."""
        stale = self.stale_copies(wanted)
        for path in stale:
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            remove(self.root / path)
            with suppress(FileNotFoundError):  # the user has deleted it since the run began
                shutil.copy2(wanted.source / path, self.root / path, follow_symlinks=False)
        if stale or self.state.get("copy") != wanted.copy:
            old, stamps = self.state.get("stamps", {}), self._stamps(wanted.copied)
            undone = any(stamps.get(path) != stamp for path, stamp in old.items())  # setup had edited one
            set_up = None if undone else self.state.get("set_up")
            self.save(copy=wanted.copy, copied=list(wanted.copied), stamps=stamps, set_up=set_up)

    def stale_copies(self, wanted: Provisions) -> list[str]:
        """Returns the copies that were never made, or that a stage has changed or deleted."""
        old = self.state.get("stamps", {})
        return [path for path, stamp in self._stamps(wanted.copied).items() if old.get(path) != stamp]

    def _stamps(self, paths: Sequence[str]) -> dict[str, str]:
        stamps = dict.fromkeys(paths, "")
        for path in paths:
            with suppress(OSError):
                stat = os.lstat(f"{self.root}/{path}")
                stamps[path] = f"{stat.st_mode} {stat.st_size} {stat.st_mtime_ns}"
        return stamps

    def needs_setup(self, wanted: str) -> bool:
        """Whether the setup with this digest has to run. If so, the record of the last one is cleared."""
        made = self.state.get("made", ())
        if self.state.get("set_up") == wanted and all(os.path.lexists(self.root / path) for path in made):
            return False
        self.save(set_up=None)  # one that is cut short counts for nothing
        return True

    def setup_done(self, wanted: str, copied: Sequence[str], artifacts: Iterable[str]) -> None:
        """Records that the setup with this digest has run, and keeps what it made."""
        foreign = {*self.state.get("copied", ()), *artifacts}
        made = [path for paths in ignored_paths(self.git) for path in paths if path not in foreign]
        self.save(set_up=wanted, made=made, stamps=self._stamps(copied))


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "state.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


class GitState:
    """A worktree's HEAD and real index: set as the checkout would have them, and read back afterwards."""

    def __init__(self, entry: PoolEntry) -> None:
        self._entry = entry
        self._index_stat: object = None
        self._indexed: tuple[object, dict[str, list[str]]] = (None, {})  # what the index was made from

    def materialize(self, snapshot: Snapshot, base_tree: str) -> None:
        if not snapshot.head:
            self._entry.stage_git("update-ref", "-d", UNBORN)
            self._entry.stage_git("symbolic-ref", "HEAD", UNBORN)
        elif not self._is_detached_at(snapshot.head):
            self._entry.stage_git("update-ref", "--no-deref", "HEAD", snapshot.head)
        if self._entry.state.get("base_tree") != base_tree:
            self._entry.save(base_tree=base_tree)
        staged, made = self._to_stage(snapshot)
        was_staged, was_made = self._indexed
        if (was_staged, self._index_stat) != (staged, self._stat_index()) or was_made.keys() - made.keys():
            # The copy carries each file's stat, which spares the stage's first `git status` reading them all.
            shutil.copy2(self._entry.folder / "index", self._entry.git_dir / "index")
            was_made = {}
            if staged != snapshot.tree:
                self._entry.stage_git("read-tree", *(("--reset", staged) if staged else ("--empty",)))
        set_entries(self._entry.stage_git, {path: entry for path, entry in made.items() if was_made.get(path) != entry})
        self._indexed, self._index_stat = (staged, made), self._stat_index()

    def _to_stage(self, snapshot: Snapshot) -> tuple[str | None, dict[str, list[str]]]:
        """Returns the index's tree, and the files that earlier stages made, so that `git diff HEAD` shows those too.

        Not `add -N`: that makes `git stash` fail, and the `git stash pop` after it would take an entry of the user's.
        """
        differences = self._entry.repo.differences(self._entry.state["base_tree"], snapshot.tree).items()
        added = {path: entry.split() for path, entry in differences if entry.endswith("A")}
        return snapshot.staged or snapshot.head, added

    def read(self, before: Snapshot, say: Say) -> Snapshot:
        """Returns `before` with what the stage committed or staged."""
        return self._without_excluded(before, self._read_head_and_index(before), say)

    def _read_head_and_index(self, snapshot: Snapshot) -> Snapshot:
        materialized = snapshot
        if not (snapshot.head and self._is_detached_at(snapshot.head)):
            snapshot = snapshot._replace(
                head=self._entry.stage_git.optional("rev-parse", "--quiet", "--verify", "HEAD")
            )
            if snapshot.head:  # a branch that is checked out here cannot be checked out by the user
                self._entry.stage_git("update-ref", "--no-deref", "HEAD", snapshot.head)
        if self._stat_index() != self._index_stat:
            (self._entry.git_dir / "index.lock").unlink(missing_ok=True)
            tree, made = self._to_stage(materialized)
            staged = self._entry.stage_git.optional("write-tree")
            expected = self._entry.repo.edit_tree(tree, made) if made else tree
            if staged != expected:
                snapshot = snapshot._replace(staged=staged)
        return snapshot

    def _without_excluded(self, before: Snapshot, after: Snapshot, say: Say) -> Snapshot:
        """Returns `after` less the commits and staged files that no snapshot may hold.

        `git add -A` takes in nested repositories, and what `copy` and `setup` made if it is not ignored.
        """
        if after == before:
            return after
        staged = self._entry.repo.differences(before.tree, after.staged) if after.staged else {}

        def leaked(paths: Iterable[str]) -> list[str]:
            excluded = (
                path for path in paths if self._entry.is_kept(path) or staged.get(path, "").startswith(SUBMODULE)
            )
            return sorted(path for path in excluded if path not in self._entry.repo.listing(before.tree))

        if (
            after.head
            and after.head != before.head
            and (paths := leaked(self._entry.repo.touched(before.head, after.head)))
        ):
            say(f"its commits hold {paths[0]}, which cannot travel, so its changes go on uncommitted")
            return before
        if paths := leaked(staged):
            self._entry.stage_git("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(paths))
            return after._replace(staged=self._entry.stage_git("write-tree"))
        return after

    def forced(self, before: Snapshot, after: Snapshot) -> list[str]:
        """Returns the new files that the stage put in git's index, which are captured even if git ignores them."""
        if not after.staged or after.staged == before.staged:
            return []
        new = self._entry.repo.differences(before.tree, after.staged).items()
        files = [path for path, entry in new if entry.endswith("A") and not entry.startswith(SUBMODULE)]
        return [path for path in files if not is_gone(self._entry.root, path) and not self._entry.is_kept(path)]

    def _is_detached_at(self, head: str) -> bool:
        with suppress(OSError):
            return (self._entry.git_dir / "HEAD").read_bytes() == f"{head}\n".encode()
        return False

    def _stat_index(self) -> object:
        with suppress(OSError):
            stat = (self._entry.git_dir / "index").stat()
            return stat.st_ino, stat.st_ctime_ns, stat.st_size
        return ()


class Leftovers(NamedTuple):
    """What the last stage left in the worktree, which spares the next a scan of every file."""

    tree: str
    untracked: list[str]  # ignored paths


class Worktree:
    """Implements `WorkDir` with an entry of the pool."""

    def __init__(self, repo: Repo, folder: Path, lock: int | None) -> None:
        self.repo = repo
        self.hold: tuple[int, ...] = () if lock is None else (lock,)
        self.entry = PoolEntry(repo, folder, self.hold)
        self.root = self.entry.root
        self.busy = False
        self.provisions = Provisions()
        self.snapshot: Snapshot | None = None  # the files in it, if that is known to the last file
        self._left: Leftovers | None = None
        self._git_state = GitState(self.entry)

    def enter(self, snapshot: Snapshot) -> Snapshot:
        if self.snapshot is None or self.snapshot._replace(commit="", history="") != snapshot._replace(
            commit="", history=""
        ):
            self.snapshot = None
            try:
                self._materialize(snapshot)
            except (GitError, PermissionError):  # the last stage may have left it in any state
                self.entry.remove()
                self._materialize(snapshot)
        self.snapshot = snapshot
        return snapshot

    def _materialize(self, snapshot: Snapshot) -> None:
        left, self._left = self._left, None
        if not self.entry.is_intact():
            left, self._git_state = None, GitState(self.entry)
            self.entry.create(snapshot)
        self.entry.clear_git_dir()
        if self.entry.drop_other_provisions(self.provisions):
            left = None
        for path in self.entry.state.get("artifacts", ()):  # those in kept folders, which nothing else clears
            if not is_gone(self.root, path):
                remove(self.root / path)
        if left is None or left.tree != snapshot.tree:
            self.entry.git("read-tree", "--reset", "-u", snapshot.tree)
            left = Leftovers(snapshot.tree, self.entry.git.fields("ls-files", "-z", "--others", "--directory"))
        for path in left.untracked:
            self.entry.clear(path)
        submodules.populate(self.repo, snapshot.tree, self.root)
        self.entry.copy_in(self.provisions)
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
        entered, self.snapshot, self._left = self.snapshot, None, None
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
            if self.entry.is_intact() and not self.entry.stale_copies(self.provisions):
                self.snapshot = entered
            return Change.none(before)
        after = after._replace(folders=empty_folders(self.entry.git, [path for path in others if path.endswith("/")]))

        def is_artifact(path: str) -> bool:
            return path in before.artifacts or (artifacts is not None and path in artifacts)

        unignored = [path for path in not_ignored(self.entry.git, others) if not self.entry.is_kept(path)]
        added = [*files_within(self.root, unignored), *self._git_state.forced(before, after)]
        if writes is not None:
            rest = set(others).difference(added)
            ignored = [path for path in self._ignored_files(sorted(rest)) if not is_artifact(path)]
            if named := _named_in(writes, ignored):
                names = some_of([from_folder(path, self.repo.prefix) for path in named], 10)
                say(f"new files that git ignores are in its result, since `writes` names them: {names}")
            added += named
            _report_left_out(sorted(set(ignored).difference(added)), self.repo.prefix, say)
        self._remove_nested([path[:-1] for path in unignored if path.endswith("/")], say)
        tree_changed = [path for path in changed if not is_artifact(path) and not is_looms_own(path)]
        tree_added = [path for path in added if not is_artifact(path) and not is_looms_own(path)]
        after = after._replace(tree=record(self.entry.git, tree_changed, tree_added))
        untracked = set(others).difference(tree_added)
        if tree_changed == changed and not any(is_among(path, untracked) for path in tree_added):
            self._left = Leftovers(after.tree, sorted(untracked))
        if artifacts is not None or before.artifacts:
            ignored = untracked_matching(self.entry.git, artifacts.as_excludes()) if artifacts else []
            found = {*before.artifacts, *changed, *(path for path in ignored if self._is_stages_own(path))}
            found = {path for path in found if is_artifact(path) and not (self.root / path).is_dir()}
            after = after._replace(artifacts=self.repo.read_artifacts(self.entry.stage_git, found, before.artifacts))
            self._note_artifacts(after.artifacts)
        return self.repo.change(before, after, label)

    def _ignored_files(self, untracked: list[str]) -> list[str]:
        """Returns the ignored files among these, less caches and what loom, `copy` and `setup` made."""
        found = ignored_among(self.entry.git, [path for path in untracked if not is_cache(path)])
        files = (path for path in found if not path.endswith("/") and not is_cache(path))
        return [path for path in files if not is_looms_own(path) and not self.entry.is_kept(path)]

    def _is_stages_own(self, path: str) -> bool:
        """Whether the stage wrote the file, rather than `copy` or `setup`.

        In a folder that `setup` made, that is so only if it was written after the claim that precedes each process.
        """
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
        self.snapshot = self._left = None

    def needs_setup(self, wanted: str) -> bool:
        return self.entry.needs_setup(wanted)

    def setup_done(self, wanted: str) -> None:
        entered, self.snapshot = self.snapshot, None
        self.entry.setup_done(wanted, self.provisions.copied, entered.artifacts if entered else ())

    def claim(self, owner: Path | None) -> None:
        (self.entry.folder / "claim").unlink(missing_ok=True)
        if owner:
            (self.entry.folder / "claim").symlink_to(owner)

    def environment(self, python_path: str) -> dict[str, str]:
        """Returns the variables that point Python's editable installs at the worktree instead of the checkout."""
        hook = str(Path(__file__).with_name("python_hook"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, (hook, python_path))),
            "LOOM_CHECKOUT": str(self.repo.root),
            "LOOM_WORKTREE": str(self.root),
        }

    def release(self) -> None:
        self.busy = False


def _named_in(writes: Globs, ignored: list[str]) -> list[str]:
    """Returns the ignored files that `writes` names.

    `web/**` does not mean web/node_modules/, unless a pattern names such a folder too.
    """
    with_dependencies = any(map(is_cache_or_dependency, writes.patterns))
    return [
        path for path in ignored if writes.singles_out(path) and (with_dependencies or not is_cache_or_dependency(path))
    ]


def _report_left_out(ignored: list[str], prefix: str, say: Say) -> None:
    if ignored:
        # A large build folder is not to hide the one source file.
        in_each_folder = Counter(path.partition("/")[0] for path in ignored)
        ignored.sort(key=lambda path: (is_cache_or_dependency(path), in_each_folder[path.partition("/")[0]]))
        names = some_of([from_folder(path, prefix) for path in ignored], 10)
        say(
            f"new files that git ignores are left out of its result and its checks: {names}. "
            "To keep one, name it in `writes`, or add it with `git add -f`"
        )
