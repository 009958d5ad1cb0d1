"""The executor for the machine that this code runs on: the user's, or a node of a cluster."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from loomfile.executors.base import CaptureGlobs, ExecRequest, Setup, Site
from loomfile.executors.machine import Machine, ask, locate, script_process
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.process.jobs import End, ProcessSpec, probe
from loomfile.state.mailbox import VARIABLE as MAILBOX
from loomfile.state.mailbox import Mailbox
from loomfile.workspace.base import WorkDir

if TYPE_CHECKING:
    from loomfile.executors.services import Services

T = TypeVar("T")

SETUP_SECONDS = 3600


class LocalExecutor:
    """Implements `Executor` with this machine's keeper."""

    location: tuple[str, ...] = ()
    host = ""
    short_job_seconds = 0.05
    gone = False

    def __init__(self, machine: Machine, stage: str, workdir: WorkDir, locks: tuple[int, ...] = ()) -> None:
        self.machine, self.stage, self.workdir = machine, stage, workdir
        self.root = workdir.root
        self.pipeline_folder = machine.workspace.repo.folder
        self.extra_env: Mapping[
            str, str
        ] = {}  # variables that its processes get, whatever the workdir's environment says
        self.stop_with_engine = False  # its process is stopped if this one dies
        self._locks = (*locks, *workdir.hold)  # for the keeper, so that they last as long as the process
        self._process: ProcessSpec | None = None
        self._services: Services | None = None

    @property
    def homes(self) -> Mapping[str, str]:
        return self.machine.homes

    def ran(self, job: JobRecord) -> bool:
        return job.placement.workdir == str(self.root) and not job.placement.remote

    def relocate(self, value: T) -> T:
        return value

    def _locate(self, executable: str, env: Mapping[str, str]) -> str | None:
        return locate(executable, self.pipeline_folder, {**self.machine.keeper.env, **env})

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        return self._locate(executable, env) is not None

    async def query(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        return await ask([self._locate(argv[0], env) or argv[0], *argv[1:]], {**self.machine.keeper.env, **env})

    async def materialize(self, snapshot: Snapshot, setup: Setup | None) -> Snapshot:
        machine, workdir = self.machine, self.workdir
        seen = await machine.offload(partial(workdir.enter, snapshot))
        if setup is None:
            return seen
        async with machine.setup_locks[self.root]:
            wanted = digest(setup.digest, machine.workspace.dependency_digest(seen.tree))
            if not workdir.needs_setup(wanted):
                return seen
            try:
                await self._set_up(setup)
                await machine.offload(partial(workdir.setup_done, wanted))
            finally:
                workdir.mark_dirty()
        return await machine.offload(partial(workdir.enter, snapshot))

    async def _set_up(self, setup: Setup) -> None:
        machine, env = self.machine, self._environment({**setup.env, "LOOM_RUN": setup.run})
        for script in setup.scripts:
            machine.say(f"setting up: {script.shown.strip().splitlines()[0]}", self.stage)
            process = ProcessSpec(
                Path(), (), await self.working_folder(None), env, timeout=SETUP_SECONDS, hold=self.workdir.hold
            )
            folder = machine.setup_folder(setup.run)
            if code := await machine.run_to_end(script_process(process, script, folder)):
                raise StageError(Reason.SETUP, f"workspace.setup exited with code {code}{machine.output_tail(folder)}")

    def _environment(self, own: Mapping[str, str]) -> dict[str, str]:
        search_path = own.get("PYTHONPATH", self.machine.keeper.env.get("PYTHONPATH", ""))
        return {**own, **self.workdir.environment(search_path), **self.extra_env, "LOOM_STAGE": self.stage}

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

    async def site(self, services: Collection[str]) -> Site:
        if services:
            from loomfile.executors.services import Services

            self._services = Services(self.machine, self.stage, services)
        ports = self._services.ports if services and self._services else {}
        if self.machine.workspace.mode == "in-place":
            return Site(ports)
        git_dir = Path((self.root / ".git").read_text().removeprefix("gitdir: ").strip())
        return Site(ports, self.machine.workspace.repo.root, git_dir)

    async def prepare(self, request: ExecRequest, time_left: float) -> None:
        folder, command = self.machine.project.job(request.job_id), request.command
        mailbox = Mailbox.of(folder)
        if command.has_mailbox:
            mailbox.folder.mkdir()
        for name, content in command.files.items():
            (folder / name).write_bytes(content)
        program = command.argv[0]
        if command.is_cli and os.sep in program and not (request.cwd / program).exists():
            program = self._locate(program, request.env) or program  # ignored by git, or beside another cwd
        self._process = ProcessSpec(
            folder,
            (program, *command.argv[1:]),
            request.cwd,
            self._environment({**request.env, **command.env, MAILBOX: str(mailbox.folder)}),
            folder / command.stdin if command.stdin else None,
            hold=self._locks,
        )
        if request.services:
            assert self._services
            self._process = await self._services.start(request.services, self._process, time_left)
        self._process = self._process._replace(
            pause_file=mailbox.pause_file,
            merge_stderr=request.merge_stderr,
            direct_stdout=request.direct_stdout,
            stop_with_engine=self.stop_with_engine,
        )
        self.workdir.claim(folder)

    async def start(self, timeout: float | None) -> None:
        assert self._process
        await self.machine.keeper.start(self._process._replace(timeout=timeout))

    async def abandon(self) -> None:
        if self._process and probe(self._process.folder) is not None and self._services:
            self.workdir.mark_dirty()
            await self._services.stop()
            self._services.free_ports()

    async def wait(self, job_id: str) -> End:
        return await self.machine.keeper.wait(self.machine.project.job(job_id))

    async def stop(self, job_id: str) -> End:
        return await self.machine.keeper.stop(self.machine.project.job(job_id))

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        globs, notices = self.machine.workspace.globs, list[str]()
        artifacts = globs(kept.artifacts) if kept.artifacts else None
        writes = None if kept.writes is None else globs(kept.writes)
        capture = partial(self.workdir.capture, before, self.stage, artifacts, writes, notices.append)
        return await self.machine.offload(capture), notices

    async def mark_dirty(self) -> None:
        self.workdir.mark_dirty()

    async def done(self, job_id: str) -> None:
        self.workdir.claim(None)
        if self._services:
            self._services.free_ports()

    def release(self) -> None:
        self.workdir.release()
