"""The repository of loom's own that holds the snapshots, so that no ref of the user's leads to them.

It reads the user's objects rather than copy them. Their `git gc` may prune one that a snapshot needs, as after a
rebase, so `borrowed/` has a hard link to each of their object files. Those cost no room until git deletes its own.
"""

import os
import re
import shlex
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from loomfile.process import locks
from loomfile.state.log import write_whole
from loomfile.workspace import large_files
from loomfile.workspace.git import Git, line_joined
from loomfile.workspace.objects import format_settings, make_folders, object_files, share_files

REFS = "refs/loom/"
GRACE_SECONDS = 60  # spares what a command that has only just started is writing


class SnapshotStore:
    """A repository that is loom's alone, as outside git and on a node of a cluster."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.objects = folder / "objects"
        self.shallow = folder / "shallow"
        self.users_large_files: Path | None = None

    @cached_property
    def git(self) -> Git:
        return Git(self.folder, {"GIT_DIR": str(self.folder)})

    @property
    def command(self) -> str:
        """How a person runs git on it."""
        return f"git --git-dir {self.shown}"

    @property
    def shown(self) -> str:
        return shlex.quote(min(str(self.folder), os.path.relpath(self.folder), key=len))

    def update_refs(self, commands: list[str]) -> None:
        if commands:
            self.git("update-ref", "--stdin", stdin=os.fsencode("\n".join(commands) + "\n"))

    def take_objects(self, objects: Path) -> None:
        """Adds the objects in a worktree's git directory."""
        share_files(object_files(objects), objects, self.objects)

    def boundary(self) -> list[str]:
        """Returns the commits at which history ends, as in a shallow clone."""
        return _lines(self.shallow)

    def update_boundary(self, candidates: Iterable[str]) -> None:
        """Makes history end at those of these commits, and of the known ones, that lack a parent."""
        known = self.boundary()
        present = self._present(self.git, {*known, *candidates})
        whole = {"GIT_SHALLOW_FILE": os.devnull}
        raw = self.git.with_env(**whole).output("cat-file", "--batch=%(objectname)", stdin=line_joined(present))
        parents = _parents(raw)
        have = set(self._present(self.git, {parent for each in parents.values() for parent in each}))
        ends = sorted(commit for commit in present if not have.issuperset(parents.get(commit, ())))
        if not ends:
            self.shallow.unlink(missing_ok=True)
        elif ends != known:
            write_whole(self.shallow, line_joined(ends))

    @staticmethod
    def _present(git: Git, objects: Iterable[str]) -> list[str]:
        found = git("cat-file", "--batch-check=%(objectname)", stdin=line_joined(objects)).splitlines()
        return [line for line in found if not line.endswith(" missing")]

    def begin_writing(self) -> None:
        """Notes that this process makes snapshots, which it may pin only later."""

    def keep_borrowed(self) -> None:
        """Makes sure that the objects which snapshots share with the user outlast their `git gc`."""

    def keep_large_files(self, revisions: Iterable[str]) -> None:
        """Makes sure that the LFS files in these revisions outlast the user's `git lfs prune`."""

    def holds_deleted_packs(self) -> bool:
        """Whether `compact` would free much room."""
        return False

    def compact(self) -> None:
        """Deletes the objects that no snapshot needs, unless another command is writing."""


class BorrowingStore(SnapshotStore):
    """The store beside a repository of the user's."""

    PLACE = "loom/snapshots.git"

    def __init__(self, users: Git, common_dir: Path, object_format: str) -> None:
        super().__init__(common_dir / self.PLACE)
        self._users, self._users_objects = users, common_dir / "objects"
        self._borrowed = self.folder / "borrowed"
        self._lock: BinaryIO | None = None
        self._is_kept = False
        if not (self.folder / "HEAD").exists():
            self._create(object_format)
        if (ends := _lines(common_dir / "shallow")) or self.shallow.exists():
            self.update_boundary(ends)
        self._large_files = self.folder / "lfs" / "objects"
        self.users_large_files = theirs = large_files.storage(users, common_dir)
        if theirs:  # git finds them only there
            large_files.share_missing(large_files.stored_in(self._large_files), self._large_files, theirs)

    def _create(self, object_format: str) -> None:
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._borrowed.mkdir(parents=True, exist_ok=True)
        make_folders(self.folder, ["../../../objects", "../borrowed"])  # relative, so that the repository can move
        write_whole(self.folder / "config", format_settings(object_format, bare=True).encode())
        write_whole(self.folder / "HEAD", b"ref: refs/heads/none\n")

    def take_version_1_refs(self) -> None:
        """Moves the refs by which the first release kept snapshots out of the user's repository."""
        self.keep_borrowed()
        refs = self._users("for-each-ref", "--format=%(refname) %(objectname)", REFS).splitlines()
        self.update_refs([f"update {ref}" for ref in refs])
        self._users("update-ref", "--stdin", stdin=line_joined(f"delete {ref.split()[0]}" for ref in refs))

    def begin_writing(self) -> None:
        if self._lock is None:
            self._lock = (self.folder / "lock").open("ab")
            locks.lock(self._lock, shared=True)

    def keep_borrowed(self) -> None:
        if not self._is_kept:
            self._is_kept = True
            lacking = object_files(self._users_objects) - object_files(self._borrowed)
            share_files(lacking, self._users_objects, self._borrowed)

    def keep_large_files(self, revisions: Iterable[str]) -> None:
        if self.users_large_files:
            large_files.share_missing(
                large_files.reachable(self.git, revisions), self.users_large_files, self._large_files
            )

    def holds_deleted_packs(self) -> bool:
        return any(not (self._users_objects / "pack" / pack.name).exists() for pack in self._borrowed.glob("pack/*"))

    def compact(self) -> None:
        self.begin_writing()
        assert self._lock
        if not locks.try_lock(self._lock):
            return
        old = time.time() - GRACE_SECONDS
        theirs = object_files(self._users_objects)
        share_files(theirs - object_files(self._borrowed), self._users_objects, self._borrowed)
        unneeded = [self.objects / name for name in object_files(self.objects)]
        unneeded += [self._borrowed / name for name in object_files(self._borrowed) - theirs]
        kept = self._pack_needed()
        # git touches a pack, and not its index, when it finds there an object that it was about to write.
        fresh = {file.stem for file in unneeded if file.stat().st_mtime > old}
        for file in unneeded:
            if file.stem != kept and file.stem not in fresh:
                file.unlink()
        self.git("pack-refs", "--all")
        locks.lock(self._lock, shared=True)

    def _pack_needed(self) -> str:
        """Packs what snapshots need and the user's repository lacks, and drops other LFS files. Returns its name."""
        pinned = self.git("for-each-ref", "--format=%(objectname)", REFS).split()
        tips = self._users("for-each-ref", "--format=%(objectname)").split()
        options = ("--objects", "--no-object-names", "--missing=allow-any", "--ignore-missing", "--stdin")
        needed = self.git("rev-list", *options, stdin=line_joined([*pinned, *(f"^{tip}" for tip in tips)])).split()
        # Through the store's config, since a partial clone would fetch each object that it lacks.
        theirs = self._present(self.git.with_env(GIT_OBJECT_DIRECTORY=str(self._users_objects)), needed)
        lacking = set(needed).difference(theirs)
        if stored := large_files.stored_in(self._large_files):
            for name in stored - large_files.named_by(self.git, needed):
                (self._large_files / name).unlink()
        if not lacking:
            return ""
        base = str(self.objects / "pack" / "pack")
        return "pack-" + self.git("-c", "pack.packSizeLimit=0", "pack-objects", "-q", base, stdin=line_joined(lacking))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except FileNotFoundError:
        return []


def _parents(commits: bytes) -> dict[str, list[str]]:
    """Returns each commit's parents, given the commits as `cat-file` prints them, each after its id."""
    found = re.findall(rb"^([0-9a-f]{40,64})\ntree \w+\n((?:parent \w+\n)*)", commits, re.MULTILINE)
    return {commit.decode(): parents.decode().split()[1::2] for commit, parents in found}
