"""A worktree's own git directory: its HEAD, refs, config and hooks are set before a stage, and read back after it."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from loomfile.model.snapshot import STASH, Snapshot
from loomfile.workspace import large_files
from loomfile.workspace.base import Say
from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git, GitError
from loomfile.workspace.git_template import (
    GitTemplate,
    is_copied,
    is_private,
    packed_refs,
    read_refs,
    settings_in,
    write_ref,
)
from loomfile.workspace.objects import format_settings, make_folders
from loomfile.workspace.pool_entry import PoolEntry

HEADS = "refs/heads/"
_OUTLAST_A_STAGE = frozenset({"index", "modules"})  # `workspace.setup` may have fetched submodules
_NOT_WATCHED = frozenset({"index", "modules", "objects", "lfs"})


class GitDirectory:
    def __init__(self, entry: PoolEntry, template: Callable[[], GitTemplate]) -> None:
        self._entry, self._template = entry, template
        self._path, self._store = entry.git_dir, entry.repo.store
        self._given = entry.folder / "loom.refs"  # to compare with, for another engine too
        self._large_files = self._path / "lfs" / "objects"
        self._stamps: dict[str, object] = {}  # of its files as loom left them
        self._held: object = None
        self._head: tuple[str, str | None] = ("", None)

    def materialize(self, snapshot: Snapshot, private_branch: str) -> None:
        """Undoes all that the last stage did to it, and puts HEAD on the snapshot's branch or else the private one."""
        wanted, head = (snapshot.refs, self._store.boundary()), (snapshot.branch or private_branch, snapshot.head)
        is_clean = wanted == self._held and self._is_unchanged()
        if is_clean and head == self._head:
            return
        if is_clean:
            (self._path / HEADS / self._head[0]).unlink(missing_ok=True)
        else:
            self._rebuild(snapshot, wanted[1])
        write_ref(self._path, "HEAD", f"ref: {HEADS}{head[0]}")
        if snapshot.head:
            write_ref(self._path, HEADS + head[0], snapshot.head)
        self._give_unpushed_large_files(snapshot)
        self._held, self._head, self._stamps = wanted, head, dict(_stamps(self._path))

    def go_on(self) -> None:
        """Makes it usable again after `read`, with any merge or rebase that was under way."""
        template = self._template()
        (self._path / "config").write_bytes(template.config(self._entry.state.get("settings", ())))
        for lock in (*self._path.glob("*.lock"), *self._path.glob("refs/**/*.lock")):  # of a git that was killed
            lock.unlink()
        self._stamps = {}

    def _rebuild(self, snapshot: Snapshot, boundary: list[str]) -> None:
        entry, template = self._entry, self._template()
        if self._path.is_symlink() or not self._path.is_dir():
            remove(self._path)
            self._path.mkdir()
        for name in set(os.listdir(self._path)) - _OUTLAST_A_STAGE:
            remove(self._path / name)
        self._make_repository()
        template.copy_files(self._path, entry.root)
        if entry.setup_hooks.is_dir():
            for hook in entry.setup_hooks.iterdir():
                remove(self._path / "hooks" / hook.name)
            shutil.copytree(entry.setup_hooks, self._path / "hooks", symlinks=True, dirs_exist_ok=True)
        (self._path / "config").write_bytes(template.config(entry.state.get("settings", ())))
        for file in (self._given, self._path / "packed-refs"):
            file.write_bytes(packed_refs({**template.refs, **snapshot.without_stash().refs}))
        if stashed := [commit for name, commit in snapshot.refs.items() if name.startswith(STASH)]:
            write_ref(self._path, STASH, stashed[-1])
            steps = zip(["0" * len(stashed[0]), *stashed], stashed, strict=False)
            write_ref(self._path, f"logs/{STASH}", "\n".join(f"{old} {new} loom <> 1 +0000\tWIP" for old, new in steps))
        if boundary:
            (self._path / "shallow").write_text("".join(f"{commit}\n" for commit in boundary))

    def _make_repository(self) -> None:
        # The user's objects are named although the store leads to them, since LFS looks for its own beside them.
        folders = dict.fromkeys([self._store.objects, self._entry.repo.common_dir / "objects"])
        make_folders(self._path, list(map(str, folders)))

    def _is_unchanged(self) -> bool:
        return bool(self._stamps) and dict(_stamps(self._path)) == self._stamps

    def exclude(self, patterns: Iterable[str]) -> None:
        """Has the next process's git ignore these files. loom's snapshots do not."""
        with (self._path / "info" / "exclude").open("a") as file:
            file.writelines(f"\n{pattern}" for pattern in patterns)

    def read(self, before: Snapshot, say: Say) -> Snapshot:
        """Returns `before` with the stage's HEAD, branches and tags, whose objects are then in the store."""
        if self._is_unchanged():
            return before
        self.take_objects()
        if linked := self._entry.state.get("git_dir"):
            return self._read_version_1(before, Path(linked))
        try:
            git = self._trusted_git()
            changed = self._changed_refs(git)
        except (GitError, OSError):
            say("it damaged its git directory, so its changes go on uncommitted")
            return before
        stashed = git("log", "--walk-reflogs", "--format=%H", STASH, "--").split() if self._has_stash() else []
        if stashed:
            show = f"{self._store.command} diff {stashed[0][:12]}~ {stashed[0][:12]}"
            say(f"it left changes in its stash, which are in no result. To see them: {show}")
        changed |= {f"{STASH}/{number}": commit for number, commit in enumerate(reversed(stashed))}
        head = git.optional("rev-parse", "--quiet", "--verify", "HEAD")
        refs, branch = {**before.without_stash().refs, **changed}, self._branch()
        # Never one of the user's, on which a later stage's `git push origin HEAD` would be a surprise.
        is_own = branch == before.branch or HEADS + branch not in self._given_refs()
        return before._replace(head=head, refs=refs, branch=branch if is_own and HEADS + branch in refs else "")

    def take_objects(self) -> None:
        """Gives the store what the stage has added to its repository."""
        self._store.take_objects(self._path / "objects")
        with suppress(FileNotFoundError):
            self._store.update_boundary((self._path / "shallow").read_text().split())
        if self._store.shallow.exists() and not (self._path / "shallow").exists():  # it has fetched all history
            self._store.update_boundary(())
        if users := self._store.users_large_files:
            large_files.share_missing(large_files.stored_in(self._large_files), self._large_files, users)

    def _give_unpushed_large_files(self, snapshot: Snapshot) -> None:
        """Gives it the LFS files that a push may send. Unlike a checkout, a push looks only in its own directory."""
        if not (users := self._store.users_large_files):
            return
        pushed = [commit for name, commit in self._template().refs.items() if name.startswith("refs/remotes/")]
        if pushed:
            tips = filter(None, (snapshot.head, *snapshot.refs.values()))
            names = large_files.reachable(self._store.git, [*tips, *(f"^{commit}" for commit in pushed)])
            large_files.share_missing(names, users, self._large_files)

    def _trusted_git(self) -> Git:
        """Returns git for the stage's refs, once nothing that the stage wrote can configure it."""
        for name in ("config", "commondir"):
            remove(self._path / name)
        (self._path / "config").write_text(format_settings(self._entry.repo.object_format, bare=True))
        self._make_repository()
        return Git(self._entry.folder, {"GIT_DIR": str(self._path)})

    def _given_refs(self) -> dict[str, str]:
        lines = (line.partition(" ") for line in os.fsdecode(self._given.read_bytes()).split("\n") if line)
        return {name: commit for commit, _, name in lines}

    def _changed_refs(self, git: Git) -> dict[str, str]:
        """Returns the refs that differ from those it was given. A deleted one has no id."""
        given, (now, _) = self._given_refs(), read_refs(git)
        names = (name for name in sorted({*given, *now}) if not is_private(name.removeprefix(HEADS)))
        return {name: now.get(name, "") for name in names if now.get(name) != given.get(name)}

    def _has_stash(self) -> bool:
        return (self._path / "logs" / STASH).exists()

    def _branch(self) -> str:
        head = os.fsdecode((self._path / "HEAD").read_bytes()).rstrip("\n")
        return head.removeprefix(f"ref: {HEADS}") if head.startswith(f"ref: {HEADS}") else ""

    def _read_version_1(self, before: Snapshot, linked: Path) -> Snapshot:
        """Reads what a process of the first release left in a worktree that is linked to the user's repository."""
        self._path.mkdir(exist_ok=True)
        shutil.copy2(linked / "index", self._path / "index")
        return before._replace(head=Git(linked).optional("rev-parse", "--quiet", "--verify", "HEAD"))

    def keep_setup(self, say: Say) -> None:
        """Keeps the settings and hooks that `workspace.setup` has added, for every stage in this worktree."""
        now = dict(_stamps(self._path))
        if now == self._stamps:
            return
        entry, hooks = self._entry, self._path / "hooks"
        for file in (Path(path) for path, stamp in now.items() if stamp != self._stamps.get(path)):
            if file.is_relative_to(hooks):
                copy = entry.setup_hooks / file.relative_to(hooks)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy2(file, copy, follow_symlinks=False)
        after = settings_in(entry.git, self._path / "config")
        before = {(key.lower(), value) for key, value in self._template().settings}
        added = [(key, value) for key, value in after if (key.lower(), value) not in before]
        entry.save(settings=[setting for setting in added if is_copied(setting[0])])
        if self._changed_refs(Git(entry.folder, {"GIT_DIR": str(self._path)})):
            say("the branches and tags that workspace.setup makes or fetches are dropped; do that in a stage")


def _stamps(folder: Path | str, skipped: frozenset[str] = _NOT_WATCHED) -> Iterator[tuple[str, object]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _stamps(entry.path, frozenset())
            else:
                stat = entry.stat(follow_symlinks=False)
                yield entry.path, (stat.st_ino, stat.st_size, stat.st_ctime_ns)
