"""What a stage's processes printed."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from loomfile.model.secrets import MASK
from loomfile.model.usage import Usage
from loomfile.state.log import Record
from loomfile.state.project import Project
from loomfile.views.console import emit, say

CHUNK = 1 << 16


class JobLog:
    """One process's output. Each reading goes on from the last."""

    def __init__(self, project: Project, job_id: str, job: Record, *, raw: bool) -> None:
        self._folder = project.job(job_id)
        self._read: dict[Path, int] = {}
        self._reader = None
        self._said = ""
        if job.get("adapter") and not raw:
            from loomfile.agents.registry import reader_for

            self._reader = reader_for(job["adapter"], job["cli"], Usage(), job.get("schema"))

    def streams(self, *, ended: bool = True) -> Iterator[tuple[str, Iterator[bytes]]]:
        yield "stdout", self._transcript(ended) if self._reader else self._chunks(self._folder / "stdout", ended)
        yield "stderr", self._chunks(self._folder / "stderr", ended)
        for service in sorted(self._folder.glob("service-*")):
            yield service.name, self._chunks(service / "stdout", ended)

    def _chunks(self, path: Path, ended: bool) -> Iterator[bytes]:
        """While the process runs, whole lines only."""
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
        """An agent's event stream, as the lines that `loom up` shows, and then its reply if they cut it."""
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


def print_logs(project: Project, jobs: Sequence[tuple[str, str, Record]], stage: str | None, *, raw: bool) -> None:
    follow_logs(project, [[(*job, True) for job in jobs]], stage, raw=raw)


def follow_logs(
    project: Project, looks: Iterable[Sequence[tuple[str, str, Record, bool]]], stage: str | None, *, raw: bool
) -> None:
    """Each look lists every process so far: its stage, its id, its record, and whether it has ended."""
    logs: dict[str, JobLog | None] = {}
    for jobs in looks:
        for name, job_id, job, ended in jobs:
            if job_id not in logs and not project.job(job_id).exists():
                say(f"loom: the logs of {name} were cleaned away")
            if log := logs.setdefault(job_id, None if job_id in logs else JobLog(project, job_id, job, raw=raw)):
                for stream, chunks in log.streams(ended=ended):
                    words = (
                        name != stage and name,
                        stream[:7] == "service" and stream,
                        job["kind"] == "verify" and "verify",
                    )
                    label = " ".join(word for word in words if word)
                    emit(prefixed(f"{label} | " if label else "", MASK.stream(chunks) if label else chunks))
                logs[job_id] = None if ended else log


def prefixed(prefix: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Also ends the last line."""
    mark, at_start = prefix.encode(errors="replace"), True
    for chunk in filter(None, chunks):
        body, ends = chunk.removesuffix(b"\n"), chunk.endswith(b"\n")
        yield (mark if at_start else b"") + body.replace(b"\n", b"\n" + mark) + (b"\n" if ends else b"")
        at_start = ends
    if not at_start:
        yield b"\n"


def as_json(project: Project, stage: str, job_id: str, job: Record, *, raw: bool) -> dict[str, Any]:
    streams = JobLog(project, job_id, job, raw=raw).streams()
    texts = {name: b"".join(chunks).decode(errors="replace") for name, chunks in streams}
    prompt = project.job(job_id) / "prompt.md"
    asked = {"prompt": prompt.read_text(errors="replace")} if prompt.exists() else {}
    return {"stage": stage, "job": job_id, "kind": job.get("kind"), **asked, **texts}
