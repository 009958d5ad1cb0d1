"""One cluster, as an engine sees it: it starts an actor for each stage, and Ray decides where and when."""

import os
import pickle
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import trio

from loomfile.executors.base import LOCAL_CLUSTER
from loomfile.executors.machine import Machine
from loomfile.integrations.ray.link import ActorDied, ClusterError, Link
from loomfile.integrations.ray.node import NodeInfo
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.spec.runs_on import Demands
from loomfile.state.masks import learn_fingerprints
from loomfile.workspace import mirror
from loomfile.workspace.worktrees import Worktrees

QUIET_SECONDS = 10  # of queueing, before that is said
SCHEDULING_SECONDS = 120  # for an actor that needs no resources


class ActorHandle:
    """The engine's handle on an actor on a node."""

    node = host = ""
    released = False
    info: NodeInfo

    def __init__(self, cluster: "Cluster", stage: str) -> None:
        self._cluster, self._stage = cluster, stage
        self.name = f"{cluster.link.owner} {stage[:100]} {os.urandom(6).hex()}"

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the actor's `Worker`, and shows its notices meanwhile. Raises ActorDied if it is gone."""
        request: tuple[str | None, Sequence[object]] = (method, arguments)
        while True:
            kind, value = pickle.loads(await self._cluster.link.call("call", self.name, pickle.dumps(request)))
            if kind == "value":
                return value
            if kind == "closing":
                raise ActorDied
            if kind == "error" and value[0] is Reason.CLUSTER:
                raise ClusterError(f"on the node {self.host}: {value[1]}", value[2])
            if kind == "error":
                raise StageError(*value)
            self._cluster.machine.say(value, self._stage)
            request = (None, ())

    async def call_within(self, seconds: float, method: str, *arguments: object) -> Any:
        with trio.move_on_after(seconds):
            return await self.call(method, *arguments)
        raise ClusterError(f"the node {self.host} has not answered for {seconds} s")

    async def open(self, method: str, *arguments: object) -> bool:
        """Calls the worker's `open` or `resume`, and keeps the `NodeInfo`. Returns whether there was one."""
        if info := await self.call(method, *arguments):
            self.info = info
            learn_fingerprints(self._cluster.machine.project, info.secrets)
        return bool(info)

    def release(self) -> None:
        """Tells the actor to shut down, without waiting."""
        if not self.released:
            self.released = True
            self._cluster.link.notify("release", self.name)


class Cluster:
    def __init__(self, address: str, machine: Machine) -> None:
        assert isinstance(machine.workspace, Worktrees)
        self.link, self.machine, self.workspace = Link(address, machine), machine, machine.workspace
        self.send_locks: dict[str, trio.Lock] = defaultdict(trio.Lock)  # by node, so that nothing crosses twice
        self._lacking_since: dict[str, float] = {}  # by demands
        self._said: set[str] = set()

    @cached_property
    def repo_config(self) -> mirror.RepoConfig:
        return mirror.read_config(self.workspace.repo)

    @cached_property
    def limitations(self) -> list[str]:
        return mirror.limitations(self.workspace.repo, self.workspace.base_tree, self.repo_config)

    async def nodes_on(self, host: str, node: str) -> list[str]:
        """Returns that node if it is alive, or else those that may have its disk."""
        hosts: dict[str, str] = await self.link.call("hosts")
        if node in hosts:
            return [node]
        return [other for other in hosts if hosts[other] == host or self.link.address == LOCAL_CLUSTER]

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.machine.say(message, None)

    async def start_actor(self, stage: str, demands: Demands | None, node: str) -> ActorHandle:
        """Starts an actor, and returns once Ray has scheduled it. Raises ClusterError if its node's loom differs.

        With no demands it only follows a process that has its resources already, and has to be on `node`.
        """
        actor, link = ActorHandle(self, stage), self.link
        try:
            await link.call("start_actor", actor.name, demands.by_rays_names if demands else {}, node)
            actor.node, actor.host, build = await self._await_identity(actor, demands)
            if build != (ours := await link.call("build")):
                found = f"has loom {build}, and this is loom {ours}" if build else "has no loom"
                hint = "Install this same loom in the Python that runs Ray there."
                raise ClusterError(f"the node {actor.host} {found}", hint)
        except BaseException:
            actor.release()
            raise
        return actor

    async def _await_identity(self, actor: ActorHandle, demands: Demands | None) -> Any:
        began = trio.current_time()
        while not (identity := await self.link.call("identity", actor.name, 1)):
            waited = trio.current_time() - began
            if demands is None and waited > SCHEDULING_SECONDS:
                raise ClusterError(f"{self.link.name} started no worker in {SCHEDULING_SECONDS} s")
            if demands and await self._is_satisfiable(demands) and waited > QUIET_SECONDS:
                self.say_once(f"stages are queued until {self.link.name} has room for {demands}")
        return identity

    async def _is_satisfiable(self, demands: Demands) -> bool:
        """Whether some node is large enough. Raises ClusterError once none has been for `demands.wait`.

        The wait is shared, or each item of a fan-out would sit it out in turn.
        """
        if await self.link.call("has_node_with", demands.by_rays_names):
            self._lacking_since.pop(str(demands), None)
            return True
        lack = f"no node of {self.link.name} has {demands}"
        if trio.current_time() - self._lacking_since.setdefault(str(demands), trio.current_time()) >= demands.wait:
            hint = "Ask for less in `runs_on`. If the cluster grows on demand, give it time: `{ray: {wait: 10m}}`."
            raise ClusterError(lack, hint)
        self.say_once(f"{lack}; waiting {demands.wait:g} s for one to join")
        return False
