"""`loom import`: make an exported run the last of this line. All is checked in a scratch folder first."""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.digest import LENGTH
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.status import Status
from loomfile.ops.target import Target
from loomfile.reuse.keys import files_changed
from loomfile.state import archive
from loomfile.state.answers import Answer, leave_answer
from loomfile.state.archive import Unfit
from loomfile.state.journal import RunState, last_run, read_run
from loomfile.state.line import Line
from loomfile.state.log import Log, Record, read_log, rewrite_log
from loomfile.state.parcel import Parcel
from loomfile.state.registry import register
from loomfile.state.store import Store
from loomfile.workspace import bundles
from loomfile.workspace.git import GitError
from loomfile.workspace.pins import Pins
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_looms_own, snapshot_checkout


class Imported(NamedTuple):
    line: Line
    state: RunState
    notes: list[str]


def import_run(target: Target, path: Path) -> Imported:
    with tempfile.TemporaryDirectory(prefix="loom-import-") as scratch:
        folder = Path(scratch)
        try:
            manifest = archive.read_archive(path, folder)
            parcel, answers = _open(folder, manifest)
            line = target.line(rehearsal=bool(parcel.state.opening.get("rehearsal")))
            repo, pack = Repo.open(line.pipeline.parent), (folder / archive.PACK).read_bytes()
            if manifest.get("pipeline") != (here := repo.prefix + line.pipeline.name):
                raise Unfit(f"holds a run of {manifest.get('pipeline')}, not of {here}")
            notes = _try(bundles.on_trial(repo, folder / "objects"), parcel, pack, path)
        except Unfit as why:
            raise UsageError(f"{path} {why}", "Nothing was imported.") from None
        with line.locked():
            known = _make_room(line, parcel)
            bundles.unpack(repo, pack)
            Pins(repo, line.folder).add(parcel.snapshots())
            _copy_files(line, parcel, folder)
            for ask, answer in answers.items():
                leave_answer(line, parcel.state.id, ask, answer)
            _add_results(line, parcel)
            rewrite_log(line.journal(parcel.state.id), known + parcel.events[len(known) :])
            line.make_current(parcel.state.id)
    with suppress(OSError):  # `loom up` tries again, and reports it
        register(line, target.files)
    return Imported(line, read_run(line, parcel.state.id), notes)


def _open(folder: Path, manifest: Record) -> tuple[Parcel, dict[str, Answer]]:
    try:
        parcel = Parcel(manifest["run"], read_log(folder / archive.JOURNAL), read_log(folder / archive.RESULTS))
        parcel.check()
        answers = {file.name: Answer(**json.loads(file.read_bytes())) for file in folder.glob("answers/*")}
        for name in {text["blob"] for text in parcel.texts() if not isinstance(text, str)}:
            with (folder / "blobs" / name).open("rb") as blob:
                if hashlib.file_digest(blob, "sha256").hexdigest()[:LENGTH] != name:
                    raise Unfit(f"is damaged: blobs/{name} is not the text that it is named for")
        if parcel.state.sitting["mode"] not in ("worktree", "in-place") or not parcel.state.origin:
            raise Unfit("is damaged: it does not say where its run began")
    except (LoomError, FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Unfit("is damaged: its records cannot be read") from None
    return parcel, {ask: answer for ask, answer in answers.items() if ask in parcel.state.asks}


def _try(repo: Repo, parcel: Parcel, pack: bytes, path: Path) -> list[str]:
    """Refuses unless the run can go on from this checkout. Returns notices."""
    state, now = parcel.state, snapshot_checkout(repo)
    head = state.origin.head
    began = f"began at commit {head[:12]}" if head else "began with no commit"
    if head and not bundles.has_commit(repo, head):
        here = f"is at {now.head[:12]}" if now.head else "has no commit"
        raise Unfit(f"has a different base: its run {began}, which this checkout lacks; it {here}")
    try:
        bundles.unpack(repo, pack)
    except GitError as error:
        raise Unfit(f"is damaged: {error.message}") from None
    if not bundles.is_whole(repo, parcel.snapshots(), head):
        raise Unfit("needs git objects that are neither in it nor in this clone; if that is shallow, fetch its history")

    in_place = state.sitting["mode"] == "in-place"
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


def _make_room(line: Line, parcel: Parcel) -> list[Record]:
    """Refuses to put anything aside. Returns the run's events that are here already."""
    run, last = parcel.state.id, last_run(line)
    hint = "Nothing was imported. `-p NAME` imports it into a line of its own."
    if last and last.id != run and (last.open_jobs or last.status in (Status.RUNNING, Status.WAITING)):
        raise UsageError(
            f"run {last.id} is still {last.status} here", f"{hint} `{line.command('down')}` ends that run."
        )
    known = read_log(line.journal(run))
    here, there = ([(event["event"], event["time"]) for event in events] for events in (known, parcel.events))
    if here != there[: len(here)]:
        raise UsageError(f"run {run} is here already, and has gone on since that export", hint)
    return known


def _copy_files(line: Line, parcel: Parcel, folder: Path) -> None:
    """What is here already is exact, and the archive's logs are masked."""
    (line.runs / parcel.state.id).mkdir(exist_ok=True)
    for work in parcel.work_ids():  # an engine takes the first number that has no folder
        line.job(work).mkdir(parents=True, exist_ok=True)
    copies = {line.runs / log.relative_to(folder / "logs"): log for log in folder.glob("logs/**/*") if log.is_file()}
    for text in parcel.texts():
        if not isinstance(text, str):
            copies[line.blobs.path(text)] = folder / "blobs" / text["blob"]
    for copy, source in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.move(source, f"{copy}.tmp")).replace(copy)


def _add_results(line: Line, parcel: Parcel) -> None:
    known = Store(line.results).works
    with closing(Log(line.results)) as log:
        for record in parcel.results:
            if "work" not in record or record["work"]["id"] not in known:
                log.append(record, sync=record is parcel.results[-1])
