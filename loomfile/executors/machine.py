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
        self.ports: set[int] = set()
        self.setup_locks: dict[Path, trio.Lock] = defaultdict(trio.Lock)

    @cached_property
    def homes(self) -> dict[str, str]:
        return {name: value for name, value in self.keeper.env.items() if name.endswith("HOME")}

    async def offload(self, function: Callable[[], T]) -> T:
        """Worktrees take a while to arrange; in place there is one folder, and looks at it must not overlap."""
        return function() if self.workspace.mode == "in-place" else await trio.to_thread.run_sync(function)

    async def run_to_end(self, process: ProcessSpec) -> int:
        await self.keeper.start(process)
        try:
            end = await self.keeper.wait(process.folder)
        finally:
            with trio.CancelScope(shield=True):
                await self.keeper.stop(process.folder)
        return end.code if end.cause == "exit" else end.code or 1

    def output_tail(self, folder: Path) -> str:
        blobs = self.project.blobs
        return f"\n{blobs.tail(blobs.take(folder / 'stdout'), 15)}".rstrip()


def script_process(process: ProcessSpec, script: Script, folder: Path) -> ProcessSpec:
    """These die with the engine: nothing is lost by running them again."""
    folder.mkdir(exist_ok=True)
    for name, content in script.files(folder, "script.sh").items():
        (folder / name).write_bytes(content)
    return process._replace(
        folder=folder, argv=bash(folder / "script.sh"), stdin=None, merge_stderr=True, stop_with_engine=True
    )


def locate(executable: str, folder: Path, env: Mapping[str, str]) -> str | None:
    """A relative path is looked for from `folder`."""
    return shutil.which(str(folder / executable) if os.sep in executable else executable, path=env.get("PATH"))


async def ask(argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
    with trio.move_on_after(ANSWER_SECONDS), suppress(OSError):
        done = await trio.run_process(argv, capture_stdout=True, stderr=subprocess.STDOUT, check=False, env=env)
        return done.returncode, done.stdout.decode(errors="replace")
    return None
