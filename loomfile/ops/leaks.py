"""Where a run holds a secret that masking cannot take out, because later stages need that data exact."""

from collections.abc import Iterator, Mapping

from loomfile.model.secrets import MASK
from loomfile.state.answers import read_answer
from loomfile.state.log import Record
from loomfile.state.project import Project
from loomfile.state.run_export import RunExport
from loomfile.workspace import bundles
from loomfile.workspace.repo import Repo

DATA_FIELDS = {
    "outputs": "outputs",
    "structured": "outputs",
    "schema": "outputs",
    "item": "item",
    "model": "model",
    "question": "question",
    "choices": "choices",
}


def log_fields(record: Record) -> list[str]:
    """Returns the names of a record's fields that are only for people to read, and are masked like any log."""
    names = ("stderr", "error", "hint", "why", "message", *(["text"] if record.get("kind") == "verify" else []))
    return [name for name in names if name in record]


def leaks_in_records(project: Project, exported: RunExport) -> Iterator[str]:
    for record in exported.records():
        yield from (f"the var {name}" for name, value in record.get("vars", {}).items() if MASK(value) != value)
        for name in ("text", "handoff"):
            if name in record and name not in log_fields(record) and MASK.finds(project.blobs.chunks(record[name])):
                yield f"the {name} of {record['stage']}"
        for name, words in DATA_FIELDS.items():
            if name in record and MASK.within(record[name]) != record[name]:
                yield f"the {words} of {record['stage']}"
    for ask in exported.state.asks.values():
        if (answer := read_answer(project, exported.state.id, ask.id)) and MASK(answer.message) != answer.message:
            yield f"the answer to {ask.stage}"


def leaks_in_objects(repo: Repo, exported: RunExport, objects: Mapping[str, str]) -> Iterator[str]:
    for name, content in bundles.contents(repo, objects) if MASK.fingerprints else ():
        if MASK.spans(content):
            yield _whose(repo, exported, name, objects[name])


def _whose(repo: Repo, exported: RunExport, name: str, path: str) -> str:
    if repo.listing(exported.state.origin.tree).get(path, "").endswith(name):
        how = ", uncommitted," if exported.state.origin.head else ""
        return f"{path}, which was in the checkout{how} when the run began"
    for job in exported.jobs:
        if path in (*job["change"].get("paths", ()), *job["change"].get("artifacts", ())):
            return f"{path}, as {job['stage']} changed it"
    return f"{path or 'a commit message or a file name'} in a snapshot (`git show {name}`)"
