"""Refs under refs/loom/ that keep a project's snapshots from git's garbage collector."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot
from loomfile.workspace.repo import Repo


class Pins:
    def __init__(self, repo: Repo, owner: Path) -> None:
        self._repo = repo
        self._namespace = f"refs/loom/{digest(str(owner.resolve()))[:12]}/"

    @cached_property
    def _names(self) -> set[str]:
        return set(self._repo.git("for-each-ref", "--format=%(refname:lstrip=3)", self._namespace).split())

    def add(self, snapshots: Iterable[Snapshot]) -> None:
        new: dict[str, str] = {}
        for snapshot in snapshots:
            for name in _names(snapshot) - self._names - new.keys():
                if name in (snapshot.commit, snapshot.head):
                    new[name] = name
                else:  # many tools expect every ref to name a commit
                    tree = name if name == snapshot.staged else self._repo.edit_tree(None, snapshot.artifacts)
                    new[name] = self._repo.commit(tree, "kept by loom")
        self._update([f"update {self._namespace}{name} {commit}" for name, commit in new.items()])
        self._names.update(new)

    def holds(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot's objects still exist; someone may have deleted the refs and collected them."""
        if _names(snapshot) <= self._names:
            return True
        wanted = [snapshot.commit, snapshot.head, snapshot.staged, *(a.blob for a in snapshot.artifacts.values())]
        found = self._repo.git("cat-file", "--batch-check", stdin="\n".join(filter(None, wanted)).encode())
        return "missing" not in found

    def keep_only(self, snapshots: Iterable[Snapshot]) -> None:
        """Deletes every ref that these snapshots do not need."""
        dropped = self._names - {name for snapshot in snapshots for name in _names(snapshot)}
        self._update([f"delete {self._namespace}{name}" for name in dropped])
        self._names.difference_update(dropped)

    def _update(self, commands: list[str]) -> None:
        if commands:
            self._repo.git("update-ref", "--stdin", stdin=os.fsencode("\n".join(commands) + "\n"))


def _names(snapshot: Snapshot) -> set[str]:
    artifacts = digest(snapshot.artifacts) if snapshot.artifacts else None
    return {name for name in (snapshot.commit, snapshot.head, snapshot.staged, artifacts) if name}
