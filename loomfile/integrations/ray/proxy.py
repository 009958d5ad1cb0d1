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
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.cloudpickle import register_pickle_by_value
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loomfile.integrations.ray import actor

HEARTBEAT_SECONDS = 20
CONCURRENT_CALLS = 8


class RayProxy:
    """The calls that an engine can make on Ray.

    It waits on futures: each call that blocks takes one of the hundred threads of Ray Client's server.
    """

    def __init__(self) -> None:
        register_pickle_by_value(actor)  # type: ignore[no-untyped-call]
        self._stage: Any = ray.remote(actor.LoomStage)
        self._build = actor.build()
        self._actors: dict[str, tuple[Any, Future[Any]]] = {}  # an actor, and its answer to `identify`
        self._released: set[str] = set()
        self._shutdowns: list[Future[Any]] = []
        self._actors_lock = threading.Lock()
        self._totals_lock = threading.Lock()
        self._totals: tuple[float, list[dict[str, float]]] = (0, [])

    def release_orphans(self, owner: str) -> None:
        """Shuts down the actors of an earlier engine whose connection broke. A running process is waited for."""
        for name in ray.util.list_named_actors():
            if name.startswith(f"{owner} "):
                with suppress(ValueError):  # it has just gone
                    self._shutdowns.append(_future(ray.get_actor(name).shut_down.remote()))

    def build(self) -> str:
        return self._build

    def start_actor(self, name: str, resources: dict[str, float], node: str) -> None:
        """Starts an actor, detached so that it outlives this process. Ray neither restarts it nor repeats a call."""
        strategy = NodeAffinitySchedulingStrategy(node, soft=bool(resources)) if node else "DEFAULT"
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
            scheduling_strategy=strategy,
        )
        with self._actors_lock:
            if name not in self._released:  # calls may overtake each other
                handle = options.remote(self._build)
                self._actors[name] = (handle, _future(handle.identify.remote()))

    def identity(self, name: str, seconds: float) -> Any:
        """Returns the actor's answer to `identify`, or None if it is still queued after `seconds`."""
        identity = self._actors[name][1]
        return identity.result() if wait([identity], seconds).done else None

    def hosts(self) -> dict[str, str]:
        """Returns each live node's id and host name."""
        return {node["NodeID"]: node["NodeManagerHostname"] for node in _live_nodes()}

    def has_node_with(self, resources: dict[str, float]) -> bool:
        """Whether some node has these resources in all, free or not."""
        with self._totals_lock:  # every queued stage asks
            if time.monotonic() > self._totals[0] + 1:
                self._totals = (time.monotonic(), [node["Resources"] for node in _live_nodes()])
        return any(all(has.get(name, 0) >= amount for name, amount in resources.items()) for has in self._totals[1])

    def call(self, name: str, request: bytes) -> Any:
        if not (entry := self._actors.get(name)):
            return pickle.dumps(("closing", None))
        return _future(entry[0].call.remote(request)).result()

    def release(self, name: str) -> None:
        """Shuts an actor down, or kills it if it is still queued."""
        with self._actors_lock:
            self._released.add(name)
            if name in self._actors:
                handle, identity = self._actors.pop(name)
                if identity.done():
                    self._shutdowns = [one for one in self._shutdowns if not one.done()]
                    self._shutdowns.append(_future(handle.shut_down.remote()))
                else:
                    ray.kill(handle)

    def keep_alive(self) -> None:
        with self._actors_lock:
            for handle, identity in self._actors.values():
                if identity.done():
                    handle.heartbeat.remote()

    def release_all(self) -> None:
        for name in reversed(
            list(self._actors)
        ):  # the queued first, or they would take the resources that the others free
            self.release(name)
        wait(self._shutdowns, timeout=2)  # a call that is still on its way would end with this process


def _future(reference: Any) -> Future[Any]:
    future: Future[Any] = reference.future()
    future.add_done_callback(lambda _: reference)  # Ray drops a result that nobody refers to
    return future


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 4096
    proxy: RayProxy


class Call(socketserver.StreamRequestHandler):
    server: Server

    def handle(self) -> None:
        reply: tuple[str, Any]
        try:
            method, arguments = pickle.load(self.rfile)
            reply = ("value", getattr(self.server.proxy, method)(*arguments))
        except (RayActorError, ActorUnschedulableError) as error:
            never_began = isinstance(error, ActorDiedError) and error.actor_init_failed
            reply = ("error" if never_began else "died", str(error))
        except ConnectionError as error:
            reply = ("cut off", str(error))
        except Exception as error:
            reply = ("error", str(error))
        with suppress(ConnectionError):  # the caller was cancelled
            self.wfile.write(pickle.dumps(reply))


def _check_reachable(address: str) -> None:
    """Exits if nothing listens at the address, since Ray would go on trying a closed port for minutes."""
    try:
        target = urlsplit(address if "://" in address else f"//{address}")
        if target.scheme.startswith("http"):
            sys.exit("that is the address of its dashboard; loom needs ray://HOST:10001, or HOST:6379 on a node")
        if port := target.port:
            socket.create_connection((target.hostname, port), timeout=10).close()
    except (OSError, ValueError) as error:
        sys.exit(getattr(error, "strerror", None) or str(error))


def main() -> None:
    address, path, owner = os.environ["RAY_ADDRESS"], Path(sys.argv[1]), sys.argv[2]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _check_reachable(address)
        ray.init(address, namespace="loom", log_to_driver=False, logging_level=logging.ERROR)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # again, after Ray's own
        server = Server(f"{path}.new", Call)
        server.proxy = proxy = RayProxy()
        proxy.release_orphans(owner)
        os.rename(f"{path}.new", path)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                proxy.keep_alive()
        finally:
            proxy.release_all()
            ray.shutdown()  # at exit it would be slow
    finally:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()
