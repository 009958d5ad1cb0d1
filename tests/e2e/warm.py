"""Runs `loom` in a fork of a process that has already imported it, which saves most of a short command's time.

REAL_STARTS=1 starts a new Python for every command instead. Try it when a test and a run by hand disagree.
"""

import atexit
import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from multiprocessing.connection import Connection, wait

from tests.e2e import fork_server

REAL_STARTS = os.environ.get("REAL_STARTS", "0") not in ("", "0")
SERVER_ENV = {"LANG": "C.UTF-8"}


class Server:
    """A `fork_server.py` process, which runs one command at a time and ends when this process does."""

    def __init__(self, script):
        self.channel, theirs = socket.socketpair()
        self.connection = Connection(os.dup(self.channel.fileno()))
        with theirs:
            # Forks keep the server's sys.stdin, sys.stdout and sys.stderr, so these are of the kinds that they get.
            self.process = subprocess.Popen(
                [sys.executable, fork_server.__file__, script, str(theirs.fileno())],
                env=SERVER_ENV,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(self.close)

    def run(self, argv, cwd, env, timeout):
        deadline, pid = time.monotonic() + timeout, None
        env = {name: os.fspath(value) for name, value in env.items()}
        command = {"arguments": argv[1:], "cwd": os.path.abspath(cwd), "env": env, "umask": _umask()}
        (stdout, their_stdout), (stderr, their_stderr) = _pipe(), _pipe()
        with stdout, stderr:
            try:
                with open(os.devnull, "r+b") as their_stdin, their_stdout, their_stderr:
                    streams = [file.fileno() for file in (their_stdin, their_stdout, their_stderr)]
                    socket.send_fds(self.channel, [b"."], streams)
                self.connection.send(command)
                pid = self.connection.recv()
                output = _read_to_end([stdout, stderr], deadline)
                _ready([self.connection], deadline)
                return subprocess.CompletedProcess(argv, self.connection.recv(), *output)
            except (EOFError, ConnectionError):
                raise RuntimeError(f"the fork server died:\n{self.close()}") from None
            except BaseException as error:
                if pid and not self.connection.poll():
                    os.kill(pid, signal.SIGKILL)
                self.close()
                if isinstance(error, TimeoutError):
                    raise subprocess.TimeoutExpired(argv, timeout) from None
                raise

    def close(self):
        """Ends the server, and returns what it wrote to stderr."""
        atexit.unregister(self.close)
        self.connection.close()
        self.channel.close()
        return self.process.communicate()[1].decode(errors="replace")


# Servers take turns. Each has its own hash seed, so a key that depends on the order of a set still fails tests.
_idle = deque([None, None])


def run(argv, *, cwd, env, timeout, real=False):
    """Runs a `loom` command with no input, and returns a CompletedProcess with its output as text."""
    read_at_start = {name: value for name, value in env.items() if name.startswith(fork_server.READ_AT_START)}
    if real or REAL_STARTS or read_at_start != SERVER_ENV:
        return _start_python(argv, cwd, env, timeout)
    try:
        server = _idle.popleft() or Server(argv[0])
    except IndexError:  # other threads are using every server
        return _start_python(argv, cwd, env, timeout)
    try:
        return server.run(argv, cwd, env, timeout)
    finally:
        _idle.append(None if server.connection.closed else server)


def _start_python(argv, cwd, env, timeout):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "surrogateescape"}
    return subprocess.run(argv, cwd=cwd, env=env, timeout=timeout, **options)


def _umask():
    os.umask(current := os.umask(0o022))
    return current


def _pipe():
    reading, writing = os.pipe()
    return io.FileIO(reading), io.FileIO(writing, "w")


def _ready(sources, deadline):
    left = deadline - time.monotonic()
    if left <= 0 or not (ready := wait(sources, left)):
        raise TimeoutError
    return ready


def _read_to_end(pipes, deadline):
    """Returns the text of each pipe, decoded as `subprocess` does."""
    data, unfinished = {pipe: bytearray() for pipe in pipes}, list(pipes)
    while unfinished:
        for pipe in _ready(unfinished, deadline):
            data[pipe] += (chunk := pipe.read(65536))
            if not chunk:
                unfinished.remove(pipe)
    return [io.TextIOWrapper(io.BytesIO(each), errors="surrogateescape").read() for each in data.values()]
