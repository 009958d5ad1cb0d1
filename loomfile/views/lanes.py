"""A graph as text: a stage a row, joined by lanes as `git log --graph` draws them."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from loomfile.views.outline import Box

MOST_LANES = 12
MARKS = {"approval": "◆", "group": "■"}


def as_text(boxes: Sequence[Box]) -> str:
    rows = list(_rows(boxes))
    widest = max(_width(left) for left, _ in rows)
    return "\n".join(f"{left}{' ' * (widest - _width(left))}   {notes}".rstrip() for left, notes in rows)


def _width(text: str) -> int:
    letters = [letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me")]
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in letters)


def _rows(boxes: Sequence[Box]) -> Iterator[tuple[str, str]]:
    drawn = list(_lanes(boxes))
    span = max(len(row) for row, _ in drawn)
    in_words = span > 2 * MOST_LANES
    labels = {box.name: box.label for box in boxes}
    for box, (row, below) in zip(boxes, drawn, strict=True):
        notes = [*box.notes, *([f"a rejection revises {labels[box.revise]}"] if box.revise else [])]
        if in_words:
            row, below, span = MARKS.get(box.kind or "", "●"), "", 1
            notes += [f"after {' + '.join(labels[need] for need in box.waits)}"] if box.waits else []
        yield f"{row:<{span}} {box.label}{'[]' * box.fans_out}", ", ".join(notes)
        if box.inner:
            yield from ((f"{below:<{span}}   {left}", said) for left, said in _rows(box.inner))
        if box is not boxes[-1] and not in_words:
            yield below, ""


def _lanes(boxes: Sequence[Box]) -> Iterator[tuple[str, str]]:
    """Yields each stage's row and the lanes that go on below it. A lane lasts until its last reader."""
    readers = Counter(need for box in boxes for need in box.waits)
    lanes: list[str | None] = []
    for box in boxes:
        readers.subtract(box.waits)
        joined = [lanes.index(need) for need in box.waits]
        ending = [lanes.index(need) for need in box.waits if not readers[need]]
        if not ending and None not in lanes:
            lanes.append(None)
        own = min(ending) if ending else lanes.index(None)
        left, right = min([own, *joined]), max([own, *joined])
        row = ""
        for at, lane in enumerate(lanes):
            shapes = "╰┴╯" if at in ending else "├┼┤" if at in joined else "│││" if lane else "───"
            if at == own:
                row += MARKS.get(box.kind or "", "●")
            elif left <= at <= right:
                row += shapes[(at > left) + (at == right)]
            else:
                row += "│" if lane else " "
            row += "─" if left <= at < right else " "
        lanes = [None if at in ending else lane for at, lane in enumerate(lanes)]
        lanes[own] = box.name if readers[box.name] else None
        yield row.rstrip(), " ".join("│" if lane else " " for lane in lanes).rstrip()
