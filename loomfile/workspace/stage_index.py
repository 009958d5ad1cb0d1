"""The index that a stage sees: set as the checkout would have it, and read back afterwards."""

import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress

from loomfile.model.snapshot import OWN_REFS, Snapshot
from loomfile.workspace.base import Say
from loomfile.workspace.git import nul_joined
from loomfile.workspace.pool_entry import PoolEntry
from loomfile.workspace.provisions import Provided
from loomfile.workspace.repo import SUBMODULE, set_entries
from loomfile.workspace.scan import is_gone


class StageIndex:
    def __init__(self, entry: PoolEntry, provided: Provided) -> None:
        self._entry, self._provided = entry, provided
        self._index_stat: object = None
        self._indexed: tuple[object, dict[str, list[str]]] = (None, {})  # what the index was made from

    def materialize(self, snapshot: Snapshot, base_tree: str) -> None:
        if self._entry.state.get("base_tree") != base_tree:
            self._entry.save(base_tree=base_tree)
        staged, made = self._to_stage(snapshot)
        was_staged, was_made = self._indexed
        if (was_staged, self._index_stat) != (staged, self._stat_index()) or was_made.keys() - made.keys():
            # The copy carries each file's stat, which spares the stage's first `git status` reading them all.
            shutil.copy2(self._entry.folder / "index", self._entry.git_dir / "index")
            was_made = {}
            if staged != snapshot.tree:
                self._entry.stage_index("read-tree", *(("--reset", staged) if staged else ("--empty",)))
        set_entries(
            self._entry.stage_index, {path: entry for path, entry in made.items() if was_made.get(path) != entry}
        )
        self._indexed, self._index_stat = (staged, made), self._stat_index()

    def _to_stage(self, snapshot: Snapshot) -> tuple[str | None, dict[str, list[str]]]:
        """Returns the index's tree, and the files that earlier stages made, so that `git diff HEAD` shows those too.

        Not `add -N`: that makes `git stash` fail.
        """
        differences = self._entry.repo.differences(self._entry.state["base_tree"], snapshot.tree).items()
        added = {path: entry.split() for path, entry in differences if entry.endswith("A")}
        return snapshot.staged or snapshot.head, added

    def is_unchanged(self) -> bool:
        return self._stat_index() == self._index_stat

    def read(self, before: Snapshot) -> str | None:
        """Returns the tree that the stage has staged. Its objects have to be in the store."""
        (self._entry.git_dir / "index.lock").unlink(missing_ok=True)
        tree, made = self._to_stage(before)
        staged = self._entry.stage_index.optional("write-tree")
        expected = self._entry.repo.edit_tree(tree, made) if made else tree
        return before.staged if staged == expected else staged

    def without_excluded(self, before: Snapshot, after: Snapshot, submodules: Collection[str], say: Say) -> Snapshot:
        """Returns `after` less the commits and staged files that no snapshot may hold.

        `git add -A` takes in nested repositories, and what `copy` and `setup` made if it is not ignored.
        `submodules` are those that the stage changed.
        """
        if after == before:
            return after
        staged = self._entry.repo.differences(before.tree, after.staged) if after.staged else {}

        def leaked(paths: Iterable[str]) -> list[str]:
            excluded = (
                path for path in paths if self._provided.is_kept(path) or staged.get(path, "").startswith(SUBMODULE)
            )
            return sorted(path for path in excluded if path not in self._entry.repo.listing(before.tree))

        made = (commit for name, commit in after.refs.items() if name.startswith(OWN_REFS))
        for tip in {after.head, *made} - {None, "", before.head, *before.refs.values()}:
            touched = self._entry.repo.touched(before.head, str(tip))
            if paths := [*leaked(touched), *touched.intersection(submodules)]:
                say(f"its commits hold {paths[0]}, which cannot travel, so its changes go on uncommitted")
                return before
        if staged.keys() & submodules and after.head == before.head:
            return after._replace(staged=before.staged)
        if paths := leaked(staged):
            self._entry.stage_index("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(paths))
            return after._replace(staged=self._entry.stage_index("write-tree"))
        return after

    def forced(self, before: Snapshot, after: Snapshot) -> list[str]:
        """Returns the new files that the stage put in git's index, which are captured even if git ignores them."""
        if not after.staged or after.staged == before.staged:
            return []
        new = self._entry.repo.differences(before.tree, after.staged).items()
        files = [path for path, entry in new if entry.endswith("A") and not entry.startswith(SUBMODULE)]
        return [path for path in files if not is_gone(self._entry.root, path) and not self._provided.is_kept(path)]

    def _stat_index(self) -> object:
        with suppress(OSError):
            stat = (self._entry.git_dir / "index").stat()
            return stat.st_ino, stat.st_ctime_ns, stat.st_size
        return ()
