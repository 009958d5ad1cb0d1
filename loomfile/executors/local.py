"""The executor for the machine that this code runs on: the user's, or a node of a cluster."""

import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import trio

from loomfile.executors import guard
from loomfile.executors.base import CaptureGlobs, ExecRequest, Setup, Site
from loomfile.executors.machine import Machine, ask, locate, script_process
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.process.jobs import End, ProcessSpec, probe
from loomfile.state import registry
from loomfile.state.mailbox import VARIABLE as MAILBOX
from loomfile.state.mailbox import Mailbox
from loomfile.templates.shell import Script
from loomfile.workspace.base import Say, SetupInputs, WorkDir
from loomfile.workspace.installers import installs_python_packages
from loomfile.workspace.variables import is_ci

if TYPE_CHECKING:
    from loomfile.executors.services import Services

T = TypeVar("T")

SETUP_SECONDS = 3600
OWN_VIRTUALENV = (
    "Your own virtualenv is read-only to it. Make one in each worktree: "
    "`python3 -m venv .venv && .venv/bin/pip install …`."
)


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

    async def materialize(self, snapshot: Snapshot, branch: str, setup: Setup | None) -> Snapshot:
        machine, workdir = self.machine, self.workdir
        seen = await machine.offload(partial(workdir.enter, snapshot, branch))
        if setup is None:
            return seen
        async with machine.setup_locks[self.root]:

            def inputs() -> list[SetupInputs]:
                tree = machine.workspace.current(seen).tree  # in place, `setup` may itself change files
                commands = zip(setup.digests, setup.commands, strict=True)
                return [machine.workspace.setup_inputs(name, one.run.shown, one.reads, tree) for name, one in commands]

            forced_in = setup.run if setup.force else ""
            first = await self._offload_saying(lambda say: workdir.first_setup_due(inputs(), forced_in, say))
            if first == len(setup.commands):
                return seen
            try:
                workdir.mark_dirty()  # a folder that was removed may have held files of the stage's
                await machine.offload(partial(workdir.enter, snapshot, branch))
                for count, command in enumerate(setup.commands[first:], first + 1):
                    await self._set_up(command.run, setup)
                    await self._offload_saying(partial(workdir.setup_done, inputs()[:count]))
            finally:
                workdir.mark_dirty()
        return await machine.offload(partial(workdir.enter, snapshot, branch))

    async def go_on_from(self, job_id: str) -> bool:
        return self.workdir.go_on(self.machine.project.job(job_id))

    async def _offload_saying(self, function: Callable[[Say], T]) -> T:
        notices: list[str] = []
        result = await self.machine.offload(partial(function, notices.append))
        for notice in notices:
            self.machine.say(notice, self.stage)
        return result

    async def _set_up(self, script: Script, setup: Setup) -> None:
        machine, env = self.machine, self._environment({**setup.env, "LOOM_RUN": setup.run}, setup.withheld)
        machine.say(f"setting up: {script.shown.strip().splitlines()[0]}", self.stage)
        cwd, folder = await self.working_folder(None), machine.setup_folder(setup.run)
        process = ProcessSpec(
            Path(), (), cwd, env, timeout=SETUP_SECONDS, hold=self.workdir.hold, withheld=setup.withheld
        )
        # An install there would leave the user's own Python importing this worktree.
        whole = {**machine.keeper.env, **env}
        is_users = self.workdir.own_folders and installs_python_packages(script.code) and not is_ci(whole)
        if is_users and guard.virtualenvs(whole) and not await self._why_unguarded():
            process = process._replace(prefix=guard.prefix(guard.folders_for((), [self.root], whole), whole))
        if code := await machine.run_to_end(script_process(process, script, folder)):
            said = machine.output_tail(folder)
            hint = OWN_VIRTUALENV if process.prefix and "Read-only file system" in said else ""
            raise StageError(Reason.SETUP, f"workspace.setup exited with code {code}{said}", hint)

    def _environment(self, own: Mapping[str, str], withheld: frozenset[str]) -> dict[str, str]:
        inherited = self.machine.keeper.env
        if withheld:
            inherited, own = ({name: one[name] for name in one.keys() - withheld} for one in (inherited, own))
        return {**self.workdir.environment(self.machine.checkout, inherited, own), "LOOM_STAGE": self.stage}

    async def _guard(self, request: ExecRequest, env: Mapping[str, str], job_folder: Path) -> Sequence[str]:
        """Returns the words that put a process under the guard, if it is to be and can be."""
        machine, own = self.machine, self.workdir.own_folders
        if not (own and request.guarded) or (request.command.own_sandbox and not guard.can_hold_a_sandbox()):
            return ()
        env = {**machine.keeper.env, **env}
        if not locate(request.command.argv[0], request.cwd, env) and not request.command.is_cli:
            return ()  # nothing will run, and the keeper gives the exit code that says so
        if await self._why_unguarded():
            return ()
        read_only = [machine.checkout, *machine.workspace.guarded_folders(), registry.folder()]
        return guard.prefix(guard.folders_for(read_only, [self.root, *own, job_folder], env), machine.keeper.env)

    async def _why_unguarded(self) -> str:
        """Returns why the guard cannot start, which is tried and said once."""
        machine = self.machine
        async with machine.guard_lock:
            if machine.why_unguarded is None:
                machine.why_unguarded = await guard.why_unavailable(machine.keeper.env)
                if machine.why_unguarded:
                    machine.say(f"stages can write to your checkout, since {machine.why_unguarded}", None)
        return machine.why_unguarded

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
        if not (own := self.workdir.own_folders):
            return Site(ports)
        own.build.mkdir(exist_ok=True)
        checkout = self.machine.checkout
        return Site(ports, checkout if checkout.is_dir() else None, own.git_dir, (own.build,))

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
        if command.git_excludes:
            self.workdir.exclude(command.git_excludes)
        env = self._environment(request.env, request.withheld) | {**command.env, MAILBOX: str(mailbox.folder)}
        self._process = ProcessSpec(
            folder,
            (program, *command.argv[1:]),
            request.cwd,
            env,
            folder / command.stdin if command.stdin else None,
            hold=self._locks,
            withheld=request.withheld,
            prefix=await self._guard(request, env, folder),
        )
        self.workdir.claim(folder)
        if request.services:
            assert self._services
            self._process = await self._services.start(request.services, self._process, time_left)
        self._process = self._process._replace(
            pause_file=mailbox.pause_file,
            merge_stderr=request.merge_stderr,
            direct_stdout=request.direct_stdout,
            stop_with_engine=self.stop_with_engine,
        )

    async def start(self, timeout: float | None) -> None:
        assert self._process
        await self.machine.keeper.start(self._process._replace(timeout=timeout))

    async def abandon(self) -> None:
        if self._process and probe(self._process.folder) is not None and self._services:
            self.workdir.claim(None)
            self.workdir.mark_dirty()
            await self.stop_services()

    async def stop_services(self) -> None:
        if self._services:
            await self._services.stop()
            self._services.free_ports()

    async def run_at_terminal(self, lock: int) -> int:
        """Runs the prepared process on this one's terminal, holding `lock`, and returns its exit code."""
        process = self._process
        assert process
        inherited = {name: value for name, value in self.machine.keeper.env.items() if name not in process.withheld}
        env = {**inherited, **process.env, "PWD": str(process.cwd)}
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGQUIT):  # those are meant for the process
            try:
                argv, fds = [*process.prefix, *process.argv], (lock, *process.hold)
                done = await trio.run_process(argv, stdin=None, check=False, cwd=process.cwd, env=env, pass_fds=fds)
            except OSError as error:
                raise StageError(Reason.MISSING, f"{process.argv[0]} cannot be run: {error.strerror}") from None
        return done.returncode if done.returncode >= 0 else 128 - done.returncode

    async def wait(self, job_id: str) -> End:
        return await self.machine.keeper.wait(self.machine.project.job(job_id))

    async def stop(self, job_id: str) -> End:
        return await self.machine.keeper.stop(self.machine.project.job(job_id))

    async def holds_files_of(self, job_id: str) -> bool:
        return self.workdir.is_claimed_by(self.machine.project.job(job_id))

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        globs, notices = self.machine.workspace.globs, list[str]()
        artifacts = globs(kept.artifacts) if kept.artifacts else None
        writes = None if kept.writes is None else globs(kept.writes)
        capture = partial(self.workdir.capture, before, self.stage, artifacts, writes, notices.append)
        return await self.machine.offload(capture), notices

    async def mark_dirty(self) -> None:
        self.workdir.mark_dirty()

    async def done(self, job_id: str) -> None:
        if await self.holds_files_of(job_id):
            self.workdir.claim(None)
        if self._services:
            self._services.free_ports()

    def release(self) -> None:
        self.workdir.release()
