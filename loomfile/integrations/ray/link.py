"""The engine's connection to a cluster: it starts the proxy, and if need be the cluster, and makes the calls."""

import pickle
import secrets
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import trio

from loomfile.executors.base import LOCAL_CLUSTER, missing_ray_error
from loomfile.executors.machine import Machine
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.process.jobs import ProcessSpec, probe
from loomfile.process.python import isolated_arguments
from loomfile.state.log import write_whole

CONNECT_SECONDS = 60
CLIENT_TRIES = 3


class ClusterError(StageError):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(Reason.CLUSTER, message, hint)


class ActorDied(Exception):
    """Raised when Ray has lost an actor."""


class Link:
    def __init__(self, address: str, machine: Machine) -> None:
        self.address, self._machine = address, machine
        self.name = "the local Ray cluster" if address == LOCAL_CLUSTER else f"the Ray cluster at {address}"
        self._cluster_folder = machine.project.folder / "ray"
        self._folder = machine.project.folder / "ray-connections" / digest(address)[:12]
        self._socket: Path | None = None
        self._failure: ClusterError | None = None
        self._connecting = trio.Lock()

    @cached_property
    def owner(self) -> str:
        """Returns the prefix of the names of this project's actors.

        A random salt keeps apart two machines that are set up alike.
        """
        salt = self._folder.parent / "owner"
        if not salt.exists():
            salt.parent.mkdir(exist_ok=True)
            write_whole(salt, secrets.token_hex(8).encode())
        return digest(salt.read_text(), str(salt), socket.gethostname())[:12]

    async def connect(self) -> None:
        """Connects, unless that is done. One attempt, and its failure, serves every stage."""
        async with self._connecting:
            if self._failure:
                raise ClusterError(self._failure.message, self._failure.hint)
            try:
                self._socket = self._socket or await self._connect()
            except ClusterError as error:
                self._failure = error
                raise

    async def _connect(self) -> Path:
        """Starts the proxy, and returns the path of its socket."""
        if lack := missing_ray_error():
            raise ClusterError(lack.message, lack.hint)
        env = await self._start_local_cluster() if self.address == LOCAL_CLUSTER else {"RAY_ADDRESS": self.address}
        await self._machine.keeper.stop(self._folder)  # a dead engine's proxy may still be shutting down
        tries = 0
        while True:
            path = Path(tempfile.mkdtemp(prefix="loom-"), "ray")  # private to the user, since pickles pass through it
            await self._start(self._folder, "proxy", [path, self.owner], env, stop_with_engine=True)
            try:
                await self._await_file(path, self._folder, f"cannot reach {self.name}")
                return path
            except ClusterError:
                # Ray Client's server forks for each client, and now and then that fails.
                end, said = await self._machine.keeper.stop(self._folder), (self._folder / "stdout").read_bytes()
                flaked = self.address.startswith("ray://") and (end.cause == "stopped" or b"proxier.py" in said)
                tries += 1
                if tries == CLIENT_TRIES or not flaked:
                    raise
                self._machine.say(f"{self.name} failed to start a server for this client; trying again", None)

    async def _start_local_cluster(self) -> dict[str, str]:
        """Starts a cluster on this machine, unless one is running. Returns the variables that reach it.

        It listens on loopback alone, and only to whoever can read the token.
        """
        token, address = self._cluster_folder / "token", self._cluster_folder / "address"
        env = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        if probe(self._cluster_folder) is not None or not address.exists():
            self._machine.say("RAY_ADDRESS is not set, so loom starts a Ray cluster on this machine for the run", None)
            await self._machine.keeper.stop(self._cluster_folder)
            self._cluster_folder.mkdir(mode=0o700, exist_ok=True)
            address.unlink(missing_ok=True)
            token.write_text(secrets.token_hex(32))
            own = {**env, "RAY_AUTH_TOKEN": token.read_text(), "RAY_ADDRESS": ""}
            await self._start(
                self._cluster_folder,
                "local_cluster",
                [self._machine.project.folder, address],
                own,
                stop_with_engine=False,
            )
            await self._await_file(address, self._cluster_folder, f"cannot start {self.name}")
        return {**env, "RAY_AUTH_TOKEN": token.read_text(), "RAY_ADDRESS": address.read_text()}

    async def _start(
        self, folder: Path, module: str, words: list[object], env: dict[str, str], *, stop_with_engine: bool
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        boot = f"from loomfile.integrations.ray.{module} import main; main()"
        argv = [sys.executable, *isolated_arguments(boot), *map(str, words)]
        env = {**env, "RAY_USAGE_STATS_ENABLED": "0"}
        # Ray puts its driver's folder on every worker's sys.path.
        await self._machine.keeper.start(
            ProcessSpec(folder, argv, folder, env, merge_stderr=True, stop_with_engine=stop_with_engine)
        )

    async def _await_file(self, path: Path, job: Path, failure: str) -> None:
        """Waits until the process in `job` has made `path`. Raises ClusterError if it ends or takes too long."""
        with trio.move_on_after(CONNECT_SECONDS) as waiting:
            while not path.exists() and probe(job) is None:
                await trio.sleep(0.02)
        if not path.exists():
            why = f"no answer in {CONNECT_SECONDS} s" if waiting.cancelled_caught else self._error_text(job)
            await self._machine.keeper.stop(job)
            hint = f"Ray's own words are in {job / 'stdout'}."
            if self.address != LOCAL_CLUSTER:
                hint = f"Check RAY_ADDRESS, and that Ray and Python are as on the cluster. {hint}"
            raise ClusterError(f"{failure}: {why}", hint)

    def _error_text(self, job: Path) -> str:
        """Returns a process's output from the last line of a traceback on, or else its last line."""
        said = self._machine.output_tail(job).strip().splitlines() or ["it ended without a word"]
        errors = [number for number, line in enumerate(said) if line.partition(":")[0].endswith("Error")]
        return "\n".join(said[errors[-1] if errors else -1 :])

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of `RayProxy`, and returns its value."""
        await self.connect()
        try:
            async with await trio.open_unix_socket(str(self._socket)) as stream:
                await stream.send_all(pickle.dumps((method, arguments)))
                kind, value = pickle.loads(b"".join([chunk async for chunk in stream]))
        except (OSError, trio.BrokenResourceError, EOFError, pickle.UnpicklingError):
            kind, value = "cut off", ""
        if kind == "cut off":
            hint = value or f"Ray's own words are in {self._folder / 'stdout'}."
            raise ClusterError(f"the connection to {self.name} was lost", hint)
        if kind == "died":
            raise ActorDied(value)
        if kind == "error":
            raise ClusterError(f"{self.name} refused: {value}")
        return value

    def notify(self, method: str, *arguments: object) -> None:
        """Calls a method of `RayProxy` without waiting, so it serves where a task is being cancelled."""
        if not self._socket:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX) as stream:
            stream.connect(str(self._socket))
            stream.sendall(pickle.dumps((method, arguments)))

    async def close(self, *, in_use: bool) -> None:
        """Stops the proxy, and the local cluster too unless it is `in_use`."""
        await self._machine.keeper.stop(self._folder)
        if self._socket:  # a proxy that Ray ended could not clear up
            shutil.rmtree(self._socket.parent, ignore_errors=True)
        if self.address == LOCAL_CLUSTER and not in_use:
            await self._machine.keeper.stop(self._cluster_folder)
