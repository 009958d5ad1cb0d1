"""Reading a process's output files as they grow."""

import os
from pathlib import Path

from loomfile.agents.adapter import Reader

SHOWN_PER_LOOK = 8192
CHUNK = 1 << 20
LONGEST_LINE = 64 << 20


class Tail:
    """The new lines of a file, for display. Of a flood it gives the end, and says how much it passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._at = 0

    def lines(self, *, last: bool) -> list[str]:
        try:
            size = os.stat(self._path).st_size
        except FileNotFoundError:
            return []
        if size <= self._at:
            return []
        skipped = max(0, size - self._at - SHOWN_PER_LOOK)
        with open(self._path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), SHOWN_PER_LOOK, self._at + skipped)
        if not last and not skipped:
            data = data[: data.rfind(b"\n") + 1]
        self._at += skipped + len(data)
        lines = data.decode(errors="replace").splitlines()
        return [f"[{skipped} bytes not shown here; `loom logs` has them]", *lines] if skipped else lines


class Stream:
    """Every line of an agent's stdout, fed to its adapter's reader."""

    def __init__(self, path: Path, reader: Reader) -> None:
        self._path = path
        self._reader = reader
        self._at = 0
        self._partial = bytearray()

    def lines(self, *, last: bool) -> list[str]:
        shown: list[str] = []
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._at)
                while not self._reader.hopeless or last:
                    if not (piece := file.readline(CHUNK)):
                        break
                    self._partial += piece
                    if piece.endswith(b"\n") or len(self._partial) > LONGEST_LINE:
                        shown += self._feed()
                self._at = file.tell()
        if last and self._partial:
            shown += self._feed()
        return (
            [f"[{len(shown) - 200} lines not shown here; `loom logs` has them]", *shown[-200:]]
            if shown[200:]
            else shown
        )

    def _feed(self) -> list[str]:
        line, self._partial = bytes(self._partial), bytearray()
        return self._reader.feed(line)
