"""Other people's text, made fit for a report: masked, free of control sequences, and of bounded size."""

from collections.abc import Iterable

from loomfile.model.secrets import MASK
from loomfile.views.words import inert


def safe(text: str) -> str:
    """Masked twice, since taking control sequences out can break a secret up, or put one together."""
    return MASK(inert(MASK(text)))


def excerpt(chunks: Iterable[bytes], limit: int, whole: str = "") -> str:
    """Head and tail around a marker, which names the command `whole`. Masked first, so no cut halves a secret."""
    head, tail, size, half = b"", b"", 0, limit // 2
    for chunk in MASK.stream(chunks):
        room = half - len(head)
        head, tail, size = head + chunk[:room], (tail + chunk[room:])[-half:], size + len(chunk)
    if not (cut := size - len(head) - len(tail)):
        return safe((head + tail).decode(errors="replace"))
    marker = f"\n[... {cut:,} bytes cut{f'; `{whole}` prints them' if whole else ''} ...]\n"
    return safe(head.decode(errors="ignore") + marker + tail.decode(errors="ignore"))
