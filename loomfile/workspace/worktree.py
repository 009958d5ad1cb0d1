"""One pooled worktree: materializes a stage's files there, and captures what the stage made of them.

loom tracks the files with an index of its own, so a stage may do as it likes with its repository.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.snapshot import Change, Snapshot, from_folder, some_of
from loomfile.workspace import submodules, variables
from loomfile.workspace.base import OwnFolders, Say, SetupInputs
from loomfile.workspace.folders import is_cache, is_cache_or_dependency, remove
from loomfile.workspace.git import Git, GitError, nul_joined
from loomfile.workspace.git_directory import GitDirectory
from loomfile.workspace.git_template import GitTemplate
from loomfile.workspace.globs import Globs
from loomfile.workspace.pool_entry import PoolEntry, claim_owner
from loomfile.workspace.provisions import Provided, Provisions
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
from loomfile.workspace.stage_index import StageIndex


class Leftovers(NamedTuple):
    """What the last stage left in the worktree, which spares the next a scan of every file."""

    tree: str
    untracked: list[str]  # ignored paths


class Worktree:
    """Implements `WorkDir` with an entry of the pool."""

    def __init__(self, entry: PoolEntry, template: Callable[[], GitTemplate]) -> None:
        self.entry = entry
        self.repo, self.root, self.hold = entry.repo, entry.root, entry.hold
        self.own_folders: OwnFolders | None = OwnFolders(self.entry.git_dir, self.entry.build_folder)
        self.busy = False
        self.provisions = Provisions()
        self.snapshot: Snapshot | None = None  # the files in it, if that is known to the last file
        self._template = template
        self._left: Leftovers | None = None
        self._open()

    def _open(self) -> None:
        self.provided = Provided(self.entry)
        self._git_directory = GitDirectory(self.entry, self._template)
        self._index = StageIndex(self.entry, self.provided)

    def enter(self, snapshot: Snapshot, branch: str) -> Snapshot:
        held, self.snapshot = self.snapshot, None
        self.entry.forget_last_job()
        try:
            if held is None or _files_of(held) != _files_of(snapshot):
                self._materialize(snapshot)
            self._materialize_git(snapshot, branch)
        except (GitError, PermissionError):  # the last stage may have left it in any state
            self.entry.remove()
            self._materialize(snapshot)
            self._materialize_git(snapshot, branch)
        self.snapshot = snapshot
        return snapshot

    def go_on(self, owner: Path) -> bool:
        entry, wanted = self.entry, self.provisions
        is_alike = (entry.state.get("copy"), entry.state.get("setup")) == (wanted.copy, wanted.setup)
        if not (is_alike and entry.was_left_by(owner) and entry.is_intact() and (entry.git_dir / "HEAD").exists()):
            return False
        self.mark_dirty()
        entry.forget_last_job()
        self._git_directory.go_on()
        return True

    def _materialize_git(self, snapshot: Snapshot, branch: str) -> None:
        self._git_directory.materialize(snapshot, branch)
        self._index.materialize(snapshot, self.provisions.base_tree)

    def _materialize(self, snapshot: Snapshot) -> None:
        left, self._left = self._left, None
        if not self.entry.is_intact():
            left = None
            self.entry.create()
            self._open()
        (self.entry.folder / "index.lock").unlink(missing_ok=True)
        if self.provided.drop_others(self.provisions):
            left = None
        for path in self.entry.state.get("artifacts", ()):  # those in kept folders, which nothing else clears
            if not is_gone(self.root, path):
                remove(self.root / path)
        if left is None or left.tree != snapshot.tree:
            self.entry.git("read-tree", "--reset", "-u", snapshot.tree)
            left = Leftovers(snapshot.tree, self.entry.git.fields("ls-files", "-z", "--others", "--directory"))
        for path in left.untracked:
            self.provided.clear(path)
        submodules.populate(self.repo, snapshot.tree, self.root)
        for path in submodules.untracked(self.entry.git):
            self.provided.clear(path)
        self.provided.copy_in(self.provisions)
        if snapshot.artifacts:
            self.repo.write_artifacts(snapshot.artifacts, self.root)
        self._note_artifacts(snapshot.artifacts)
        for folder in snapshot.folders:
            with suppress(OSError):  # a file has taken its place
                (self.root / folder).mkdir(parents=True, exist_ok=True)

    def _note_artifacts(self, paths: Iterable[str]) -> None:
        if (kept := sorted(filter(self.provided.is_kept, paths))) != self.entry.state.get("artifacts", []):
            self.entry.save(artifacts=kept)

    def capture(self, before: Snapshot, label: str, artifacts: Globs | None, writes: Globs | None, say: Say) -> Change:
        entered, self.snapshot, self._left = self.snapshot, None, None
        (self.entry.folder / "index.lock").unlink(missing_ok=True)
        if not self.root.is_dir():
            raise GitError("it deleted its own worktree, so its changes are gone")
        patch = (claim_owner(self.entry.folder) or self.entry.folder) / "submodules.patch"
        edited = submodules.report_edits(self.repo, before.tree, self.root, self._not_litter, patch, say)
        self._remove_nested(self.repo.folders(before.tree), say)
        after, own = self._read_git(before, writes, edited, say)
        changed, others = unrecorded(self.entry.git, "--directory")
        changed = [path for path in changed if path not in edited]
        others += [f"{path}/" for path in changed if is_folder(self.root, path)]  # git omits one in a file's place
        others = [path for path in others if not self.provided.is_kept(path)]
        if entered and after == before and not any((changed, others, own, before.artifacts, before.folders, artifacts)):
            has_submodules = (self.root / ".gitmodules").exists()  # whose ignored files nothing here has looked at
            if self.entry.is_intact() and not has_submodules and not self.provided.stale_copies(self.provisions):
                self.snapshot = entered
            return Change.none(before)
        after = after._replace(folders=empty_folders(self.entry.git, [path for path in others if path.endswith("/")]))

        def is_artifact(path: str) -> bool:
            return path in before.artifacts or (artifacts is not None and path in artifacts)

        unignored = [path for path in not_ignored(self.entry.git, others) if not self.provided.is_kept(path)]
        added = [*files_within(self.root, unignored), *self._index.forced(before, after), *own]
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
            after = after._replace(artifacts=self.repo.read_artifacts(self.entry.git, found, before.artifacts))
            self._note_artifacts(after.artifacts)
        return self.repo.change(before, after, label)

    def _read_git(
        self, before: Snapshot, writes: Globs | None, edited: list[str], say: Say
    ) -> tuple[Snapshot, list[str]]:
        """Returns `before` with what the stage committed, staged, branched and tagged.

        With it come the files that the stage wrote among those of `setup`, and that it staged or `writes` names.
        """
        after = self._git_directory.read(before, say)
        if not self._index.is_unchanged():
            self._git_directory.take_objects()
            after = after._replace(staged=self._index.read(before))
        own: list[str] = []
        if written := self.provided.written_since(os.lstat(self.entry.folder / "claim").st_ctime_ns, say):
            staged = self.repo.listing(after.staged) if after.staged and after.staged != before.staged else {}
            own = [path for path in written if path in staged and not is_cache_or_dependency(path)]
            own += _named_in(writes, written) if writes else []
            inside = {f"{path}/" for path in submodules.paths_in(self.entry.git)}
            own = [path for path in own if not is_among(path, inside)]
            self.provided.give_up(own)
        return self._index.without_excluded(before, after, edited, say), own

    def _not_litter(self, paths: list[str]) -> list[str]:
        """Returns those of these new files in submodules that are no cache, and that the worktree would not ignore."""
        paths = [path for path in paths if not is_cache_or_dependency(path) and not self.provided.is_kept(path)]
        git = Git(self.root, self.entry.git.env, options=("--no-literal-pathspecs",))  # which `check-ignore` refuses
        found = git.attempt(
            "check-ignore", "--no-index", "-z", "--stdin", stdin=nul_joined(f"./{path}" for path in paths)
        )
        ignored = set(os.fsdecode(found.stdout).split("\0"))
        return [path for path in paths if f"./{path}" not in ignored]

    def _ignored_files(self, untracked: list[str]) -> list[str]:
        """Returns the ignored files among these, less caches and what loom, `copy` and `setup` made."""
        found = ignored_among(self.entry.git, [path for path in untracked if not is_cache(path)])
        files = (path for path in found if not path.endswith("/") and not is_cache(path))
        return [path for path in files if not is_looms_own(path) and not self.provided.is_kept(path)]

    def _is_stages_own(self, path: str) -> bool:
        """Whether the stage wrote the file, rather than `copy` or `setup`.

        In a folder that `setup` made, that is so only if it was written after the claim that precedes each process.
        """
        return (
            not self.provided.is_kept(path)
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

    def first_setup_due(self, inputs: Sequence[SetupInputs], forced_in: str, say: Say) -> int:
        return self.provided.first_due(inputs, forced_in, say)

    def setup_done(self, inputs: Sequence[SetupInputs], say: Say) -> None:
        self.provided.step_done(inputs[-1], self.provisions.copied, self.snapshot.artifacts if self.snapshot else ())
        self._git_directory.keep_setup(say)

    def claim(self, owner: Path | None) -> None:
        self.provided.note_process()
        self.entry.claim(owner)

    def is_claimed_by(self, owner: Path) -> bool:
        return self.entry.is_claimed_by(owner)

    def exclude(self, patterns: Sequence[str]) -> None:
        self._git_directory.exclude(patterns)

    def environment(self, checkout: Path, inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
        return variables.for_worktree(self.entry, checkout, inherited, own, self._is_tracked)

    def _is_tracked(self, path: str) -> bool:
        base = self.provisions.base_tree
        return path in self.repo.listing(base) or path in self.repo.folders(base)

    def release(self) -> None:
        self.busy = False


def _files_of(snapshot: Snapshot) -> object:
    return snapshot.tree, snapshot.artifacts, snapshot.folders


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
