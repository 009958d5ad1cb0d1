"""The engine's requests to its keeper: plain values and open descriptors, over a unix socket.

Both ends run the same interpreter, so `marshal` serves, and costs the keeper no import.
"""

from __future__ import annotations

import marshal
import os
import socket

TYPE_CHECKING = False  # importing `typing` would delay the first job
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, TypedDict

    class Request(TypedDict):
        """A job to start. It comes with descriptors: status, stdout, stderr, then those to hold."""

        marker: str
        stop_file: str
        pause_file: str
        argv: list[str]
        withheld: list[str]
        cwd: str
        env: dict[str, str]
        stdin: str
        timeout: float | None
        merge_stderr: bool
        direct_stdout: bool
        stop_with_engine: bool
        companions: list[str]
        descriptors: int


_HEADER_SIZE = 4
_MOST_DESCRIPTORS = 250


def send(channel: socket.socket, kind: str, content: Any, fds: Sequence[int] = ()) -> None:
    body = marshal.dumps((kind, content))
    message = len(body).to_bytes(_HEADER_SIZE) + body
    sent = socket.send_fds(channel, [message], fds) if fds else 0
    if sent < len(message):
        channel.sendall(message[sent:])


def receive(channel: socket.socket) -> tuple[str, Any, list[int]] | None:
    """Returns the next message's kind, content and descriptors, or None once the engine has gone."""
    fds: list[int] = []
    try:
        header, fds, _, _ = socket.recv_fds(channel, _HEADER_SIZE, _MOST_DESCRIPTORS)
        header += _read(channel, _HEADER_SIZE - len(header))
        kind, content = marshal.loads(_read(channel, int.from_bytes(header)))
    except (EOFError, ConnectionError):
        for fd in fds:
            os.close(fd)
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    return kind, content, fds


def _read(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = channel.recv(size - len(data), socket.MSG_WAITALL)
        if not more:
            raise EOFError
        data += more
    return data
