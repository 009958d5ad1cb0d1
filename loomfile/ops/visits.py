"""Runs a person's process in a stage's files, with the stage's environment, setup and services."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import trio

from loomfile.engine.context import JobPaths, StageRun
from loomfile.engine.execution import exec_request, materialize, private_branch
from loomfile.engine.plan import Plan
from loomfile.engine.stages.agent import Conversation
from loomfile.executors.base import Command
from loomfile.executors.local import LocalExecutor
from loomfile.model.errors import StageError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, Snapshot, some_of
from loomfile.model.status import Status
from loomfile.ops.collecting import changes_of, has_changes
from loomfile.ops.inspect import engine_of, find_stage
from loomfile.ops.plan import plan_entries
from loomfile.ops.preparation import prepare
from loomfile.ops.resume import Options
from loomfile.ops.revise import last_job, last_real_run
from loomfile.ops.target import Target
from loomfile.state.events import Event, Notice
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.state.requests import Action, RevisionRequest, leave_request, read_requests
from loomfile.state.store import JobStore
from loomfile.state.visits import ChatStart, Visit, begin_visit, end_visit
from loomfile.workspace.base import Say


class Place(NamedTuple):
    """A stage of the last run, and the files of it that are to be visited."""

    project: Project
    state: RunState
    stage: StageRun  # as a plan of the run has it, with its settings and inputs
    job: JobRecord | None  # that its result rests on
    files: Snapshot
    why_not_kept: str  # why an edit there cannot become its result, if it cannot
    say: Say


class _Finder(Plan):
    """A plan that remembers each stage that it comes to."""

    def __init__(self) -> None:
        super().__init__()
        self.stages: dict[str, StageRun] = {}

    def conclude(self, stage: StageRun, result: StageResult) -> StageResult:
        self.stages[stage.name] = stage
        return super().conclude(stage, result)


def find_place(target: Target, written: str, say: Say, *, before: bool = False) -> Place:
    """Returns a stage's result, or with `before` its inputs."""
    project, state = last_real_run(target)
    name = find_stage(state, written)
    if inner := [one for one in state.names(name) if not state.children(one)]:
        raise UsageError(
            f"{state.items.shown(name)} is made of other stages",
            f"Name one of {some_of(list(map(state.items.shown, inner)), 10)}.",
        )
    prepared = prepare(target.load(), project, Options(revising=True), writer=False)
    if prepared.decision.continues is None:
        raise UsageError(f"{prepared.decision.notes[0]}", f"Run `{project.command('up')}` first.")
    is_found, finder = False, _Finder()

    def tell(event: Event) -> None:
        if is_found and isinstance(event, Notice):  # what the plan says is of no use here
            say(event.message)

    for note in prepared.collected:
        say(note)
    plan_entries(prepared, [tell], finder)
    is_found, job = True, last_job(state, JobStore(project.results), name)
    stage = finder.stages.get(name)
    if stage is None:
        raise UsageError(f"the pipeline no longer leads to {name}", f"Run `{project.command('up')}` first.")
    if before and state.invocation.in_place:
        raise UsageError("in place, the files that a stage began with are not kept apart", "See `loom diff STAGE`.")
    change = _change_of(project, state, name, job)
    why_not_kept = "these are its inputs" if before else _why_not_kept(project, state, stage, job)
    return Place(project, state, stage, job, change.before if before else change.after, why_not_kept, say)


def _change_of(project: Project, state: RunState, name: str, job: JobRecord | None) -> Change:
    """Returns the stage's files before and after, with the edits that no engine has taken up yet."""
    shown = state.stages[name]
    if shown.ask and shown.ask.snapshot:
        change = Change.none(shown.ask.snapshot)
    elif shown.has_result and (shown.result.job_ids or shown.failed):
        change = shown.result.change
    elif job:
        change = job.change
    else:
        raise UsageError(f"{state.items.shown(name)} has no files: it is {shown.status}")
    edits = (one for one in read_requests(project) if one.stage == name and one.action in ("edit", "chat"))
    pending = [one.change for one in edits if one.change and one.run == state.id]
    return change._replace(after=pending[-1].after) if pending else change


def _why_not_kept(project: Project, state: RunState, stage: StageRun, job: JobRecord | None) -> str:
    status, kind = state.stages[stage.name].status, stage.node.kind
    is_open = job is not None and job.id in state.open_jobs
    if is_open or (status is Status.RUNNING and engine_of(project, state) == "live"):
        return "it is running"
    if kind == "agent":
        return _why_outdated(stage, job) if job else "it has no reply"
    if state.invocation.in_place:
        return "it is no agent, and in place your edits are in the folder already"
    if kind == "shell" and not (status is Status.SUCCEEDED and job and job.change.paths):
        writers = stage.invocation.walk.lineage.last_writers(stage.inputs.snapshot)
        names = " or ".join(state.items.shown(writer.result.stage) for writer in writers)
        return "this script has made no files" + f"; edit {names}, and it runs again" * bool(names)
    return ""


def _why_outdated(stage: StageRun, job: JobRecord) -> str:
    cache = stage.cache
    if stage.instance_id != job.instance_id:  # of another round
        return ""
    why = cache.stale_reason(job, Conversation(stage).spec, lenient=cache.policy.keep)
    return why and f"the next `loom up` calls its agent afresh ({why})"


def shell_command(argv: Sequence[str]) -> Callable[[JobPaths], Command]:
    """Returns the user's shell, or their command in one that writes down its exit code even if loom is killed."""

    def command(paths: JobPaths) -> Command:
        if not argv:
            return Command([os.environ.get("SHELL") or "sh"])
        return Command(
            ["bash", "-c", '"$@"; code=$?; echo $code > "$0"; exit $code', str(paths.folder / "exit"), *argv]
        )

    return command


Decide = Callable[[RevisionRequest, int], RevisionRequest | None]  # given the changes and the exit code


def visit(
    place: Place,
    action: Action,
    command: Callable[[JobPaths], Command],
    decide: Decide,
    *,
    guarded: bool = False,
    chat: ChatStart | None = None,
) -> tuple[RevisionRequest | None, int]:
    """Runs the command at the terminal. Returns the request that `decide` has left, and the exit code.

    If loom is killed, the next command leaves the changes as a request with `action`.
    """
    keeper = place.stage.invocation.runner.backends.machine.keeper

    async def serving() -> tuple[RevisionRequest | None, int] | StageError:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keeper.serve)
            with closing(keeper):
                try:
                    return await _visit(place, action, command, decide, guarded, chat)
                except StageError as error:
                    return error
                finally:
                    nursery.cancel_scope.cancel()

    outcome = trio.run(serving)
    if isinstance(outcome, StageError):
        raise outcome
    return outcome


async def _visit(
    place: Place,
    action: Action,
    command: Callable[[JobPaths], Command],
    decide: Decide,
    guarded: bool,
    chat: ChatStart | None,
) -> tuple[RevisionRequest | None, int]:
    project, stage, job = place.project, place.stage, place.job
    runner, workspace = stage.invocation.runner, stage.workspace
    workdir = workspace.take(place.files, job.placement.workdir if job else "")
    executor = LocalExecutor(runner.backends.machine, stage.name, workdir)
    try:
        files = await materialize(stage, executor, place.files)
    except StageError as error:
        place.say(f"its files are not fully set up: {error.message}")
        files = await executor.materialize(place.files, private_branch(stage), None)
    job_id, cwd = runner.new_id(), await executor.working_folder(stage.cwd)
    paths = JobPaths(executor, cwd, project.job(job_id), await executor.site(stage.settings.services))
    instance_id, parent = (job.instance_id, job.id) if job else (stage.instance_id, None)
    request = RevisionRequest.new(
        action, place.state.id, stage.name, instance_id, parent=parent, change=Change.none(files)
    )
    record = Visit(request, job_id, str(workdir.root), stage.settings.artifacts, stage.writes, chat)
    with begin_visit(project, record) as lock:
        try:
            await executor.prepare(exec_request(stage, job_id, command(paths), cwd)._replace(guarded=guarded), math.inf)
            place.say(f"You are in {cwd}.")
            code = await executor.run_at_terminal(lock)
        finally:
            await executor.stop_services()
        collect = partial(changes_of, project, record, workspace, workdir, place.say)
        changed = await runner.backends.machine.offload(collect)
        if kept := decide(changed, code):
            leave_request(project, kept)
        end_visit(project, record)
    workdir.claim(None)
    return kept, code


def changed_files(place: Place, request: RevisionRequest) -> str:
    """Names what a visit has changed, or returns nothing."""
    assert request.change
    paths = (*request.change.paths, *request.change.artifacts)
    names = some_of([place.stage.workspace.from_folder(path) for path in paths], 10)
    return names or ("its commits or folders" if has_changes(request) else "")
