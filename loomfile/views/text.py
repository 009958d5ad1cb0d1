"""Formatting values, and making other people's text safe for a terminal, a CI runner or a report."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from loomfile.model.job import Revision
from loomfile.model.secrets import MASK
from loomfile.model.snapshot import some_of
from loomfile.model.text import ESCAPES
from loomfile.model.usage import Usage

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
RUNNER_COMMANDS = re.compile(r"^((?:[^\S\n]|\ufeff)*:)(?=:)|(#)(?=#\[|#vso\[)", re.MULTILINE)
REVISED = {"revise": "revised by", "edit": "edited by", "chat": "revised in a chat by"}
COLORS = {
    "succeeded": "green",
    "failed": "red",
    "rejected": "red",
    "waiting": "yellow",
    "cancelled": "yellow",
    "running": "cyan",
}


@cache
def in_ci_log() -> bool:
    return "GITHUB_ACTIONS" in os.environ or "TF_BUILD" in os.environ


def inert(text: str) -> str:
    if not text.isprintable():
        text = CONTROLS.sub("\ufffd", ESCAPES.sub("", text.replace("\r\n", "\n").replace("\r", "\n")))
    return RUNNER_COMMANDS.sub("\\1\\2\u200b", text) if in_ci_log() else text


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def cost(usage: Usage | Mapping[str, Any] | None, leaves_out: Sequence[str] = ()) -> list[str]:
    """Returns the tokens and the dollars, where known. `leaves_out` names the CLIs that reported no cost."""
    known = usage if isinstance(usage, Usage) else Usage(**usage or {})
    dollars = [f"${known.usd:.2f}" if known.usd >= 0.1 else f"${known.usd:.4f}"] if known.usd else []
    figures = [f"{known.tokens:,} tokens", *dollars] if known.tokens else dollars
    if not (figures and leaves_out):
        return figures
    names = " and ".join(leaves_out)
    return [*figures, f"not counting calls of {names} that report no cost" if dollars else f"no cost from {names}"]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def who_revised(revisions: Iterable[Revision | Mapping[str, str]]) -> list[str]:
    """Returns who did what to a result, such as `edited by ann`, with each phrase once."""
    fields = (one._asdict() if isinstance(one, Revision) else one for one in revisions)
    phrases = Counter(f"{REVISED[one['action']]} {one['by']}" for one in fields)
    return [phrase if times == 1 else f"{phrase} {times} times" for phrase, times in phrases.items()]


def first_line(text: str) -> str:
    return MASK(text).strip().partition("\n")[0].rstrip(":")


def indented(text: str) -> str:
    return "\n".join(f"  {line}".rstrip() for line in text.split("\n"))


def table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> str:
    from tabulate import tabulate

    cells = [[inert(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True)


def failed_merge(reason: str) -> str:
    """Returns the heading for a run whose last branches could not be joined."""
    return f"The stages' changes {'cannot be merged' if reason == 'conflict' else 'fail their checks once merged'}"


def committed_warning(paths: Sequence[str]) -> str:
    """Names the user's uncommitted files that stages have committed, if there are any."""
    if not paths:
        return ""
    return f"A stage has committed uncommitted work of yours, which a push would publish: {some_of(paths, 30)}"


def safe(text: str) -> str:
    """Returns the text masked and inert. Taking control sequences out can split or join a secret, so it masks twice."""
    return MASK(inert(MASK(text)))


def excerpt(chunks: Iterable[bytes], limit: int, whole: str = "") -> str:
    """Returns the head and tail around a marker that names the command `whole`. It masks before it cuts."""
    head, tail, size, half = b"", b"", 0, limit // 2
    for chunk in MASK.stream(chunks):
        room = half - len(head)
        head, tail, size = head + chunk[:room], (tail + chunk[room:])[-half:], size + len(chunk)
    if not (cut := size - len(head) - len(tail)):
        return safe((head + tail).decode(errors="replace"))
    marker = f"\n[... {cut:,} bytes cut{f'; `{whole}` prints them' if whole else ''} ...]\n"
    return safe(head.decode(errors="ignore") + marker + tail.decode(errors="ignore"))
