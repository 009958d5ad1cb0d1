"""Stages run in the user's folder itself. Snapshots only watch it; nothing is ever put back."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.workspace import submodules
from loomfile.workspace.base import NO_FILES, OwnFiles, OwnFolders, Say, SetupInputs, Workspace, digest_files
from loomfile.workspace.git import Git
from loomfile.workspace.globs import Globs
from loomfile.workspace.joins import merge_histories
from loomfile.workspace.repo import Repo, extend
from loomfile.workspace.scan import ignored_paths, index_copy, is_gone, record, scan, untracked_matching

QUICK_LOOK_ENTRIES = 300  # past this git is the faster way to see that nothing changed
CLOCK_TICK_NS = 20_000_000  # a file can change twice within one tick of the file system's clock


class InPlace(Workspace):
    """The user's folder, which is both the workspace and every stage's working directory."""

    mode = "in-place"
    needs_apply = False
    has_resolver = False
    strays_are = "files were changed, by it or by someone else,"
    strays_cure = "Undo only what you did yourself. Anything else is someone else's work, so leave it:"
    hold: tuple[int, ...] = ()
    own_folders: OwnFolders | None = None

    def __init__(self, repo: Repo, state: Path, own_files: OwnFiles = NO_FILES, *, writer: bool = True) -> None:
        super().__init__(repo, state, own_files)
        self.root = repo.root
        self._writer = writer
        self._cleanup = ExitStack()
        self._seen: Snapshot | None = None
        self._index_time = 0
        self._stats: list[object] | None = None
        self._ignored: Collection[str] = ()  # at the start: a stage that rewrites .gitignore must not expose `.env`

    @cached_property
    def _git(self) -> Git:
        if self.repo.git_dir or not self._writer:
            return self._cleanup.enter_context(index_copy(self.repo))
        # Outside git there is no index to start from, so one is kept to save reading every file again.
        (self.state / "index.lock").unlink(missing_ok=True)
        return self.repo.git.with_env(GIT_INDEX_FILE=str(self.state / "index"))

    def checkout(self, ignored: Collection[str] = ()) -> Snapshot:
        stats = _quick_look(self.root)
        if self._take_forced_files() or self._seen is None or stats is None or stats != self._stats:
            tree = scan(self._git, self._ignored)
            if self._seen is None:
                self._ignored = frozenset(ignored_paths(self._git)[0])
            if self._seen is None or tree != self._seen.tree:
                self._seen = Snapshot(tree, self.repo.commit(tree, "checkout"))
            self._stats = stats
        return self._seen

    def _take_forced_files(self) -> bool:
        """Has snapshots hold the ignored files that a stage has put in the user's index. Says whether it looked."""
        if self.repo.git_dir is None:
            return False
        last, self._index_time = self._index_time, _change_time(self.repo.git_dir / "index")
        if self._seen is None or last == self._index_time:
            return False
        forced = self.repo.git.fields("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        if new := [path for path in forced if path not in self.repo.listing(self._seen.tree)]:
            record(self._git, [], [path for path in new if not is_gone(self.root, path)])
        return True

    def current(self, snapshot: Snapshot, *, with_head: bool = False) -> Snapshot:
        head = self.repo.head() if with_head else None
        return self.checkout()._replace(history=snapshot.history, head=head)

    def rebase(self, change: Change, snapshot: Snapshot, label: str) -> Change:
        return change._replace(after=change.after._replace(history=extend(snapshot.history, change.digest)))

    def chain(self, first: Change, then: Change, label: str) -> Change:
        # Other stages may have written between the two.
        changed = self.repo.differences(first.before.tree, then.after.tree)
        return self._change(first.before, then.after, [p for p in (*first.paths, *then.paths) if p in changed])

    def handed_on(self, change: Change, *, merge: bool) -> Snapshot:
        return change.after._replace(artifacts={})

    def shown_digest(self, snapshot: Snapshot, *, version_1: bool = False) -> str:
        return snapshot.history  # the folder also holds what later stages and other branches have done

    def committed_work(self, base: Snapshot, snapshot: Snapshot, first_head: str | None) -> list[str]:
        if first_head is None:
            return []
        return self.repo.committed_work(base._replace(head=first_head or None), self.repo.head())

    def keeps_changes(self, *, merge: bool) -> bool:
        return True

    def must_run_alone(self, *, may_write: bool) -> bool:
        return may_write

    def is_ambiguous(self, change: Change, *, beside_writer: bool) -> bool:
        return beside_writer and bool(change.paths)

    def combined(self, before: Snapshot, parts: Sequence[Change], after: Snapshot) -> Change:
        paths = {path: None for change in parts for path in change.paths}
        return Change(parts[0].before, parts[-1].after, tuple(paths))

    def start_merge(self, sides: Sequence[Snapshot], start: Snapshot) -> tuple[Snapshot, Sequence[Snapshot]]:
        return start._replace(history=merge_histories(*sides) or start.history), ()

    def uncounted_changes(self, base: Snapshot, snapshot: Snapshot) -> dict[str, str]:
        return {}  # the history holds them

    def edits_seen(self, edits: int) -> int:
        return edits

    def is_in_checkout(self, snapshot: Snapshot, origin: Snapshot) -> bool:
        return True

    def final(self, merged: Snapshot | None) -> Snapshot:
        return self.checkout()

    def require_portable(self) -> None:
        hint = "Use a git repository and worktrees, or set `runs_on: local`."
        raise StageError(Reason.CLUSTER, "a stage cannot run both in place and on a cluster", hint)

    def repeat(self, earlier: Change, change: Change) -> Change:
        # Writing a file as it already was leaves no trace, yet the stage has the same result as before.
        if not earlier.paths or not self.pins.holds(earlier.after):
            return change
        since = self.repo.differences(earlier.after.tree, change.after.tree)
        same = [path for path in earlier.paths if path not in since]
        return self._change(change.before, change.after, [*same, *change.paths]) if same else change

    def _change(self, before: Snapshot, after: Snapshot, paths: Iterable[str]) -> Change:
        own = {path: self.repo.listing(after.tree).get(path) for path in sorted(paths)}
        content = digest(own, after.artifacts) if own or after.artifacts else ""
        after = after._replace(history=extend(before.history, content))
        return Change(before, after, tuple(own), tuple(after.artifacts), content)

    def take(self, snapshot: Snapshot, prefer: str = "") -> "InPlace":
        return self

    def resume(self, root: str) -> "InPlace":
        return self

    def ignored_digest(self, reads: tuple[str, ...] | None) -> str:
        if not reads:
            return ""
        wanted = self.globs(reads)
        found = untracked_matching(self._git, wanted.as_excludes())
        return digest_files(self.root, [path for path in found if path in wanted])

    def submodule_edits_digest(self, snapshot: Snapshot, reads: tuple[str, ...] | None) -> str:
        if reads == () or not (self.root / ".gitmodules").exists():
            return ""
        edited = submodules.edited(self.repo, snapshot.tree, self.root)
        read = [path for path in edited if reads is None or self.globs(reads).reaches(path)]
        return digest_files(self.root, [file for path in read for file in submodules.edited_files(self.root, path)])

    def enter(self, snapshot: Snapshot, branch: str) -> Snapshot:
        return self.current(snapshot)

    def go_on(self, owner: Path) -> bool:
        return False  # `enter` resets nothing here

    def capture(self, before: Snapshot, label: str, artifacts: Globs | None, writes: Globs | None, say: Say) -> Change:
        now = self.checkout()
        changed = self.repo.differences(before.tree, now.tree)
        if artifacts is None:
            return self._change(before, now, changed)
        found = [*self.repo.listing(now.tree), *untracked_matching(self._git, artifacts.as_excludes())]
        kept = self.repo.read_artifacts(self.repo.git, (path for path in found if path in artifacts), {})
        return self._change(before, now._replace(artifacts=kept), (p for p in changed if p not in artifacts))

    def mark_dirty(self) -> None:
        pass

    def first_setup_due(self, inputs: Sequence[SetupInputs], forced_in: str, say: Say) -> int:
        record, forced = self.state / "setup", self.state / "setup-forced"
        if forced_in and not (forced.exists() and forced.read_text() == forced_in):
            record.unlink(missing_ok=True)
            forced.write_text(forced_in)
        done = record.read_text().split() if record.exists() else []
        return [*(one == digest(wanted) for one, wanted in zip(done, inputs, strict=False)), False].index(False)

    def setup_done(self, inputs: Sequence[SetupInputs], say: Say) -> None:
        (self.state / "setup").write_text("\n".join(map(digest, inputs)))

    def claim(self, owner: Path | None) -> None:
        pass

    def is_claimed_by(self, owner: Path) -> bool:
        return True

    def exclude(self, patterns: Sequence[str]) -> None:
        pass

    def environment(self, checkout: Path, inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
        return dict(own)

    def release(self) -> None:
        pass


def _change_time(file: Path) -> int:
    try:
        return file.stat().st_ctime_ns
    except FileNotFoundError:
        return 0


class Unscanned(InPlace):
    """The user's folder, taken to be empty. A dry run uses it, so as to read and copy no file."""

    def checkout(self, ignored: Collection[str] = ()) -> Snapshot:
        empty = self.repo.tree_of(None)
        return Snapshot(empty, self.repo.commit(empty, "checkout"))


def _quick_look(root: Path) -> list[object] | None:
    """Returns what `stat` says of a small folder, or None if that cannot show it to be unchanged."""
    stats: list[object] = []
    folders = [str(root)]
    settled = time.time_ns() - CLOCK_TICK_NS
    try:
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.name in (".git", ".loom"):
                        continue
                    stat = entry.stat(follow_symlinks=False)
                    if stat.st_ctime_ns > settled or len(stats) > QUICK_LOOK_ENTRIES:
                        return None
                    stats.append((entry.path, stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size, stat.st_ino))
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    except OSError:
        return None
    return stats
