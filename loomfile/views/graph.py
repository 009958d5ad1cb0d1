"""A graph as text, as Mermaid, as Graphviz's DOT, and as JSON."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from loomfile.state.journal import RunState
from loomfile.views.outline import Box, of_run, tally, walk
from loomfile.views.text import count, safe

# Dark text on a pale fill reads on a light page and on a dark one.
PAINTS = {
    "succeeded": "fill:#dafbe1,stroke:#1a7f37",
    "failed": "fill:#ffebe9,stroke:#cf222e",
    "rejected": "fill:#ffebe9,stroke:#cf222e",
    "waiting": "fill:#fff8c5,stroke:#9a6700",
    "running": "fill:#ddf4ff,stroke:#0969da",
}
UNPAINTED = "fill:#f6f8fa,stroke:#8c959f"
MOST_LANES = 12
MARKS = {"approval": "◆", "group": "■"}


def mermaid(state: RunState) -> str:
    return as_mermaid(_folded(of_run(state)))


def _folded(boxes: Sequence[Box]) -> list[Box]:
    """Returns the boxes with each fan-out as one, so that the picture does not grow with the items."""
    return [
        box._replace(inner=(), notes=[f"{count(len(box.inner), 'item')} ({tally(box.inner)})"])
        if box.fans_out
        else box._replace(inner=_folded(box.inner))
        for box in boxes
    ]


def _ids(boxes: Sequence[Box]) -> dict[str, str]:
    """Returns an id for each box, since names may hold any letters and may be keywords such as `end`."""
    return {box.name: f"s{number}" for number, box in enumerate(walk(boxes))}


def _caption(box: Box) -> list[str]:
    return [safe(line) for line in (box.label, ", ".join(filter(None, [box.status, *box.notes]))) if line]


def as_mermaid(boxes: Sequence[Box]) -> str:
    ids = _ids(boxes)

    def draw(level: Sequence[Box], indent: str) -> Iterator[str]:
        for box in level:
            lines = [re.sub(r"[^\w ,.=-]", lambda found: f"#{ord(found[0])};", line) for line in _caption(box)]
            if box.inner:  # Mermaid leaves room for only one line of a subgraph's title
                yield f'{indent}subgraph {ids[box.name]} ["{" · ".join(lines)}"]'
                yield from draw(box.inner, f"{indent}  ")
                yield f"{indent}end"
            else:
                left, right = ("[[", "]]") if box.fans_out else ("{{", "}}") if box.kind == "approval" else "()"
                yield f'{indent}{ids[box.name]}{left}"{"<br>".join(lines)}"{right}'
        for box in level:
            yield from (f"{indent}{ids[need]} --> {ids[box.name]}" for need in box.waits)
            if box.revise:
                yield f"{indent}{ids[box.name]} -. revise .-> {ids[box.revise]}"

    painted: dict[str, list[str]] = {}
    for box in walk(boxes):
        if box.status and not box.inner:
            painted.setdefault(box.status, []).append(ids[box.name])
    styles = [
        f"  classDef {status} {PAINTS.get(status, UNPAINTED)},color:#1f2328\n  class {','.join(members)} {status}"
        for status, members in painted.items()
    ]
    return "\n".join(["flowchart LR", *draw(boxes, "  "), *styles])


def as_dot(boxes: Sequence[Box]) -> str:
    ids, named = _ids(boxes), {box.name: box for box in walk(boxes)}

    def edge(tail: Box, head: Box, *more: str) -> str:
        """Returns an edge.

        DOT joins only nodes, so a group's runs to a stage inside it and is clipped at its border.
        """
        ends = (("ltail", tail), ("lhead", head))
        options = ", ".join([*(f"{end}=cluster_{ids[box.name]}" for end, box in ends if box.inner), *more])
        last, first = list(walk([tail]))[-1], next(box for box in walk([head]) if not box.inner)
        return f"{ids[last.name]} -> {ids[first.name]}{f' [{options}]' if options else ''}"

    def draw(level: Sequence[Box], indent: str) -> Iterator[str]:
        for box in level:
            label = "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in _caption(box))
            if box.inner:
                yield f'{indent}subgraph cluster_{ids[box.name]} {{\n{indent}  label="{label}"'
                yield from draw(box.inner, f"{indent}  ")
                yield f"{indent}}}"
            else:
                shape = ", shape=box3d" if box.fans_out else ", shape=hexagon" if box.kind == "approval" else ""
                yield f'{indent}{ids[box.name]} [label="{label}"{shape}]'
        for box in level:
            yield from (indent + edge(named[need], box) for need in box.waits)
            if box.revise:
                yield indent + edge(box, named[box.revise], "label=revise", "style=dashed", "constraint=false")

    return "\n".join(
        ["digraph loom {", "  rankdir=LR", "  compound=true", "  node [shape=box]", *draw(boxes, "  "), "}"]
    )


def as_json(boxes: Sequence[Box]) -> dict[str, Any]:
    groups = {inner.name: box.name for box in walk(boxes) for inner in box.inner}
    fields = ("kind", "waits", "revise", "fans_out", "notes")
    return {
        "stages": {
            box.name: {"group": groups.get(box.name), **{field: getattr(box, field) for field in fields}}
            for box in walk(boxes)
        }
    }


def as_text(boxes: Sequence[Box]) -> str:
    """Returns a row for each stage, joined by lanes as `git log --graph` draws them."""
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
