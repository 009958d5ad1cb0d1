"""A repository's worktrees, kept in the user's cache folder and shared by all its pipelines.

Two things keep a worktree to one stage. Its lock is held by the engine that uses it and by the
processes running there. Its claim outlasts both: it guards finished work that no engine has collected.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot
from loomfile.process import locks
from loomfile.state.registry import user_folder
from loomfile.workspace.folders import remove
from loomfile.workspace.git_template import GitTemplate
from loomfile.workspace.pool_entry import PoolEntry, claim_owner, read_state
from loomfile.workspace.provisions import Provisions
from loomfile.workspace.repo import Repo
from loomfile.workspace.worktree import Worktree

MOST_SPARED = 16
ABANDONED_CLAIM_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    """Returns the folder of all pools. `model.text.without_places` recognises the paths below it."""
    return (user_folder("XDG_CACHE_HOME", ".cache") / "worktrees").resolve()


class Pool:
    """The numbered worktrees of one repository."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.folder = cache_folder() / f"{repo.root.name}-{digest(str(repo.root))[:10]}"
        self._locked: dict[Path, Worktree] = {}
        self._take_lock = threading.Lock()
        self.spared: dict[str, None] = {}  # the roots in which interrupted conversations are to go on
        self.template = cache(lambda: GitTemplate(repo))

    def take(self, provisions: Provisions, snapshot: Snapshot, prefer: str = "") -> Worktree:
        """Returns the best free worktree for the snapshot, which is busy until it is released."""
        with self._take_lock:
            if not self._locked:
                self._prepare()
            worktree = next(self._free(provisions, snapshot, prefer))
            worktree.busy, worktree.provisions = True, provisions
            return worktree

    def _prepare(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (self.folder / ".gitignore").exists():  # CI systems often keep the cache inside the checkout
            (self.folder / ".gitignore").write_text("*\n")
        with suppress(FileExistsError):
            (self.folder / "repository").symlink_to(self.repo.root)

    def _free(self, provisions: Provisions, snapshot: Snapshot, prefer: str) -> Iterator[Worktree]:
        """Yields free worktrees, best first: the preferred, one with these files, one set up alike, a new one."""
        preferred = [Path(prefer).parent] if Path(prefer).parent.parent == self.folder else []
        self.spared.pop(prefer, None)
        spared = {Path(root).parent for root in list(self.spared)[-MOST_SPARED:]}
        mine = sorted(
            self._locked.keys() - spared, key=lambda folder: (self._locked[folder].snapshot != snapshot, folder)
        )
        for folders in (preferred, mine):
            yield from filter(None, map(self._acquire, folders))
        others = sorted(
            (one for one in self._entries() if one not in spared),
            key=lambda folder: read_state(folder).get("setup") != provisions.setup,
        )
        yield from filter(None, map(self._acquire, others))
        numbered = (self.folder / str(number) for number in count(1))
        yield from filter(None, (self._acquire(folder) for folder in numbered if folder not in spared))

    def _acquire(self, folder: Path) -> Worktree | None:
        """Locks and returns the worktree in `folder`, or None if it is busy, claimed or another process's."""
        if folder not in self._locked:
            if claim_owner(folder) or (lock := _try_lock(folder)) is None:
                return None
            self._locked[folder] = Worktree(PoolEntry(self.repo, folder, (lock,)), self.template)
        return None if self._locked[folder].busy or claim_owner(folder) else self._locked[folder]

    def resume(self, root: str) -> Worktree:
        """Returns the worktree of an earlier engine's job, without locking it.

        Its claim keeps others out; its lock may be another keeper's for a while yet.
        """
        return Worktree(PoolEntry(self.repo, Path(root).parent, (), Path(root)), self.template)

    def kept(self) -> list[str]:
        """Returns the paths that `copy` and `setup` made in the worktrees that this process has locked."""
        return [path for worktree in self._locked.values() for path in worktree.provided.kept]

    def release_claims(self, within: Path, keep: Collection[Path]) -> None:
        """Removes the claims of the jobs whose folders are below `within`, except those in `keep`."""
        within, keep = within.resolve(), {owner.resolve() for owner in keep}
        for folder in self._entries():
            if (owner := claim_owner(folder)) and owner.is_relative_to(within) and owner not in keep:
                (folder / "claim").unlink(missing_ok=True)

    def remove_idle(self) -> int:
        """Removes the worktrees that no stage is using. Returns how many."""
        removed = 0
        for folder in self._entries():
            if (worktree := self._acquire(folder)) and worktree.root.exists():
                worktree.entry.remove()
                removed += 1
        return removed

    def is_empty(self) -> bool:
        """Whether it has no worktree, and no stage is about to make one."""
        return all((worktree := self._acquire(folder)) and not worktree.root.exists() for folder in self._entries())

    def _entries(self) -> list[Path]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return [self.folder / name for name in sorted(filter(str.isdigit, names), key=int)]


def linked_worktrees(repo: Repo) -> dict[Path, Path]:
    """Returns the root of each worktree that git has linked to the repository, by its git directory."""
    roots = {}
    for record in repo.common_dir.glob("worktrees/*/gitdir"):
        with suppress(FileNotFoundError):
            roots[record.parent] = (record.parent / os.fsdecode(record.read_bytes()).rstrip("\n")).parent
    return roots


def remove_version_1_worktrees(repo: Repo) -> None:
    """Removes the idle worktrees that the first release linked to the user's repository."""
    for git_dir, root in linked_worktrees(repo).items():
        if not root.match("loom/worktrees/*/[0-9]*/*") or claim_owner(root.parent):
            continue
        if not root.parent.is_dir():
            remove(git_dir)
        elif (lock := _try_lock(root.parent)) is not None:
            if read_state(root.parent).get("git_dir"):
                for path in (root.parent / "state.json", root):
                    remove(path)
            remove(git_dir)
            os.close(lock)


def remove_abandoned_pools() -> None:
    """Removes the pools whose repository was moved or deleted, unless one may hold a job's uncollected work."""
    for record in [pool / "repository" for pool in cache_folder().glob("*/")]:  # a glob passes over a dead link
        with suppress(OSError):
            claims = [folder / "claim" for folder in record.parent.glob("[0-9]*") if (folder / "claim").is_symlink()]
            is_claimed = any(time.time() - claim.lstat().st_mtime < ABANDONED_CLAIM_SECONDS for claim in claims)
            if not (is_claimed or Path(os.readlink(record)).exists()):
                held = [_try_lock(folder) for folder in record.parent.glob("[0-9]*")]
                if None not in held:
                    remove(record.parent)
                for lock in filter(None, held):
                    os.close(lock)


def _try_lock(folder: Path) -> int | None:
    folder.mkdir(exist_ok=True)
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    if not locks.try_lock(lock):
        os.close(lock)
        return None
    return lock
