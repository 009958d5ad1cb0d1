"""Which stages wrote the files that a stage is given. Joins check the last of them again, and `apply` judges all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot

if TYPE_CHECKING:
    from loomfile.engine.stage_run import StageRun


@dataclass(frozen=True, eq=False)
class Writer:
    """A stage that succeeded, and whose file changes travel."""

    result: StageResult
    earlier: tuple[Writer, ...] = ()  # the last writers of its inputs
    checked_by: tuple[StageRun, ...] = ()  # the stages whose `verify` stands for it after a merge
    writes: tuple[str, ...] = ()


class Lineage:
    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[Writer, ...]] = {}

    def last_writers(self, snapshot: Snapshot) -> tuple[Writer, ...]:
        """One, or one for each branch if the files are a merge."""
        return self._last.get((snapshot.commit, snapshot.history), ())

    def set(self, snapshot: Snapshot, last_writers: Iterable[Writer]) -> None:
        self._last[snapshot.commit, snapshot.history] = tuple(last_writers)

    def last_of_all(self, sides: Sequence[Snapshot]) -> list[Writer]:
        """The sides' last writers, less those that another of them built on."""
        writers = list(dict.fromkeys(writer for side in sides for writer in self.last_writers(side)))
        built_on = _with_earlier(one for writer in writers for one in writer.earlier) if writers[1:] else {}
        return [writer for writer in writers if writer not in built_on]

    def all_writers(self, snapshot: Snapshot) -> list[Writer]:
        return list(_with_earlier(self.last_writers(snapshot)))


def _with_earlier(writers: Iterable[Writer]) -> dict[Writer, None]:
    found: dict[Writer, None] = {}
    unvisited = list(writers)
    while unvisited:
        if (writer := unvisited.pop()) not in found:
            found[writer] = None
            unvisited += writer.earlier
    return found
