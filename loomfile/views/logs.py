"""What a stage's processes printed."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from loomfile.model.job import JobRecord
from loomfile.model.secrets import MASK
from loomfile.model.usage import Usage
from loomfile.state.envelope import revision_json
from loomfile.state.journal import StageJob
from loomfile.state.project import Project
from loomfile.views.console import emit, say
from loomfile.views.text import who_revised

CHUNK = 1 << 16


class JobLog:
    """Reads one job's output. Each reading goes on from the last."""

    def __init__(self, project: Project, job_id: str, job: JobRecord | None, *, raw: bool) -> None:
        self._folder = project.job(job_id)
        self._read: dict[Path, int] = {}
        self._reader = None
        self._said = ""
        if job and job.call.adapter and job.call.cli and not raw:
            from loomfile.agents.registry import reader_for

            self._reader = reader_for(job.call.adapter, job.call.cli, Usage(), job.call.schema)

    def streams(self, *, ended: bool = True) -> Iterator[tuple[str, Iterator[bytes]]]:
        yield "stdout", self._transcript(ended) if self._reader else self._chunks(self._folder / "stdout", ended)
        yield "stderr", self._chunks(self._folder / "stderr", ended)
        for service in sorted(self._folder.glob("service-*")):
            yield service.name, self._chunks(service / "stdout", ended)

    def _chunks(self, path: Path, ended: bool) -> Iterator[bytes]:
        """Yields what is new in a file: whole lines only, while the process runs."""
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._read.get(path, 0))
            while chunk := file.read(CHUNK):
                if not ended and not chunk.endswith(b"\n"):
                    chunk += file.readline(CHUNK * 1024)
                    chunk = chunk if len(chunk) > CHUNK * 1024 else chunk[: chunk.rfind(b"\n") + 1]
                if not chunk:
                    break
                file.seek(self._read.setdefault(path, 0) + len(chunk))
                self._read[path] += len(chunk)
                yield chunk

    def _transcript(self, ended: bool) -> Iterator[bytes]:
        """Yields an agent's event stream as the lines that `loom up` shows, then its reply if they cut it."""
        assert self._reader
        partial = bytearray()
        for chunk in self._chunks(self._folder / "stdout", ended):
            *events, rest = chunk.split(b"\n")
            for event in events:
                for said in self._reader.feed(bytes(partial + event)):
                    self._said = said
                    yield f"{said}\n".encode(errors="replace")
                partial.clear()
            partial += rest
        if ended and (text := self._reader.finish(0, "").text) and text.strip() != self._said:
            yield f"\n{text}\n".encode(errors="replace")


def print_logs(project: Project, jobs: Sequence[StageJob], stage: str | None, *, raw: bool) -> None:
    """Prints all that these jobs have written, the unfinished last line of a running one too."""
    follow_logs(project, [[job._replace(ended=True) for job in jobs]], stage, raw=raw)


def follow_logs(project: Project, polls: Iterable[Sequence[StageJob]], stage: str | None, *, raw: bool) -> None:
    """Prints what is new at each poll, which lists every job so far."""
    logs: dict[str, JobLog | None] = {}  # None once it is printed to its end
    for jobs in polls:
        for job in jobs:
            if job.id not in logs:
                if revision := job.by_hand:
                    say(f"loom: {job.label} was {who_revised([revision])[0]}, which leaves no logs")
                elif not project.job(job.id).exists():
                    say(f"loom: the logs of {job.label} were cleaned away")
                logs[job.id] = None if revision else JobLog(project, job.id, job.record, raw=raw)
            if log := logs[job.id]:
                _print_new(log, job, named=stage not in (job.stage, job.label))
                logs[job.id] = None if job.ended else log


def _print_new(log: JobLog, job: StageJob, *, named: bool) -> None:
    for stream, chunks in log.streams(ended=job.ended):
        words = (named and job.label, stream.startswith("service") and stream, job.kind == "verify" and "verify")
        label = " ".join(word for word in words if word)
        emit(prefixed(f"{label} | " if label else "", MASK.stream(chunks) if label else chunks))


def prefixed(prefix: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the chunks with a prefix on each line, and a newline after the last."""
    mark, at_start = prefix.encode(errors="replace"), True
    for chunk in filter(None, chunks):
        body, ends = chunk.removesuffix(b"\n"), chunk.endswith(b"\n")
        yield (mark if at_start else b"") + body.replace(b"\n", b"\n" + mark) + (b"\n" if ends else b"")
        at_start = ends
    if not at_start:
        yield b"\n"


def as_json(project: Project, job: StageJob, *, raw: bool) -> dict[str, Any]:
    streams = JobLog(project, job.id, job.record, raw=raw).streams()
    texts = {name: b"".join(chunks).decode(errors="replace") for name, chunks in streams}
    prompt = project.job(job.id) / "prompt.md"
    asked = {"prompt": prompt.read_text(errors="replace")} if prompt.exists() else {}
    revised = {"revision": revision_json(job.record.revision)} if job.record and job.record.revision else {}
    return {"stage": job.stage, "label": job.label, "job": job.id, "kind": job.kind, **revised, **asked, **texts}
