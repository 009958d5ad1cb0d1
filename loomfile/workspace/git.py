"""Runs git so that the user's hooks, signing and display settings have no effect."""

import errno
import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from loomfile.model.errors import StageError, UsageError
from loomfile.model.status import Reason

SETTINGS = {
    "core.hooksPath": "/dev/null",
    "core.fsmonitor": "false",
    "core.splitIndex": "false",
    "core.untrackedCache": "false",
    "core.ignoreStat": "false",
    "core.safecrlf": "false",
    "core.sparseCheckout": "false",
    "core.quotePath": "false",
    "index.sparse": "false",
    "submodule.recurse": "false",
    "merge.directoryRenames": "false",
    "merge.conflictStyle": "merge",
    "log.showSignature": "false",
    "i18n.commitEncoding": "UTF-8",
    "gc.auto": "0",
}
OPTIONS = (
    "--no-optional-locks",
    "--literal-pathspecs",
    *(word for name, value in SETTINGS.items() for word in ("-c", f"{name}={value}")),
)
# A hook sets these for its own repository; they would send every worktree's git to the user's index.
LOCATING = frozenset({"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR", "GIT_NAMESPACE"})
# Whoever writes to these files sets the environment, outputs or summary of a GitHub Actions job.
RUNNER_FILES = frozenset({"GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"})
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)

OLDEST_GIT = (2, 38)  # the first with `merge-tree --write-tree`


class GitError(StageError):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(Reason.WORKSPACE, message, hint)


def inherited_environment() -> dict[str, str]:
    """Returns this process's environment, less the variables that loom's children must not get."""
    return {name: value for name, value in os.environ.items() if name not in LOCATING and name not in RUNNER_FILES}


def nul_joined(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def line_joined(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


class Git:
    """Runs git commands in one folder. Calling it returns a command's output as text, or raises GitError."""

    def __init__(
        self, cwd: Path, env: Mapping[str, str] | None = None, hold: Sequence[int] = (), options: Sequence[str] = ()
    ) -> None:
        self.cwd = cwd
        self.env = {**inherited_environment(), "LC_ALL": "C", **(env or {})}
        self.hold = hold  # locks that must last as long as git does, even if loom is killed
        self.options = options

    def with_env(self, **env: str) -> "Git":
        return Git(self.cwd, self.env | env, self.hold, self.options)

    def attempt(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Returns a command's result, whatever its exit code. Raises OSError for a full or read-only disk."""
        try:
            # In a session of its own, Ctrl-C cannot stop it half-way.
            done = subprocess.run(
                ("git", *OPTIONS, *self.options, *args),
                input=stdin,
                capture_output=True,
                cwd=self.cwd,
                env=self.env,
                pass_fds=self.hold,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            if error.filename != "git":
                raise GitError(f"{self.cwd} is gone") from None
            raise UsageError("git is not installed", "loom needs git 2.38 or later.") from None
        if done.returncode:
            # These stop the whole run rather than fail a stage, whose work can be collected later.
            for code in DISK_FAULTS:
                if os.strerror(code).encode() in done.stderr:
                    raise OSError(code, os.strerror(code), str(self.cwd))
            if b"Out of diskspace" in done.stderr:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.cwd))
        return done

    def output(self, *args: str, stdin: bytes = b"") -> bytes:
        """Returns a command's output as bytes. Raises GitError if it fails."""
        done = self.attempt(*args, stdin=stdin)
        if done.returncode:
            raise GitError(f"`git {args[0]}` failed in {self.cwd}: {os.fsdecode(done.stderr).strip()}")
        return done.stdout

    def __call__(self, *args: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.output(*args, stdin=stdin)).removesuffix("\n")

    def optional(self, *args: str) -> str | None:
        """Returns a command's output, or None if it fails."""
        done = self.attempt(*args)
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")

    def fields(self, *args: str, stdin: bytes = b"") -> list[str]:
        """Returns the fields in the output of a command that was given `-z`."""
        return os.fsdecode(self.output(*args, stdin=stdin)).split("\0")[:-1]


def git_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", Git(Path("/"))("version"))[:3]))
