"""A stage's site on a node of a cluster, as the engine sees it."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import trio

from loomfile.cluster.cargo import Cargo
from loomfile.cluster.cluster import Cluster, Hired, Unfit
from loomfile.cluster.link import ClusterError, Died
from loomfile.cluster.node import sizes_in
from loomfile.model.errors import LoomError, StageError
from loomfile.model.files import Change, Files
from loomfile.model.status import Reason
from loomfile.model.work import Work
from loomfile.process.jobs import LOST, End
from loomfile.sites.base import Order, Setup, SiteLost
from loomfile.spec.runs_on import Demands
from loomfile.workspace.worktrees import Worktrees

T = TypeVar("T")

SILENT_SECONDS = 120
SEARCHES = 60  # a second apart: Ray may take that long to find a node dead


class RemoteSite:
    _hired: Hired
    _cargo: Cargo

    def __init__(self, cluster: Cluster, stage: str) -> None:
        self._cluster, self._stage, self._machine = cluster, str(stage), cluster.machine
        assert isinstance(cluster.machine.workspace, Worktrees)
        self._workspace = cluster.machine.workspace
        self.root = Path()
        self.where: tuple[str, ...] = ()
        self.host = ""
        self.gone = False
        self._work = ""
        self._dismiss: Callable[[], None] = lambda: None
        self._attached = False
        self._vanished = False
        self._stopping = False
        self._giving_up = False
        self._searching = trio.Lock()

    @classmethod
    async def take(
        cls, cluster: Cluster, stage: str, demands: Demands, files: Files, where: Sequence[str], root: str
    ) -> "RemoteSite":
        """`where` and `root` are those of a worktree that would be best."""
        site = cls(cluster, stage)
        try:
            with site._before_its_start():
                hired = site._attach(await cluster.hire(stage, demands, where[1] if where else ""))
                site.where, site.host = (cluster.link.address, hired.node, hired.host), hired.host
                provisions = await site._cargo.send_copies(site._workspace.provisions)
                site.root = await hired.call("take", site._stage, provisions, files, root)
        except BaseException:
            site.release()
            raise
        for note in cluster.left_out:
            cluster.say_once(note)
        return site

    @classmethod
    def resume(cls, cluster: Cluster, intent: Work, *, giving_up: bool) -> "RemoteSite":
        """That of a process which an earlier engine started. `giving_up` counts it lost if it cannot be reached."""
        site = cls(cluster, intent.stage)
        site.root, site.where, site.host = Path(intent.place), tuple(intent.site), intent.site[2]
        site._work, site._giving_up = intent.id, giving_up
        return site

    def _attach(self, hired: Hired) -> Hired:
        self._hired, self._cargo, self._dismiss, self._attached = (
            hired,
            Cargo(self._cluster, hired),
            hired.dismiss,
            True,
        )
        return hired

    def release(self) -> None:
        self._dismiss()

    # Until its process starts, nothing is lost with the node.

    @contextmanager
    def _before_its_start(self) -> Iterator[None]:
        try:
            yield
        except Died:
            self.gone = True
            raise SiteLost(f"its worker{self.host and ' on ' + self.host} was lost") from None

    async def _on_site(self, method: str, *arguments: object) -> Any:
        with self._before_its_start():
            await self._cargo.send_named()
            return await self._hired.call("on_site", method, *arguments)

    @property
    def homes(self) -> Mapping[str, str]:
        return self._hired.opened.homes

    def here(self, value: T) -> T:
        return cast(T, self._cargo.relocate(value))

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        return bool(await self._on_site("has", executable, env))

    async def ask(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        return cast(tuple[int, str] | None, await self._on_site("ask", argv, env))

    async def arrange(self, files: Files, setup: Setup | None) -> Files:
        with self._before_its_start():
            await self._cargo.send_files(files, self._workspace.base_tree)
        await self._on_site("arrange", files, setup)
        return files

    async def working_folder(self, cwd: str | None) -> Path:
        return Path(await self._on_site("working_folder", cwd))

    async def prepare(self, order: Order, time_left: float) -> None:
        self._work, self._stopping = order.work, False
        for name, content in order.command.files.items():
            (self._machine.line.job(order.work) / name).write_bytes(content)
        with self._before_its_start():
            await self._cargo.send_named()
            await self._hired.call("prepare", order, time_left)

    async def abandon(self) -> None:
        self.gone = True  # its services end with the worker

    # From then on its node's disk knows how it went, whatever becomes of the worker.

    async def start(self, timeout: float | None) -> None:
        with suppress(Died, ClusterError), trio.move_on_after(SILENT_SECONDS, shield=True):  # `wait` finds out
            await self._hired.call("start", self._work, timeout)

    async def wait(self, work: str) -> End:
        folder = self._machine.line.job(work)
        end: End | None = None
        while end is None:
            sizes = sizes_in(folder)
            answers = {f"mailbox/{path.name}": path.read_bytes() for path in folder.glob("mailbox/*.answer")}
            news, end = await self._soon("look", work, sizes, answers) or ({}, LOST)
            for name, content in news.items():
                _write_at(folder / name, sizes.get(name, 0), content)
        return end._replace(cause="lost") if end.cause == "stopped" and not self._stopping else end

    async def stop(self, work: str) -> End:
        self._stopping = True
        await self._soon("on_site", "stop", work)
        return await self.wait(work)

    async def capture(self, before: Files, artifacts: Sequence[str]) -> tuple[Change, list[str]]:
        if captured := await self._insist(lambda: self._cargo.fetch_change(before, artifacts)):
            return captured
        raise StageError(Reason.LOST, f"its node, {self.host}, was lost before its changes were fetched")

    async def disturb(self) -> None:
        await self._try("on_site", "disturb")

    async def done(self, work: str) -> None:
        await self._try("done", work)

    async def _try(self, method: str, *arguments: object) -> None:
        """The work is safe without it."""
        with suppress(Died, StageError), trio.move_on_after(SILENT_SECONDS, shield=True):
            if self._attached:
                await self._hired.call(method, *arguments)
                return
        self.gone = True

    async def _soon(self, method: str, *arguments: object) -> Any:
        async def call() -> Any:
            with trio.move_on_after(SILENT_SECONDS):
                return await self._hired.call(method, *arguments)
            raise ClusterError(f"the node {self.host} has not answered for {SILENT_SECONDS} s")

        return await self._insist(call)

    async def _insist(self, call: Callable[[], Awaitable[T]]) -> T | None:
        """None if the process went with its node. Where that is not known, the run stops rather than guess."""
        try:
            for _ in range(SEARCHES):
                with suppress(Died):
                    return await call() if await self._find() else None
                self._attached = False
                await trio.sleep(1)
            raise ClusterError(f"every worker on the node {self.host} dies")
        except ClusterError as error:
            if not self._giving_up:
                up, down = map(self._machine.line.command, ("up", "down"))
                cure = f"It may still be running: `{up}` takes it over, and `{down}` gives it up."
                raise LoomError(
                    f"{self._stage} is out of reach: {error.message}", f"{error.hint}\n{cure}".strip()
                ) from None
            self._machine.say(f"it may still be running, but is given up: {error.headline}", self._stage)
        self._vanished = self.gone = True
        return None

    async def _find(self) -> bool:
        """Any worker on its node can follow it."""
        async with self._searching:
            if not (self._attached or self._vanished):
                self.release()
                self.gone = True
                try:
                    hired = await self._cluster.hire(self._stage, None, self.where[1])
                    self._dismiss = hired.dismiss
                    if await hired.call("resume", self._stage, str(self.root), self._work):
                        self._attach(hired)
                except Unfit as unfit:
                    if unfit.node == self.where[1]:
                        raise
                self._vanished = not self._attached
        return not self._vanished


def _write_at(path: Path, offset: int, content: bytes) -> None:
    """Not an append: two tasks may fetch the same bytes."""
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(content)
