"""Which stages wrote the files that a stage is given. Joins check the last of them again, and `apply` judges all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from loomfile.model.graphs import reachable
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot

S = TypeVar("S")  # a stage whose checks can be run again


class Writer(Generic[S]):
    """A stage that succeeded, and whose file changes go on to later stages."""

    def __init__(
        self,
        result: StageResult,
        earlier: Sequence[Writer[S]] = (),
        checked_by: Sequence[S] = (),
        writes: tuple[str, ...] = (),
    ) -> None:
        self.result = result
        self.earlier = earlier  # the last writers of its inputs
        self.checked_by = checked_by  # the stages whose `verify` stands for it after a merge
        self.writes = writes
        self.passed_by: dict[str, S] = {}  # the scripts that have succeeded on its files and left them alone, by name


class Lineage(Generic[S]):
    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[Writer[S], ...]] = {}

    def last_writers(self, snapshot: Snapshot) -> tuple[Writer[S], ...]:
        """Returns one, or one for each branch if the files are a merge."""
        return self._last.get((snapshot.commit, snapshot.history), ())

    def set(self, snapshot: Snapshot, last_writers: Iterable[Writer[S]]) -> None:
        self._last[snapshot.commit, snapshot.history] = tuple(last_writers)

    def last_of_all(self, sides: Sequence[Snapshot]) -> list[Writer[S]]:
        """Returns the sides' last writers, less those that another of them built on."""
        writers = list(dict.fromkeys(writer for side in sides for writer in self.last_writers(side)))
        built_on = reachable(writers, lambda writer: writer.earlier) if writers[1:] else {}
        return [writer for writer in writers if writer not in built_on]

    def all_writers(self, snapshot: Snapshot) -> list[Writer[S]]:
        last = self.last_writers(snapshot)
        return list(dict.fromkeys(last) | reachable(last, lambda writer: writer.earlier))


def checking_stages(writers: Iterable[Writer[S]]) -> list[S]:
    return list(dict.fromkeys(stage for writer in writers for stage in writer.checked_by))
