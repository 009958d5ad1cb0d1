"""`loom export`: one run, with the jobs that it rests on, in one file.

Logs are masked. Results cannot be, since later stages need them exact, so a secret in one stops the export.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache
from glob import glob
from pathlib import Path

from loomfile import __version__
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.secrets import MASK
from loomfile.state import archive
from loomfile.state.answers import read_answer
from loomfile.state.archive import RunExport
from loomfile.state.blobs import CHUNK, Blobs
from loomfile.state.events import Event, StageEnded, parse_events
from loomfile.state.journal import RunState, find_run
from loomfile.state.log import Record, read_log, rewrite_log
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.workspace import bundles
from loomfile.workspace.repo import Repo

SHOWN_LEAKS = 10
DATA_FIELDS = {
    "outputs": "outputs",
    "structured": "outputs",
    "schema": "outputs",
    "model": "model",
    "question": "question",
    "choices": "choices",
}


def export(project: Project, wanted: str | None, path: Path) -> RunState:
    run = find_run(project, wanted).id
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}")
    if os.path.lexists(path) and not archive.may_replace(path):
        raise UsageError(f"{path} exists, and is not an export of loom's", "Name a new file.")
    if project.dispatched:
        raise UsageError(
            "a dispatched task has no pipeline file, so no clone could import it",
            f"`{project.command('report')}` describes it, and `{project.command('diff')}` gives its changes.",
        )
    if project.is_live():
        raise UsageError(
            "the run's engine is still at work",
            f"If it only waits, run `{project.command('down')}`, then `{project.command('up')}` without -d or --wait.",
        )
    with project.locked(), tempfile.TemporaryDirectory(prefix="export-", dir=project.folder) as scratch:
        records, folder = read_log(project.journal(run)), Path(scratch)
        events = list(parse_events(records))
        state = RunState(run, events)
        if state.open_jobs:
            raise UsageError(
                f"run {state.id} has processes that no engine has seen to their end",
                f"Take them over with `{project.command('up')}`, or stop them with `{project.command('down')}`.",
            )
        repo = Repo.containing(project.pipeline.parent, state.origin.tree)
        exported = RunExport(run, records, list(_results(project, state, events, repo)))
        objects = bundles.objects_beyond(repo, exported.snapshots(), state.origin.head)
        _refuse([*_leaks_in_records(project, exported), *_leaks_in_objects(repo, exported, objects)], project)
        _copy_texts(project, exported, folder)
        _copy_answers(project, state, folder)
        rewrite_log(folder / archive.JOURNAL, exported.events)
        rewrite_log(folder / archive.RESULTS, exported.results)
        (folder / archive.PACK).write_bytes(bundles.pack(repo, objects))
        manifest = {"loom": __version__, "run": state.id, "pipeline": repo.prefix + project.pipeline.name}
        archive.write_archive(folder, dict(_logs(project, exported)), manifest, path)
    return state


def _results(project: Project, state: RunState, events: list[Event], repo: Repo) -> Iterator[Record]:
    """Yields the records of the results log that this run made or used."""
    store, head = JobStore(project.results), state.origin.head
    envelopes = {event.id for event in events if isinstance(event, StageEnded)}

    def is_needed(job: JobRecord) -> bool:
        # A reply that --keep recorded again is listed in results by the id of its logs.
        used = job.id in state.used or job.logs in state.used
        rejects_a_result = any(one.split()[-1] in envelopes for one in job.decision.revises)
        return job.run == state.id or used or rejects_a_result

    chosen = {reply.id for job in filter(is_needed, store.jobs.values()) for reply in store.conversation(job)}
    heads = {state.base.head, state.origin.head}
    heads |= {snapshot.head for stage in state.stages.values() for snapshot in stage.snapshots()}
    is_exported = cache(lambda commit: commit in heads or not (commit and head) or repo.descends(commit, head))
    for record in read_log(project.results):
        if "exhausted" in record:
            yield record
        elif "mark" in record:
            if job_ids := [job_id for job_id in record["works"] if job_id in chosen]:
                value = record["value"]
                moved = record["mark"] == "left" and not is_exported(value.get("head"))
                yield {**record, "works": job_ids, "value": {**value, "head": head} if moved else value}
        elif record["work"]["id"] in chosen:
            # A job from before the last commit names a HEAD that a shallow clone lacks. That HEAD matters
            # only to a job that commits, which cannot be reused on another one anyway.
            change = record["work"]["change"]
            sides = [change[side] for side in ("before", "after") if side in change]
            if is_exported(sides[0].get("head")):
                yield record
            elif sides[0]["head"] == sides[-1].get("head"):
                for side in sides:
                    side["head"] = state.base.head
                yield record


def _refuse(leaks: list[str], project: Project) -> None:
    if places := list(dict.fromkeys(leaks)):
        more = [f"and {len(places) - SHOWN_LEAKS} more"] if places[SHOWN_LEAKS:] else []
        restart = project.command("up --restart")
        raise LoomError(
            "\n  ".join(["nothing was exported, because a secret is in:", *places[:SHOWN_LEAKS], *more]),
            f"Results travel exact, so they cannot be masked. Keep it out, and run `{restart}`.",
        )


def _copy_texts(project: Project, exported: RunExport, folder: Path) -> None:
    copies = Blobs(folder / "blobs")
    copies.folder.mkdir()
    for record in exported.records():
        if "values" in record:  # they only name items, so a secret that was learnt since can be masked
            record["values"] = MASK.within(record["values"])
        for name in _log_fields(record):
            if isinstance(record[name], str):
                record[name] = MASK(record[name])
            else:
                with (draft := folder / "draft").open("wb") as masked:
                    masked.writelines(MASK.stream(project.blobs.chunks(record[name])))
                record[name] = copies.take(draft)
                draft.unlink()
    for text in exported.texts():
        if not isinstance(text, str) and not copies.path(text).exists():
            shutil.copyfile(project.blobs.path(text), copies.path(text))


def _logs(project: Project, exported: RunExport) -> Iterator[tuple[str, Iterator[bytes]]]:
    run = exported.state.id
    own = {f"{run}/{job.name}" for job in (project.runs / run).iterdir() if job.name.isdigit()}  # setup's too
    for job_id in sorted(own | exported.job_ids() | exported.used_ids()):
        job = f"{project.runs}/{job_id}"
        for name in sorted(glob("*", root_dir=job) + glob("service-*/*", root_dir=job)):
            if re.fullmatch(archive.LOG, name) and os.path.isfile(log := f"{job}/{name}"):
                yield f"logs/{job_id}/{name}", _masked(log)


def _copy_answers(project: Project, state: RunState, folder: Path) -> None:
    (folder / "answers").mkdir()
    for ask in state.asks:
        if (answer := project.answer(state.id, ask)).exists():
            shutil.copyfile(answer, folder / "answers" / ask)


def _masked(log: str) -> Iterator[bytes]:
    with open(log, "rb", buffering=0) as exact:
        yield from MASK.stream(iter(lambda: exact.read(CHUNK), b""))


def _log_fields(record: Record) -> list[str]:
    """Returns the names of a record's fields that are only for people to read, and are masked like any log."""
    names = ("stderr", "error", "hint", "why", "message", *(["text"] if record.get("kind") == "verify" else []))
    return [name for name in names if name in record]


def _leaks_in_records(project: Project, exported: RunExport) -> Iterator[str]:
    for record in exported.records():
        yield from (f"the var {name}" for name, value in record.get("vars", {}).items() if MASK(value) != value)
        for name in ("text", "handoff"):
            if name in record and name not in _log_fields(record) and MASK.finds(project.blobs.chunks(record[name])):
                yield f"the {name} of {record['stage']}"
        for name, words in DATA_FIELDS.items():
            if name in record and MASK.within(record[name]) != record[name]:
                yield f"the {words} of {record['stage']}"
    for ask in exported.state.asks.values():
        if (answer := read_answer(project, exported.state.id, ask.id)) and MASK(answer.message) != answer.message:
            yield f"the answer to {ask.stage}"


def _leaks_in_objects(repo: Repo, exported: RunExport, objects: Mapping[str, str]) -> Iterator[str]:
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
