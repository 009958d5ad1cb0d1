"""Recorded work, across all the runs of a line.

A work never changes once written. What is learnt about it later is appended as a mark:

    closed   its verdict was reported, under the checks with this digest
    passed   it passed its checks
    retired  a later execution has overtaken its effects
    left     the files as they stood when it was last current, where those are not its own
    head     in place: HEAD when it was last current
    refs     a digest of the branches and tags as it left them
    key      its key by today's rules, if it was recorded under earlier ones
    applied  its changes reached the checkout or a branch

The verdict of a group whose rounds ran out is kept here too, since the next `loom up` grants more.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from loomfile.model.work import Work
from loomfile.state.log import Log, Record, read_log, rewrite_log


class Store:
    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        self.works: dict[str, Work] = {}
        self.rejections: dict[str, Work] = {}  # by the result that each sends back
        self.nodes: set[str] = set()
        self.exhausted: dict[str, None] = {}
        self._slots: dict[str, list[Work]] = defaultdict(list)
        self._marks: dict[str, dict[str, Any]] = defaultdict(dict)
        for record in read_log(path):
            if "work" in record:
                self._index(Work.from_json(record["work"]))
            elif "exhausted" in record:
                self.exhausted[record["exhausted"]] = None
            else:
                self._marks[record["mark"]].update(dict.fromkeys(record["works"], record["value"]))
        self._log = Log(path) if writable else None

    def in_slot(self, slot: str) -> Sequence[Work]:
        """Newest first."""
        return self._slots.get(slot, [])[::-1]

    def slots_under(self, prefix: str) -> list[str]:
        """As they were when first asked for."""
        return self._sorted[bisect_left(self._sorted, prefix) : bisect_left(self._sorted, f"{prefix}\U0010ffff")]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._slots)

    def latest(self, slot: str) -> Work | None:
        return self._slots[slot][-1] if slot in self._slots else None

    def conversation(self, work: Work) -> list[Work]:
        """The replies that led up to this one, and itself."""
        replies = [work]
        while earlier := self.works.get(replies[-1].parent or ""):
            replies.append(earlier)
        return replies[::-1]

    def add(self, work: Work) -> None:
        # A lost shell record costs a rerun; a lost reply costs money, and a lost answer someone's time.
        self._append({"work": work.to_json()}, sync=work.kind in ("agent", "approval"))
        self._index(work)

    def key_of(self, work: Work) -> Mapping[str, str]:
        return self.marked("key", work) or work.key

    def marked(self, mark: str, work: Work) -> Any:
        return self._marks[mark].get(work.id)

    def mark(self, mark: str, works: Iterable[Work], value: Any = True) -> None:
        if ids := [work.id for work in works if self.marked(mark, work) != value]:
            self._append({"mark": mark, "works": ids, "value": value})
            self._marks[mark].update(dict.fromkeys(ids, value))

    def exhaust(self, verdict: str) -> None:
        self._append({"exhausted": verdict})
        self.exhausted[verdict] = None

    def keep_only(self, kept: Sequence[Work]) -> None:
        records: list[Record] = [{"work": work.to_json()} for work in kept]
        for mark, values in self._marks.items():
            records += [{"mark": mark, "works": [w.id], "value": values[w.id]} for w in kept if w.id in values]
        rewrite_log(self.path, records + [{"exhausted": verdict} for verdict in list(self.exhausted)[-1000:]])

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _append(self, record: Record, *, sync: bool = False) -> None:
        if self._log:
            self._log.append(record, sync=sync)

    def _index(self, work: Work) -> None:
        self.works[work.id] = work
        self.nodes.add(work.node)
        self._slots[work.slot].append(work)
        self.rejections.update(dict.fromkeys(work.revises, work))
