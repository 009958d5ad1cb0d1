"""Each stage runs in a git worktree of its own, and the user's checkout is only read."""

import tempfile
import threading
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from loomfile.model.snapshot import Change, Snapshot
from loomfile.workspace import copies, submodules
from loomfile.workspace.base import NO_FILES, OwnFiles, Workspace, digest_files
from loomfile.workspace.dependencies import dependencies_among
from loomfile.workspace.disturbances import Watch
from loomfile.workspace.folders import is_cache
from loomfile.workspace.pool import Pool, linked_worktrees
from loomfile.workspace.provisions import Provisions
from loomfile.workspace.repo import Repo, extend
from loomfile.workspace.scan import ignored_paths, is_among, is_looms_own, snapshot_checkout, untracked_matching
from loomfile.workspace.worktree import Worktree

MOST_WATCHED = 1000  # of the copied files; more are a folder of dependencies


class Worktrees(Workspace):
    mode = "worktree"

    def __init__(
        self,
        repo: Repo,
        state: Path,
        own_files: OwnFiles = NO_FILES,
        copy: tuple[str, ...] = (),
        setup: str = "",
        *,
        writer: bool = True,
    ) -> None:
        super().__init__(repo, state, own_files)
        self.pool = Pool(repo)
        self._copy = copy
        self._writer = writer
        self._setup = setup  # a digest of the scripts
        self._ignored: dict[tuple[str, ...] | None, str] = {}
        self.base_tree = ""  # files beyond this were made by stages
        self._seen: tuple[Snapshot, Collection[str]] | None = None  # the checkout, and the ignored files in that
        self._source = Path()
        self._watch: Watch | None = None
        self._watch_lock = threading.Lock()
        self._tools_digest = ""

    @cached_property
    def named_by_copy(self) -> list[str]:
        wanted = self.globs(self._copy)
        found = untracked_matching(self.repo.git, wanted.as_excludes())
        return [path for path in found if path in wanted and path not in self.repo.listing(self.base_tree)]

    @cached_property
    def copied(self) -> list[str]:
        """The ignored files that each worktree gets, and that count in keys."""
        included = [path for path in copies.included(self.repo) if path not in self.repo.listing(self.base_tree)]
        return list(dict.fromkeys([*self.named_by_copy, *included]))

    @cached_property
    def _for_tools(self) -> list[str]:
        """The ignored files that agents and git read in the checkout. Each worktree gets them, and no key."""
        found = copies.read_by_tools(self.repo.root, self._ignored_paths, self.pool.template().hooks_folder)
        return [path for path in found if path not in self.copied]

    @cached_property
    def copy_source(self) -> Path:
        """The folder from which copied files are read, for keys and worktrees alike."""
        if not self._writer:
            return self.repo.root
        copies.freeze(self.repo.root, self.copied, self.state / "copied")
        return self.state / "copied"

    def start_from(self, base: Snapshot) -> None:
        self.base_tree = base.tree
        if "copied" in vars(self):  # a file that the new base holds is no longer copied over it
            self.copied = [path for path in self.copied if path not in self.repo.listing(base.tree)]
            self._ignored.clear()

    def checkout(self, ignored: Collection[str] = ()) -> Snapshot:
        self._seen = snapshot_checkout(self.repo, ignored), ignored
        return self._seen[0]

    def disturbed(self) -> list[str]:
        if self._watch is None or self._seen is None:  # no process has started
            return []
        return self._watch.changes(*self._seen)

    def guarded_folders(self) -> list[Path]:
        repo = self.repo
        main = [repo.common_dir.parent] if repo.common_dir.name == ".git" else []
        is_submodule = "modules" in repo.common_dir.parts
        outer = [folder for folder in repo.root.parents if is_submodule and (folder / ".git").exists()]
        return [
            repo.root,
            repo.common_dir,
            *outer,
            *main,
            *linked_worktrees(repo).values(),
            self.state.parent,
            self.pool.folder,
        ]

    def unseen(self, checkout: Snapshot) -> list[str]:
        """Returns notices of what the user may expect stages to see, and they will not."""
        repo = self.repo
        notes = [
            f"stages do not see your uncommitted changes inside the submodule {path}"
            for path in submodules.edited(repo, checkout.tree, repo.root)
        ]
        if repo.prefix and is_among(repo.prefix + "*", self._ignored_folders):
            notes.append(
                f"git ignores {repo.prefix}, so stages do not see its files, and what they write there is dropped"
            )
        return notes

    def current(self, snapshot: Snapshot, *, with_head: bool = False) -> Snapshot:
        return snapshot

    def rebase(self, change: Change, snapshot: Snapshot, label: str) -> Change | None:
        before, after = change.before, change.after
        if before == snapshot:
            return change if self.pins.holds(after) else None
        if before == after:
            return Change.none(snapshot)
        committed = after.head != before.head
        if (committed and snapshot.head != before.head) or not (self.pins.holds(before) and self.pins.holds(after)):
            return None
        merge = self.repo.rebase_tree(before.tree, after.tree, snapshot.tree)
        if not merge.clean:
            return None
        artifacts = {path: entry for path, entry in snapshot.artifacts.items() if path not in change.artifacts}
        for path in set(change.artifacts) & after.artifacts.keys():
            generation = snapshot.artifacts[path].generation if path in snapshot.artifacts else 0
            artifacts[path] = after.artifacts[path]._replace(generation=generation + 1)
        refs = dict(snapshot.refs)
        for name, commit in after.refs.items() - before.refs.items():
            refs[name] = snapshot.head or commit if commit == before.head else commit  # it was made at HEAD
        rebased = Snapshot(
            merge.tree,
            snapshot.commit if merge.tree == snapshot.tree else self.repo.commit(merge.tree, label, snapshot.commit),
            after.head if committed else snapshot.head,
            after.staged if committed else self._rebase_index(before.staged, after.staged, snapshot.staged),
            artifacts,
            extend(snapshot.history, change.digest),
            tuple(sorted({*snapshot.folders} - {*before.folders} | {*after.folders})),
            dict(sorted(refs.items())),
            snapshot.branch if after.branch == before.branch else after.branch,
        )
        return change._replace(before=snapshot, after=rebased)

    def handed_on(self, change: Change, *, merge: bool) -> Snapshot:
        return change.after if merge else change.before._replace(artifacts=change.after.artifacts)

    def shown_digest(self, snapshot: Snapshot, *, version_1: bool = False) -> str:
        content = self.version_1_digest(snapshot.tree) if version_1 else self.content_digest(snapshot.tree)
        return self.with_artifacts(content, snapshot)

    def committed_work(self, base: Snapshot, snapshot: Snapshot, first_head: str | None) -> list[str]:
        return self.repo.committed_work(base, snapshot.head)

    def chain(self, first: Change, then: Change, label: str) -> Change:
        return self.repo.change(first.before, then.after, label)

    def _rebase_index(self, old: str | None, new: str | None, onto: str | None) -> str | None:
        if not (old and new and onto):
            return onto
        merge = self.repo.rebase_tree(old, new, onto)
        return merge.tree if merge.clean else onto

    def take(self, snapshot: Snapshot, prefer: str = "") -> Worktree:
        return self.pool.take(self.provisions, snapshot, prefer)

    def spare(self, root: str) -> None:
        self.pool.spared[root] = None

    def resume(self, root: str) -> Worktree:
        return self.pool.resume(root)

    @property
    def provisions(self) -> Provisions:
        with self._watch_lock:
            if self._watch is None:
                self._source = self._freeze_all()
                self._tools_digest = digest_files(self._source, self._for_tools)
                self._watch = Watch(self.repo, self.pool.template().refs, self.copied[:MOST_WATCHED])
        for_tools = [path for path in self._for_tools if path not in self.repo.listing(self.base_tree)]
        copy = self.ignored_digest(None) + self._tools_digest
        return Provisions(self.base_tree, [*self.copied, *for_tools], copy, self._setup, self._source)

    def _freeze_all(self) -> Path:
        """Returns a folder with every file that worktrees get a copy of. A live engine may be using the project's."""
        if self._writer:
            copies.freeze(self.repo.root, self._for_tools, self.copy_source, keep=self.copied)
            return self.copy_source
        self._scratch = tempfile.TemporaryDirectory(prefix="copied-", dir=self.state)
        copies.freeze(self.repo.root, [*self.copied, *self._for_tools], Path(self._scratch.name))
        return Path(self._scratch.name)

    def ignored_digest(self, reads: tuple[str, ...] | None) -> str:
        if not self.copied:
            return ""
        if reads not in self._ignored:
            paths = [path for path in self.copied if self.counts(path, reads)]
            self._ignored[reads] = digest_files(self.copy_source, paths, links_from=self.repo.root)
        return self._ignored[reads]

    def release_claims(self, keep: Iterable[Path] = ()) -> None:
        self.pool.release_claims(self.state, set(keep))

    def lacking(self) -> list[str]:
        provided = (*self.copied, *self.pool.kept())
        return [
            folder
            for folder in self._ignored_folders
            if not is_cache(folder) and not any(path.startswith(folder) for path in provided)
        ]

    def uncopied_dependencies(self) -> list[str]:
        found = dependencies_among(self.repo, self._ignored_paths)
        return [
            path
            for path in found
            if not any(copy == path or copy.startswith(f"{path.rstrip('/')}/") for copy in self.copied)
        ]

    @cached_property
    def _ignored_folders(self) -> list[str]:
        return [path for path in self._ignored_paths if path.endswith("/")]

    @cached_property
    def _ignored_paths(self) -> list[str]:
        return [path for path in ignored_paths(self.repo.git)[0] if not is_looms_own(path)]
