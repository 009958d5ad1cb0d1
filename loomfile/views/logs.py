"""What a stage's processes printed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loomfile.model.usage import Usage
from loomfile.state.line import Line
from loomfile.state.log import Record

CHUNK = 1 << 16


def _chunks(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk


def _transcript(folder: Path, job: Record) -> Iterator[bytes]:
    """An agent's event stream, as the lines that `loom up` showed."""
    from loomfile.agents.registry import reader_for

    reader = reader_for(job["adapter"], job["cli"], Usage(), job.get("schema"))
    if (folder / "stdout").exists():
        with (folder / "stdout").open("rb") as file:
            for event in file:
                yield from (f"{said}\n".encode(errors="replace") for said in reader.feed(event))
    if text := reader.finish(0, "").text:
        yield f"\n{text}\n".encode(errors="replace")


def streams(line: Line, work: str, job: Record, *, raw: bool) -> Iterator[tuple[str, Iterator[bytes]]]:
    folder = line.job(work)
    yield "stdout", _transcript(folder, job) if job.get("adapter") and not raw else _chunks(folder / "stdout")
    yield "stderr", _chunks(folder / "stderr")
    for service in sorted(folder.glob("service-*")):
        yield service.name, _chunks(service / "stdout")


def prefixed(prefix: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Also ends the last line."""
    mark, at_start = prefix.encode(errors="replace"), True
    for chunk in chunks:
        body, ends = chunk.removesuffix(b"\n"), chunk.endswith(b"\n")
        yield (mark if at_start else b"") + body.replace(b"\n", b"\n" + mark) + (b"\n" if ends else b"")
        at_start = ends
    if not at_start:
        yield b"\n"


def as_json(line: Line, stage: str, work: str, job: Record, *, raw: bool) -> dict[str, Any]:
    texts = {name: b"".join(chunks).decode(errors="replace") for name, chunks in streams(line, work, job, raw=raw)}
    prompt = line.job(work) / "prompt.md"
    asked = {"prompt": prompt.read_text(errors="replace")} if prompt.exists() else {}
    return {"stage": stage, "job": work, "kind": job.get("kind"), **asked, **texts}
