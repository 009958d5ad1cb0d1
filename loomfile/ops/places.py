"""Finds a stage of the last run for a person who steps into it: its last job, its settings and its files."""

from typing import NamedTuple

from loomfile.engine.context import StageRun
from loomfile.engine.plan import Plan
from loomfile.engine.stages.agent import Conversation
from loomfile.model.errors import UsageError
from loomfile.model.job import JobRecord
from loomfile.model.names import path_of
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, Snapshot, some_of
from loomfile.model.status import Status
from loomfile.ops.inspect import engine_of, find_stage
from loomfile.ops.plan import plan_entries
from loomfile.ops.preparation import prepare
from loomfile.ops.resume import Options
from loomfile.ops.target import Target
from loomfile.spec.pipeline import Pipeline
from loomfile.state.events import Event, Notice
from loomfile.state.journal import RunState, find_run
from loomfile.state.project import Project
from loomfile.state.requests import read_requests
from loomfile.state.store import JobStore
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


def last_real_run(target: Target) -> tuple[Project, RunState]:
    project = target.live_project()
    state = find_run(project, None)
    if project.rehearsal:
        raise UsageError("there is only a rehearsal, whose replies were scripted", "Run `loom up` first.")
    return project, state


def last_job(state: RunState, store: JobStore, name: str) -> JobRecord | None:
    """Returns the job that a stage's result rests on or, while it has none, the last that it began."""

    def is_own(job: JobRecord) -> bool:  # and no check, or script run again under its name
        return job.kind in ("agent", "shell") and job.node == path_of(name)

    of_result = (store.jobs.get(job_id) for job_id in reversed(state.stages[name].result.job_ids))
    if job := next((job for job in of_result if job and is_own(job)), None):
        # A result names a kept reply by its logs. The copy has today's files.
        return next(one for one in store.of_instance(job.instance_id) if job.id in (one.id, one.logs))
    begun = (job for job in reversed(state.jobs.values()) if job.stage == name and is_own(job))
    return next((store.jobs.get(job.id, job) for job in begun), None)


def plan_stages(pipeline: Pipeline, project: Project, say: Say) -> dict[str, StageRun]:
    """Returns each stage as it would be if the last run went on now. `say` gets what they say from here on."""
    prepared = prepare(pipeline, project, Options(revising=True), writer=False)
    if prepared.decision.continues is None:
        raise UsageError(prepared.decision.notes[0], f"Run `{project.command('up')}` first.")
    is_planned, finder = False, _Finder()

    def tell(event: Event) -> None:
        if is_planned and isinstance(event, Notice):
            say(event.message)

    for note in prepared.collected:
        say(note)
    plan_entries(prepared, [tell], finder)
    is_planned = True
    return finder.stages


def find_place(target: Target, written: str, say: Say, *, before: bool = False) -> Place:
    """Returns a stage's result, or with `before` its inputs."""
    project, state = last_real_run(target)
    name = find_stage(state, written)
    if inner := [one for one in state.names(name) if not state.children(one)]:
        raise UsageError(
            f"{state.items.shown(name)} is made of other stages",
            f"Name one of {some_of(list(map(state.items.shown, inner)), 10)}.",
        )
    stage = plan_stages(target.load(), project, say).get(name)
    job = last_job(state, JobStore(project.results), name)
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
        return why_outdated(stage, job) if job else "it has no reply"
    if state.invocation.in_place:
        return "it is no agent, and in place your edits are in the folder already"
    if kind == "shell" and not (status is Status.SUCCEEDED and job and job.change.paths):
        writers = stage.invocation.walk.lineage.last_writers(stage.inputs.snapshot)
        names = " or ".join(state.items.shown(writer.result.stage) for writer in writers)
        return "this script has made no files" + f"; edit {names}, and it runs again" * bool(names)
    return ""


def why_outdated(stage: StageRun, job: JobRecord) -> str:
    """Says why an agent's job cannot be built on, if its inputs have changed."""
    cache = stage.cache
    if stage.instance_id != job.instance_id:  # of another round
        return ""
    why = cache.stale_reason(job, Conversation(stage).spec, lenient=cache.policy.keep)
    return why and f"the next `loom up` calls its agent afresh ({why})"
