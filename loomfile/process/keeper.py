"""The keeper: the process that parents an engine's jobs, and outlives the engine if they do.

It relays output, enforces deadlines and ends each job's whole tree. Only when the tree is gone and its output
is in the files does it record the end and release the job's locks.

There is one for each engine, because starting Python for each job would cost more than most jobs do. It has
one thread, never waits for a job or for the engine to read, and imports little until a tree must be swept.
"""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import select
import signal
import socket
import time
from contextlib import suppress

from loomfile.process import locks, marks, status_file, wire

TYPE_CHECKING = False  # importing `typing` would delay the first job
if TYPE_CHECKING:
    from loomfile.process.tree import ProcessTable, Sweep

# The keeper holds six descriptors for each job, and macOS allows a process 256 until it asks for more. Jobs must
# inherit the user's own limit, and a spawn takes only descriptors below it. So those that the keeper holds for long
# are moved up, and the lowest stay free.
_RESERVED_FDS = 32
_WANTED_FD_LIMIT = 10240  # the most that every macOS grants
_USER_FD_LIMIT, _HARD_FD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

_SWEEP_INTERVAL = 0.01
_DISK_INTERVAL = 0.1  # between looks for stop requests, and between tries to write to a full disk


def _raise_fd_limit() -> None:
    """Raises this process's limit on open files, as far as the hard limit allows."""
    if 0 <= _USER_FD_LIMIT < _WANTED_FD_LIMIT:
        _set_fd_limit(_HARD_FD_LIMIT if 0 <= _HARD_FD_LIMIT < _WANTED_FD_LIMIT else _WANTED_FD_LIMIT)


def _restore_fd_limit() -> None:
    """Restores the user's own limit on open files, for a job to inherit."""
    _set_fd_limit(_USER_FD_LIMIT)


def _set_fd_limit(soft: int) -> None:
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, _HARD_FD_LIMIT))


def _move_up(fd: int) -> int:
    """Returns a descriptor above the reserved ones in place of `fd`, or `fd` itself if none is free."""
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _RESERVED_FDS)
    except OSError:
        return fd
    os.close(fd)
    return moved


def _close_all(fds: list[int]) -> None:
    while fds:
        with suppress(OSError):
            os.close(fds.pop())


class _Relay:
    """A pipe from a job into one of its output files.

    A job cannot be given the file itself: on Linux `>/dev/stdout` opens it anew, and so truncates it. What the file
    will not take stays here, and nothing more is read until it does, so the job waits and nothing is lost.
    """

    def __init__(self, name: str, file: int) -> None:
        self.name = name
        self.unwritten = b""
        self.error = 0  # why `unwritten` is
        self.read_end: int | None = None
        self._file = file

    def open(self) -> int:
        """Returns the job's end of the pipe, for the caller to close."""
        read_end, write_end = os.pipe()
        self.read_end = _move_up(read_end)
        os.set_blocking(self.read_end, False)
        return write_end

    @property
    def is_stuck(self) -> bool:
        """Whether waiting cannot cure the write error.

        Only a full disk is worth waiting for, and only while the file is there to be read.
        """
        if self.error in (errno.ENOSPC, errno.EDQUOT):
            with suppress(OSError):
                return not os.fstat(self._file).st_nlink
        return bool(self.error)

    def pump(self, most: int = _CHUNK) -> None:
        """Copies up to `most` bytes from the pipe to the file."""
        if self.read_end is not None:
            with suppress(BlockingIOError):
                if data := os.read(self.read_end, most):
                    self.unwritten += data
                else:
                    self._close_read_end()
        self.flush()

    def drain(self) -> None:
        """Copies what the pipe holds, and closes it. An outside daemon may have its other end, so no EOF need come."""
        self.pump(_LARGEST_PIPE)
        self._close_read_end()

    def flush(self) -> None:
        self.error = 0
        try:
            while self.unwritten:
                self.unwritten = self.unwritten[os.write(self._file, self.unwritten) :]
        except OSError as error:
            self.error = error.errno or errno.EIO

    def _close_read_end(self) -> None:
        if self.read_end is not None:
            os.close(self.read_end)
            self.read_end = None


class _SpawnError(Exception):
    def __init__(self, message: str, code: int = 126) -> None:
        super().__init__(message)
        self.code = code


def _reset_signals() -> None:
    """Undoes what `nohup`, or a shell's `&`, did to the engine, which jobs would otherwise inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if number not in _IGNORED_BY_PYTHON and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _spawn(request: wire.Request, env: dict[str, str], stdout: int, stderr: int) -> int:
    """Starts a job in a session of its own. Returns its pid, which is also the id of its session and its group.

    It changes this process's folder and PATH, which only the keeper can afford.
    """
    argv = request["argv"]
    try:
        os.chdir(request["cwd"])
        stdin = os.open(request["stdin"], os.O_RDONLY)
    except (OSError, ValueError) as error:
        raise _SpawnError(f"cannot start the command: {error}") from error
    try:
        return _execute(argv, env, (stdin, stdout, stderr))
    except ValueError as error:
        raise _SpawnError(f"cannot pass these arguments and variables to a program: {error}") from error
    except OSError as error:
        raise _explain(argv[0], error) from error
    finally:
        os.close(stdin)
        os.chdir("/")


def _execute(argv: list[str], env: dict[str, str], stdio: tuple[int, int, int]) -> int:
    os.putenv("PATH", env.get("PATH", os.defpath))  # posix_spawnp searches the caller's
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)]
    try:
        return os.posix_spawnp(
            argv[0] if argv else "",
            argv,
            env,
            file_actions=actions,
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except NotImplementedError:  # Pythons built for old versions of macOS lack `setsid`
        import subprocess

        stdin, stdout, stderr = stdio
        child = subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        child.returncode = 0  # or Popen would reap it before the keeper can
        return child.pid


def _explain(program: str, error: OSError) -> _SpawnError:
    if error.errno == errno.ENOENT and os.path.isfile(program) and "/" in program:
        return _SpawnError(f"{program}: the interpreter on its #! line was not found", 127)
    if error.errno == errno.ENOENT:
        return _SpawnError(f"{program}: command not found", 127)
    if error.errno == errno.E2BIG:
        return _SpawnError(f"{program}: an argument or a variable is too long; pass it in a file instead")
    if error.errno == errno.ENOEXEC:
        return _SpawnError(f"{program}: not a program for this machine, nor a script with a #! line")
    return _SpawnError(f"{program}: {error.strerror}")


class _Job:
    """The keeper's record of a job, from its start until its end is reported."""

    def __init__(self, request: wire.Request, fds: list[int]) -> None:
        status, stdout, stderr, *held = map(_move_up, fds)
        self.marker = request["marker"]
        self.stop_file = request["stop_file"]
        self.pause_file = request["pause_file"]
        self.stop_with_engine = request["stop_with_engine"]
        self.companions = request["companions"]
        self.status = status
        self.status_size = os.fstat(status).st_size
        self.held = [stdout, stderr, *held]
        self.stdout, self.stderr = stdout, stderr
        self.relays = [] if request["direct_stdout"] else [_Relay("stdout", stdout)]
        if not request["merge_stderr"]:
            self.relays.append(_Relay("stderr", stderr))
        self.reported_unwritable = False
        self.abandoned = False  # it will not be a success, so its output is not worth waiting for
        self.began = time.monotonic()
        self.deadline = float("inf") if request["timeout"] is None else self.began + request["timeout"]
        self.pause_checked_at = self.began
        self.pid = 0
        self.has_limit_mark = False
        self.cause = ""  # set once, by whatever first ends the job
        self.code: int | None = None
        self.sweep: Sweep | None = None
        self.seconds: float | None = None  # set when the tree is gone

    def start(self, request: wire.Request, env: dict[str, str]) -> None:
        write_ends: list[int] = []
        try:
            for relay in self.relays:
                write_ends.append(relay.open())
            stdio = [self.stdout, *write_ends] if request["direct_stdout"] else write_ends
            self.status_size = status_file.write(self.status, status_file.STARTED, self.status_size)
            _restore_fd_limit()
            self.pid = _spawn(request, env, stdio[0], stdio[-1])
        except (_SpawnError, OSError) as error:
            if isinstance(error, _SpawnError):
                self.code, self.cause = error.code, "exit"
            else:
                self.code, self.cause = 126, "unstarted"
            with suppress(OSError):
                os.write(self.stderr, f"loom: {error}\n".encode(errors="replace"))
        finally:
            _raise_fd_limit()
            _close_all(write_ends)

    def check_pause(self) -> None:
        """Stops the job's clock for as long as someone holds a lock on its pause file."""
        now = time.monotonic()
        elapsed, self.pause_checked_at = now - self.pause_checked_at, now
        try:
            with open(self.pause_file, "rb", buffering=0) as file:
                paused = not locks.try_lock(file)
        except OSError:
            return
        if paused:
            self.began += elapsed
            self.deadline += elapsed

    def end(self, cause: str) -> None:
        """Records why the job is to end, unless it has a cause already."""
        self.cause = self.cause or cause
        self.abandoned |= cause == "stopped" or self.cause != "exit"

    @property
    def end_line(self) -> bytes:
        cut = self.cause == "exit" and any(relay.unwritten for relay in self.relays)
        code = 128 + signal.SIGKILL if self.code is None else self.code
        return status_file.ended(code, "stopped" if cut else self.cause, self.seconds or 0)

    def record_end(self) -> bool:
        """Writes the end to the status file and frees the job's locks. Returns False if the write failed."""
        try:
            status_file.write(self.status, self.end_line, self.status_size)
        except OSError:
            return False
        # Whoever learns of the end must find the job's other locks free.
        _close_all(self.held)
        with suppress(OSError):
            locks.unlock(self.status)  # a child that the engine is forking may have a copy
        _close_all([self.status])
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
        self._process_table: ProcessTable | None = None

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
                self._handle_request()
            self._check_disk()
            for job in list(self._jobs.values()):
                self._advance(job)
            self._report()

    def _relay_until_needed(self, woken: int) -> set[int]:
        """Relays output until there is other work. Returns which of `woken` and the engine's socket can be read."""
        poll, wake_at = select.poll(), self._wake_at()
        relays = {r.read_end: r for job in self._jobs.values() for r in job.relays if r.read_end and not r.error}
        for fd in (woken, *relays):
            poll.register(fd, select.POLLIN)
        if self._engine:
            poll.register(self._engine, select.POLLIN | (select.POLLOUT if self._reports else 0))
        while True:
            milliseconds = None if wake_at is None else max(0.0, wake_at - time.monotonic()) * 1000
            events = dict(poll.poll(milliseconds))
            for fd in events.keys() & relays.keys():
                del events[fd]
                relays[fd].pump()
                if relays[fd].error or relays[fd].read_end is None:
                    poll.unregister(fd)
            if events or (wake_at is not None and time.monotonic() >= wake_at):
                return {fd for fd, event in events.items() if event != select.POLLOUT}

    def _wake_at(self) -> float | None:
        if not self._jobs and not self._unrecorded:
            return None
        if any(job.cause for job in self._jobs.values()):
            return time.monotonic() + _SWEEP_INTERVAL
        deadlines = [max(job.deadline, job.pause_checked_at + _SWEEP_INTERVAL) for job in self._jobs.values()]
        return min([self._next_disk_check, *deadlines])

    def _reap(self) -> None:
        self._childless, self._limits_in_use, self._process_table = False, None, None
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if job := self._leaders.pop(child[0], None):
                    code = os.waitstatus_to_exitcode(child[1])
                    job.code = code if code >= 0 else 128 - code
                    job.end("exit")
        except ChildProcessError:
            self._childless = True

    def _handle_request(self) -> None:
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
                    if job.stop_with_engine and job.marker not in needed:
                        job.end("stopped")

    def _start(self, request: wire.Request, fds: list[int]) -> None:
        if len(fds) < request["descriptors"]:  # the kernel drops those over this process's limit
            _close_all(fds)
            self._reports += request["marker"].encode() + b" " + status_file.ended(126, "unstarted", 0)
            return
        job = self._jobs[request["marker"]] = _Job(request, fds)
        env = self._env.copy()
        for name in request["withheld"]:
            env.pop(name, None)
        env |= request["env"] | {marks.VARIABLE: marks.variable_for(job.marker)}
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
            job.check_pause()
            for relay in job.relays:
                relay.flush()

    def _check_output(self, job: _Job) -> None:
        """Reports an output file that cannot be written, so that the engine can say so rather than hang."""
        for relay in job.relays:
            if relay.error and not job.reported_unwritable:
                job.reported_unwritable = True
                self._reports += f"{job.marker} unwritable {relay.name} {relay.error}\n".encode()
            if relay.is_stuck:
                job.end("stopped")

    def _advance(self, job: _Job) -> None:
        """Takes the job one step toward its end: deadline, companions, process tree, output, status file."""
        self._check_output(job)
        if time.monotonic() >= job.deadline:
            job.check_pause()
        if job.pause_checked_at >= job.deadline:
            job.end("timeout")
        if not job.cause:
            return
        # Together with the job, or two that ignore SIGTERM would have their grace one after the other.
        companions = [self._jobs[marker] for marker in job.companions if marker in self._jobs]
        for companion in companions:
            companion.end("stopped")
        if job.seconds is None:
            if not (self._is_tree_gone(job) or self._sweep(job)):
                return
            job.seconds = time.monotonic() - job.began
            for relay in job.relays:
                relay.drain()
            self._check_output(job)
        if not companions and (job.abandoned or not any(relay.unwritten for relay in job.relays)):
            self._finish(job)

    def _is_tree_gone(self, job: _Job) -> bool:
        """Whether the job's tree is known to be gone without a sweep.

        Whatever is left of a tree descends from a child of the keeper.
        """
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
        """Takes one step in ending the job's tree. Returns whether it is gone, or cannot be killed."""
        from loomfile.process.tree import ProcessTable, Sweep

        # Once the leader has been reaped, its id is good only for a moment.
        group = job.pid if job.code is None or job.sweep is None else None
        roots = [group] if group else []
        if len(self._jobs) == 1:
            roots.append(os.getpid())  # whatever else is left can only be some job's
        job.sweep = job.sweep or Sweep([job.marker])
        self._process_table = self._process_table or ProcessTable(reaping=True)
        gone = job.sweep.step(self._process_table, roots, group)
        return (gone and job.code is not None) or job.sweep.is_stuck

    def _finish(self, job: _Job) -> None:
        del self._jobs[job.marker]
        self._leaders.pop(job.pid, None)
        if not job.record_end():
            # The engine is told all the same, so that it can report the full disk rather than hang.
            _close_all(job.held)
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
    """Runs the keeper, whose stdin is its socket to the engine."""
    _reset_signals()
    _raise_fd_limit()
    _Keeper(socket.socket(fileno=0)).run()
