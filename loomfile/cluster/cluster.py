"""One cluster, as an engine sees it: it hires a worker for each stage, and Ray decides where and when."""

import os
import pickle
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import trio

from loomfile.cluster.link import ClusterError, Link
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.sites.base import OWN_CLUSTER
from loomfile.sites.machine import Machine
from loomfile.spec.runs_on import Demands
from loomfile.state.masks import learn_fingerprints
from loomfile.workspace import mirror
from loomfile.workspace.worktrees import Worktrees

if TYPE_CHECKING:
    from loomfile.cluster.worker import Opened

QUIET_SECONDS = 10  # of queueing, before that is said
PLACING_SECONDS = 120  # for a worker that needs no room


class Hired:
    """An actor on a node."""

    node = host = ""
    opened: "Opened"

    def __init__(self, cluster: "Cluster", stage: str) -> None:
        self._cluster, self._stage = cluster, stage
        self.name = f"{stage[:100]} {os.urandom(6).hex()}"

    async def call(self, method: str, *arguments: object) -> Any:
        request: tuple[str | None, Sequence[object]] = (method, arguments)
        while True:
            kind, value = pickle.loads(await self._cluster.link.call("call", self.name, pickle.dumps(request)))
            if kind == "value":
                return value
            if kind == "error" and value[0] is Reason.CLUSTER:
                raise ClusterError(f"on the node {self.host}: {value[1]}", value[2])
            if kind == "error":
                raise StageError(*value)
            self._cluster.machine.say(value, self._stage)
            request = (None, ())

    def dismiss(self) -> None:
        self._cluster.link.tell("dismiss", self.name)


class Unfit(ClusterError):
    """A node on which loom cannot run."""

    node = ""


class Cluster:
    def __init__(self, address: str, machine: Machine) -> None:
        self.link, self.machine = Link(address, machine), machine
        self.sending: dict[str, trio.Lock] = defaultdict(trio.Lock)  # by node, so that nothing crosses twice
        self._lacking_since: dict[str, float] = {}  # by demands
        self._said: set[str] = set()

    @cached_property
    def _likeness(self) -> mirror.Likeness:
        return mirror.describe(self.machine.workspace.repo)

    @cached_property
    def left_out(self) -> list[str]:
        assert isinstance(self.machine.workspace, Worktrees)
        return mirror.left_out(self.machine.workspace.repo, self.machine.workspace.base_tree)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.machine.say(message, None)

    async def hire(self, stage: str, demands: Demands | None, node: str) -> Hired:
        """On `node` if that is alive. With no demands it only looks after a process that has its room already."""
        hired, link = Hired(self, stage), self.link
        try:
            resources = demands.by_rays_names if demands else {}
            await link.call("hire", hired.name, resources, "" if link.address == OWN_CLUSTER else node)
            hired.node, hired.host, build = await self._greeting(hired, demands)
            if build != (ours := await link.call("build")):
                found = f"has loom {build}, and this is loom {ours}" if build else "has no loom"
                unfit = Unfit(
                    f"the node {hired.host} {found}", "Install this same loom in the Python that runs Ray there."
                )
                unfit.node = hired.node
                raise unfit
            hired.opened = await hired.call("open", self._likeness, self.machine.workspace.repo.prefix)
            learn_fingerprints(self.machine.line, hired.opened.secrets)
        except BaseException:
            hired.dismiss()
            raise
        return hired

    async def _greeting(self, hired: Hired, demands: Demands | None) -> Any:
        began = trio.current_time()
        while not (greeting := await self.link.call("greeting", hired.name, 1)):
            waited = trio.current_time() - began
            if demands is None and waited > PLACING_SECONDS:
                raise ClusterError(f"{self.link.name} started no worker in {PLACING_SECONDS} s")
            if demands and await self._could_have(demands) and waited > QUIET_SECONDS:
                self.say_once(f"stages are queued until {self.link.name} has room for {demands}")
        return greeting

    async def _could_have(self, demands: Demands) -> bool:
        """The wait is shared, or each item of a fan-out would sit it out in turn."""
        if await self.link.call("has_node_with", demands.by_rays_names):
            self._lacking_since.pop(str(demands), None)
            return True
        lack = f"no node of {self.link.name} has {demands}"
        if trio.current_time() - self._lacking_since.setdefault(str(demands), trio.current_time()) >= demands.wait:
            hint = "Ask for less in `runs_on`. If the cluster grows on demand, give it time: `{ray: {wait: 10m}}`."
            raise ClusterError(lack, hint)
        self.say_once(f"{lack}; waiting {demands.wait:g} s for one to join")
        return False
