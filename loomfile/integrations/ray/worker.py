"""A stage's executor on a node: the same `LocalExecutor` as beside the engine, behind calls that Ray carries."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import trio

from loomfile.executors.base import CaptureGlobs, ExecRequest
from loomfile.executors.local import LocalExecutor
from loomfile.executors.machine import Machine
from loomfile.integrations.ray.node import NodeCache, NodeInfo
from loomfile.model.errors import LoomError, StageError
from loomfile.model.secrets import Mask, secrets_in
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.process.jobs import End
from loomfile.process.runner import Keeper
from loomfile.workspace import bundles, mirror
from loomfile.workspace.base import WorkDir
from loomfile.workspace.folders import remove
from loomfile.workspace.provisions import Provisions

POLL_SECONDS = 0.1
POLLS_PER_CALL = 10
Reply = tuple[str, Any]
CLOSING: Reply = ("closing", None)


class Worker:
    """Serves the engine's calls in a trio thread of its own. `ActorHandle.call` names its async methods."""

    node: NodeCache
    executor: LocalExecutor

    def __init__(self, env: Mapping[str, str]) -> None:
        self._keeper = Keeper(env, as_child=False)
        self._keeper.prestart()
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
                self.executor.workdir.claim(None)
            if self._running:
                with suppress(OSError):
                    await self.executor.wait(self._running)
            self._keeper.close()

    def close(self) -> None:
        """Cancels the calls under way, and waits for the stage's own process."""
        token, calls = self._loop.result()
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(calls.cancel_scope.cancel)
        self._thread.join()

    def answer(self, method: str | None, arguments: Sequence[object]) -> Reply:
        """Returns a call's value or error, or a notice on the way there. A `method` of None asks for what follows."""
        replies = self._replies
        if method:
            token, calls = self._loop.result()
            self._replies = replies = SimpleQueue()

            def begin() -> None:
                if calls.cancel_scope.cancel_called:
                    replies.put(CLOSING)
                else:
                    calls.start_soon(self._perform, getattr(self, method), arguments, replies.put)

            try:
                token.run_sync_soon(begin)
            except trio.RunFinishedError:
                return CLOSING
        return replies.get()

    async def _perform(self, method: Any, arguments: Sequence[object], reply: Callable[[Reply], None]) -> None:
        outcome = CLOSING
        try:
            outcome = ("value", await method(*arguments))
        except LoomError as error:
            reason = error.reason if isinstance(error, StageError) else Reason.CLUSTER
            outcome = ("error", (reason, error.message, error.hint))
        except Exception as error:  # the stage's process must not go down with it
            outcome = ("error", (Reason.CLUSTER, str(error) if isinstance(error, OSError) else repr(error), ""))
        finally:
            reply(outcome)

    async def open(self, repo_config: mirror.RepoConfig, prefix: str) -> NodeInfo:
        """Creates or opens this node's cache for the repository."""
        return self._open(NodeCache.create(repo_config, prefix))

    def _open(self, node: NodeCache) -> NodeInfo:
        self.node = node
        self._machine = Machine(node.project, node.workspace, self._keeper, self._say, node.setup_folder)
        self._machine.checkout = Path(node.origin)  # this machine may have that too
        secrets = Mask(secrets_in(self._keeper.env)).fingerprints
        return NodeInfo(node.folder.name, node.project.folder, self._machine.homes, secrets)

    def _say(self, message: str, stage: str | None) -> None:
        self._replies.put(("notice", message))

    async def take(self, stage: str, provisions: Provisions, snapshot: Snapshot, prefer: str) -> Path:
        """Takes a worktree for the stage, and returns its root."""
        self._create_executor(stage, self.node.workspace.pool.take(provisions, snapshot, prefer))
        return self.executor.root

    async def resume(self, folder: str, stage: str, root: Path, job_id: str, prefix: str) -> NodeInfo | None:
        """Takes over a process that another worker started. Returns None unless this node has its files."""
        if not (node := NodeCache.holding(folder, job_id, prefix)):
            return None
        if not (worktree := node.workspace.resume(str(root))).is_claimed_by(node.project.job(job_id)):
            return None
        info = self._open(node)
        self._create_executor(stage, worktree)
        return info

    def _create_executor(self, stage: str, workdir: WorkDir) -> None:
        self.executor = LocalExecutor(self._machine, stage, workdir)
        self.executor.pipeline_folder = workdir.root / self.node.repo.prefix
        self.executor.stop_with_engine = True  # once Ray has given this node up, the stage may be running on another

    async def on_executor(self, method: str, *arguments: object) -> Any:
        return await getattr(self.executor, method)(*arguments)

    async def on_node(self, method: str, *arguments: object) -> Any:
        return getattr(self.node, method)(*arguments)

    async def on_repo(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await trio.to_thread.run_sync(function, self.node.repo, *arguments)

    async def prepare(self, request: ExecRequest, time_left: float) -> None:
        remove(self.node.project.job(request.job_id))  # an imported run may come to the same number
        self.node.project.job(request.job_id).mkdir(parents=True)
        await self.executor.prepare(request, time_left)
        self._prepared = request.job_id

    async def start(self, timeout: float | None) -> None:
        await self.executor.start(timeout)
        self._prepared, self._running = None, self._prepared

    async def poll(
        self, job_id: str, sizes: Mapping[str, int], answers: Mapping[str, bytes]
    ) -> tuple[dict[str, bytes], End | None]:
        """Delivers answers, and returns new output, with the end once all the output has been given."""
        self.node.write_answers(job_id, answers)
        for _ in range(POLLS_PER_CALL):
            end = None
            with trio.move_on_after(POLL_SECONDS):
                end = await self.executor.wait(job_id)
            output, is_all = self.node.read_new_output(job_id, sizes)
            if output or end:
                break
        return output, end if is_all else None

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str], list[list[str]]]:
        """Returns the change, its notices, and in batches the objects that it made."""
        change, notices = await self.executor.capture(before, kept)
        if change.after == before:
            return change, notices, []
        mirror.refuse_filtered(self.node.repo, self.executor.root, change)
        had = {one.blob for one in before.artifacts.values()}
        made = [
            name
            for name in mirror.objects_needed(self.node.repo, change.after, bundles.object_ids(before))
            if name not in had
        ]
        return change, notices, [list(batch) for batch in bundles.in_batches(self.node.repo, made)]

    async def done(self, job_id: str) -> None:
        """Ends the job's claim on the worktree, and removes its folder."""
        if await self.executor.holds_files_of(job_id):
            self.executor.workdir.claim(None)
        await trio.to_thread.run_sync(partial(remove, self.node.project.job(job_id)))
        self._running = None
