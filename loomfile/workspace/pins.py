"""Refs in the snapshot store that keep a project's snapshots from being deleted."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot
from loomfile.state import home
from loomfile.workspace.repo import Repo
from loomfile.workspace.snapshot_store import REFS


class Pins:
    def __init__(self, repo: Repo, owner: Path) -> None:
        self._repo, self._store = repo, repo.store
        self._namespace = _namespace(os.path.relpath(owner.resolve(), repo.common_dir))  # the same after a move
        self._version_1_namespace = _namespace(str((repo.folder / home.NAME).resolve() / owner.name))

    @cached_property
    def _names(self) -> set[str]:
        old, new = self._version_1_namespace, self._namespace
        refs = [
            line.split()
            for line in self._store.git("for-each-ref", "--format=%(refname) %(objectname)", old, new).splitlines()
        ]
        renamed = [(ref.removeprefix(old), target) for ref, target in refs if ref.startswith(old)]
        self._store.update_refs([f"update {new}{name} {target}\ndelete {old}{name}" for name, target in renamed])
        return {ref.rpartition("/")[2] for ref, _ in refs}

    def add(self, snapshots: Iterable[Snapshot]) -> None:
        self._store.begin_writing()
        new: dict[str, str] = {}
        for snapshot in snapshots:
            for name in _names(snapshot) - self._names - new.keys():
                if name in (snapshot.commit, snapshot.head, *snapshot.refs.values()):
                    new[name] = name
                else:  # many tools expect every ref to name a commit
                    tree = name if name == snapshot.staged else self._repo.edit_tree(None, snapshot.artifacts)
                    new[name] = self._repo.commit(tree, "kept by loom")
        if new:
            self._store.keep_borrowed()
            self._store.keep_large_files(self._beyond_the_users(new.values()))
        self._store.update_refs([f"update {self._namespace}{name} {commit}" for name, commit in new.items()])
        self._names.update(new)

    def _beyond_the_users(self, commits: Iterable[str]) -> Iterator[str]:
        """Yields the revisions for what these commits add to the user's HEAD."""
        yield from commits
        if head := self._repo.head():
            yield from (f"^{head}", f"^{head}^{{tree}}")

    def holds(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot's objects still exist; someone may have deleted the store."""
        if _names(snapshot) <= self._names:
            return True
        wanted = [snapshot.commit, snapshot.head, snapshot.staged, *(a.blob for a in snapshot.artifacts.values())]
        wanted += snapshot.refs.values()
        found = self._store.git("cat-file", "--batch-check", stdin="\n".join(filter(None, wanted)).encode())
        return "missing" not in found

    def keep_only(self, snapshots: Iterable[Snapshot]) -> None:
        """Deletes every ref that these snapshots do not need."""
        dropped = self._names - {name for snapshot in snapshots for name in _names(snapshot)}
        self._store.update_refs([f"delete {self._namespace}{name}" for name in dropped])
        self._names.difference_update(dropped)


def _namespace(owner: str) -> str:
    return f"{REFS}{digest(owner)[:12]}/"


def _names(snapshot: Snapshot) -> set[str]:
    artifacts = digest(snapshot.artifacts) if snapshot.artifacts else None
    return {
        name for name in (snapshot.commit, snapshot.head, snapshot.staged, artifacts, *snapshot.refs.values()) if name
    }
