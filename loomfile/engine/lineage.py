"""Which stages wrote the files that a stage is given. Joins check the last of them again, and `apply` judges all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loomfile.model.files import Files
from loomfile.model.result import Result

if TYPE_CHECKING:
    from loomfile.engine.visit import Visit


@dataclass(frozen=True, eq=False)
class Writer:
    """A stage that succeeded, and whose file changes travel."""

    result: Result
    earlier: tuple[Writer, ...] = ()  # the last writers of its inputs
    checked_by: tuple[Visit, ...] = ()  # the stages whose `verify` stands for it after a merge
    writes: tuple[str, ...] = ()


class Lineage:
    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[Writer, ...]] = {}

    def last_writers(self, files: Files) -> tuple[Writer, ...]:
        """One, or one for each branch if the files are a merge."""
        return self._last.get((files.commit, files.history), ())

    def set(self, files: Files, last_writers: Iterable[Writer]) -> None:
        self._last[files.commit, files.history] = tuple(last_writers)

    def last_of_all(self, sides: Sequence[Files]) -> list[Writer]:
        """The sides' last writers, less those that another of them built on."""
        writers = list(dict.fromkeys(writer for side in sides for writer in self.last_writers(side)))
        built_on = _with_earlier(one for writer in writers for one in writer.earlier) if writers[1:] else {}
        return [writer for writer in writers if writer not in built_on]

    def all_writers(self, files: Files) -> list[Writer]:
        return list(_with_earlier(self.last_writers(files)))


def _with_earlier(writers: Iterable[Writer]) -> dict[Writer, None]:
    found: dict[Writer, None] = {}
    unvisited = list(writers)
    while unvisited:
        if (writer := unvisited.pop()) not in found:
            found[writer] = None
            unvisited += writer.earlier
    return found
