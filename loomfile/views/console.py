"""Writing to stderr, where progress goes, and to stdout, where results go."""

import codecs
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

import click

from loomfile.model.secrets import MASK
from loomfile.views.text import in_ci_log, inert

LONGEST_LINE = 16 << 20


@cache
def _in_color() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


def paint(text: str, color: str | None, *, bold: bool = False) -> str:
    if not _in_color():
        return text
    return click.style(text, fg=color, bold=bold or None)


def tell(text: str = "") -> None:
    """Writes text that is inert already to stderr. A closed stderr is no reason to stop a run."""
    with suppress(OSError):
        sys.stderr.write(f"{MASK(text)}\n")
        sys.stderr.flush()


def say(text: str = "") -> None:
    tell(inert(MASK(text)))


def emit(chunks: Iterable[bytes]) -> None:
    """Writes to stdout, masked. A pipe or a file gets it exact; a terminal or a CI runner gets it inert."""
    if sys.stdout.isatty() or (in_ci_log() and not _is_file(sys.stdout.fileno())):
        chunks = (inert(text).encode() for text in _whole_lines(MASK.stream(chunks)))
    for chunk in MASK.stream(chunks):
        sys.stdout.buffer.write(chunk)
    sys.stdout.buffer.flush()


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yields whole lines, since a runner's command may straddle two chunks. An endless line is broken up."""
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        lines, newline, rest = (rest + text).rpartition("\n")
        yield lines + newline
        if len(rest) > LONGEST_LINE:
            yield f"{rest}\n"
            rest = ""
    yield rest


def _is_file(fd: int) -> bool:
    return os.path.isfile(f"/dev/fd/{fd}")


def emit_text(text: str) -> None:
    emit([text.encode(errors="surrogateescape"), b"\n"])


def emit_json(data: object, *, indent: int | None = 2) -> None:
    text = json.dumps(MASK.within(data), indent=indent)
    sys.stdout.write(f"{text.replace('##', '#' + chr(92) + 'u0023') if in_ci_log() else text}\n")
    sys.stdout.flush()
