"""The object store behind both kinds of workspace: snapshots, their differences, and their merges."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from loomfile.model.digest import decode, digest, encode
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.secrets import MASK, PIECE
from loomfile.model.snapshot import Artifact, Change, Snapshot
from loomfile.workspace.git import OLDEST_GIT, Git, GitError, git_version, nul_joined
from loomfile.workspace.snapshot_store import REFS, BorrowingStore, SnapshotStore

# With a fixed author and date, the same files and ancestry give the same snapshot in every run.
SNAPSHOT_AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "loom"), ("EMAIL", "loom@localhost"), ("DATE", "@946684800 +0000"))
}
# Outside git there is often no .gitignore to name these.
SHADOW_EXCLUDES = "__pycache__/\nnode_modules/\n.venv/\n.DS_Store\n"
SHADOW = ".loom/files.git"
SUBMODULE, FOLDER, LINK = "160000", "040000", "120000"
_CUT_HEADING = re.compile(rb"^@@ [-+,\d ]+ @@ .{77,80}$", re.MULTILINE)  # git keeps 80 bytes, less a split character


class Merge(NamedTuple):
    tree: str  # with conflict markers, if there are conflicts
    clean: bool
    conflicts: tuple[str, ...] = ()


class Comparison(NamedTuple):
    files: dict[str, str]  # path to its new "MODE ID STATUS"
    folders: set[str]  # those that only one of the two trees has


class Indirections(NamedTuple):
    """The entries of a tree whose content is elsewhere."""

    links: Mapping[str, str]  # to their targets, as written
    submodules: frozenset[str]


class Repo:
    def __init__(
        self, git: Git, folder: Path, git_dir: Path | None, common_dir: Path, store: SnapshotStore | None = None
    ) -> None:
        self.git = git  # it sees the user's refs and config, and the snapshots; what it writes goes to the store
        self.store = store or SnapshotStore(common_dir)
        self.root = git.cwd
        self.folder = folder  # the pipeline's
        self.prefix = "" if folder == self.root else f"{folder.relative_to(self.root)}/"
        self.git_dir = git_dir  # None outside git, where the objects are kept under .loom/
        self.common_dir = common_dir
        self._author = git.with_env(**SNAPSHOT_AUTHOR)
        self._last_listing: tuple[str, dict[str, str]] | None = None
        self._last_folders: tuple[str, set[str]] | None = None
        # `diff-tree` would read the checkout's index, which is slow in a large repository, and has no use for it.
        self._no_index = git.with_env(GIT_INDEX_FILE=str(common_dir / "loom-no-index"))
        self.listing = lru_cache(maxsize=4)(self._listing)
        self.folders = lru_cache(maxsize=4)(self._folders)
        self.indirections = lru_cache(maxsize=4)(self._indirections)
        self._trees: dict[str | None, str] = {}  # by commit id
        self._link_targets: dict[str, str] = {}  # by blob
        self._compared = lru_cache(maxsize=64)(self._compare)

    @classmethod
    def open(cls, folder: Path, *, with_store: bool = True) -> "Repo":
        """Returns the repository around `folder`. Outside git, it creates one of loom's own under .loom/.

        Without `with_store` it makes no snapshot store where there is none yet, and must not be written to.
        """
        folder = folder.resolve()
        asked = ("--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir")
        found = Git(folder).attempt("rev-parse", *asked, "--show-object-format", f"--glob={REFS}")
        if not found.returncode:
            lines = [line for line in os.fsdecode(found.stdout).splitlines() if line not in asked]
            root, git_dir, common_dir = map(Path, lines[:3])
            if not with_store and not (common_dir / BorrowingStore.PLACE).exists():
                return cls(Git(root), folder, git_dir, common_dir)
            store = BorrowingStore(Git(root), common_dir, lines[3])
            if lines[4:]:
                store.take_version_1_refs()
            located = {"GIT_OBJECT_DIRECTORY": str(store.objects), "GIT_SHALLOW_FILE": str(store.shallow)}
            repo = cls(Git(root, located), folder, git_dir, common_dir, store)
            repo.object_format = lines[3]
            return repo
        if b"not a git repository (or any" not in found.stderr:
            raise UsageError(f"git cannot open this repository: {os.fsdecode(found.stderr).strip()}")
        shadow = folder / SHADOW
        if not (shadow / "info" / "exclude").exists():
            shadow.parent.mkdir(mode=0o700, exist_ok=True)
            Git(folder)("init", "--quiet", "--bare", "--template=", str(shadow))
            (shadow / "info").mkdir(exist_ok=True)
            (shadow / "info" / "exclude").write_text(SHADOW_EXCLUDES)
        return cls._shadow(folder)

    @classmethod
    def _shadow(cls, folder: Path) -> "Repo":
        shadow = folder / SHADOW
        return cls(Git(folder, {"GIT_DIR": str(shadow), "GIT_WORK_TREE": str(folder)}), folder, None, shadow)

    @classmethod
    def containing(cls, folder: Path, *trees: str) -> "Repo":
        """Returns the repository that has a past run's trees. The run may date from before the folder's `git init`."""
        for repo in (cls.open(folder), cls._shadow(folder.resolve())):
            if all(repo.git.optional("cat-file", "-e", tree) is not None for tree in trees):
                return repo
        raise LoomError(
            "that run's snapshots are gone from the repository",
            "They are kept in .git/loom/, which a clone does not copy. `loom up` makes new ones.",
        )

    @cached_property
    def user_git(self) -> Git:
        """Git as the user has it, without the snapshots."""
        return Git(self.root) if self.git_dir else self.git

    @cached_property
    def object_format(self) -> str:
        return self.git("rev-parse", "--show-object-format")

    def require_merge_tree(self) -> None:
        """Raises UsageError if git is too old to merge without a checkout."""
        if (version := git_version()) < OLDEST_GIT:
            found = ".".join(map(str, version))
            raise UsageError(f"worktrees need git 2.38 or later, and this is git version {found}", "Upgrade git.")

    @cached_property
    def worktree_options(self) -> tuple[str, ...]:
        """Returns git's options for a worktree.

        With `autocrlf=true`, a script that one stage wrote would reach the next with CRLF.
        """
        crlf = self.git.optional("config", "--type=bool", "core.autocrlf") == "true"
        return ("-c", "core.fileMode=true", *(("-c", "core.autocrlf=input") if crlf else ()))

    def head(self) -> str | None:
        return self.git.optional("rev-parse", "--quiet", "--verify", "HEAD") if self.git_dir else None

    def refs_digest(self) -> str:
        """Returns a digest of the branches and tags, those of remotes included."""
        refs = ("refs/heads", "refs/tags", "refs/remotes")
        return digest(self.git("for-each-ref", "--format=%(objectname) %(refname) %(HEAD)", *refs))

    def same_commits(self, one: str | None, other: str | None) -> bool:
        """Whether two histories differ only in their dates, as when a script has made its commit again."""
        if not (one and other):
            return False
        ranges = (f"{one}..{other}", f"{other}..{one}")
        logs = [self.git.optional("log", "--format=%T %an %B", commits, "--") for commits in ranges]
        return logs[0] is not None and logs[0] == logs[1]

    def descends(self, commit: str, ancestor: str) -> bool:
        return self.git.optional("merge-base", "--is-ancestor", ancestor, commit) is not None

    def leaves_history(self, before: str | None, after: str | None) -> bool:
        """Whether HEAD went from one commit to another that does not build on it."""
        return bool(before) and before != after and not (before and after and self.descends(after, before))

    def tree_of(self, commit: str | None) -> str:
        """Returns a commit's tree, or the empty tree for None."""
        if commit not in self._trees:
            self._trees[commit] = self.git("rev-parse", f"{commit}^{{tree}}") if commit else self.git("mktree")
        return self._trees[commit]

    def committed_work(self, base: Snapshot, tip: str | None) -> list[str]:
        """Returns the files that were uncommitted in `base`, and that the commits from there to `tip` hold."""
        if not tip or tip == base.head:
            return []
        start = self.tree_of(base.head)
        uncommitted = {path for tree in (base.tree, base.staged or start) for path in self.differences(start, tree)}
        return sorted(self.touched(base.head, tip) & uncommitted)

    def touched(self, old: str | None, new: str) -> set[str]:
        """Returns the paths that any of the commits from one to the other changes."""
        options = ("-z", "-m", "--root", "--format=", "--name-only", "--no-renames")
        return set(self.git.fields("log", *options, f"{old}..{new}" if old else new, "--"))

    def commit(self, tree: str, label: str, *parents: str) -> str:
        """Returns a snapshot commit of the tree. The label keeps apart two stages that made the same change."""
        options = [word for parent in parents for word in ("-p", parent)]
        return self._author("commit-tree", "--no-gpg-sign", *options, tree, stdin=os.fsencode(label))

    def _listing(self, tree: str) -> dict[str, str]:
        """Returns path to "MODE TYPE ID", in no order. One tree is mostly like the last, so that is patched."""
        if last := self._last_listing:
            listing = dict(last[1])
            for path, entry in self.differences(last[0], tree).items():
                mode, blob, status = entry.split()
                listing[path] = f"{mode} {'commit' if mode == SUBMODULE else 'blob'} {blob}"
                if status == "D":
                    del listing[path]
        else:
            entries = (line.partition("\t") for line in self.git.fields("ls-tree", "-rz", "--full-tree", tree))
            listing = {path: entry for entry, _, path in entries}
        self._last_listing = (tree, listing)
        return listing

    def _indirections(self, tree: str) -> Indirections:
        entries = {path: entry for path, entry in self.listing(tree).items() if entry.startswith((LINK, SUBMODULE))}
        blobs = {path: entry.split()[2] for path, entry in entries.items() if entry.startswith(LINK)}
        if unread := list(set(blobs.values()) - self._link_targets.keys()):
            self._link_targets.update(zip(unread, map(os.fsdecode, self.contents(unread)), strict=True))
        links = {path: self._link_targets[blob] for path, blob in blobs.items()}
        return Indirections(links, frozenset(entries.keys() - blobs.keys()))

    def contents(self, blobs: Iterable[str]) -> Iterator[bytes]:
        """Yields each blob's content. One git call reads them all, so they have to fit in memory together."""
        data, at = self.git.output("cat-file", "--batch=%(objectsize)", stdin="\n".join(blobs).encode()), 0
        while at < len(data):
            start = data.index(b"\n", at) + 1
            end = start + int(data[at:start])
            yield data[start:end]
            at = end + 1

    def _folders(self, tree: str) -> list[str]:
        """Returns the tree's folders, submodules aside. The last answer is patched, as for the listing."""
        if last := self._last_folders:
            folders = last[1] ^ self._compared(last[0], tree).folders
        else:
            entries = (line.partition("\t") for line in self.git.fields("ls-tree", "-rdz", "--full-tree", tree))
            folders = {path for entry, _, path in entries if entry.startswith(FOLDER)}
        self._last_folders = (tree, folders)
        return sorted(folders)

    def differences(self, old: str, new: str) -> dict[str, str]:
        """Returns each changed path's new "MODE ID STATUS". A rename counts under both its names."""
        return self._compared(old, new).files

    def _compare(self, old: str, new: str) -> Comparison:
        fields = self._no_index.fields("diff-tree", "-r", "-t", "-z", "--no-renames", old, new) if old != new else []
        found = Comparison({}, set())
        for entry, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, mode, _, blob, status = entry.removeprefix(":").split()
            if FOLDER not in (old_mode, mode):
                found.files[path] = f"{mode} {blob} {status}"
            elif old_mode != mode:
                found.folders.add(path)
        return found

    def renames(self, old: str, new: str) -> dict[str, str]:
        """Returns each renamed file's old path and its new one."""
        fields = self._no_index.fields("diff-tree", "-r", "-z", "-M", "--diff-filter=R", "--name-status", old, new)
        return dict(zip(fields[1::3], fields[2::3], strict=True))

    def diff(self, old: str, new: str, *options: str) -> bytes:
        if old == new:
            return b""
        return self.git.output("diff-tree", "-r", "-M", *(options or ("-p", "--binary")), old, new)

    def diff_to_show(self, old: str, new: str, *options: str) -> bytes:
        """Returns the diff less the end of each hunk heading that git has cut, which may be the start of a secret."""
        patch = self.diff(old, new, *options)
        if not MASK.fingerprints:
            return patch
        return _CUT_HEADING.sub(lambda found: encode(MASK(decode(found[0]))[: 1 - PIECE]), patch)

    def change(self, before: Snapshot, after: Snapshot, label: str) -> Change:
        """Returns the change from one snapshot to the other, committed as one step in their ancestry."""
        changed = self.differences(before.tree, after.tree)
        made = {
            path: after.artifacts[path][:2] if path in after.artifacts else None
            for path in sorted({*before.artifacts, *after.artifacts})
            if before.artifacts.get(path) != after.artifacts.get(path)
        }
        folders = sorted({*before.folders} ^ {*after.folders})
        content = digest(changed, made, folders) if changed or made or folders else ""
        commit = self.commit(after.tree, label, before.commit) if changed else before.commit
        after = after._replace(commit=commit, history=extend(before.history, content))
        return Change(before, after, tuple(changed), tuple(made), content)

    def merge(self, ours: str, theirs: str) -> Merge:
        """Merges two commits, without touching any folder or index."""
        options = ("--write-tree", "-z", "--name-only", "--no-messages", "--allow-unrelated-histories")
        done = self.git.attempt("merge-tree", *options, ours, theirs)
        if done.returncode > 1 or not done.stdout:
            raise GitError(f"`git merge-tree` failed: {os.fsdecode(done.stderr).strip()}")
        tree, *conflicts = os.fsdecode(done.stdout).split("\0")
        return Merge(tree, not done.returncode, tuple(filter(None, conflicts)))

    def rebase_tree(self, old: str, new: str, onto: str) -> Merge:
        """Applies the difference between two trees to a third, by a three-way merge."""
        if onto in (old, new) or old == new:
            return Merge(onto if old == new else new, True)
        base = self.commit(old, "base")
        return self.merge(self.commit(onto, "ours", base), self.commit(new, "theirs", base))

    @contextmanager
    def scratch_index(self, git: Git | None = None) -> Iterator[Git]:
        """Yields a `Git` with an empty, temporary index."""
        with tempfile.TemporaryDirectory(prefix="loom-") as folder:
            yield (git or self.git).with_env(GIT_INDEX_FILE=f"{folder}/index")

    def edit_tree(self, tree: str | None, entries: Mapping[str, Sequence[object]]) -> str:
        """Returns the tree with each of these paths set to a (mode, blob)."""
        with self.scratch_index() as git:
            if tree:
                git("read-tree", tree)
            set_entries(git, entries)
            return git("write-tree")

    def drop_unreachable(self, indexes: Iterable[Path]) -> None:
        """Prunes the objects that no ref and none of `indexes` needs.

        The delay spares what a command that has only just started is writing.
        """
        indexed = [self.git.with_env(GIT_INDEX_FILE=str(index))("write-tree") for index in indexes]
        self.git("prune", "--expire=1.minute.ago", *indexed)

    def write_artifacts(self, artifacts: Mapping[str, Artifact], folder: Path) -> None:
        with self.scratch_index() as git:
            git("read-tree", self.edit_tree(None, artifacts))
            git("checkout-index", "--all", "--force", f"--prefix={folder}/")

    def read_artifacts(self, git: Git, paths: Iterable[str], known: Mapping[str, Artifact]) -> dict[str, Artifact]:
        """Stores these files as blobs, and returns them as artifacts. A change from `known` adds a generation."""
        with self.scratch_index(git) as scratch:
            scratch("update-index", "-z", "--add", "--remove", "--stdin", stdin=nul_joined(paths))
            entries = [line.partition("\t") for line in scratch.fields("ls-files", "-z", "--stage")]
        found = {}
        for entry, _, path in entries:
            mode, blob, _ = entry.split()
            old = known.get(path, Artifact("", "", 0))
            found[path] = old if old[:2] == (mode, blob) else Artifact(mode, blob, old.generation + 1)
        return found


def set_entries(git: Git, entries: Mapping[str, Sequence[object]]) -> None:
    """Sets each of these paths in the index to a (mode, blob)."""
    if lines := [f"{entry[0]} {entry[1]}\t{path}" for path, entry in entries.items()]:
        git("update-index", "-z", "--index-info", stdin=nul_joined(lines))


def extend(history: str, change: str) -> str:
    """Returns the digest of a history with one more change."""
    return digest(history, change) if change else history
