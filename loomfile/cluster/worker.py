"""A stage's site on a node: the same `LocalSite` as beside the engine, behind calls that Ray carries."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import trio

from loomfile.cluster.node import Node
from loomfile.model.errors import LoomError, StageError
from loomfile.model.files import Change, Files
from loomfile.model.secrets import Fingerprint, Mask, secrets_in
from loomfile.model.status import Reason
from loomfile.process.jobs import End
from loomfile.process.runner import Keeper
from loomfile.sites.base import Kept, Order
from loomfile.sites.local import LocalSite
from loomfile.sites.machine import Machine
from loomfile.workspace import bundles, mirror
from loomfile.workspace.base import Place
from loomfile.workspace.folders import remove
from loomfile.workspace.provisions import Provisions

LOOK_SECONDS = 0.1
LOOKS_PER_CALL = 10
Reply = tuple[str, Any]
LEAVING: Reply = ("leaving", None)


class Opened(NamedTuple):
    folder: str  # the name of the repository's
    state: Path  # stands there for the line's folder
    homes: Mapping[str, str]
    secrets: set[Fingerprint]  # the node's own, which its logs may hold


class Worker:
    node: Node
    site: LocalSite

    def __init__(self, env: Mapping[str, str]) -> None:
        self._keeper = Keeper(env, as_child=False)
        self._keeper.warm()
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._prepared: str | None = None
        self._running: str | None = None
        self._loop: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()
        self._thread = threading.Thread(target=trio.run, args=[self._serve], daemon=True)
        self._thread.start()

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keeper.serve)
            async with trio.open_nursery() as calls:
                self._loop.set_result((trio.lowlevel.current_trio_token(), calls))
                await trio.sleep_forever()
            if self._prepared:
                self.site.place.claim(None)
            if self._running:
                with suppress(OSError):
                    await self.site.wait(self._running)
            self._keeper.close()

    def close(self) -> None:
        """Cancels what is under way, but for the stage's own process: that is waited for."""
        token, calls = self._loop.result()
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(calls.cancel_scope.cancel)
        self._thread.join()

    def answer(self, method: str | None, arguments: Sequence[object]) -> Reply:
        """A call's value or error; or a notice on the way there, after which None asks for what follows."""
        replies = self._replies
        if method:
            token, calls = self._loop.result()
            self._replies = replies = SimpleQueue()

            def begin() -> None:
                if calls.cancel_scope.cancel_called:
                    replies.put(LEAVING)
                else:
                    calls.start_soon(self._perform, getattr(self, method), arguments, replies.put)

            try:
                token.run_sync_soon(begin)
            except trio.RunFinishedError:
                return LEAVING
        return replies.get()

    async def _perform(self, method: Any, arguments: Sequence[object], reply: Callable[[Reply], None]) -> None:
        outcome = LEAVING
        try:
            outcome = ("value", await method(*arguments))
        except LoomError as error:
            reason = error.reason if isinstance(error, StageError) else Reason.CLUSTER
            outcome = ("error", (reason, error.message, error.hint))
        except Exception as error:  # the stage's process must not go down with it
            outcome = ("error", (Reason.CLUSTER, str(error) if isinstance(error, OSError) else repr(error), ""))
        finally:
            reply(outcome)

    async def open(self, likeness: mirror.Likeness, prefix: str) -> Opened:
        return self._open(Node.create(likeness, prefix))

    def _open(self, node: Node) -> Opened:
        self.node, self._machine = node, Machine(node.line, node.workspace, self._keeper, self._say, node.setup_folder)
        secrets = Mask(secrets_in(self._keeper.env)).fingerprints
        return Opened(node.folder.name, node.line.folder, self._machine.homes, secrets)

    def _say(self, message: str, stage: str | None) -> None:
        self._replies.put(("notice", message))

    async def take(self, stage: str, provisions: Provisions, files: Files, prefer: str) -> Path:
        self._settle_in(stage, self.node.workspace.pool.take(provisions, files, prefer))
        return self.site.root

    async def resume(self, folder: str, stage: str, root: Path, work: str, prefix: str) -> Opened | None:
        """None unless this node has that process's files."""
        if not (node := Node.holding(folder, work, prefix)):
            return None
        opened = self._open(node)
        self._settle_in(stage, node.workspace.resume(str(root)))
        return opened

    def _settle_in(self, stage: str, place: Place) -> None:
        self.site = LocalSite(self._machine, stage, place)
        self.site.pipeline_folder = place.root / self.node.repo.prefix
        # Python finds in the worktree what was installed from the checkout, if this machine has that too.
        self.site.told = {"LOOM_CHECKOUT": self.node.origin}
        self.site.tied = True  # once Ray has given this node up, the stage may be running on another

    async def on_site(self, method: str, *arguments: object) -> Any:
        return await getattr(self.site, method)(*arguments)

    async def on_node(self, method: str, *arguments: object) -> Any:
        return getattr(self.node, method)(*arguments)

    async def on_repo(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await trio.to_thread.run_sync(function, self.node.repo, *arguments)

    async def prepare(self, order: Order, time_left: float) -> None:
        remove(self.node.line.job(order.work))  # an imported run may come to the same number
        self.node.line.job(order.work).mkdir(parents=True)
        await self.site.prepare(order, time_left)
        self._prepared = order.work

    async def start(self, timeout: float | None) -> None:
        await self.site.start(timeout)
        self._prepared, self._running = None, self._prepared

    async def look(
        self, work: str, sizes: Mapping[str, int], answers: Mapping[str, bytes]
    ) -> tuple[dict[str, bytes], End | None]:
        """New output; and the end, once all the output has been given."""
        self.node.deliver(work, answers)
        for _ in range(LOOKS_PER_CALL):
            end = None
            with trio.move_on_after(LOOK_SECONDS):
                end = await self.site.wait(work)
            news, is_all = self.node.grown(work, sizes)
            if news or end:
                break
        return news, end if is_all else None

    async def capture(self, before: Files, kept: Kept) -> tuple[Change, list[str], list[list[str]]]:
        """With the objects that it made, in batches."""
        change, notices = await self.site.capture(before, kept)
        if change.after == before:
            return change, notices, []
        mirror.refuse_filtered(self.node.repo, self.site.root, change)
        had = {one.blob for one in before.artifacts.values()}
        made = [name for name in mirror.beyond(self.node.repo, change.after, bundles.tops(before)) if name not in had]
        return change, notices, [list(batch) for batch in bundles.in_batches(self.node.repo, made)]

    async def done(self, work: str) -> None:
        """The claim on its worktree ends with the folder."""
        await trio.to_thread.run_sync(partial(remove, self.node.line.job(work)))
        self._running = None
