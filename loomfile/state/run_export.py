"""One run's records as they travel between clones, and what they point at: texts, snapshots, logs and answers."""

import re
from collections.abc import Iterator
from typing import Any

from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.text import Text
from loomfile.state.archive import DIGEST, JOB, RUN, Unfit
from loomfile.state.events import parse_events
from loomfile.state.journal import RunState
from loomfile.state.log import Record

GIT_ID = r"[0-9a-f]{40}|[0-9a-f]{64}"
PATH = r"(?!/)(?!(.*/)?\.\.(/|\Z))[^\0]+"
# A worktree, a folder to try a change in, and a conversation that a CLI keeps on its own disk.
LOCAL_FIELDS = ("place", "site", "folder", "conversation")


class RunExport:
    def __init__(self, run: str, events: list[Record], results: list[Record]) -> None:
        self.events = events  # of its journal
        self.results = results  # of the results log
        self.state = RunState(run, parse_events(events))
        self.jobs: list[Record] = [record["work"] for record in results if "work" in record]
        for record in self.records():
            for name in LOCAL_FIELDS:
                record.pop(name, None)

    def records(self) -> Iterator[Record]:
        """Yields the stored events and jobs, which name their common fields alike."""
        yield from (event["work"] if event["event"] == "job" else event for event in self.events)
        yield from self.jobs

    def job_ids(self) -> set[str]:
        return {*self.state.jobs, *(job["id"] for job in self.jobs)}

    def used_ids(self) -> set[str]:
        """Returns the jobs that the run's results rest on.

        The result of a group or a fan-out lists one digest in place of its parts' jobs. Those are left out.
        """
        return {job_id for job_id in self.state.used if not re.fullmatch(DIGEST, job_id)}

    def texts(self) -> Iterator[Text]:
        for record in self.records():
            for holder in (record, *record.get("handoffs", ())):
                yield from (holder[name] for name in ("text", "handoff", "stderr") if name in holder)

    def snapshots(self) -> list[Snapshot]:
        """Returns the snapshots that reading the run, or going on with it, can ask for."""
        of_jobs = [snapshot for record in (*self.jobs, *self._left()) for snapshot in _snapshots_in(record)]
        return [*self.state.snapshots(), *of_jobs]

    def _left(self) -> list[Record]:
        return [{"files": record["value"]} for record in self.results if record.get("mark") == "left"]

    def check(self) -> None:
        """Raises Unfit unless every id and path has its shape, since they become file names and arguments of git."""
        _require(RUN, self.state.id)
        _require(JOB, *self.job_ids(), *self.used_ids())
        _require(DIGEST, *self.state.asks, *(text["blob"] for text in self.texts() if not isinstance(text, str)))
        _require(GIT_ID, *(ask.base_tree for ask in self.state.asks.values() if ask.base_tree is not None))
        heads = [record["value"] for record in self.results if record.get("mark") == "head"]
        _require(GIT_ID, *filter(None, (self.state.created.head, *heads)))
        for job in (*self.state.jobs.values(), *map(JobRecord.from_json, self.jobs)):
            _require(JOB, *filter(None, (job.logs, job.call.parent)))
        for record in (*self.records(), *self._left()):
            _require(PATH, *record.get("change", {}).get("paths", ()))
            for snapshot in _snapshots_in(record):
                _require(GIT_ID, snapshot.tree, snapshot.commit, *filter(None, (snapshot.head, snapshot.staged)))
                _require(PATH, *snapshot.folders)
                for path, artifact in snapshot.artifacts.items():
                    _require(PATH, path)
                    _require(GIT_ID, artifact.blob)
                    _require(r"[0-7]{6}", artifact.mode)
        for record in self.results:
            if "work" not in record and not isinstance(record.get("exhausted"), str):
                _require(JOB, *record["works"])
                _require(r"\w+", record["mark"] if "value" in record else None)
        if self.state.open_jobs or not self.state.has_started:
            raise Unfit("holds a run that was under way")


def _snapshots_in(record: Record) -> Iterator[Snapshot]:
    if "change" in record:
        yield from Change.from_json(record["change"])[:2]
    for name in ("base", "origin", "result", "files"):
        if isinstance(record.get(name), dict):
            yield Snapshot.from_json(record[name])


def _require(shape: str, *values: Any) -> None:
    for value in values:
        if not (isinstance(value, str) and re.fullmatch(shape, value, re.DOTALL)):
            raise Unfit(f"names {value!r}, which is no id or path within a run")
