"""Copies files between the engine and a node: snapshots as git packs, and other files as tar archives."""

import re
import tarfile
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import trio

from loomfile.executors.base import CaptureGlobs
from loomfile.integrations.ray.cluster import ActorHandle, Cluster
from loomfile.model.snapshot import Change, Snapshot
from loomfile.workspace import bundles, mirror
from loomfile.workspace.provisions import Provisions
from loomfile.workspace.repo import Repo

CHUNK = 16 << 20
FETCH_SECONDS = 600  # for each step; Ctrl-C waits for them, so as to keep finished work


class FileSync:
    def __init__(self, cluster: Cluster, actor: ActorHandle) -> None:
        self._actor, self._send_lock = actor, cluster.send_locks[actor.node]
        self._repo, self._state = cluster.machine.workspace.repo, cluster.machine.project.folder
        self._shown = cluster.machine.project.shown_folder
        self._sendable = re.compile(rf"{re.escape(str(self._state))}/(blobs/[0-9a-f]+|runs/[\w-]+/inputs/[0-9a-f]+)")
        self._referenced: set[str] = set()

    def relocate(self, value: Any) -> Any:
        """Returns `value` with the paths in the project's state folder replaced by the node's.

        The texts and envelopes among them are noted for `send_referenced`.
        """
        if isinstance(value, Path):
            for state in (self._state, self._shown):
                if value.is_relative_to(state):
                    return self._actor.info.state / value.relative_to(state)
            return value
        if isinstance(value, str):
            value = value.replace(f"{self._shown}/", f"{self._state}/")
            self._referenced.update(self._sendable.findall(value))
            return value.replace(f"{self._state}/", f"{self._actor.info.state}/")
        if isinstance(value, dict):
            return {name: self.relocate(inner) for name, inner in value.items()}
        if isinstance(value, tuple | list):
            rebuild = getattr(value, "_make", type(value))  # a named tuple has `_make`
            return rebuild(map(self.relocate, value))
        return value

    async def send_referenced(self) -> None:
        """Sends the files whose paths `relocate` has met."""
        while self._referenced:
            if (self._state / (name := self._referenced.pop())).exists():
                await self._send(name, self._state / name, None)

    async def send_copies(self, provisions: Provisions) -> Provisions:
        """Sends the files of `workspace.copy`, and returns the provisions with the node's folder as their source.

        They do not go through git, which would leave a .env file among the repository's objects.
        """
        name = f"copies/{provisions.copy}"
        if provisions.copied:
            await self._send(name, provisions.source, provisions.copied)
        return provisions._replace(source=self._actor.info.state / name)

    async def _send(self, name: str, source: Path, only: Sequence[str] | None) -> None:
        async with self._send_lock:
            if await self._actor.call("on_node", "lacks", name):
                with tempfile.TemporaryFile() as file:
                    await trio.to_thread.run_sync(_archive, file, Path(name).name, source, only)
                    while chunk := file.read(CHUNK):
                        await self._actor.call("on_node", "append", chunk)
                await self._actor.call("on_node", "unpack", name)

    async def send_files(self, snapshot: Snapshot, base_tree: str) -> None:
        """Sends those of a snapshot's objects that the node lacks."""
        on_node, in_thread = partial(self._actor.call, "on_repo"), trio.to_thread.run_sync
        async with self._send_lock:
            held = await on_node(mirror.complete_heads)
            known = set(held).difference(await in_thread(mirror.missing, self._repo, held))
            needed = await in_thread(mirror.objects_needed, self._repo, snapshot, known, base_tree)
            for batch in await in_thread(bundles.in_batches, self._repo, await on_node(mirror.missing, needed)):
                await on_node(mirror.receive, await in_thread(bundles.pack, self._repo, batch))
            if snapshot.head and snapshot.head not in held:
                await on_node(mirror.mark_complete, snapshot.head)


async def fetch_change(
    actor: ActorHandle, repo: Repo, before: Snapshot, kept: CaptureGlobs
) -> tuple[Change, list[str]]:
    """Captures a change on the node and fetches its objects. Returns it with its notices."""
    change, notices, batches = await actor.call_within(FETCH_SECONDS, "capture", before, kept)
    for batch in batches:
        pack = await actor.call_within(FETCH_SECONDS, "on_repo", bundles.pack, batch)
        await trio.to_thread.run_sync(mirror.receive, repo, pack)
    return change, notices


def _archive(file: Any, name: str, source: Path, only: Sequence[str] | None) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(source, name, recursive=only is None)
        for path in only or ():
            if (source / path).is_symlink() or (source / path).exists():
                archive.add(source / path, f"{name}/{path}")
    file.seek(0)
