"""The record of each edit that a person makes to a stage's files, which is kept whether or not a result uses it."""

import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

from loomfile.cache import keys
from loomfile.engine.jobs import JobRunner
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord, Revision
from loomfile.model.names import path_of
from loomfile.model.snapshot import some_of
from loomfile.state.events import Asked
from loomfile.state.requests import RevisionRequest, leave_request
from loomfile.state.store import JobStore
from loomfile.state.visits import read_visits

LEFT_BEHIND = "left behind"  # the mark of an edit that loom has said is in no result


def edits_of(store: JobStore, instance_id: str) -> list[JobRecord]:
    """Returns the edits of an instance, oldest first."""
    return list(reversed(store.of_instance(f"{instance_id}/edits")))


def record_edit(runner: JobRunner, request: RevisionRequest, key: Mapping[str, str]) -> JobRecord:
    """Records the request's change as a job, once. `key` says what it was made on, for a stage that is no agent."""
    store, change = runner.cache.store, request.change
    assert change
    if known := [job for job in edits_of(store, request.instance_id) if job.revision == request.revision]:
        return known[0]
    instance_id, node = f"{request.instance_id}/edits", path_of(request.stage)
    job = JobRecord("", "edit", request.stage, node, instance_id, key, change, keys.VERSION, revision=request.revision)
    return runner.record_without_process(job)


def whose(revision: Revision) -> str:
    return f"{revision.by}'s {revision.action if revision.is_by_hand else 'message'}"


def leave_behind(runner: JobRunner, job: JobRecord, why: str) -> None:
    """Says, once, that an edit or an answered message is in no result, and what it was."""
    store, revision = runner.cache.store, job.revision
    if revision is None or store.marked(LEFT_BEHIND, job):
        return
    store.mark(LEFT_BEHIND, [job])
    said = f"{whose(revision)} is left behind, since {why}"
    if revision.message:
        said += f". `loom revise` can give it again: {revision.message}"
    elif job.change.paths:
        files = some_of([runner.workspace.from_folder(path) for path in job.change.paths])
        show = runner.project.command(f"diff {shlex.quote(job.stage)} --edits")
        said = f"{whose(revision)} of {files} is left behind, since {why}. `{show}` shows it"
    runner.journal.notice(said, job.stage)


def give_up(runner: JobRunner, requests: Iterable[RevisionRequest], why: str) -> None:
    """Keeps the edits among requests that will not be carried out, and names the messages."""
    for request in requests:
        if request.change:
            leave_behind(runner, record_edit(runner, request, {}), why)
        elif request.message:
            runner.journal.notice(f"this message was not given to it, since {why}: {request.message}", request.stage)


def edits_in_folder(runner: JobRunner, run: str, ask: Asked, by: str | None = None) -> RevisionRequest | None:
    """Returns what was changed in the folder in which an approval could be tried, if anything."""
    marker, workspace = runner.project.ask_marker(run, ask.id), runner.workspace
    if not (ask.folder and ask.snapshot and marker.exists()):
        return None
    workdir = workspace.resume(str(_root_of(runner, ask.folder)))
    if not workdir.is_claimed_by(marker):
        return None
    try:
        change = workdir.capture(ask.snapshot, ask.stage, None, workspace.globs(()), partial(_say, runner, ask.stage))
    except StageError as error:
        runner.journal.notice(f"the folder to try it in could not be read: {error.message}", ask.stage)
        return None
    if not change.paths:
        return None
    request = RevisionRequest.new("edit", run, ask.stage, ask.instance_id, change=change)
    return request._replace(by=by or request.by)


def was_edited_after_answer(runner: JobRunner, run: str, ask: Asked, paths: Iterable[str]) -> bool:
    """Whether one of these files in an approval's folder has changed since the answer was given."""
    assert ask.folder
    answered, root = runner.project.answer(run, ask.id).stat().st_mtime_ns, _root_of(runner, ask.folder)
    for path in map(root.joinpath, paths):
        nearest = next(one for one in (path, *path.parents) if os.path.lexists(one))  # a deletion changes its folder
        if nearest.lstat().st_ctime_ns > answered:
            return True
    return False


def _root_of(runner: JobRunner, folder: str) -> Path:
    depth = runner.workspace.repo.prefix.count("/")
    return Path(folder).parents[depth - 1] if depth else Path(folder)


def _say(runner: JobRunner, stage: str, message: str) -> None:
    runner.journal.notice(message, stage)


def free_worktrees(runner: JobRunner, run: str, asks: Iterable[Asked], waiting: Collection[Asked]) -> None:
    """Frees the project's worktrees, but those of waiting approvals and of visits. Edits in the others are kept."""
    project = runner.project
    keep_edits_of(runner, run, [ask for ask in asks if ask.id not in {one.id for one in waiting}])
    visited = [project.job(visit.job_id) for visit in read_visits(project)]
    runner.workspace.release_claims(keep=[*visited, *(project.ask_marker(run, ask.id) for ask in waiting)])


def keep_edits_of(runner: JobRunner, run: str, asks: Iterable[Asked]) -> None:
    """Keeps what was changed in the folders of approvals that will get no answer."""
    for ask in asks:
        give_up(runner, filter(None, [edits_in_folder(runner, run, ask)]), "its question was not answered")
        runner.project.ask_marker(run, ask.id).unlink(missing_ok=True)


def keep_edits_for_later(runner: JobRunner, run: str, asks: Iterable[Asked]) -> None:
    """Leaves what was changed in the folders of these approvals as requests, for when the run comes to them again."""
    for ask in asks:
        if request := edits_in_folder(runner, run, ask):
            assert request.change
            runner.workspace.pins.add([request.change.before, request.change.after])
            leave_request(runner.project, request)
        runner.project.ask_marker(run, ask.id).unlink(missing_ok=True)
