"""Follows a process on a node. The node's disk records how it went, whatever becomes of the actor that started it."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import trio

from loomfile.executors.base import CaptureGlobs
from loomfile.integrations.ray.cluster import ActorHandle, Cluster
from loomfile.integrations.ray.file_sync import fetch_change
from loomfile.integrations.ray.link import ActorDied, ClusterError
from loomfile.integrations.ray.node import sizes_in
from loomfile.model.errors import LoomError, StageError
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.process.jobs import LOST, End

T = TypeVar("T")

CALL_SECONDS = 120
SLOW_STOP_SECONDS = 8  # past the grace that a process gets
SEARCHES = 60  # a second apart: Ray may take that long to find a node dead


class RemoteLocation(NamedTuple):
    """What finds a job's worktree on a cluster again. It is stored with the job, in this order."""

    address: str
    host: str
    folder: str  # the repository's cache folder on the node
    node: str  # Ray's id, which changes when Ray is restarted there


class RemoteProcess:
    def __init__(
        self, cluster: Cluster, stage: str, job_id: str, where: RemoteLocation, root: Path, actor: ActorHandle | None
    ) -> None:
        self._cluster, self._stage, self._job_id, self._where, self._root = cluster, stage, job_id, where, root
        self._machine = cluster.machine
        self.actor = actor
        self.giving_up = False  # it counts as lost if it cannot be reached
        self._lost = False
        self._stopping = False
        self._searching = trio.Lock()

    async def wait(self) -> End:
        """Mirrors the process's output and mailbox until it ends, and returns how it did."""
        folder = self._machine.project.job(self._job_id)
        end: End | None = None
        while end is None:
            sizes = sizes_in(folder)
            answers = {f"mailbox/{path.name}": path.read_bytes() for path in folder.glob("mailbox/*.answer")}
            output, end = await self._call("poll", self._job_id, sizes, answers) or ({}, LOST)
            for name, content in output.items():
                _write_at(folder / name, sizes.get(name, 0), content)
        return end._replace(cause="lost") if end.cause == "stopped" and not self._stopping else end

    async def stop(self) -> End:
        self._stopping = True
        with trio.move_on_after(SLOW_STOP_SECONDS) as waiting:
            await self._call("on_executor", "stop", self._job_id)
        if waiting.cancelled_caught:
            self._machine.say(f"waiting for the node {self._where.host} to stop it", self._stage)
            await self._call("on_executor", "stop", self._job_id)
        return await self.wait()

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        repo = self._machine.workspace.repo
        if captured := await self._call_with_retries(lambda actor: fetch_change(actor, repo, before, kept)):
            return captured
        raise StageError(Reason.LOST, f"its node, {self._where.host}, was lost before its changes were fetched")

    async def try_call(self, method: str, *arguments: object) -> None:
        """Calls the worker once, and is not cancelled half-way. A failure releases the actor, and loses no work."""
        with suppress(ActorDied, StageError), trio.CancelScope(shield=True):
            if self.actor:
                await self.actor.call_within(CALL_SECONDS, method, *arguments)
                return
        self.release()

    def release(self) -> None:
        if self.actor:
            self.actor.release()
        self.actor = None

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._call_with_retries(lambda actor: actor.call_within(CALL_SECONDS, method, *arguments))

    async def _call_with_retries(self, call: Callable[[ActorHandle], Awaitable[T]]) -> T | None:
        """Makes a call, on a new actor whenever one dies. Returns None if the process went with its node.

        Where that is not known, the run stops rather than guess.
        """
        try:
            for _ in range(SEARCHES):
                actor = None
                try:
                    actor = await self._find()
                    return await call(actor) if actor else None
                except ActorDied as death:
                    cause = str(death)
                if actor is self.actor:  # another task may have found the next one already
                    self.release()
                await trio.sleep(1)
            raise ClusterError(f"every worker on the node {self._where.host} dies", cause)
        except ClusterError as error:
            if not self.giving_up:
                up, down = map(self._machine.project.command, ("up", "down"))
                hint = f"{error.hint}\nIt may still be running: `{up}` takes it over, and `{down}` gives it up."
                raise LoomError(f"{self._stage} is out of reach: {error.message}", hint.strip()) from None
            self._machine.say(f"it may still be running, but is given up: {error.headline}", self._stage)
        self._lost = True
        self.release()
        return None

    async def _find(self) -> ActorHandle | None:
        """Returns an actor that can follow the process, or None. Any actor on its machine can."""
        where, prefix = self._where, self._machine.workspace.repo.prefix
        async with self._searching:
            if not (self.actor or self._lost):
                for node in await self._cluster.nodes_on(where.host, where.node):
                    actor = await self._cluster.start_actor(self._stage, None, node)
                    try:
                        if await actor.open("resume", where.folder, self._stage, self._root, self._job_id, prefix):
                            self.actor = actor
                            break
                    finally:
                        if actor is not self.actor:
                            actor.release()
                self._lost = not self.actor
            return self.actor


def _write_at(path: Path, offset: int, content: bytes) -> None:
    """Writes at an offset rather than appends, since two tasks may fetch the same bytes."""
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(content)
