"""The engine's side of an executor on a node of a cluster."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from loomfile.executors.base import CaptureGlobs, ExecRequest, ExecutorLost, Setup, Site
from loomfile.integrations.ray.cluster import ActorHandle, Cluster
from loomfile.integrations.ray.file_sync import FileSync
from loomfile.integrations.ray.link import ActorDied
from loomfile.integrations.ray.remote_process import RemoteLocation, RemoteProcess
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.process.jobs import End
from loomfile.spec.runs_on import Demands

T = TypeVar("T")


class RayExecutor:
    """Implements `Executor` by calls to a node's `Worker`.

    Until its process starts, nothing is lost with the node. From then on a `RemoteProcess` follows it.
    """

    root: Path
    location: tuple[str, ...]
    short_job_seconds = 0.0  # a wait that is cut short would cost another call to the node
    _actor: ActorHandle | None = None  # it holds the stage's resources
    _process: RemoteProcess | None = None
    _sync: FileSync

    def __init__(self, cluster: Cluster, stage: str) -> None:
        self._cluster, self._stage, self.host = cluster, str(stage), ""

    @classmethod
    async def acquire(
        cls, cluster: Cluster, stage: str, demands: Demands, snapshot: Snapshot, prefer: JobRecord | None
    ) -> "RayExecutor":
        """Returns an executor with an actor and a worktree of its own, where `prefer` ran if that is possible."""
        executor, repo = cls(cluster, stage), cluster.workspace.repo
        earlier = RemoteLocation(*prefer.placement.remote) if prefer and prefer.placement.remote else None
        try:
            with executor._detecting_loss():
                nodes = await cluster.nodes_on(earlier.host, earlier.node) if earlier else []
                executor._actor = actor = await cluster.start_actor(stage, demands, nodes[0] if nodes else "")
                executor.host, executor._sync = actor.host, FileSync(cluster, actor)
                await actor.open("open", cluster.repo_config, repo.prefix)
                executor.location = tuple(
                    RemoteLocation(cluster.link.address, actor.host, actor.info.folder, actor.node)
                )
                provisions = await executor._sync.send_copies(cluster.workspace.provisions)
                executor.root = await actor.call(
                    "take", executor._stage, provisions, snapshot, prefer.placement.workdir if prefer else ""
                )
        except BaseException:
            executor.release()
            raise
        for note in cluster.limitations:
            cluster.say_once(note)
        return executor

    @classmethod
    def reattach(cls, cluster: Cluster, intent: JobRecord, *, giving_up: bool) -> "RayExecutor":
        """Returns the executor of a process that an earlier engine started.

        With `giving_up`, the process counts as lost if it cannot be reached.
        """
        executor, where = cls(cluster, intent.stage), RemoteLocation(*intent.placement.remote)
        executor.root, executor.location, executor.host = Path(intent.placement.workdir), tuple(where), where.host
        executor._process = RemoteProcess(cluster, intent.stage, intent.id, where, executor.root, None)
        executor._process.giving_up = giving_up
        return executor

    @property
    def gone(self) -> bool:
        return self._actor is None or self._actor.released

    def ran(self, job: JobRecord) -> bool:
        return (
            job.placement.workdir == str(self.root)
            and bool(job.placement.remote)
            and RemoteLocation(*job.placement.remote)._replace(node=self.location[-1]) == self.location
        )

    def release(self) -> None:
        if self._actor:
            self._actor.release()
        if self._process:
            self._process.release()

    @contextmanager
    def _detecting_loss(self) -> Iterator[None]:
        """Turns the actor's death into ExecutorLost, which is right only before the process has started."""
        try:
            yield
        except ActorDied:
            on_host = f" on {self.host}" if self.host else ""
            raise ExecutorLost(f"its worker{on_host} was lost") from None

    async def _call(self, method: str, *arguments: object) -> Any:
        assert self._actor
        with self._detecting_loss():
            await self._sync.send_referenced()
            return await self._actor.call(method, *arguments)

    @property
    def homes(self) -> Mapping[str, str]:
        assert self._actor
        return self._actor.info.homes

    def relocate(self, value: T) -> T:
        return cast(T, self._sync.relocate(value))

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        return bool(await self._call("on_executor", "has", executable, env))

    async def query(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        return cast(tuple[int, str] | None, await self._call("on_executor", "query", argv, env))

    async def materialize(self, snapshot: Snapshot, branch: str, setup: Setup | None) -> Snapshot:
        with self._detecting_loss():
            await self._sync.send_files(snapshot, self._cluster.workspace.base_tree)
        await self._call("on_executor", "materialize", snapshot, branch, setup)
        return snapshot

    async def go_on_from(self, job_id: str) -> bool:
        return False  # a node removes a job's folder once the job is recorded

    async def working_folder(self, cwd: str | None) -> Path:
        return Path(await self._call("on_executor", "working_folder", cwd))

    async def site(self, services: Collection[str]) -> Site:
        return cast(Site, await self._call("on_executor", "site", list(map(str, services))))

    async def prepare(self, request: ExecRequest, time_left: float) -> None:
        for name, content in request.command.files.items():
            (self._cluster.machine.project.job(request.job_id) / name).write_bytes(content)
        await self._call("prepare", request, time_left)
        self._process = RemoteProcess(
            self._cluster, self._stage, request.job_id, RemoteLocation(*self.location), self.root, self._actor
        )

    async def abandon(self) -> None:
        self.release()  # its services end with the actor

    @property
    def _started_process(self) -> RemoteProcess:
        assert self._process
        return self._process

    async def start(self, timeout: float | None) -> None:
        await self._started_process.try_call("start", timeout)

    async def wait(self, job_id: str) -> End:
        return await self._started_process.wait()

    async def stop(self, job_id: str) -> End:
        return await self._started_process.stop()

    async def holds_files_of(self, job_id: str) -> bool:
        return True  # a node that has lost them reports the process as lost

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        return await self._started_process.capture(before, kept)

    async def mark_dirty(self) -> None:
        await self._started_process.try_call("on_executor", "mark_dirty")

    async def done(self, job_id: str) -> None:
        await self._started_process.try_call("done", job_id)
