"""A worktree's HEAD and real index: arranged as the checkout would have them, and read back afterwards."""

import shutil
from collections.abc import Iterable
from contextlib import suppress

from loomfile.model.files import Files
from loomfile.workspace.base import Say
from loomfile.workspace.git import nul_joined
from loomfile.workspace.repo import SUBMODULE, set_entries
from loomfile.workspace.scan import is_gone
from loomfile.workspace.slot import Slot

UNBORN = "refs/worktree/unborn"


class GitState:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._index_stat: object = None
        self._indexed: tuple[object, dict[str, list[str]]] = (None, {})  # what the index was made from

    def arrange(self, files: Files, base_tree: str) -> None:
        if not files.head:
            self._slot.real("update-ref", "-d", UNBORN)
            self._slot.real("symbolic-ref", "HEAD", UNBORN)
        elif not self._is_detached_at(files.head):
            self._slot.real("update-ref", "--no-deref", "HEAD", files.head)
        if self._slot.state.get("base_tree") != base_tree:
            self._slot.save(base_tree=base_tree)
        staged, made = self._to_stage(files)
        was_staged, was_made = self._indexed
        if (was_staged, self._index_stat) != (staged, self._stat_index()) or was_made.keys() - made.keys():
            # The copy carries each file's stat, which spares the stage's first `git status` reading them all.
            shutil.copy2(self._slot.folder / "index", self._slot.git_dir / "index")
            was_made = {}
            if staged != files.tree:
                self._slot.real("read-tree", *(("--reset", staged) if staged else ("--empty",)))
        set_entries(self._slot.real, {path: entry for path, entry in made.items() if was_made.get(path) != entry})
        self._indexed, self._index_stat = (staged, made), self._stat_index()

    def _to_stage(self, files: Files) -> tuple[str | None, dict[str, list[str]]]:
        """A tree, and the files that earlier stages made, so that `git diff HEAD` shows those too.

        Not `add -N`: that makes `git stash` fail, and the `git stash pop` after it would take an entry of the user's.
        """
        differences = self._slot.repo.differences(self._slot.state["base_tree"], files.tree).items()
        return files.staged or files.head, {path: entry.split() for path, entry in differences if entry.endswith("A")}

    def read(self, before: Files, say: Say) -> Files:
        """With what the stage committed or staged."""
        return self._without_strays(before, self._as_it_is(before), say)

    def _as_it_is(self, files: Files) -> Files:
        arranged = files
        if not (files.head and self._is_detached_at(files.head)):
            files = files._replace(head=self._slot.real.optional("rev-parse", "--quiet", "--verify", "HEAD"))
            if files.head:  # a branch that is checked out here cannot be checked out by the user
                self._slot.real("update-ref", "--no-deref", "HEAD", files.head)
        if self._stat_index() != self._index_stat:
            (self._slot.git_dir / "index.lock").unlink(missing_ok=True)
            tree, made = self._to_stage(arranged)
            if (staged := self._slot.real.optional("write-tree")) != (
                self._slot.repo.edit_tree(tree, made) if made else tree
            ):
                files = files._replace(staged=staged)
        return files

    def _without_strays(self, before: Files, after: Files, say: Say) -> Files:
        """`git add -A` takes in nested repositories, and what `copy` and `setup` made if it is not ignored."""
        if after == before:
            return after
        staged = self._slot.repo.differences(before.tree, after.staged) if after.staged else {}

        def leaked(paths: Iterable[str]) -> list[str]:
            strays = (path for path in paths if self._slot.is_kept(path) or staged.get(path, "").startswith(SUBMODULE))
            return sorted(path for path in strays if path not in self._slot.repo.listing(before.tree))

        if (
            after.head
            and after.head != before.head
            and (paths := leaked(self._slot.repo.touched(before.head, after.head)))
        ):
            say(f"its commits hold {paths[0]}, which cannot travel, so its changes go on uncommitted")
            return before
        if paths := leaked(staged):
            self._slot.real("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(paths))
            return after._replace(staged=self._slot.real("write-tree"))
        return after

    def forced(self, before: Files, after: Files) -> list[str]:
        """A file that the stage put in git's index travels, ignored or not."""
        if not after.staged or after.staged == before.staged:
            return []
        new = self._slot.repo.differences(before.tree, after.staged).items()
        files = [path for path, entry in new if entry.endswith("A") and not entry.startswith(SUBMODULE)]
        return [path for path in files if not is_gone(self._slot.root, path) and not self._slot.is_kept(path)]

    def _is_detached_at(self, head: str) -> bool:
        with suppress(OSError):
            return (self._slot.git_dir / "HEAD").read_bytes() == f"{head}\n".encode()
        return False

    def _stat_index(self) -> object:
        with suppress(OSError):
            stat = (self._slot.git_dir / "index").stat()
            return stat.st_ino, stat.st_ctime_ns, stat.st_size
        return ()
