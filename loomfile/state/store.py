"""The results log: the recorded jobs of all of a project's runs.

A job never changes once written. What is learnt about it later is appended as a mark:

    closed, passed, retired   its state; see `cache.states`
    left, head, refs          when it was last current; see `cache.file_rules`
    key                       its key by today's rules; see `cache.version_1`
    kept                      a reply or, in place, a script that was kept on changed files, which --restart redoes
    left behind               an edit that is in no result; see `engine.edits`
    applied                   its changes reached the checkout or a branch

The verdict of a group whose rounds ran out is kept here too, since the next `loom up` grants more.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from loomfile.model.job import JobRecord
from loomfile.state.log import Log, Record, read_log, rewrite_log


class JobStore:
    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        self.writable = writable
        self.jobs: dict[str, JobRecord] = {}
        self.rejections: dict[str, JobRecord] = {}  # by the result that each sends back
        self.nodes: set[str] = set()
        self.exhausted: dict[str, None] = {}
        self._by_instance: dict[str, list[JobRecord]] = defaultdict(list)
        self._marks: dict[str, dict[str, Any]] = defaultdict(dict)
        for record in read_log(path):
            if "work" in record:
                self._index(JobRecord.from_json(record["work"]))
            elif "exhausted" in record:
                self.exhausted[record["exhausted"]] = None
            else:
                self._marks[record["mark"]].update(dict.fromkeys(record["works"], record["value"]))
        self._log = Log(path) if writable else None

    def of_instance(self, instance_id: str) -> Sequence[JobRecord]:
        """Returns the instance's jobs, newest first."""
        return self._by_instance.get(instance_id, [])[::-1]

    def instances_under(self, prefix: str) -> list[str]:
        """Returns the instance ids with that prefix, of those that were recorded when it was first called."""
        return self._sorted[bisect_left(self._sorted, prefix) : bisect_left(self._sorted, f"{prefix}\U0010ffff")]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._by_instance)

    def latest(self, instance_id: str) -> JobRecord | None:
        return self._by_instance[instance_id][-1] if instance_id in self._by_instance else None

    def conversation(self, job: JobRecord) -> list[JobRecord]:
        """Returns the replies that led up to this one, and itself."""
        replies = [job]
        while earlier := self.jobs.get(replies[-1].call.parent or ""):
            replies.append(earlier)
        return replies[::-1]

    def last_reply(self, job: JobRecord) -> JobRecord | None:
        """Returns the last job of its conversation that did not fail, which may be itself."""
        return next((one for one in reversed(self.conversation(job)) if not one.outcome.reason), None)

    def add(self, job: JobRecord) -> None:
        # A lost shell record costs a rerun; a lost reply costs money, and a lost answer someone's time.
        self._append({"work": job.to_json()}, sync=job.kind in ("agent", "approval", "edit"))
        self._index(job)

    def key_of(self, job: JobRecord) -> Mapping[str, str]:
        return self.marked("key", job) or job.key

    def marked(self, mark: str, job: JobRecord) -> Any:
        return self._marks[mark].get(job.id)

    def mark(self, mark: str, jobs: Iterable[JobRecord], value: Any = True) -> None:
        if ids := [job.id for job in jobs if self.marked(mark, job) != value]:
            self._append({"mark": mark, "works": ids, "value": value})
            self._marks[mark].update(dict.fromkeys(ids, value))

    def exhaust(self, verdict: str) -> None:
        self._append({"exhausted": verdict})
        self.exhausted[verdict] = None

    def keep_only(self, kept: Sequence[JobRecord]) -> None:
        records: list[Record] = [{"work": job.to_json()} for job in kept]
        for mark, values in self._marks.items():
            records += [{"mark": mark, "works": [w.id], "value": values[w.id]} for w in kept if w.id in values]
        rewrite_log(self.path, records + [{"exhausted": verdict} for verdict in list(self.exhausted)[-1000:]])

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _append(self, record: Record, *, sync: bool = False) -> None:
        if self._log:
            self._log.append(record, sync=sync)

    def _index(self, job: JobRecord) -> None:
        self.jobs[job.id] = job
        self.nodes.add(job.node)
        self._by_instance[job.instance_id].append(job)
        self.rejections.update(dict.fromkeys(job.decision.revises, job))
