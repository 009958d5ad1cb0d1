"""The file that `loom export` writes: a zip of one run's records, and the texts, snapshots and logs they name."""

import json
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loomfile.model.errors import UsageError
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.text import Text
from loomfile.state.events import parse_events
from loomfile.state.journal import RunState
from loomfile.state.log import FORMAT, Record, check_format

MANIFEST = "manifest.json"
REF = r"refs/(?!.*\.\.)[^\x00-\x20~^:?*\[\\]+"
JOURNAL, RESULTS, PACK = "journal.jsonl", "results.jsonl", "snapshots.pack"
RUN = r"\d{8}-\d{6}-[0-9a-f]{4}"
JOB = rf"{RUN}/\d{{1,9}}"
DIGEST = r"[0-9a-f]{20}"
LOG = r"(service-[^/\0]{1,200}/)?(stdout|stderr|prompt\.md)"
ENTRY = re.compile(rf"{MANIFEST}|{JOURNAL}|{RESULTS}|{PACK}|(blobs|answers)/{DIGEST}|logs/{JOB}/{LOG}")
MOST_ENTRIES = 200_000
MOST_BYTES = 2 << 30
MOST_RECORD_BYTES = 256 << 20  # of a file that is parsed in memory
GIT_ID = r"[0-9a-f]{40}|[0-9a-f]{64}"
PATH = r"(?!/)(?!(.*/)?\.\.(/|\Z))[^\0]+"
# A worktree, a folder to try a change in, and a conversation that a CLI keeps on its own disk.
LOCAL_FIELDS = ("place", "site", "folder", "conversation")


class Unfit(Exception):
    """Raised for an archive that cannot be used. The message is worded to follow the archive's name."""


def may_replace(path: Path) -> bool:
    """Whether the path is an empty file or an earlier export."""
    if not zipfile.is_zipfile(path):
        return path.is_file() and not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return {MANIFEST, JOURNAL} <= set(archive.namelist())


def write_archive(folder: Path, streams: Mapping[str, Iterable[bytes]], manifest: Record, path: Path) -> None:
    """Zips the folder's files and the named streams. `path` is replaced whole, or not at all."""
    files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    names = [*files, *streams]
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(MANIFEST, json.dumps({"format": FORMAT, **manifest, "entries": names}, indent=2))
            for name in files:
                archive.write(folder / name, name)
            for name, chunks in streams.items():
                with archive.open(name, "w", force_zip64=True) as entry:  # its size is not known yet
                    entry.writelines(chunks)
            _check_sizes(archive.infolist())
        draft.replace(path)
    except Unfit as why:
        raise UsageError(f"the archive {why}", "Nothing was written.") from None
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: Path, folder: Path) -> Record:
    """Unpacks an archive into `folder`, and returns its manifest."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            _check_sizes(entries)
            manifest: Record = json.loads(archive.read(MANIFEST))
            check_format(path, manifest["format"])
            for entry in entries:
                if not ENTRY.fullmatch(entry.filename) or stat.S_IFMT(entry.external_attr >> 16) & ~stat.S_IFREG:
                    raise Unfit(f"holds {entry.filename!r}, which is no plain file of a run")
            if sorted(archive.namelist()) != sorted({MANIFEST, JOURNAL, RESULTS, PACK, *manifest["entries"]}):
                raise Unfit("is damaged: it does not hold the files that its manifest lists")
            for entry in entries:
                (folder / entry.filename).parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the size that was checked, and compares the checksum there.
                with archive.open(entry) as source, (folder / entry.filename).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise Unfit(f"is damaged, or not from `loom export`: {error}") from None
    return manifest


def _check_sizes(entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > MOST_ENTRIES:
        raise Unfit(f"holds {len(entries):,} files, over the limit of {MOST_ENTRIES:,}")
    if (size := sum(entry.file_size for entry in entries)) > MOST_BYTES:
        raise Unfit(f"unpacks to {size:,} bytes, over the limit of {MOST_BYTES >> 30} GiB")
    for entry in entries:
        # Only these two methods let zipfile bound what one read unpacks.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.header_offset < 0:
            raise Unfit(f"is damaged: {entry.filename!r} cannot be unpacked")
        if not entry.filename.startswith(("blobs/", "logs/", PACK)) and entry.file_size > MOST_RECORD_BYTES:
            raise Unfit(f"holds a {entry.filename!r} over the limit of {MOST_RECORD_BYTES >> 20} MiB")


class RunExport:
    """One run's records as they are stored. They stay raw, so that fields of a later loom survive the trip."""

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
                _require(GIT_ID, *filter(None, snapshot.refs.values()))
                _require(REF, *snapshot.refs, *filter(None, [snapshot.branch and f"refs/heads/{snapshot.branch}"]))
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
