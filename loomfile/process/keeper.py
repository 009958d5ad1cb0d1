"""The keeper: the process that parents an engine's jobs, and outlives the engine if they do.

It relays output, enforces deadlines and ends each job's whole tree. Only when the tree is gone and its output
is in the files does it record the end and release the job's locks.

There is one for each engine, because starting Python for each job would cost more than most jobs do. It has
one thread, never waits for a job or for the engine to read, and imports little until a tree must be swept.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import time
from contextlib import suppress

from loomfile.process import descriptors, marks, status_file, wire
from loomfile.process.relay import Relay
from loomfile.process.spawn import SpawnError, reset_signals, spawn

TYPE_CHECKING = False  # importing `typing` would delay the first job
if TYPE_CHECKING:
    from loomfile.process.tree import Census, Sweep

_SWEEP_INTERVAL = 0.01
_DISK_INTERVAL = 0.1  # between looks for stop requests, and between tries to write to a full disk


class _Job:
    def __init__(self, request: wire.Request, fds: list[int]) -> None:
        status, stdout, stderr, *held = map(descriptors.park, fds)
        self.marker = request["marker"]
        self.stop_file = request["stop_file"]
        self.pause_file = request["pause_file"]
        self.tied = request["tied"]
        self.companions = request["companions"]
        self.status = status
        self.status_size = os.fstat(status).st_size
        self.held = [stdout, stderr, *held]
        self.stdout, self.stderr = stdout, stderr
        self.relays = [] if request["direct_stdout"] else [Relay("stdout", stdout)]
        if not request["merge_stderr"]:
            self.relays.append(Relay("stderr", stderr))
        self.complained = False
        self.abandoned = False  # it will not be a success, so its output is not worth waiting for
        self.began = time.monotonic()
        self.deadline = float("inf") if request["timeout"] is None else self.began + request["timeout"]
        self.looked = self.began  # for a pause
        self.pid = 0
        self.has_limit_mark = False
        self.cause = ""  # set once, by whatever first ends the job
        self.code: int | None = None
        self.sweep: Sweep | None = None
        self.seconds: float | None = None  # set when the tree is gone

    def start(self, request: wire.Request, env: dict[str, str]) -> None:
        inlets: list[int] = []
        try:
            for relay in self.relays:
                inlets.append(relay.open())
            stdio = [self.stdout, *inlets] if request["direct_stdout"] else inlets
            self.status_size = status_file.write(self.status, status_file.STARTED, self.status_size)
            descriptors.restore_limit()
            self.pid = spawn(request, env, stdio[0], stdio[-1])
        except (SpawnError, OSError) as error:
            self.code, self.cause = (error.code, "exit") if isinstance(error, SpawnError) else (126, "unstarted")
            with suppress(OSError):
                os.write(self.stderr, f"loom: {error}\n".encode(errors="replace"))
        finally:
            descriptors.raise_limit()
            descriptors.close(inlets)

    def mind_pause(self) -> None:
        """Its clock stands still while someone holds a lock on the pause file."""
        elapsed, self.looked = time.monotonic() - self.looked, time.monotonic()
        try:
            with open(self.pause_file, "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.began += elapsed
            self.deadline += elapsed
        except OSError:
            pass

    def end(self, cause: str) -> None:
        self.cause = self.cause or cause
        self.abandoned |= cause == "stopped" or self.cause != "exit"

    @property
    def end_line(self) -> bytes:
        cut = self.cause == "exit" and any(relay.unwritten for relay in self.relays)
        code = 128 + signal.SIGKILL if self.code is None else self.code
        return status_file.ended(code, "stopped" if cut else self.cause, self.seconds or 0)

    def record_end(self) -> bool:
        try:
            status_file.write(self.status, self.end_line, self.status_size)
        except OSError:
            return False
        # Whoever learns of the end must find the job's other locks free.
        descriptors.close(self.held)
        with suppress(OSError):
            fcntl.flock(self.status, fcntl.LOCK_UN)  # a child that the engine is forking may have a copy
        descriptors.close([self.status])
        return True


class _Keeper:
    def __init__(self, engine: socket.socket) -> None:
        self._engine: socket.socket | None = engine
        self._reports = bytearray()
        self._env: dict[str, str] = {}
        self._jobs: dict[str, _Job] = {}
        self._leaders: dict[int, _Job] = {}
        self._unrecorded: list[_Job] = []
        self._next_disk_check = 0.0
        self._own_limit = marks.limit_of(os.getpid())
        self._adopts_orphans = marks.adopt_orphans()
        # What is known of the machine's processes since children were last reaped.
        self._childless = True
        self._limits_in_use: set[str] | None = None
        self._census: Census | None = None

    def run(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self._engine or self._jobs or self._unrecorded:
            readable = self._relay_until_needed(woken)
            if woken in readable:
                os.read(woken, 4096)
            # Reap first: a job that has exited by itself was neither stopped nor late.
            self._reap()
            if self._engine and self._engine.fileno() in readable:
                self._obey()
            self._check_disk()
            for job in list(self._jobs.values()):
                self._advance(job)
            self._report()

    def _relay_until_needed(self, woken: int) -> set[int]:
        """Returns which of `woken` and the engine's socket can be read. Output alone is no reason to return."""
        poll, wake_at = select.poll(), self._wake_at()
        relays = {r.outlet: r for job in self._jobs.values() for r in job.relays if r.outlet and not r.error}
        for fd in (woken, *relays):
            poll.register(fd, select.POLLIN)
        if self._engine:
            poll.register(self._engine, select.POLLIN | (select.POLLOUT if self._reports else 0))
        while True:
            events = dict(poll.poll(None if wake_at is None else max(0.0, wake_at - time.monotonic()) * 1000))
            for fd in events.keys() & relays.keys():
                del events[fd]
                relays[fd].pump()
                if relays[fd].error or relays[fd].outlet is None:
                    poll.unregister(fd)
            if events or (wake_at is not None and time.monotonic() >= wake_at):
                return {fd for fd, event in events.items() if event != select.POLLOUT}

    def _wake_at(self) -> float | None:
        if not self._jobs and not self._unrecorded:
            return None
        if any(job.cause for job in self._jobs.values()):
            return time.monotonic() + _SWEEP_INTERVAL
        return min(
            [self._next_disk_check, *(max(job.deadline, job.looked + _SWEEP_INTERVAL) for job in self._jobs.values())]
        )

    def _reap(self) -> None:
        self._childless, self._limits_in_use, self._census = False, None, None
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if job := self._leaders.pop(child[0], None):
                    code = os.waitstatus_to_exitcode(child[1])
                    job.code = code if code >= 0 else 128 - code
                    job.end("exit")
        except ChildProcessError:
            self._childless = True

    def _obey(self) -> None:
        assert self._engine
        match wire.receive(self._engine):
            case "env", env, _:
                self._env = env
            case "start", request, fds:
                self._start(request, fds)
            case "stop", marker, _ if marker in self._jobs:
                self._jobs[marker].end("stopped")
            case None:
                self._engine = None
                needed = {marker for job in self._jobs.values() for marker in job.companions}
                for job in self._jobs.values():
                    if job.tied and job.marker not in needed:
                        job.end("stopped")

    def _start(self, request: wire.Request, fds: list[int]) -> None:
        if len(fds) < request["descriptors"]:  # the kernel drops those over this process's limit
            descriptors.close(fds)
            self._reports += request["marker"].encode() + b" " + status_file.ended(126, "unstarted", 0)
            return
        job = self._jobs[request["marker"]] = _Job(request, fds)
        env = self._env | request["env"] | {marks.VARIABLE: marks.variable_for(job.marker)}
        job.has_limit_mark = marks.set_limit(job.marker)
        job.start(request, env)
        if job.pid:
            self._leaders[job.pid] = job
            self._childless = False
        marks.set_limit(self._own_limit)

    def _check_disk(self) -> None:
        if time.monotonic() < self._next_disk_check:
            return
        self._next_disk_check = time.monotonic() + _DISK_INTERVAL
        self._unrecorded = [job for job in self._unrecorded if not job.record_end()]
        for job in self._jobs.values():
            if os.access(job.stop_file, os.F_OK):
                job.end("stopped")
            job.mind_pause()
            for relay in job.relays:
                relay.flush()

    def _mind_output(self, job: _Job) -> None:
        """The engine is told of a file that cannot be written, so that it can say so rather than hang."""
        for relay in job.relays:
            if relay.error and not job.complained:
                job.complained = True
                self._reports += f"{job.marker} unwritable {relay.name} {relay.error}\n".encode()
            if relay.hopeless:
                job.end("stopped")

    def _advance(self, job: _Job) -> None:
        self._mind_output(job)
        if time.monotonic() >= job.deadline:
            job.mind_pause()
        if job.looked >= job.deadline:
            job.end("timeout")
        if not job.cause:
            return
        # Together with the job, or two that ignore SIGTERM would have their grace one after the other.
        companions = [self._jobs[marker] for marker in job.companions if marker in self._jobs]
        for companion in companions:
            companion.end("stopped")
        if job.seconds is None:
            if not (self._left_nothing(job) or self._sweep(job)):
                return
            job.seconds = time.monotonic() - job.began
            for relay in job.relays:
                relay.drain()
            self._mind_output(job)
        if not companions and (job.abandoned or not any(relay.unwritten for relay in job.relays)):
            self._finish(job)

    def _left_nothing(self, job: _Job) -> bool:
        """The quick proof that a tree is gone. What is left of one hangs from a child of the keeper."""
        if not job.pid:
            return True
        if job.code is None or not self._adopts_orphans:
            return False
        if self._childless:
            return True
        if job.sweep or not job.has_limit_mark or not self._leaders:
            return False
        if self._limits_in_use is None:
            self._limits_in_use = marks.limits_in_use()
        return job.marker not in self._limits_in_use

    def _sweep(self, job: _Job) -> bool:
        from loomfile.process.tree import Census, Sweep

        # Once the leader has been reaped, its id is good only for a moment.
        group = job.pid if job.code is None or job.sweep is None else None
        roots = [group] if group else []
        if len(self._jobs) == 1:
            roots.append(os.getpid())  # whatever else is left can only be some job's
        job.sweep = job.sweep or Sweep([job.marker])
        self._census = self._census or Census(reaping=True)
        gone = job.sweep.step(self._census, roots, group)
        return (gone and job.code is not None) or job.sweep.hopeless

    def _finish(self, job: _Job) -> None:
        del self._jobs[job.marker]
        self._leaders.pop(job.pid, None)
        if not job.record_end():
            # The engine is told all the same, so that it can report the full disk rather than hang.
            descriptors.close(job.held)
            self._unrecorded.append(job)
        self._reports += job.marker.encode() + b" " + job.end_line

    def _report(self) -> None:
        if not (self._engine and self._reports):
            return
        self._engine.setblocking(False)  # macOS ignores MSG_DONTWAIT when sending
        with suppress(OSError):  # the engine is busy, or has gone as the next read will show
            del self._reports[: self._engine.send(self._reports)]
        self._engine.setblocking(True)


def main() -> None:
    reset_signals()
    descriptors.raise_limit()
    _Keeper(socket.socket(fileno=0)).run()
