"""The processes that run beside a stage's own, each on a free port."""

import math
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

import trio

from loomfile.executors.machine import Machine, script_process
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.process.jobs import ProcessSpec, probe
from loomfile.templates.shell import Service

READY_SECONDS = 120  # for a stage with no timeout


class Services:
    """The services of one process. The keeper stops them when it ends, even if the engine has died."""

    def __init__(self, machine: Machine, stage: str, names: Iterable[str]) -> None:
        self._machine, self._stage = machine, stage
        self.ports = {name: self._free_port() for name in names}
        self.started: list[Path] = []

    async def start(self, services: Mapping[str, Service], process: ProcessSpec, time_left: float) -> ProcessSpec:
        """Starts each service and waits until it is ready.

        Returns `process` with their ports in its environment, and with them as its companions.
        """
        ports = self.ports
        env = {**process.env, **{f"{name.upper().replace('-', '_')}_PORT": str(port) for name, port in ports.items()}}
        for name, service in services.items():
            own = process._replace(env={**env, "PORT": str(ports[name])})
            server = script_process(own, service.run, process.folder / f"service-{name}")
            await self._machine.keeper.start(server)
            self.started.append(server.folder)
            seconds = time_left if time_left < math.inf else READY_SECONDS
            await self._await_ready(name, service, server, ports[name], seconds)
            self._machine.say(f"service {name} is ready on port {ports[name]}", self._stage)
        return process._replace(env=env, companions=self.started)

    async def stop(self) -> None:
        with trio.CancelScope(shield=True):
            for folder in self.started:
                await self._machine.keeper.stop(folder)

    def free_ports(self) -> None:
        self._machine.ports.difference_update(self.ports.values())
        self.ports = {}

    async def _await_ready(self, name: str, service: Service, server: ProcessSpec, port: int, seconds: float) -> None:
        machine = self._machine
        check = service.ready and script_process(server, service.ready, server.folder / "ready")
        delay = 0.02
        with trio.move_on_after(max(seconds, 0)):
            while True:
                if check:
                    ready = await machine.run_to_end(check) == 0
                else:
                    ready = await _accepts(port)
                if end := probe(server.folder):
                    message = f"service {name} exited with code {end.code} before the stage began"
                    hint = "" if end.code else "A service has to stay in the foreground."
                    raise StageError(Reason.SERVICE, message + machine.output_tail(server.folder), hint)
                if ready:
                    return
                delay = min(delay * 1.5, 0.5)
                await trio.sleep(delay)
        message = f"service {name} was not ready in {seconds:.3g} s"
        raise StageError(Reason.SERVICE, message + machine.output_tail(server.folder))

    def _free_port(self) -> int:
        while True:
            with socket.socket() as probe_socket:
                probe_socket.bind(("127.0.0.1", 0))
                port: int = probe_socket.getsockname()[1]
            if port not in self._machine.ports:  # another stage's service may not have bound it yet
                self._machine.ports.add(port)
                return port


async def _accepts(port: int) -> bool:
    try:
        await (await trio.open_tcp_stream("localhost", port)).aclose()
    except OSError:
        return False
    return True
