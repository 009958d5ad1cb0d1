"""The process that holds an engine's connection to Ray, and passes its calls on.

A Ray driver takes over signals, and exits without warning when it loses the cluster. So the engine is not one.
"""

import logging
import os
import pickle
import signal
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.cloudpickle import register_pickle_by_value
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loomfile.cluster import actor

HEARTBEAT_SECONDS = 20
CONCURRENT_CALLS = 8


class Courier:
    def __init__(self) -> None:
        register_pickle_by_value(actor)  # type: ignore[no-untyped-call]
        self._stage: Any = ray.remote(actor.LoomStage)
        self._build = actor.build()
        self._hired: dict[str, tuple[Any, Any]] = {}  # an actor, and its first greeting
        self._dismissed: set[str] = set()
        self._partings: list[Any] = []
        self._roll = threading.Lock()

    def build(self) -> str:
        return self._build

    def hire(self, name: str, resources: dict[str, float], node: str) -> None:
        """Detached, so that it outlives this process. Ray neither restarts it nor repeats a call."""
        # Ray takes no notice of a soft wish by an actor that needs no resources.
        wish = (
            NodeAffinitySchedulingStrategy(node, soft=bool(resources)) if node and node in _live_nodes() else "DEFAULT"
        )
        options = self._stage.options(
            name=name,
            lifetime="detached",
            max_restarts=0,
            max_task_retries=0,
            max_concurrency=CONCURRENT_CALLS,
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy=wish,
        )
        with self._roll:
            if name not in self._dismissed:  # calls may overtake each other
                handle = options.remote(self._build)
                self._hired[name] = (handle, handle.greet.remote())

    def greeting(self, name: str, seconds: float) -> Any:
        """None while it is queued."""
        ready, _ = ray.wait([self._hired[name][1]], timeout=seconds)
        return ray.get(ready[0]) if ready else None

    def has_node_with(self, resources: dict[str, float]) -> bool:
        totals = _live_nodes().values()
        return any(all(total.get(name, 0) >= amount for name, amount in resources.items()) for total in totals)

    def call(self, name: str, request: bytes) -> Any:
        return ray.get(self._hired[name][0].call.remote(request))

    def dismiss(self, name: str) -> None:
        with self._roll:
            self._dismissed.add(name)
            if name in self._hired:
                handle, greeting = self._hired.pop(name)
                if ray.wait([greeting], timeout=0)[0]:
                    self._partings = [*self._partings[-1000:], handle.leave.remote()]
                else:
                    ray.kill(handle)

    def keep_alive(self) -> None:
        with self._roll:
            for handle, greeting in self._hired.values():
                if ray.wait([greeting], timeout=0)[0]:
                    handle.greet.remote()

    def dismiss_all(self) -> None:
        for name in list(self._hired):
            self.dismiss(name)
        if self._partings:  # a call that is still on its way would end with this process
            ray.wait(self._partings, num_returns=len(self._partings), timeout=2)


def _live_nodes() -> dict[str, dict[str, float]]:
    """The resources of each."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 4096
    courier: Courier


class Call(socketserver.StreamRequestHandler):
    server: Server

    def handle(self) -> None:
        reply: tuple[str, Any]
        try:
            method, arguments = pickle.load(self.rfile)
            reply = ("value", getattr(self.server.courier, method)(*arguments))
        except (RayActorError, ActorUnschedulableError) as error:
            never_began = isinstance(error, ActorDiedError) and error.actor_init_failed
            reply = ("error" if never_began else "died", str(error))
        except (RayError, OSError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
            reply = ("error", str(error))
        with suppress(ConnectionError):  # the caller was cancelled
            self.wfile.write(pickle.dumps(reply))


def _knock(address: str) -> None:
    """Ray would go on trying a closed port for minutes."""
    try:
        target = urlsplit(address if "://" in address else f"//{address}")
        if target.scheme.startswith("http"):
            sys.exit("that is the address of its dashboard; loom needs ray://HOST:10001, or HOST:6379 on a node")
        if port := target.port:
            socket.create_connection((target.hostname, port), timeout=10).close()
    except (OSError, ValueError) as error:
        sys.exit(getattr(error, "strerror", None) or str(error))


def main() -> None:
    address, path = os.environ["RAY_ADDRESS"], Path(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _knock(address)
        ray.init(address, namespace="loom", log_to_driver=False, logging_level=logging.ERROR)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # again, after Ray's own
        server = Server(f"{path}.new", Call)
        server.courier = courier = Courier()
        os.rename(f"{path}.new", path)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                courier.keep_alive()
        finally:
            courier.dismiss_all()
            ray.shutdown()  # at exit it would dawdle
    finally:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()
