"""Paging a tool's reply: masked, and short enough for a model's context."""

import codecs
import json
from collections.abc import Iterable

from loomfile.model.secrets import MASK

PAGE = 20_000  # characters; clients cut or refuse much more


def page(chunks: Iterable[bytes], offset: int | None = None) -> str:
    """Returns one page. A negative offset counts from the end; None is for a call that cannot be asked for more."""
    # Masked before it is cut, or a secret could be read in two halves.
    texts = codecs.iterdecode(MASK.stream(chunks), "utf-8", "replace")
    start, kept = 0, ""
    for text in texts:
        kept += text
        dropped = max(0, len(kept) + offset) if offset and offset < 0 else min(len(kept), (offset or 0) - start)
        start, kept = start + dropped, kept[dropped:]
        if (offset or 0) >= 0 and len(kept) > PAGE:
            break
    before = f"[cut: {start} characters come before this; offset=0 gives the start]\n" if start else ""
    if len(kept) <= PAGE:
        return before + kept
    rest = f"call again with offset={start + PAGE} for more, or offset=-{PAGE} for the end"
    return f"{before}{kept[:PAGE]}\n[cut: {'the `loom` command prints all of it' if offset is None else rest}]"


def text_page(text: str, offset: int | None = None) -> str:
    return page([text.encode(errors="replace")], offset)


def json_page(data: object, offset: int | None = None) -> str:
    return text_page(json.dumps(MASK.within(data), ensure_ascii=False), offset)
