"""What a stage's process needs around it: its files, `workspace.setup`, its environment and its services."""

import math
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

from loomfile.engine.run import Run
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.files import Files
from loomfile.model.status import Reason
from loomfile.process.jobs import Job, probe
from loomfile.spec.settings import Service
from loomfile.spec.shell import Script
from loomfile.workspace.base import Place

SETUP_SECONDS = 3600
READY_SECONDS = 120  # for a stage with no timeout


def bash(script: Path) -> tuple[str, ...]:
    return "bash", "-e", "-o", "pipefail", str(script)


def environment(run: Run, stage: str, place: Place, own: Mapping[str, str]) -> dict[str, str]:
    search_path = own.get("PYTHONPATH", run.env.get("PYTHONPATH", ""))
    return {**own, **place.environment(search_path), "LOOM_RUN": run.id, "LOOM_STAGE": stage}


def lacking(run: Run) -> str:
    if not (folders := run.workspace.lacking()):
        return ""
    return (
        f"Its worktree lacks these ignored folders of the checkout: {', '.join(folders[:6])}. "
        "If it needs them, make them with `workspace.setup` or bring them with `workspace.copy`."
    )


async def arrange(run: Run, stage: str, place: Place, files: Files) -> Files:
    """Returns what the stage will find there."""
    seen = await run.jobs.offload(partial(place.enter, files))
    if not run.provisions.setup:
        return seen
    async with run.locks[f"setup in {place.root}"]:
        scripts = run.provisions.setup
        wanted = digest(run.provisions.setup_digest, run.workspace.dependency_digest(seen.tree))
        if not place.needs_setup(wanted):
            return seen
        try:
            for script in scripts:
                await _set_up(run, stage, place, script)
            await run.jobs.offload(partial(place.setup_done, wanted))
        finally:
            place.disturb()
    return await run.jobs.offload(partial(place.enter, files))


async def _set_up(run: Run, stage: str, place: Place, script: Script) -> None:
    run.journal.notice(f"setting up: {script.shown.strip().splitlines()[0]}", stage)
    cwd = place.root / run.workspace.repo.prefix
    cwd.mkdir(parents=True, exist_ok=True)
    job = Job(Path(), (), cwd, environment(run, stage, place, run.file_env), timeout=SETUP_SECONDS, hold=place.hold)
    folder = run.line.job(run.jobs.new_id())
    if code := await _finish(run, _scripted(job, script, folder)):
        raise StageError(Reason.SETUP, f"workspace.setup exited with code {code}{_end_of(run, folder)}", lacking(run))


def _scripted(job: Job, script: Script, folder: Path) -> Job:
    """These die with the engine: nothing is lost by running them again."""
    folder.mkdir(exist_ok=True)
    for name, content in script.files(folder, "script.sh").items():
        (folder / name).write_bytes(content)
    return job._replace(folder=folder, argv=bash(folder / "script.sh"), stdin=None, merge_stderr=True, tied=True)


async def _finish(run: Run, job: Job) -> int:
    await run.jobs.keeper.start(job)
    try:
        end = await run.jobs.keeper.wait(job.folder)
    finally:
        with trio.CancelScope(shield=True):
            await run.jobs.keeper.stop(job.folder)
    return end.code if end.cause == "exit" else end.code or 1


def _end_of(run: Run, folder: Path) -> str:
    blobs = run.line.blobs
    return f"\n{blobs.tail(blobs.take(folder / 'stdout'), 15)}".rstrip()


@asynccontextmanager
async def serving(
    run: Run, stage: str, services: Mapping[str, Service], job: Job, place: Place, time_left: float
) -> AsyncIterator[Job]:
    """Yields the job with their ports. The keeper stops them when it ends, engine or no engine."""
    if not services:
        yield job
        return
    ports = {name: _free_port(run) for name in services}
    env = {**job.env, **{f"{name.upper().replace('-', '_')}_PORT": str(port) for name, port in ports.items()}}
    started: list[Path] = []
    try:
        for name, service in services.items():
            own = job._replace(env={**env, "PORT": str(ports[name])})
            server = _scripted(own, service.run, job.folder / f"service-{name}")
            await run.jobs.keeper.start(server)
            started.append(server.folder)
            await _await_ready(
                run, name, service, server, ports[name], time_left if time_left < math.inf else READY_SECONDS
            )
            run.journal.notice(f"service {name} is ready on port {ports[name]}", stage)
        yield job._replace(env=env, companions=started)
    except BaseException:
        if started:
            place.disturb()
        if started and not run.jobs.leaving and probe(job.folder) is not None:
            with trio.CancelScope(shield=True):
                for folder in started:
                    await run.jobs.keeper.stop(folder)
        raise
    finally:
        run.ports.difference_update(ports.values())


async def _await_ready(run: Run, name: str, service: Service, server: Job, port: int, seconds: float) -> None:
    check = service.ready and _scripted(server, service.ready, server.folder / "ready")
    delay = 0.02
    with trio.move_on_after(max(seconds, 0)):
        while True:
            ready = not await _finish(run, check) if check else await _accepts(port)
            if end := probe(server.folder):
                message = f"service {name} exited with code {end.code} before the stage began"
                hint = "A service has to stay in the foreground." if not end.code else lacking(run)
                raise StageError(Reason.SERVICE, message + _end_of(run, server.folder), hint)
            if ready:
                return
            await trio.sleep(delay := min(delay * 1.5, 0.5))
    raise StageError(Reason.SERVICE, f"service {name} was not ready in {seconds:.3g} s{_end_of(run, server.folder)}")


async def _accepts(port: int) -> bool:
    try:
        await (await trio.open_tcp_stream("localhost", port)).aclose()
    except OSError:
        return False
    return True


def _free_port(run: Run) -> int:
    while True:
        with socket.socket() as probe_socket:
            probe_socket.bind(("127.0.0.1", 0))
            port: int = probe_socket.getsockname()[1]
        if port not in run.ports:  # another stage's service may not have bound it yet
            run.ports.add(port)
            return port
