"""One pooled worktree: putting a stage's files there, and reading back what it made of them.

loom tracks the files with an index of its own, so a stage may do as it likes with the real one.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.model.files import Change, Files
from loomfile.workspace import submodules
from loomfile.workspace.base import Say
from loomfile.workspace.folders import remove
from loomfile.workspace.git import Git, GitError, nul_joined
from loomfile.workspace.globs import Globs
from loomfile.workspace.repo import SUBMODULE, Repo, set_entries
from loomfile.workspace.scan import (
    empty_folders,
    files_within,
    ignored_paths,
    is_among,
    is_gone,
    is_looms_own,
    not_ignored,
    record,
    unrecorded,
    untracked_matching,
)

# The rest of a worktree's git folder is what some stage left: a lock, half a merge, a sparse pattern.
GIT_DIR_ESSENTIALS = frozenset({"HEAD", "commondir", "gitdir", "index", "reftable", "refs", "logs", "modules"})
UNBORN = "refs/worktree/unborn"


class Provisions(NamedTuple):
    """What a pipeline wants in each of its worktrees, besides a stage's files."""

    base_tree: str = ""
    copied: Sequence[str] = ()
    copy: str = ""  # digests
    setup: str = ""


class Leftovers(NamedTuple):
    """What the last stage left there, which spares the next a look at every file."""

    tree: str
    litter: list[str]  # ignored paths


class Worktree:
    def __init__(self, repo: Repo, slot: Path, lock: int | None) -> None:
        self.repo = repo
        self.slot = slot
        self.root = slot / repo.root.name  # some tools name a project after its folder
        self.hold: tuple[int, ...] = () if lock is None else (lock,)
        self.busy = False
        self.provisions = Provisions()
        self.holds: Files | None = None  # what is there, if that is known to the last file
        self._left: Leftovers | None = None
        self._index_stat: object = None
        self._indexed: tuple[object, dict[str, list[str]]] = (None, {})  # what the real index was made from
        self._adopt(_read_state(slot))

    @staticmethod
    def setup_in(slot: Path) -> str | None:
        return _read_state(slot).get("setup")

    def _adopt(self, state: dict[str, Any]) -> None:
        self._state = state
        self.kept = frozenset((*state.get("copied", ()), *state.get("made", ())))
        self._above_kept = {f"{parent}/" for path in self.kept for parent in Path(path).parents}
        self._git_dir = Path(state.get("git_dir", self.slot / "missing"))
        located = {"GIT_DIR": str(self._git_dir), "GIT_WORK_TREE": str(self.root)}
        self._real = Git(self.root, located, self.hold, self.repo.worktree_options)
        self._git = self._real.with_env(GIT_INDEX_FILE=str(self.slot / "index"))

    def _save(self, **changes: Any) -> None:
        (self.slot / "state.tmp").write_text(json.dumps(self._state | changes))
        (self.slot / "state.tmp").replace(self.slot / "state.json")
        self._adopt(self._state | changes)

    def enter(self, files: Files) -> Files:
        if self.holds is None or self.holds._replace(commit="", history="") != files._replace(commit="", history=""):
            self.holds = None
            try:
                self._arrange(files)
            except (GitError, PermissionError):  # the last stage may have left it in any state
                self.remove()
                self._arrange(files)
        self.holds = files
        return files

    def _arrange(self, files: Files) -> None:
        left, self._left = self._left, None
        if not self._is_sound():
            left = None
            self._create(files)
        for name in set(os.listdir(self._git_dir)) - GIT_DIR_ESSENTIALS:
            remove(self._git_dir / name)
        (self.slot / "index.lock").unlink(missing_ok=True)
        wanted = self.provisions
        if (self._state.get("setup"), self._state.get("copy")) != (wanted.setup, wanted.copy):
            left = None
        if self._state.get("setup") != wanted.setup:
            self._save(setup=wanted.setup, made=[], set_up=None)
        if self._state.get("copy") != wanted.copy:
            self._save(copy=None, copied=[], stamps={})
        for path in self._state.get("artifacts", ()):  # those in kept folders, which nothing else clears
            if not is_gone(self.root, path):
                remove(self.root / path)
        if left is None or left.tree != files.tree:
            self._git("read-tree", "--reset", "-u", files.tree)
            left = Leftovers(files.tree, self._git.fields("ls-files", "-z", "--others", "--directory"))
        for path in left.litter:
            self._clear(path)
        submodules.populate(self.repo, files.tree, self.root)
        self._copy_in()
        if files.artifacts:
            self.repo.write_artifacts(files.artifacts, self.root)
        self._note_artifacts(files.artifacts)
        for folder in files.folders:
            with suppress(OSError):  # a file has taken its place
                (self.root / folder).mkdir(parents=True, exist_ok=True)
        self._arrange_git(files)

    def _note_artifacts(self, paths: Iterable[str]) -> None:
        if (kept := sorted(filter(self._is_kept, paths))) != self._state.get("artifacts", []):
            self._save(artifacts=kept)

    def _copy_in(self) -> None:
        wanted, spoilt = self.provisions, self._spoilt_copies()
        for path in spoilt:
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            remove(self.root / path)
            with suppress(FileNotFoundError):  # the user has deleted it since the run began
                shutil.copy2(self.repo.root / path, self.root / path, follow_symlinks=False)
        if spoilt or self._state.get("copy") != wanted.copy:
            old, stamps = self._state.get("stamps", {}), self._stamps(wanted.copied)
            undone = any(stamps.get(path) != stamp for path, stamp in old.items())  # setup had edited one
            set_up = None if undone else self._state.get("set_up")
            self._save(copy=wanted.copy, copied=list(wanted.copied), stamps=stamps, set_up=set_up)

    def _spoilt_copies(self) -> list[str]:
        """Those that were never made, or that a stage has changed or deleted."""
        old = self._state.get("stamps", {})
        return [path for path, stamp in self._stamps(self.provisions.copied).items() if old.get(path) != stamp]

    def _stamps(self, paths: Sequence[str]) -> dict[str, str]:
        stamps = dict.fromkeys(paths, "")
        for path in paths:
            with suppress(OSError):
                stat = os.lstat(f"{self.root}/{path}")
                stamps[path] = f"{stat.st_mode} {stat.st_size} {stat.st_mtime_ns}"
        return stamps

    def _arrange_git(self, files: Files) -> None:
        if not files.head:
            self._real("update-ref", "-d", UNBORN)
            self._real("symbolic-ref", "HEAD", UNBORN)
        elif not self._is_detached_at(files.head):
            self._real("update-ref", "--no-deref", "HEAD", files.head)
        if self._state.get("base_tree") != self.provisions.base_tree:
            self._save(base_tree=self.provisions.base_tree)
        staged, made = self._to_stage(files)
        was_staged, was_made = self._indexed
        if (was_staged, self._index_stat) != (staged, self._stat_index()) or was_made.keys() - made.keys():
            # The copy carries each file's stat, which spares the stage's first `git status` reading them all.
            shutil.copy2(self.slot / "index", self._git_dir / "index")
            was_made = {}
            if staged != files.tree:
                self._real("read-tree", *(("--reset", staged) if staged else ("--empty",)))
        set_entries(self._real, {path: entry for path, entry in made.items() if was_made.get(path) != entry})
        self._indexed, self._index_stat = (staged, made), self._stat_index()

    def _to_stage(self, files: Files) -> tuple[str | None, dict[str, list[str]]]:
        """A tree, and the files that earlier stages made, so that `git diff HEAD` shows those too.

        Not `add -N`: that makes `git stash` fail, and the `git stash pop` after it would take an entry of the user's.
        """
        differences = self.repo.differences(self._state["base_tree"], files.tree).items()
        return files.staged or files.head, {path: entry.split() for path, entry in differences if entry.endswith("A")}

    def _is_sound(self) -> bool:
        try:
            return (self.root / ".git").read_text() == self._state.get("link") and (self._git_dir / "HEAD").exists()
        except (OSError, ValueError):
            return False

    def _create(self, files: Files) -> None:
        self.remove()
        with (self.slot.parent / "lock").open("ab") as lock:  # git cannot add two at once
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileExistsError):
                (self.slot.parent / "repository").symlink_to(self.repo.root)
            git = Git(self.repo.root, {"GIT_DIR": str(self.repo.common_dir)}, (*self.hold, lock.fileno()))
            git("worktree", "add", "-q", "-f", "-f", "--detach", "--no-checkout", str(self.root), files.commit)
        git_dir = Git(self.root)("rev-parse", "--absolute-git-dir")
        self._save(git_dir=git_dir, link=(self.root / ".git").read_text())

    def remove(self) -> None:
        registered = "git_dir" in self._state
        for path in (self.slot / "state.json", self.slot / "index", self.root):
            remove(path)
        if registered:
            self.repo.git.optional("worktree", "remove", "-f", "-f", str(self.root))
        self._left, self._indexed = None, (None, {})
        self._index_stat = None
        self._adopt({})

    def _is_kept(self, path: str) -> bool:
        return is_among(path, self.kept)

    def _clear(self, path: str) -> None:
        if self._is_kept(path) or path.rstrip("/") in self.kept:
            return
        if path not in self._above_kept:
            remove(self.root / path)
            return
        for entry in list(os.scandir(self.root / path)):
            self._clear(path + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))

    def capture(self, before: Files, label: str, artifacts: Globs | None, say: Say) -> Change:
        entered, self.holds, self._left = self.holds, None, None
        (self.slot / "index.lock").unlink(missing_ok=True)
        if not self.root.is_dir():
            raise GitError("it deleted its own worktree, so its changes are gone")
        submodules.refuse_edits(self.repo, before.tree, self.root)
        self._remove_nested(self.repo.folders(before.tree), say)
        after = self._without_strays(before, self._read_git(before), say)
        changed, others = unrecorded(self._git, "--directory")
        others = [path for path in others if not self._is_kept(path)]
        if entered and after == before and not (changed or others or before.artifacts or before.folders or artifacts):
            self.holds = entered if self._is_sound() and not self._spoilt_copies() else None
            return Change.none(before)
        after = after._replace(folders=empty_folders(self._git, [path for path in others if path.endswith("/")]))

        def is_artifact(path: str) -> bool:
            return path in before.artifacts or (artifacts is not None and path in artifacts)

        unignored = [path for path in not_ignored(self._git, others) if not self._is_kept(path)]
        added = [*files_within(self.root, unignored), *self._forced(before, after)]
        self._remove_nested([path[:-1] for path in unignored if path.endswith("/")], say)
        ordinary = [[p for p in paths if not is_artifact(p) and not is_looms_own(p)] for paths in (changed, added)]
        after = after._replace(tree=record(self._git, *ordinary))
        litter = set(others).difference(ordinary[1])
        if ordinary[0] == changed and not any(is_among(path, litter) for path in ordinary[1]):
            self._left = Leftovers(after.tree, sorted(litter))
        if artifacts is not None or before.artifacts:
            ignored = untracked_matching(self._git, artifacts.as_excludes()) if artifacts else []
            found = {*before.artifacts, *changed, *(path for path in ignored if self._is_stages_own(path))}
            found = {path for path in found if is_artifact(path) and not (self.root / path).is_dir()}
            after = after._replace(artifacts=self.repo.read_artifacts(self._real, found, before.artifacts))
            self._note_artifacts(after.artifacts)
        return self.repo.change(before, after, label)

    def _is_stages_own(self, path: str) -> bool:
        """In a folder that `setup` made, only if it was written after the claim that precedes each process."""
        return not self._is_kept(path) or os.lstat(self.root / path).st_ctime_ns >= self._claimed_at()

    def _claimed_at(self) -> int:
        return os.lstat(self.slot / "claim").st_ctime_ns

    def _forced(self, before: Files, after: Files) -> list[str]:
        """A file that the stage put in git's index travels, ignored or not."""
        if not after.staged or after.staged == before.staged:
            return []
        new = self.repo.differences(before.tree, after.staged).items()
        files = [path for path, entry in new if entry.endswith("A") and not entry.startswith(SUBMODULE)]
        return [path for path in files if not is_gone(self.root, path) and not self._is_kept(path)]

    def _remove_nested(self, folders: Sequence[str], say: Say) -> None:
        for folder in folders:
            nested = f"{self.root}/{folder}/.git"
            if os.path.lexists(nested) and os.path.realpath(nested) == nested:  # never beyond a symlink
                say(f"{folder}/ is a nested git repository: its files travel, and its .git does not")
                remove(Path(nested))

    def _without_strays(self, before: Files, after: Files, say: Say) -> Files:
        """`git add -A` takes in nested repositories, and what `copy` and `setup` made if it is not ignored."""
        if after == before:
            return after
        staged = self.repo.differences(before.tree, after.staged) if after.staged else {}

        def leaked(paths: Iterable[str]) -> list[str]:
            strays = (path for path in paths if self._is_kept(path) or staged.get(path, "").startswith(SUBMODULE))
            return sorted(path for path in strays if path not in self.repo.listing(before.tree))

        if after.head and after.head != before.head and (paths := leaked(self.repo.touched(before.head, after.head))):
            say(f"its commits hold {paths[0]}, which cannot travel, so its changes go on uncommitted")
            return before
        if paths := leaked(staged):
            self._real("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(paths))
            return after._replace(staged=self._real("write-tree"))
        return after

    def _read_git(self, files: Files) -> Files:
        """With what the stage committed or staged."""
        arranged = files
        if not (files.head and self._is_detached_at(files.head)):
            files = files._replace(head=self._real.optional("rev-parse", "--quiet", "--verify", "HEAD"))
            if files.head:  # a branch that is checked out here cannot be checked out by the user
                self._real("update-ref", "--no-deref", "HEAD", files.head)
        if self._stat_index() != self._index_stat:
            (self._git_dir / "index.lock").unlink(missing_ok=True)
            tree, made = self._to_stage(arranged)
            if (staged := self._real.optional("write-tree")) != (self.repo.edit_tree(tree, made) if made else tree):
                files = files._replace(staged=staged)
        return files

    def _is_detached_at(self, head: str) -> bool:
        with suppress(OSError):
            return (self._git_dir / "HEAD").read_bytes() == f"{head}\n".encode()
        return False

    def _stat_index(self) -> object:
        with suppress(OSError):
            stat = (self._git_dir / "index").stat()
            return stat.st_ino, stat.st_ctime_ns, stat.st_size
        return ()

    def disturb(self) -> None:
        self.holds = self._left = None

    def needs_setup(self, wanted: str) -> bool:
        made = self._state.get("made", ())
        if self._state.get("set_up") == wanted and all(os.path.lexists(self.root / path) for path in made):
            return False
        self._save(set_up=None)  # one that is cut short counts for nothing
        return True

    def setup_done(self, wanted: str) -> None:
        entered, self.holds = self.holds, None
        foreign = {*self._state.get("copied", ()), *(entered.artifacts if entered else ())}
        made = [path for paths in ignored_paths(self._git) for path in paths if path not in foreign]
        self._save(set_up=wanted, made=made, stamps=self._stamps(self.provisions.copied))

    def claim(self, owner: Path | None) -> None:
        (self.slot / "claim").unlink(missing_ok=True)
        if owner:
            (self.slot / "claim").symlink_to(owner)

    def environment(self, python_path: str) -> dict[str, str]:
        """Has Python find in the worktree what was installed, editable, from the checkout."""
        hook = str(Path(__file__).with_name("python_hook"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, (hook, python_path))),
            "LOOM_CHECKOUT": str(self.repo.root),
            "LOOM_WORKTREE": str(self.root),
        }

    def release(self) -> None:
        self.busy = False


def _read_state(slot: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((slot / "state.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}
