"""Rolls back an apply that fails or is killed.

`git apply` deletes every file that it changes before it writes the first, and undoes nothing. So the files are copied
first, and then a plan is written: while that exists, the checkout may be half changed.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IMODE
from typing import NamedTuple

from loomfile.model.errors import LoomError, UsageError
from loomfile.process import locks
from loomfile.workspace.folders import remove
from loomfile.workspace.repo import Repo


class Plan(NamedTuple):
    retry: str  # the command
    before: dict[str, list[str]]  # each path's mode and blob, which are zeros where there is no file
    after: dict[str, list[str]]
    stamps: dict[str, list[int] | None]  # None where there was no file
    modes: dict[str, int]  # of the folders above them
    renamed: Mapping[str, str] = {}  # new path to old


class Undo:
    def __init__(self, repo: Repo) -> None:
        self._repo, self._root = repo, repo.root
        # Beside the repository, so that putting a file back is as a rule a rename, which needs no room.
        self.folder = (repo.git_dir or repo.common_dir) / "loom-apply"
        self.plan = self.folder / "plan.json"
        self._copies = self.folder / "files"

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Locks the checkout against another apply, and yields the lock.

        `git apply` is to hold it too, since it outlives a loom that is killed.
        """
        lock = os.open(self.folder.parent, os.O_RDONLY)
        try:
            if not locks.try_lock(lock):
                raise UsageError("`loom apply` is writing to this checkout", "Try again when it has ended.")
            yield lock
        finally:
            os.close(lock)

    def refuse_if_interrupted(self) -> None:
        """Raises UsageError if an apply is under way, or was interrupted and left the checkout half changed."""
        if not self.folder.exists():
            return
        with self.locked():
            if plan := self._read():
                raise UsageError(
                    "`loom apply` was interrupted, so the checkout may hold only part of its changes",
                    f"Finish it with `{plan.retry}`. {self._by_hand}",
                )
            self._clear()

    def recover(self) -> bool:
        """Rolls back an interrupted apply, and returns whether any file had to be restored. Call it under the lock."""
        undone = False
        if plan := self._read():
            present = [path for path in plan.stamps if _is_file(self._root, path)]
            found = self._repo.read_artifacts(self._repo.git, present, {})
            now = {path: [entry.mode, entry.blob] for path, entry in found.items()}
            if now != {path: entry for path, entry in plan.after.items() if int(entry[0])}:
                self._refuse_later_edits(plan, now)
                undone = self._restore(plan)
            else:
                self._keep_permissions(plan)
        self._clear()
        return undone

    def _refuse_later_edits(self, plan: Plan, now: dict[str, list[str]]) -> None:
        """Raises if a file was edited after the interruption. An empty file is one that git had only begun."""
        if edited := [
            path
            for path in self._touched(plan)
            if path in now and now[path][1] not in (plan.before[path][1], plan.after[path][1])
            if os.lstat(self._root / path).st_size
        ]:
            raise LoomError(
                f"an earlier apply was interrupted, and cannot be undone: {', '.join(edited)} changed since, "
                "or was written in part; nothing was applied",
                f"Move that aside, and run `{plan.retry}`. {self._by_hand}",
            )

    @property
    def _by_hand(self) -> str:
        return f"Your files as they were are in {self._copies}; to keep the checkout as it is, delete {self.folder}."

    @contextmanager
    def on_failure(self, old: str, new: str, retry: str) -> Iterator[None]:
        """Restores the checkout if the block, which changes it from `old` to `new`, fails. Use it under the lock."""
        try:
            plan = self._prepare(old, new, retry)
        except BaseException:
            self._clear()
            raise
        try:
            yield
        except BaseException:
            self._restore(plan)
            self._clear()
            raise
        self._keep_permissions(plan)
        self._clear()

    def _keep_permissions(self, plan: Plan) -> None:
        """Gives files and folders the permissions that they had.

        `git apply` makes each file anew, and each folder that it empties on the way, as the umask has them.
        """
        moved = {plan.before[path][1]: path for path, entry in plan.after.items() if not int(entry[0])}
        for path, (mode, blob) in plan.after.items():
            source = path if plan.stamps[path] else moved.get(blob) or plan.renamed.get(path, path)
            old_mode = plan.before[source][0]
            if mode.startswith("100") and old_mode.startswith("100") and (self._copies / source).exists():
                permissions = S_IMODE((self._copies / source).stat().st_mode)
                if mode != old_mode:  # whoever may read it may run it, or nobody may
                    permissions = permissions & ~0o111 | (permissions >> 2 & 0o111 if mode == "100755" else 0)
                (self._root / path).chmod(permissions)
        for folder, folder_mode in plan.modes.items():
            directory = self._root / folder
            if directory.is_dir() and not directory.is_symlink() and directory.stat().st_mode != folder_mode:
                with suppress(PermissionError):  # it is another user's
                    directory.chmod(S_IMODE(folder_mode))

    def _prepare(self, old: str, new: str, retry: str) -> Plan:
        """Copies the files that are to change, then writes the plan."""
        root = self._root
        before = {path: entry.split()[:2] for path, entry in self._repo.differences(new, old).items()}
        after = {path: entry.split()[:2] for path, entry in self._repo.differences(old, new).items()}
        stamps = {path: _stamp(root, path) for path in after}
        modes = {up: os.stat(root / up).st_mode for up in _folders_above(after) if os.path.isdir(root / up)}
        self._copies.mkdir(parents=True)
        for path in filter(stamps.get, stamps):
            (self._copies / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / path, self._copies / path, follow_symlinks=False)
        deletes = any(not int(mode) for mode, _ in after.values())
        renamed = {path: source for source, path in self._repo.renames(old, new).items()} if deletes else {}
        plan, draft = Plan(retry, before, after, stamps, modes, renamed), self.plan.with_suffix(".tmp")
        draft.write_text(json.dumps(plan))
        draft.replace(self.plan)
        return plan

    def _touched(self, plan: Plan) -> list[str]:
        """Returns the paths that have changed since the plan was written, and are yet to be restored.

        A file whose copy is gone was restored by an attempt that was interrupted in its turn.
        """
        changed = (path for path, stamp in plan.stamps.items() if _stamp(self._root, path) != stamp)
        return [path for path in changed if not plan.stamps[path] or os.path.lexists(self._copies / path)]

    def _restore(self, plan: Plan) -> bool:
        root, touched = self._root, self._touched(plan)
        try:
            for path in touched:
                if _is_file(root, path):
                    (root / path).unlink()
            for folder in sorted(_folders_above(plan.after) - plan.modes.keys(), reverse=True):
                with suppress(OSError):
                    (root / folder).rmdir()
            for folder in sorted(plan.modes):
                (root / folder).mkdir(plan.modes[folder], exist_ok=True)
            for path in filter(plan.stamps.get, touched):
                if os.path.isdir(root / path):  # or the copy would be moved into it
                    (root / path).rmdir()
                shutil.move(self._copies / path, root / path)
        except OSError as error:
            raise LoomError(
                f"the changes were written in part, and could not be undone: {error}",
                f"Clear that, and run `{plan.retry}`. {self._by_hand}",
            ) from error
        return bool(touched)

    def _read(self) -> Plan | None:
        return Plan(*json.loads(self.plan.read_bytes())) if self.plan.exists() else None

    def _clear(self) -> None:
        self.plan.unlink(missing_ok=True)  # first, so that no plan lacks its copies
        remove(self.folder)


def _folders_above(paths: dict[str, list[str]]) -> set[str]:
    return {str(up) for path in paths for up in Path(path).parents}


def _is_file(root: Path, path: str) -> bool:
    """Whether the path is a file or a link, and does not lie beyond a link."""
    file = root / path
    return (os.path.islink(file) or os.path.isfile(file)) and file.parent.resolve() == file.parent


def _stamp(root: Path, path: str) -> list[int] | None:
    status = os.lstat(root / path) if _is_file(root, path) else None
    return status and [status.st_ino, status.st_ctime_ns]
