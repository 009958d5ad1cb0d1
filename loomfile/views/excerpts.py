"""Other people's text, made fit for a report: masked, free of control sequences, and of bounded size."""

from collections.abc import Iterable

from loomfile.model.secrets import MASK
from loomfile.views.words import inert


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
