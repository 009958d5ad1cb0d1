"""Finds the pushed commit that matches a folder's files, and brings back the changes on a remote's branch.

Commits are fetched by id, so the repository gains objects and nothing else: no ref and no FETCH_HEAD.
"""

import os
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.workspace.git import Git, GitError, line_joined
from loomfile.workspace.repo import SUBMODULE, Repo
from loomfile.workspace.scan import index_copy, is_looms_own, scan

HEADS = "refs/heads/"
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "SSH_ASKPASS_REQUIRE": "never", "GCM_INTERACTIVE": "0"}
_FETCH = ("--quiet", "--no-write-fetch-head", "--refmap=", "--no-tags", "--no-prune", "--no-auto-maintenance")
_COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_MOST_COMPARED = 50  # commits, newest first; each costs a process


class Start(NamedTuple):
    """The pushed commit that comes closest to a folder's files."""

    commit: str
    name: str  # a branch or tag that points at it, else its id
    differing: list[str]


def remote_urls(folder: Path) -> dict[str, str]:
    """Returns each remote's name and its URL as it is written, before any `insteadOf`."""
    entries = Git(folder).optional("config", "-z", "--get-regexp", r"^remote\..*\.url$") or ""
    pairs = (entry.partition("\n") for entry in reversed(entries.split("\0")[:-1]))  # git fetches from the first
    return {key.removeprefix("remote.").removesuffix(".url"): url for key, _, url in pairs}


def is_repository(folder: Path) -> bool:
    return Git(folder).optional("rev-parse", "--show-toplevel") is not None


class Remote:
    """A git remote, as seen from one folder's files."""

    def __init__(self, folder: Path, source: str, own_files: Collection[str]) -> None:
        """Opens `source`, a remote's name or a URL. `own_files`, like lock files, need not have been pushed."""
        self._repo = Repo.open(folder)
        self._git = self._repo.git.with_env(**_NO_PROMPTS)
        self._source = source
        self._own_files = own_files

    def start_at(self, ref: str) -> Start | None:
        """Returns the start at `ref`, or None if the remote has no such branch, tag, ref or commit."""
        names = (HEADS + ref, f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", ref)
        tips = self._list(*names)
        if commit := next((tips[name] for name in names if name in tips), None):
            self._fetch([commit])
            return self._start(commit, ref)
        if _COMMIT_ID.fullmatch(ref):
            self._fetch(self._branches.values())
            if self._present([ref]) and not self._unpushed(ref):
                return self._start(ref, ref)
        return None

    def closest_start(self) -> Start | None:
        """Returns the pushed commit that is closest to the folder's files, or None if the remote has no branch."""
        best = self._closest_known()
        if best is None or best.differing:  # HEAD may lie behind a tip that was never fetched
            self._fetch(self._branches.values())
            best = self._closest_known()
        return best

    def fetch_branch(self, branch: str) -> str | None:
        """Fetches a branch and returns its tip, or None if the remote has no such branch."""
        if tip := self._list(HEADS + branch).get(HEADS + branch):
            self._fetch([tip])
        return tip

    def base_of(self, tip: str) -> str:
        """Returns the commit where the work that ends at `tip` began, for a caller that did not see it begin."""
        fork = self._git.optional("merge-base", "HEAD", tip)
        later = self._git("rev-list", f"--max-count={_MOST_COMPARED}", tip, *([f"^{fork}"] if fork else [])).split()
        same = (commit for commit in filter(None, [fork, *later]) if not self._start(commit, "").differing)
        if base := next(same, fork):
            return base
        raise GitError(f"commit {tip[:12]} shares no history with the stage's files")

    def apply_changes(self, base: str, tip: str) -> list[str]:
        """Makes the changes from one commit to another in the folder, wholly or not at all. Returns their paths."""
        self._fetch([base])
        now = self._snapshot()
        old, new = self._git("rev-parse", f"{base}^{{tree}}", f"{tip}^{{tree}}").split()
        merge = self._repo.rebase_tree(old, new, now)
        if not merge.clean:
            raise StageError(Reason.CONFLICT, f"its branch and the local files differ in {', '.join(merge.conflicts)}")
        changes = self._repo.differences(now, merge.tree)
        if moved := [path for path, entry in changes.items() if entry.startswith(SUBMODULE)]:
            raise GitError(f"its branch moves the submodule {moved[0]}, which a stage cannot do")
        if patch := self._repo.diff(now, merge.tree, "-p", "--binary", "--no-renames"):
            skipped = (f"--exclude={path}" for path in changes if is_looms_own(path))
            self._git("apply", "--whitespace=nowarn", "--no-ignore-whitespace", *skipped, stdin=patch)
        return [path for path in changes if not is_looms_own(path)]

    def _closest_known(self) -> Start | None:
        head = self._git.optional("rev-parse", "--quiet", "--verify", "HEAD")
        # If HEAD is not pushed, its last pushed ancestors are the likeliest.
        lines = self._unpushed(head, "--boundary") if head else []
        own = [head] if head and not lines else [line[1:] for line in lines if line.startswith("-")]
        names = {commit: name for name, commit in reversed(self._branches.items())}
        best = None
        for commit in dict.fromkeys([*own, *self._present(names)][:_MOST_COMPARED]):
            start = self._start(commit, names.get(commit, commit))
            if not start.differing:
                return start
            if best is None or (commit not in own and len(start.differing) < len(best.differing)):
                best = start
        return best

    def _start(self, commit: str, name: str) -> Start:
        paths = self._repo.differences(commit, self._files)
        return Start(commit, name, [path for path in paths if path not in self._own_files and not is_looms_own(path)])

    @cached_property
    def _files(self) -> str:
        return self._snapshot()

    def _snapshot(self) -> str:
        with index_copy(self._repo) as git:
            return scan(git)

    @cached_property
    def _branches(self) -> dict[str, str]:
        """Returns each branch's name and tip, the default branch first."""
        refs = self._list("HEAD", f"{HEADS}*")
        names = sorted((name for name in refs if name.startswith(HEADS)), key=lambda name: name != refs.get("default"))
        return {name.removeprefix(HEADS): refs[name] for name in names}

    def _list(self, *patterns: str) -> dict[str, str]:
        """Returns each matching ref's id, and under "default" the ref that the remote's HEAD names."""
        refs = {}
        for line in self._git_remote("ls-remote", "--symref", "--", self._source, *patterns).splitlines():
            value, _, name = line.partition("\t")
            if not value.startswith("ref: "):
                refs[name] = value
            elif name == "HEAD":
                refs["default"] = value.removeprefix("ref: ")
        return refs

    def _unpushed(self, commit: str, *options: str) -> list[str]:
        pushed = (f"^{tip}" for tip in self._present(self._branches.values()))
        return self._git("rev-list", *options, "--stdin", stdin=line_joined([commit, *pushed])).split()

    def _present(self, commits: Iterable[str]) -> list[str]:
        """Returns those of the commits that are here already, newest first."""
        return self._git("rev-list", "--no-walk", "--ignore-missing", "--stdin", stdin=line_joined(commits)).split()

    def _fetch(self, commits: Collection[str]) -> None:
        if missing := set(commits).difference(self._present(commits)):
            self._git_remote("fetch", *_FETCH, "--stdin", "--", self._source, stdin=line_joined(missing))

    def _git_remote(self, *args: str, stdin: bytes = b"") -> str:
        done = self._git.attempt("-c", "fetch.recurseSubmodules=no", *args, stdin=stdin)
        if done.returncode:
            raise GitError(
                f"`git {args[0]}` could not read {self._source}: {os.fsdecode(done.stderr).strip()}",
                f"Make `git fetch {self._source}` work here without a prompt, then run `loom up` again.",
            )
        return os.fsdecode(done.stdout)
