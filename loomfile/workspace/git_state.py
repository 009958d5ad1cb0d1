"""A worktree's HEAD and real index: arranged as the checkout would have them, and read back afterwards."""

import shutil
from collections.abc import Iterable
from contextlib import suppress

from loomfile.model.snapshot import Snapshot
from loomfile.workspace.base import Say
from loomfile.workspace.git import nul_joined
from loomfile.workspace.pool_entry import PoolEntry
from loomfile.workspace.repo import SUBMODULE, set_entries
from loomfile.workspace.scan import is_gone

UNBORN = "refs/worktree/unborn"


class GitState:
    def __init__(self, entry: PoolEntry) -> None:
        self._entry = entry
        self._index_stat: object = None
        self._indexed: tuple[object, dict[str, list[str]]] = (None, {})  # what the index was made from

    def materialize(self, snapshot: Snapshot, base_tree: str) -> None:
        if not snapshot.head:
            self._entry.real("update-ref", "-d", UNBORN)
            self._entry.real("symbolic-ref", "HEAD", UNBORN)
        elif not self._is_detached_at(snapshot.head):
            self._entry.real("update-ref", "--no-deref", "HEAD", snapshot.head)
        if self._entry.state.get("base_tree") != base_tree:
            self._entry.save(base_tree=base_tree)
        staged, made = self._to_stage(snapshot)
        was_staged, was_made = self._indexed
        if (was_staged, self._index_stat) != (staged, self._stat_index()) or was_made.keys() - made.keys():
            # The copy carries each file's stat, which spares the stage's first `git status` reading them all.
            shutil.copy2(self._entry.folder / "index", self._entry.git_dir / "index")
            was_made = {}
            if staged != snapshot.tree:
                self._entry.real("read-tree", *(("--reset", staged) if staged else ("--empty",)))
        set_entries(self._entry.real, {path: entry for path, entry in made.items() if was_made.get(path) != entry})
        self._indexed, self._index_stat = (staged, made), self._stat_index()

    def _to_stage(self, snapshot: Snapshot) -> tuple[str | None, dict[str, list[str]]]:
        """A tree, and the files that earlier stages made, so that `git diff HEAD` shows those too.

        Not `add -N`: that makes `git stash` fail, and the `git stash pop` after it would take an entry of the user's.
        """
        differences = self._entry.repo.differences(self._entry.state["base_tree"], snapshot.tree).items()
        return snapshot.staged or snapshot.head, {
            path: entry.split() for path, entry in differences if entry.endswith("A")
        }

    def read(self, before: Snapshot, say: Say) -> Snapshot:
        """With what the stage committed or staged."""
        return self._without_strays(before, self._as_it_is(before), say)

    def _as_it_is(self, snapshot: Snapshot) -> Snapshot:
        arranged = snapshot
        if not (snapshot.head and self._is_detached_at(snapshot.head)):
            snapshot = snapshot._replace(head=self._entry.real.optional("rev-parse", "--quiet", "--verify", "HEAD"))
            if snapshot.head:  # a branch that is checked out here cannot be checked out by the user
                self._entry.real("update-ref", "--no-deref", "HEAD", snapshot.head)
        if self._stat_index() != self._index_stat:
            (self._entry.git_dir / "index.lock").unlink(missing_ok=True)
            tree, made = self._to_stage(arranged)
            if (staged := self._entry.real.optional("write-tree")) != (
                self._entry.repo.edit_tree(tree, made) if made else tree
            ):
                snapshot = snapshot._replace(staged=staged)
        return snapshot

    def _without_strays(self, before: Snapshot, after: Snapshot, say: Say) -> Snapshot:
        """`git add -A` takes in nested repositories, and what `copy` and `setup` made if it is not ignored."""
        if after == before:
            return after
        staged = self._entry.repo.differences(before.tree, after.staged) if after.staged else {}

        def leaked(paths: Iterable[str]) -> list[str]:
            strays = (path for path in paths if self._entry.is_kept(path) or staged.get(path, "").startswith(SUBMODULE))
            return sorted(path for path in strays if path not in self._entry.repo.listing(before.tree))

        if (
            after.head
            and after.head != before.head
            and (paths := leaked(self._entry.repo.touched(before.head, after.head)))
        ):
            say(f"its commits hold {paths[0]}, which cannot travel, so its changes go on uncommitted")
            return before
        if paths := leaked(staged):
            self._entry.real("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(paths))
            return after._replace(staged=self._entry.real("write-tree"))
        return after

    def forced(self, before: Snapshot, after: Snapshot) -> list[str]:
        """A file that the stage put in git's index travels, ignored or not."""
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
