"""An append-only file of JSON lines that begins with its format's version.

A record counts once its newline is on disk. A crash or a full disk can leave half of one at the end;
readers pass over it and the next writer cuts it off.
"""

import errno
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from loomfile.model.errors import LoomError, UsageError

FORMAT = 1
Record = dict[str, Any]
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def check_format(path: Path, found: object) -> None:
    if found != FORMAT:
        raise UsageError(
            f"{path} has format version {found}, and this loom reads version {FORMAT}",
            "Upgrade loom to the version that wrote it.",
        )


def read_log(path: Path) -> list[Record]:
    """Returns the whole records after the format's line, or none if there is no file."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    records = _parse_lines(lines)
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise LoomError(f"{path}:{number} is damaged", "Remove that line, or the file, to go on.")
        if number == 1:
            check_format(path, record.get("format"))
    return records[1:]


def _parse_lines(lines: list[bytes]) -> list[Any]:
    """Returns each line's value, or None for a damaged one. One call for all of them takes 40% less time."""
    values = _parse(b"[" + b",".join(lines) + b"]")
    if isinstance(values, list) and len(values) == len(lines):
        return values
    return [_parse(line) for line in lines]


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return None


def write_whole(path: Path, data: bytes, *, exclusive: bool = False, drafts: Path | None = None) -> None:
    """Writes a file atomically. With `exclusive` the first writer wins, and others get FileExistsError."""
    draft = (drafts or path.parent) / f".{path.name}.{os.getpid()}.tmp"
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(draft, path)
    except OSError as error:
        if drafts and error.errno == errno.EXDEV:  # `.loom` may be a volume or a link to another disk
            return write_whole(path, data, exclusive=exclusive)
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def rewrite_log(path: Path, records: Iterable[Record]) -> None:
    write_whole(path, b"".join(map(_line, [{"format": FORMAT}, *records])))


def _line(record: Record) -> bytes:
    return _ENCODER.encode(record).encode() + b"\n"


class Log:
    """Appends to a log as its only writer. The caller holds the project's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            size = path.read_bytes().rfind(b"\n") + 1
            os.ftruncate(self._fd, size)
        self._size = size
        if not size:
            self.append({"format": FORMAT})

    def append(self, record: Record, *, sync: bool = False) -> None:
        # The end moves only after a whole record, so the next one overwrites what a failed write left.
        data, written = _line(record), 0
        try:
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self._size + written)
            self._size += written
            if sync:
                os.fsync(self._fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def close(self) -> None:
        os.close(self._fd)
