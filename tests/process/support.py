"""A folder and a keeper for tests with real processes, all of which end when the test does."""

import fcntl
import functools
import inspect
import itertools
import os
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest
import trio

from loomfile.process.jobs import ProcessSpec, probe
from loomfile.process.runner import Keeper

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prctl and prlimit")

PATIENCE = 60
# `idle NAME` writes its id to NAME.pid and lives until the file `alive` is removed.
IDLE = '#!/bin/bash\necho $$ >"$1.tmp"; mv "$1.tmp" "$1.pid"\nwhile [ -e alive ]; do sleep 0.05; done\n'
SETSID = shlex.join([sys.executable, "-ISc", "import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])"])
STRAYS = {
    "background": "./idle stray &",
    "nohup": "nohup ./idle stray >/dev/null 2>&1 &",
    "own group": "set -m; ./idle stray &",
    "own session": f"{SETSID} ./idle stray &",
    "double fork": f"({SETSID} ./idle stray &)",
    "no environment": "(env -i PATH=/usr/bin:/bin ./idle stray &)",
    "suspended": "./idle stray & until [ -e stray.pid ]; do sleep 0.01; done; kill -STOP $!",
}
HIDDEN_STRAY = f"({SETSID} env -i PATH=/usr/bin:/bin ./idle stray &) >/dev/null 2>&1"
AWAIT_STRAY = "\nuntil [ -e stray.pid ]; do sleep 0.01; done\n"


class Bench:
    def __init__(self, root: Path, nursery: trio.Nursery) -> None:
        self.root = root
        self.keepers: list[Keeper] = []
        self._nursery = nursery
        self._numbers = itertools.count()
        (root / "alive").touch()
        (root / "idle").write_text(IDLE)
        (root / "idle").chmod(0o755)
        self.keeper = self.new_keeper()

    def new_keeper(self) -> Keeper:
        self.keepers.append(Keeper({**os.environ, "BASE": "base", "BOTH": "base"}))
        self._nursery.start_soon(self.keepers[-1].serve)
        return self.keepers[-1]

    def job(self, command: str | list[str], **fields: Any) -> ProcessSpec:
        folder = self.root / f"job{next(self._numbers)}"
        folder.mkdir()
        argv = ["bash", "-c", command] if isinstance(command, str) else command
        return ProcessSpec(folder, argv, self.root, {})._replace(**fields)

    async def start(self, command: str | list[str], **fields: Any) -> Path:
        job = self.job(command, **fields)
        await self.keeper.start(job)
        return job.folder

    async def run(self, command: str | list[str], **fields: Any) -> tuple[int, str, str, str]:
        folder = await self.start(command, **fields)
        end = await self.keeper.wait(folder)
        assert probe(folder) == end
        return end.code, end.cause, (folder / "stdout").read_text(), (folder / "stderr").read_text()

    async def process(self, name: str) -> psutil.Process:
        await until((self.root / f"{name}.pid").exists)
        return psutil.Process(int((self.root / f"{name}.pid").read_text()))

    async def keeper_process(self) -> psutil.Process:
        return psutil.Process(int((await self.run("echo $PPID"))[2]))

    def is_gone(self, name: str) -> bool:
        return is_gone(int((self.root / f"{name}.pid").read_text()))

    def release(self) -> None:
        (self.root / "alive").unlink(missing_ok=True)


def on_bench(test: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Runs an async test, whose first parameter gets a Bench and whose others are pytest's."""

    async def main(root: Path, arguments: dict[str, Any]) -> None:
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                bench = Bench(root, nursery)
                try:
                    await test(bench, **arguments)
                finally:
                    bench.release()
                    for keeper in bench.keepers:
                        keeper.close()

    @functools.wraps(test)
    def run(tmp_path: Path, **arguments: Any) -> None:
        trio.run(main, tmp_path.resolve(), arguments)

    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *others])  # type: ignore[attr-defined]
    return run


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await trio.sleep(0.01)


def is_gone(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


def is_locked(path: Path) -> bool:
    with open(path) as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True
