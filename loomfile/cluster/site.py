"""A stage's site on a node of a cluster, as the engine sees it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from loomfile.cluster.cargo import Cargo
from loomfile.cluster.cluster import Cluster, Hired
from loomfile.cluster.link import Died
from loomfile.cluster.trail import Trail, Where
from loomfile.model.files import Change, Files
from loomfile.model.work import Work
from loomfile.process.jobs import End
from loomfile.sites.base import Kept, Order, Setup, SiteLost
from loomfile.spec.runs_on import Demands

T = TypeVar("T")


class RemoteSite:
    """Until its process starts, nothing is lost with the node. From then on a `Trail` follows it."""

    root: Path
    where: tuple[str, ...]
    _hired: Hired | None = None  # the worker that holds the stage's room
    _trail: Trail | None = None
    _cargo: Cargo

    def __init__(self, cluster: Cluster, stage: str) -> None:
        self._cluster, self._stage, self.host = cluster, str(stage), ""

    @classmethod
    async def take(
        cls, cluster: Cluster, stage: str, demands: Demands, files: Files, prefer: Work | None
    ) -> "RemoteSite":
        site, repo = cls(cluster, stage), cluster.workspace.repo
        earlier = Where(*prefer.site) if prefer and prefer.site else None
        try:
            with site._before_its_start():
                nodes = await cluster.nodes_on(earlier.host, earlier.node) if earlier else []
                site._hired = hired = await cluster.hire(stage, demands, nodes[0] if nodes else "")
                site.host, site._cargo = hired.host, Cargo(cluster, hired)
                await hired.open("open", cluster.likeness, repo.prefix)
                site.where = tuple(Where(cluster.link.address, hired.host, hired.opened.folder, hired.node))
                provisions = await site._cargo.send_copies(cluster.workspace.provisions)
                site.root = await hired.call("take", site._stage, provisions, files, prefer.place if prefer else "")
        except BaseException:
            site.release()
            raise
        for note in cluster.left_out:
            cluster.say_once(note)
        return site

    @classmethod
    def resume(cls, cluster: Cluster, intent: Work, *, giving_up: bool) -> "RemoteSite":
        """That of a process which an earlier engine started. `giving_up` counts it lost if it cannot be reached."""
        site, where = cls(cluster, intent.stage), Where(*intent.site)
        site.root, site.where, site.host = Path(intent.place), tuple(where), where.host
        site._trail = Trail(cluster, intent.stage, intent.id, where, site.root, None)
        site._trail.giving_up = giving_up
        return site

    @property
    def gone(self) -> bool:
        return self._hired is None or self._hired.dismissed

    def was_site_of(self, work: Work) -> bool:
        return (
            work.place == str(self.root)
            and bool(work.site)
            and Where(*work.site)._replace(node=self.where[-1]) == self.where
        )

    def release(self) -> None:
        if self._hired:
            self._hired.dismiss()
        if self._trail:
            self._trail.dismiss()

    @contextmanager
    def _before_its_start(self) -> Iterator[None]:
        try:
            yield
        except Died:
            raise SiteLost(f"its worker{self.host and ' on ' + self.host} was lost") from None

    async def _call(self, method: str, *arguments: object) -> Any:
        assert self._hired
        with self._before_its_start():
            await self._cargo.send_named()
            return await self._hired.call(method, *arguments)

    @property
    def homes(self) -> Mapping[str, str]:
        assert self._hired
        return self._hired.opened.homes

    def here(self, value: T) -> T:
        return cast(T, self._cargo.relocate(value))

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        return bool(await self._call("on_site", "has", executable, env))

    async def ask(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        return cast(tuple[int, str] | None, await self._call("on_site", "ask", argv, env))

    async def arrange(self, files: Files, setup: Setup | None) -> Files:
        with self._before_its_start():
            await self._cargo.send_files(files, self._cluster.workspace.base_tree)
        await self._call("on_site", "arrange", files, setup)
        return files

    async def working_folder(self, cwd: str | None) -> Path:
        return Path(await self._call("on_site", "working_folder", cwd))

    async def prepare(self, order: Order, time_left: float) -> None:
        for name, content in order.command.files.items():
            (self._cluster.machine.line.job(order.work) / name).write_bytes(content)
        await self._call("prepare", order, time_left)
        self._trail = Trail(self._cluster, self._stage, order.work, Where(*self.where), self.root, self._hired)

    async def abandon(self) -> None:
        self.release()  # its services end with the worker

    @property
    def _followed(self) -> Trail:
        assert self._trail
        return self._trail

    async def start(self, timeout: float | None) -> None:
        await self._followed.attempt("start", timeout)

    async def wait(self, work: str) -> End:
        return await self._followed.wait()

    async def stop(self, work: str) -> End:
        return await self._followed.stop()

    async def capture(self, before: Files, kept: Kept) -> tuple[Change, list[str]]:
        return await self._followed.capture(before, kept)

    async def disturb(self) -> None:
        await self._followed.attempt("on_site", "disturb")

    async def done(self, work: str) -> None:
        await self._followed.attempt("done", work)
