"""A stage's site on the machine that this code runs on: the user's, or a node of a cluster."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.files import Change, Files
from loomfile.model.status import Reason
from loomfile.model.work import Work
from loomfile.process.jobs import End, Job, probe
from loomfile.sites.base import Kept, Order, Setup
from loomfile.sites.machine import Machine, ask, locate, scripted
from loomfile.state.mailbox import VARIABLE as MAILBOX
from loomfile.state.mailbox import Mailbox
from loomfile.workspace.base import Place

if TYPE_CHECKING:
    from loomfile.sites.services import Services

T = TypeVar("T")

SETUP_SECONDS = 3600


class LocalSite:
    where: tuple[str, ...] = ()
    host = ""
    gone = False

    def __init__(self, machine: Machine, stage: str, place: Place, locks: tuple[int, ...] = ()) -> None:
        self.machine, self.stage, self.place = machine, stage, place
        self.root = place.root
        self.pipeline_folder = machine.workspace.repo.folder
        self.told: Mapping[str, str] = {}  # variables that its processes get, whatever the place says
        self.tied = False  # its process is stopped if this one dies
        self._locks = (*locks, *place.hold)  # for the keeper, so that they last as long as the process
        self._job: Job | None = None
        self._services: Services | None = None

    @property
    def homes(self) -> Mapping[str, str]:
        return self.machine.homes

    def was_site_of(self, work: Work) -> bool:
        return work.place == str(self.root) and not work.site

    def here(self, value: T) -> T:
        return value

    def _locate(self, executable: str, env: Mapping[str, str]) -> str | None:
        return locate(executable, self.pipeline_folder, {**self.machine.keeper.env, **env})

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        return self._locate(executable, env) is not None

    async def ask(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        return await ask([self._locate(argv[0], env) or argv[0], *argv[1:]], {**self.machine.keeper.env, **env})

    async def arrange(self, files: Files, setup: Setup | None) -> Files:
        machine, place = self.machine, self.place
        seen = await machine.offload(partial(place.enter, files))
        if setup is None:
            return seen
        async with machine.setting_up[self.root]:
            wanted = digest(setup.digest, machine.workspace.dependency_digest(seen.tree))
            if not place.needs_setup(wanted):
                return seen
            try:
                await self._set_up(setup)
                await machine.offload(partial(place.setup_done, wanted))
            finally:
                place.disturb()
        return await machine.offload(partial(place.enter, files))

    async def _set_up(self, setup: Setup) -> None:
        machine, env = self.machine, self._environment({**setup.env, "LOOM_RUN": setup.run})
        for script in setup.scripts:
            machine.say(f"setting up: {script.shown.strip().splitlines()[0]}", self.stage)
            job = Job(Path(), (), await self.working_folder(None), env, timeout=SETUP_SECONDS, hold=self.place.hold)
            folder = machine.setup_folder(setup.run)
            if code := await machine.finish(scripted(job, script, folder)):
                raise StageError(Reason.SETUP, f"workspace.setup exited with code {code}{machine.last_words(folder)}")

    def _environment(self, own: Mapping[str, str]) -> dict[str, str]:
        search_path = own.get("PYTHONPATH", self.machine.keeper.env.get("PYTHONPATH", ""))
        return {**own, **self.place.environment(search_path), **self.told, "LOOM_STAGE": self.stage}

    async def working_folder(self, cwd: str | None) -> Path:
        workspace, top = self.machine.workspace, self.root
        if workspace.repo.prefix:
            top /= workspace.repo.prefix
            top.mkdir(parents=True, exist_ok=True)  # git keeps no empty folder
        if not cwd:
            return top
        if workspace.mode != "in-place" and not (top / cwd).resolve().is_relative_to(self.root):
            raise StageError(Reason.WORKSPACE, f"its `cwd`, {cwd}, is outside its worktree", "Name a folder inside.")
        if not (top / cwd).is_dir():
            raise StageError(Reason.WORKSPACE, f"its `cwd`, {cwd}, is not a folder")
        return (top / cwd).resolve()

    async def prepare(self, order: Order, time_left: float) -> None:
        folder, command = self.machine.line.job(order.work), order.command
        mailbox = Mailbox.of(folder)
        if command.has_mailbox:
            mailbox.folder.mkdir()
        for name, content in command.files.items():
            (folder / name).write_bytes(content)
        program = command.argv[0]
        if command.is_cli and os.sep in program and not (order.cwd / program).exists():
            program = self._locate(program, order.env) or program  # ignored by git, or beside another cwd
        self._job = Job(
            folder,
            (program, *command.argv[1:]),
            order.cwd,
            self._environment({**order.env, **command.env, MAILBOX: str(mailbox.folder)}),
            folder / command.stdin if command.stdin else None,
            hold=self._locks,
        )
        if order.services:
            from loomfile.sites.services import Services

            self._services = Services(self.machine, self.stage)
            self._job = await self._services.start(order.services, self._job, time_left)
        self._job = self._job._replace(
            pause_file=mailbox.pause_file,
            merge_stderr=order.merge_stderr,
            direct_stdout=order.direct_stdout,
            tied=self.tied,
        )
        self.place.claim(folder)

    async def start(self, timeout: float | None) -> None:
        assert self._job
        await self.machine.keeper.start(self._job._replace(timeout=timeout))

    async def abandon(self) -> None:
        if self._job and probe(self._job.folder) is not None and self._services:
            self.place.disturb()
            await self._services.stop()
            self._services.free_ports()

    async def wait(self, work: str) -> End:
        return await self.machine.keeper.wait(self.machine.line.job(work))

    async def stop(self, work: str) -> End:
        return await self.machine.keeper.stop(self.machine.line.job(work))

    async def capture(self, before: Files, kept: Kept) -> tuple[Change, list[str]]:
        globs, notices = self.machine.workspace.globs, list[str]()
        artifacts = globs(kept.artifacts) if kept.artifacts else None
        writes = None if kept.writes is None else globs(kept.writes)
        capture = partial(self.place.capture, before, self.stage, artifacts, writes, notices.append)
        return await self.machine.offload(capture), notices

    async def disturb(self) -> None:
        self.place.disturb()

    async def done(self, work: str) -> None:
        self.place.claim(None)
        if self._services:
            self._services.free_ports()

    def release(self) -> None:
        self.place.release()
