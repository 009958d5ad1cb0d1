"""What a node keeps for one repository, in its cache folder: a mirror of it, and the files that stages were sent."""

import os
import tarfile
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.digest import digest
from loomfile.model.secrets import Fingerprint
from loomfile.state.log import write_whole
from loomfile.state.project import Project
from loomfile.workspace import mirror
from loomfile.workspace.folders import remove
from loomfile.workspace.pool import cache_folder, remove_abandoned_pools
from loomfile.workspace.worktrees import Worktrees

DAY = 24 * 3600
KEPT_DAYS = 14
MIRRORED = ("*", "service-*/stdout", "mailbox/*.question", "mailbox/waiting")
MIRRORED_BYTES = 2 << 20  # at each poll


class NodeInfo(NamedTuple):
    """What a worker tells the engine about its node."""

    folder: str  # the name of the repository's cache folder
    state: Path  # the node's counterpart of the project's state folder
    homes: Mapping[str, str]
    secrets: set[Fingerprint]  # the node's own, which its logs may hold


def _home() -> Path:
    return cache_folder().parent / "node"


class NodeCache:
    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder, self.origin = folder, os.readlink(folder / "origin")
        self.project = Project(folder / "stages.yaml")
        self.repo = mirror.open_mirror(folder, self.origin, prefix)
        self.workspace = Worktrees(self.repo, self.project.folder)
        self._draft = self.project.folder / "drafts" / os.urandom(6).hex()

    @classmethod
    def create(cls, repo_config: mirror.RepoConfig, prefix: str) -> "NodeCache":
        folder = _home() / digest(repo_config)[:16]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(folder)
        with suppress(FileExistsError):
            (folder / "origin").symlink_to(repo_config.root)
        mirror.create_mirror(folder, repo_config)
        node = cls(folder, prefix)
        node.repo.require_merge_tree()
        node.project.create()
        _remove_expired()
        return node

    @classmethod
    def holding(cls, name: str, job_id: str, prefix: str) -> "NodeCache | None":
        """Returns the cache of that name, or None unless it has that job's folder."""
        return cls(_home() / name, prefix) if Project(_home() / name / "stages.yaml").job(job_id).is_dir() else None

    def setup_folder(self, run: str) -> Path:
        """Creates a folder for a setup command's logs. It is not numbered, since the engine gives out the numbers."""
        folder = self.project.runs / run / f"setup-{os.urandom(4).hex()}"
        folder.mkdir(parents=True)
        return folder

    def lacks(self, name: str) -> bool:
        """Whether the file has yet to be sent. One that is here is marked as recently used."""
        try:
            os.utime(self.project.folder / name)
        except FileNotFoundError:
            return True
        return False

    def append(self, chunk: bytes) -> None:
        """Adds a chunk to the archive that is arriving."""
        self._draft.parent.mkdir(exist_ok=True)
        with self._draft.open("ab") as file:
            file.write(chunk)

    def unpack(self, name: str) -> None:
        """Unpacks the appended archive, whose one entry becomes `name`, wholly or not at all."""
        target = self.project.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(self._draft) as archive, tempfile.TemporaryDirectory(dir=self._draft.parent) as scratch:
            archive.extraction_filter = lambda member, _: member  # `workspace.copy` keeps links as they are
            archive.extractall(scratch)
            with suppress(OSError):  # another stage's came first; if not, the next line fails
                Path(scratch, target.name).rename(target)
        os.utime(target)
        self._draft.unlink()

    def read_new_output(self, job_id: str, sizes: Mapping[str, int]) -> tuple[dict[str, bytes], bool]:
        """Returns what a process's files hold beyond these sizes, and whether that is all."""
        folder, output, room = self.project.job(job_id), {}, MIRRORED_BYTES
        for name, size in sizes_in(folder).items():
            if size > sizes.get(name, -1):
                with suppress(FileNotFoundError), (folder / name).open("rb") as file:
                    file.seek(sizes.get(name, 0))
                    output[name] = file.read(room)
                    room -= len(output[name])
        return output, room > 0

    def write_answers(self, job_id: str, answers: Mapping[str, bytes]) -> None:
        """Writes new answers into the job's mailbox."""
        for name, content in answers.items():
            if not (path := self.project.job(job_id) / name).exists():
                write_whole(path, content)


def _remove_expired() -> None:
    """Removes, at most once a day, what has not been used for `KEPT_DAYS`."""
    stamp = _home() / "swept"
    if stamp.exists() and _days_old(stamp) < 1:
        return
    stamp.touch()
    for pattern in ("*/", "*/.loom/stages/*/*"):
        for path in list(_home().glob(pattern)):
            with suppress(OSError):
                if _days_old(path) > KEPT_DAYS:
                    remove(path)
    remove_abandoned_pools()


def remove_cache(origin: Path) -> int:
    """Removes what this machine keeps as a node for a repository, unless in use. Returns how many worktrees went."""
    removed = 0
    for folder in list(_home().glob("*/")):
        if (folder / "origin").is_symlink() and (node := NodeCache(folder)).origin == str(origin):
            removed += node.workspace.pool.remove_idle()
            if node.workspace.pool.is_empty():
                remove(node.workspace.pool.folder)
                remove(folder)
    return removed


def _days_old(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / DAY


def sizes_in(job: Path) -> dict[str, int]:
    """Returns the sizes of those files of a process that are mirrored from the node to the engine."""
    sizes = {}
    for path in (path for pattern in MIRRORED for path in job.glob(pattern)):
        with suppress(FileNotFoundError):
            if path.is_file() and path.name not in ("status", "stop"):
                sizes[str(path.relative_to(job))] = path.stat().st_size
    return sizes
