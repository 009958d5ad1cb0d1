"""`loom import`: make an exported run the project's last. All is checked in a scratch folder first."""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.cache.keys import files_changed
from loomfile.model.digest import LENGTH
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.status import Status
from loomfile.ops.target import Target
from loomfile.state import archive
from loomfile.state.answers import Answer, leave_answer
from loomfile.state.archive import RunExport, Unfit
from loomfile.state.journal import RunState, last_run, read_run
from loomfile.state.log import Log, Record, read_log, rewrite_log
from loomfile.state.project import Project
from loomfile.state.registry import register
from loomfile.state.store import JobStore
from loomfile.workspace import bundles
from loomfile.workspace.git import GitError
from loomfile.workspace.pins import Pins
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_looms_own, snapshot_checkout


class Imported(NamedTuple):
    project: Project
    state: RunState
    notes: list[str]


def import_run(target: Target, path: Path) -> Imported:
    with tempfile.TemporaryDirectory(prefix="loom-import-") as scratch:
        folder = Path(scratch)
        try:
            manifest = archive.read_archive(path, folder)
            exported, answers = _open(folder, manifest)
            project = target.open_project(rehearsal=bool(exported.state.created.rehearsal))
            repo, pack = Repo.open(project.pipeline.parent, with_store=False), (folder / archive.PACK).read_bytes()
            if manifest.get("pipeline") != (here := repo.prefix + project.pipeline.name):
                raise Unfit(f"holds a run of {manifest.get('pipeline')}, not of {here}")
            notes = _check_base(bundles.quarantined(repo, folder / "objects"), exported, pack, path)
        except Unfit as why:
            raise UsageError(f"{path} {why}", "Nothing was imported.") from None
        with project.locked():
            known = _known_events(project, exported)
            repo = Repo.open(project.pipeline.parent)
            bundles.unpack(repo, pack)
            Pins(repo, project.folder).add(exported.snapshots())
            _copy_files(project, exported, folder)
            for ask, answer in answers.items():
                leave_answer(project, exported.state.id, ask, answer)
            _add_results(project, exported)
            rewrite_log(project.journal(exported.state.id), known + exported.events[len(known) :])
            project.make_current(exported.state.id)
    with suppress(OSError):  # `loom up` tries again, and reports it
        register(project, target.files)
    return Imported(project, read_run(project, exported.state.id), notes)


def _open(folder: Path, manifest: Record) -> tuple[RunExport, dict[str, Answer]]:
    try:
        exported = RunExport(manifest["run"], read_log(folder / archive.JOURNAL), read_log(folder / archive.RESULTS))
        exported.check()
        answers = {file.name: Answer(**json.loads(file.read_bytes())) for file in folder.glob("answers/*")}
        for name in {text["blob"] for text in exported.texts() if not isinstance(text, str)}:
            with (folder / "blobs" / name).open("rb") as blob:
                if hashlib.file_digest(blob, "sha256").hexdigest()[:LENGTH] != name:
                    raise Unfit(f"is damaged: blobs/{name} is not the text that it is named for")
        if exported.state.invocation.mode not in ("worktree", "in-place"):
            raise Unfit("is damaged: it does not say where its run began")
    except (LoomError, FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Unfit("is damaged: its records cannot be read") from None
    return exported, {ask: answer for ask, answer in answers.items() if ask in exported.state.asks}


def _check_base(repo: Repo, exported: RunExport, pack: bytes, path: Path) -> list[str]:
    """Refuses unless the run can go on from this checkout. Returns notices."""
    state, now = exported.state, snapshot_checkout(repo)
    head = state.origin.head
    began = f"began at commit {head[:12]}" if head else "began with no commit"
    if head and not bundles.has_commit(repo, head):
        here = f"is at {now.head[:12]}" if now.head else "has no commit"
        raise Unfit(f"has a different base: its run {began}, which this checkout lacks; it {here}")
    try:
        bundles.unpack(repo, pack)
    except GitError as error:
        raise Unfit(f"is damaged: {error.message}") from None
    if not bundles.is_whole(repo, exported.snapshots(), head):
        raise Unfit("needs git objects that are neither in it nor in this clone; if that is shallow, fetch its history")

    in_place = state.invocation.in_place
    then = (state.result if in_place else None) or state.origin
    itself = os.path.relpath(path.resolve(), repo.root)
    differing = [one for one in repo.differences(then.tree, now.tree) if not is_looms_own(one) and one != itself]
    # What was uncommitted there is in the snapshots, so a worktree gets it though this checkout lacks it.
    carried = set() if in_place or not head else set(differing) - repo.differences(head, now.tree).keys()
    if changed := [one for one in differing if one not in carried]:
        since = "left its folder" if in_place else began
        raise Unfit(f"has a different base: {files_changed(changed)} here since its run {since}")
    notes = [f"the run began with uncommitted work that this checkout lacks ({files_changed(sorted(carried))})"]
    inside = [f"{itself} is in the checkout, where a new run would count it as a change; move it out"]
    return notes * bool(carried) + inside * (itself in repo.differences(then.tree, now.tree))


def _known_events(project: Project, exported: RunExport) -> list[Record]:
    """Refuses an import that would displace a run or its later events. Returns the events that are here already."""
    run, last = exported.state.id, last_run(project)
    hint = "Nothing was imported. `-p NAME` imports it into a line of its own."
    if last and last.id != run and (last.open_jobs or last.status in (Status.RUNNING, Status.WAITING)):
        raise UsageError(
            f"run {last.id} is still {last.status} here", f"{hint} `{project.command('down')}` ends that run."
        )
    known = read_log(project.journal(run))
    here, there = ([(event["event"], event["time"]) for event in events] for events in (known, exported.events))
    if here != there[: len(here)]:
        raise UsageError(f"run {run} is here already, and has gone on since that export", hint)
    return known


def _copy_files(project: Project, exported: RunExport, folder: Path) -> None:
    """Copies the logs and texts that are missing here. Those that are here are exact, and the archive's masked."""
    (project.runs / exported.state.id).mkdir(exist_ok=True)
    for job_id in exported.job_ids():  # an engine takes the first number that has no folder
        project.job(job_id).mkdir(parents=True, exist_ok=True)
    copies = {project.runs / log.relative_to(folder / "logs"): log for log in folder.glob("logs/**/*") if log.is_file()}
    for text in exported.texts():
        if not isinstance(text, str):
            copies[project.blobs.path(text)] = folder / "blobs" / text["blob"]
    for copy, source in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.move(source, f"{copy}.tmp")).replace(copy)


def _add_results(project: Project, exported: RunExport) -> None:
    known = JobStore(project.results).jobs
    with closing(Log(project.results)) as log:
        for record in exported.results:
            if "work" not in record or record["work"]["id"] not in known:
                log.append(record, sync=record is exported.results[-1])
