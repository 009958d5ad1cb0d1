"""The engine's side of the keeper: start a job, wait for it, stop it, or take over a dead engine's."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from loomfile.model.errors import LoomError
from loomfile.process import locks, marks, status_file, wire
from loomfile.process.jobs import End, ProcessSpec, parse_end, probe
from loomfile.process.python import isolated_arguments

_BOOT = "from loomfile.process.keeper import main; main()"
_DETACH = "import os; os.fork() and os._exit(0); "
_SEND_BUFFER = 32 * 1024  # bounds the descriptors in flight, which count against the user's limit
_POLL_SECONDS = 0.05
_LOCK_TRIES = 20


@dataclass(slots=True)
class _Started:
    folder: Path
    marker: str
    connection: "_Connection"
    end: End | None = None
    ended: trio.Event = field(default_factory=trio.Event)
    unwritable: OSError | None = None
    changed: trio.Event = field(default_factory=trio.Event)  # set when it ends, or its output cannot be written

    def finish(self, end: End | None) -> None:
        self.end = end
        self.ended.set()
        self.changed.set()

    def fail_output(self, name: str, number: int) -> None:
        self.unwritable = OSError(number, os.strerror(number), str(self.folder / name))
        self.changed.set()


class _Connection:
    """The connection to one keeper process, and the jobs whose ends it has yet to report."""

    def __init__(self, env: dict[str, str], boot: str) -> None:
        self.running: dict[str, _Started] = {}
        self.unsent_env: dict[str, str] | None = env
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        options = ["-S", "-X", f"utf8={sys.flags.utf8_mode}"]  # without `site`, Python starts in half the time
        with theirs:
            process = subprocess.Popen(
                [sys.executable, *options, *isolated_arguments(boot)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="keeper's reaper", daemon=True).start()

    def send(self, kind: str, content: object, fds: list[int]) -> bool:
        """Sends a message, and returns whether the keeper is still there.

        The keeper always reads on, so this blocks only briefly, and no cancellation can leave half a message.
        """
        try:
            if self.unsent_env is not None:
                wire.send(self.socket, "env", self.unsent_env)
                self.unsent_env = None
            wire.send(self.socket, kind, content, fds)
        except ConnectionError:
            return False
        return True

    async def read_reports(self) -> None:
        """Reads the keeper's reports until it has died or the socket is closed."""
        unread = b""
        with suppress(ConnectionError, trio.ClosedResourceError):
            while self.socket.fileno() >= 0:
                await trio.lowlevel.wait_readable(self.socket)
                if self.socket.fileno() < 0 or not (data := self.socket.recv(65536)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    match line.decode().split():
                        case marker, "unwritable", name, number:
                            self.running[marker].fail_output(name, int(number))
                        case marker, *_:
                            self.running.pop(marker).finish(parse_end(line.partition(b" ")[2] + b"\n"))

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            with suppress(RuntimeError):  # outside trio nobody waits on it
                trio.lowlevel.notify_closing(self.socket)
            self.socket.close()


class Keeper:
    """Runs jobs that outlive this process. Their ends are received only while `serve` runs."""

    def __init__(self, env: Mapping[str, str], *, as_child: bool = True) -> None:
        """Sets the environment of all jobs. Without `as_child`, the keeper's process detaches from this one.

        Ray kills the children of a worker that exits, and a keeper that is killed cannot end its jobs.
        """
        self._boot = _BOOT if as_child else _DETACH + _BOOT
        self.env = _plain_strings(env)
        self._jobs: dict[Path, _Started] = {}
        self._connection: _Connection | None = None
        self._unserved: list[_Connection] = []
        self._changed = trio.Event()
        self._closed = False

    def prestart(self) -> None:
        """Starts the keeper's process, so that it is ready by the time of the first job."""
        self._connect()

    async def serve(self) -> None:
        """Reads the keeper's reports until `close`. Cancelling it stops no job."""
        async with trio.open_nursery() as nursery:
            while not self._closed:
                while self._unserved:
                    nursery.start_soon(self._serve_connection, self._unserved.pop())
                await self._changed.wait()
                self._changed = trio.Event()

    async def start(self, process: ProcessSpec) -> None:
        """Starts a job. Its files exist on return, or OSError says why not.

        If cancelled, it has not started. The caller may close its own copies of `process.hold`, but must not unlock
        them.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        marker, folder = marks.new_marker(), os.path.abspath(process.folder)
        companions = [self._jobs[path].marker for path in process.companions if path in self._jobs]
        with ExitStack() as stack:

            def create(name: str, flags: int) -> int:
                fd = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | flags, 0o666)
                stack.callback(os.close, fd)
                return fd

            status = create(status_file.NAME, 0)
            await _lock_status(status, folder)
            status_file.write(status, status_file.header([marker, *companions]), 0)
            stdout, stderr = (create(name, os.O_TRUNC | os.O_APPEND) for name in ("stdout", "stderr"))
            fds = [status, stdout, stdout if process.merge_stderr else stderr, *process.hold]
            cwd = os.path.abspath(process.cwd)
            request: wire.Request = {
                "marker": marker,
                "stop_file": f"{folder}/{status_file.STOP_REQUEST}",
                "pause_file": str(process.pause_file or ""),
                "argv": [str(argument) for argument in (*process.prefix, *process.argv)],
                "withheld": list(map(str, process.withheld)),
                "cwd": cwd,
                "env": _plain_strings(process.env) | {"PWD": cwd},
                "stdin": os.path.abspath(process.stdin or os.devnull),
                "timeout": None if process.timeout is None else float(process.timeout),
                "merge_stderr": process.merge_stderr,
                "direct_stdout": process.direct_stdout,
                "stop_with_engine": process.stop_with_engine,
                "companions": companions,
                "descriptors": len(fds),
            }
            connection = self._submit(request, fds)
            self._jobs[process.folder] = connection.running[marker] = _Started(process.folder, marker, connection)

    async def wait(self, folder: Path) -> End:
        """Waits for a job of this keeper or of any other. If cancelled, the job runs on.

        Raises OSError if this keeper cannot write the job's output. On a full disk the job is held up until
        there is room, and can be taken over; after any other error it is stopped.
        """
        if started := self._jobs.get(folder):
            await started.changed.wait()
            if started.unwritable and not (started.end and started.end.cause == "exit"):
                raise started.unwritable
        return await self._end_of(folder)

    async def _end_of(self, folder: Path) -> End:
        if started := self._jobs.get(folder):
            await started.ended.wait()
            if started.end:
                return started.end
        return await _wait_on_disk(folder, status_file.read_markers(folder))

    async def stop(self, folder: Path) -> End:
        """Ends a job of this keeper or of any other, and returns when its whole tree is gone."""
        started = self._jobs.get(folder)
        if started and started.end:
            pass
        elif started and started.connection is self._connection:
            started.connection.send("stop", started.marker, [])
        elif probe(folder) is None:
            (folder / status_file.STOP_REQUEST).touch()
        return await self._end_of(folder)

    def close(self) -> None:
        """Disconnects. The keeper takes that for the engine's death.

        It stops the jobs that have `stop_with_engine`, and exits after the others.
        """
        self._closed = True
        for connection in filter(None, [self._connection, *self._unserved]):
            connection.close()
        self._connection = None
        self._changed.set()
        for started in self._jobs.values():
            started.finish(started.end)  # whoever still waits can learn the end from the disk

    def _connect(self) -> _Connection:
        if self._closed:
            raise trio.ClosedResourceError("this keeper is closed")
        if not self._connection:
            self._connection = _Connection(self.env, self._boot)
            self._unserved.append(self._connection)
            self._changed.set()
        return self._connection

    def _submit(self, request: "wire.Request", fds: list[int]) -> _Connection:
        """Sends a start request, to a new keeper process if the old one has died."""
        for _old_then_new in range(2):
            connection = self._connect()
            if connection.send("start", request, fds):
                return connection
            self._connection = None
        raise LoomError(f"the process that keeps loom's stages died as it started, under {sys.executable}")

    async def _serve_connection(self, connection: _Connection) -> None:
        await connection.read_reports()
        connection.close()
        if self._connection is connection:
            self._connection = None
        async with trio.open_nursery() as nursery:
            for started in connection.running.values():
                if not self._closed:
                    nursery.start_soon(_finish_orphan, started)


def _plain_strings(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables as exact `str`, since `marshal` takes no subclass of it."""
    return {str(name): str(value) for name, value in env.items()}


async def _lock_status(status: int, folder: str) -> None:
    """Locks a status file, and clears what an earlier job left in the folder."""
    for _ in range(_LOCK_TRIES):
        if locks.try_lock(status):
            break
        await trio.sleep(_POLL_SECONDS)  # `probe` takes the lock too, for a moment
    else:
        raise LoomError(f"a job is already running in {folder}")
    if os.fstat(status).st_size:
        os.ftruncate(status, 0)
        Path(folder, status_file.STOP_REQUEST).unlink(missing_ok=True)


async def _finish_orphan(orphan: _Started) -> None:
    """Learns from the disk the end of a job whose keeper has died."""
    orphan.finish(await _wait_on_disk(orphan.folder, [orphan.marker]))


async def _wait_on_disk(folder: Path, markers: list[str]) -> End:
    """Polls a job's folder for its end, and kills what is left of a job that has lost its keeper."""
    await trio.lowlevel.checkpoint()
    while (end := probe(folder)) is None:
        await trio.sleep(_POLL_SECONDS)
    if markers and end.cause in ("lost", "unstarted"):
        await _sweep(markers)
    return end


async def _sweep(markers: list[str]) -> None:
    from loomfile.process.tree import ProcessTable, Sweep

    sweep = Sweep(markers)
    # One process table can miss a process that forks and exits while it is read.
    while not (sweep.step(ProcessTable()) and sweep.step(ProcessTable())) and not sweep.is_stuck:
        await trio.sleep(_POLL_SECONDS)
