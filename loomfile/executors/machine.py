"""What the stages on one machine share, and the short scripts that they run around their own process."""

import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import trio

from loomfile.executors.base import bash
from loomfile.process.jobs import ProcessSpec
from loomfile.process.runner import Keeper
from loomfile.state.project import Project
from loomfile.templates.shell import Script
from loomfile.workspace.base import Workspace

T = TypeVar("T")

ANSWER_SECONDS = 20


class Machine:
    """The project, workspace, keeper and ports that the executors on one machine share."""

    def __init__(
        self,
        project: Project,
        workspace: Workspace,
        keeper: Keeper,
        say: Callable[[str, str | None], None],
        setup_folder: Callable[[str], Path],
    ) -> None:
        self.project = project
        self.workspace = workspace
        self.keeper = keeper
        self.say = say  # a message, and the stage that it is about
        self.setup_folder = setup_folder  # makes one for the logs of a setup command, given the run
        self.checkout = workspace.repo.root  # on a node, where the engine's machine has it
        self.why_unguarded: str | None = None  # None until the guard has been tried
        self.guard_lock = trio.Lock()
        self.ports: set[int] = set()
        self.setup_locks: dict[Path, trio.Lock] = defaultdict(trio.Lock)

    @cached_property
    def homes(self) -> dict[str, str]:
        return {name: value for name, value in self.keeper.env.items() if name.endswith("HOME")}

    async def offload(self, function: Callable[[], T]) -> T:
        """Calls a workspace function: in a thread for worktrees, and directly in place.

        Worktrees take a while to materialize. In place there is one folder, and scans of it must not overlap.
        """
        return function() if self.workspace.mode == "in-place" else await trio.to_thread.run_sync(function)

    async def run_to_end(self, process: ProcessSpec) -> int:
        """Runs a process, and stops it if cancelled. Returns its exit code, which is 0 only for a success."""
        await self.keeper.start(process)
        try:
            end = await self.keeper.wait(process.folder)
        finally:
            with trio.CancelScope(shield=True):
                await self.keeper.stop(process.folder)
        return end.code if end.cause == "exit" else end.code or 1

    def output_tail(self, folder: Path) -> str:
        """Returns the last lines of a process's stdout after a newline, to end a message with."""
        blobs = self.project.blobs
        return f"\n{blobs.tail(blobs.take(folder / 'stdout'), 15)}".rstrip()


def script_process(process: ProcessSpec, script: Script, folder: Path) -> ProcessSpec:
    """Writes a script into `folder`, and returns a process that runs it.

    The process stops with the engine, since nothing is lost by running it again.
    """
    folder.mkdir(exist_ok=True)
    for name, content in script.files(folder, "script.sh").items():
        (folder / name).write_bytes(content)
    return process._replace(
        folder=folder, argv=bash(folder / "script.sh"), stdin=None, merge_stderr=True, stop_with_engine=True
    )


def locate(executable: str, folder: Path, env: Mapping[str, str]) -> str | None:
    """Returns the path of a program, or None. A relative path is looked for from `folder`."""
    return shutil.which(str(folder / executable) if os.sep in executable else executable, path=env.get("PATH"))


async def ask(argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
    """Runs a short program. Returns its exit code and output, or None if it cannot start or takes too long."""
    with trio.move_on_after(ANSWER_SECONDS), suppress(OSError):
        done = await trio.run_process(argv, capture_stdout=True, stderr=subprocess.STDOUT, check=False, env=env)
        return done.returncode, done.stdout.decode(errors="replace")
    return None
