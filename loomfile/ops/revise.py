"""`loom revise`: leaving a message, or an undo, for the engine to carry out."""

import re
import time
from collections.abc import Sequence

from loomfile.cache.states import JobState, state_of
from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.engine.edits import LEFT_BEHIND
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.names import path_of
from loomfile.model.snapshot import some_of
from loomfile.model.status import Status
from loomfile.ops.inspect import find_stage, is_of_stage
from loomfile.ops.places import last_job, last_real_run, plan_stages, why_outdated
from loomfile.ops.target import Target
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.variables import bind_vars
from loomfile.state.journal import RunState
from loomfile.state.project import WAKE, Project
from loomfile.state.requests import RevisionRequest, is_heard, leave_request, read_requests
from loomfile.state.store import JobStore

LOOK_SECONDS = 0.05
_REJECTIONS = re.compile(r"~\d+")  # in an instance id


def revise(
    target: Target, written: str, message: str, *, failed: bool, cli: str | None, model: str | None
) -> list[RevisionRequest]:
    """Leaves the message for an agent, or for each failed agent inside a stage."""
    if not message.strip():
        raise UsageError("there is no message", "Say what to change with -m TEXT.")
    (project, state), pipeline = last_real_run(target), target.load()
    name, store = find_stage(state, written), JobStore(project.results)
    names = _agents_meant(pipeline, state, name, failed=failed)
    _check_choice(pipeline, project, state, path_of(names[0]), cli, model)
    planned = {} if project.is_live() else plan_stages(pipeline, project, lambda said: None)
    requests = []
    for one in names:
        job = last_job(state, store, one)
        if job and one in planned and (why := why_outdated(planned[one], job)):
            hint = f"Take that change back to go on with this result, or run `{project.command('up')}`."
            raise UsageError(f"{state.items.shown(one)} cannot be revised: {why}", hint)
        if job is None and state.stages[one].status not in (Status.RUNNING, Status.FAILED, Status.CANCELLED):
            raise UsageError(
                f"{state.items.shown(one)} has not run: it is {state.stages[one].status}", "Change its prompt instead."
            )
        instance_id = job.instance_id if job else ""
        requests.append(
            RevisionRequest.new("revise", state.id, one, instance_id, message=message, cli=cli, model=model)
        )
    for request in requests:
        leave_request(project, request)
    return requests


def _agents_meant(pipeline: Pipeline, state: RunState, name: str, *, failed: bool) -> list[str]:
    def is_agent(one: str) -> bool:
        node = pipeline.nodes.get(path_of(one))
        is_fan_out = node is not None and node.stage.for_each is not None and not one.endswith("]")
        return node is not None and node.kind == "agent" and not is_fan_out

    shown = state.items.shown(name)
    inside = [one for one in (name, *state.names(name)) if is_agent(one)]
    if failed:
        if not (inside := [one for one in inside if state.stages[one].failed]):
            raise UsageError(f"no agent in {shown} has failed")
        return inside
    if inside == [name]:
        return inside
    if inside:
        names = some_of([state.items.shown(one) for one in inside], 10)
        raise UsageError(f"{shown} is not one agent", f"Name one of {names}, or add --failed.")
    raise UsageError(
        f"{shown} is no agent", "Change its files with `loom edit`, or run it again with `loom run --stage`."
    )


def _check_choice(
    pipeline: Pipeline, project: Project, state: RunState, path: str, cli: str | None, model: str | None
) -> None:
    """Raises now for a CLI that cannot take the turn, rather than leave a request that fails the stage."""
    if cli is None:
        return
    config = RunConfig.load(pipeline, project)
    names = config.with_vars(bind_vars(pipeline.graph.source, state.invocation.vars, config.env)).names
    try:
        chosen = Cli(pipeline, pipeline.nodes[path].source, cli, names)
    except LoomError as error:
        raise UsageError(error.message, error.hint) from None
    for _, objection in chosen.adapter.objections({"model": model} if model else {}):
        raise UsageError(f"--model with {cli}: {objection}")
    if not (pipeline.runs_on_cluster(path) or chosen.locate(names["env"])):
        raise UsageError(chosen.missing().message, chosen.missing().hint)


def undo(target: Target, written: str) -> list[RevisionRequest]:
    """Leaves the request to drop a stage's last revision, which may be one that has yet to be carried out."""
    project, state = last_real_run(target)
    name, store = find_stage(state, written), JobStore(project.results)
    pending = [one for one in read_requests(project) if one.stage == name and one.run == state.id]
    undone = {one.undoes for one in pending}
    made = _revisions_in_use(state, store, name)
    made |= {one.id: one.instance_id for one in pending if one.action not in ("undo", "save")}
    if not (last := next((one for one in reversed(made) if one not in undone), None)):
        raise UsageError(f"{state.items.shown(name)} has no revision to undo")
    if state.invocation.in_place and not any(one.id == last and one.message for one in pending):
        raise UsageError("in place, nothing is rolled back", "Put the files back yourself, under `loom edit`.")
    job = last_job(state, store, name)
    if state.invocation.in_place and job and job.outcome.reason and _has_written(store, job):
        problem = "in place, nothing is rolled back, and the turn that was cut off has changed files"
        raise UsageError(problem, "Have the agent take them back with `loom revise -m`.")
    if job and made[last] and _REJECTIONS.findall(job.instance_id) != _REJECTIONS.findall(made[last]):
        problem = f"{state.items.shown(name)} has been sent back since its last revision, and that work rests on it"
        raise UsageError(problem, "Change the result with `loom edit` or `loom revise -m`.")
    request = RevisionRequest.new("undo", state.id, name, made[last], undoes=last)
    leave_request(project, request)
    return [request]


def _has_written(store: JobStore, failed: JobRecord) -> bool:
    reply = store.last_reply(failed)
    return failed.change.digest != (reply.change.digest if reply else "")


def _revisions_in_use(state: RunState, store: JobStore, name: str) -> dict[str, str]:
    """Returns the stage's revisions in any round of the run, oldest first: the instance's id by the revision's."""
    used = (job for job in store.jobs.values() if job.id in state.used)
    jobs = filter(is_of_stage(state, store, name), used)
    left = {job.revision for job in store.jobs.values() if job.revision and store.marked(LEFT_BEHIND, job)}
    return {
        job.revision.id: job.instance_id.removesuffix("/edits")
        for job in jobs
        if job.revision and job.revision not in left and state_of(store, job) is not JobState.RETIRED
    }


def hand_to_live_engine(project: Project, requests: Sequence[RevisionRequest]) -> bool:
    """Whether an engine that is running has taken the requests up."""
    while project.is_live():
        project.ring(WAKE)
        if all(is_heard(project, request) for request in requests):
            return True
        time.sleep(LOOK_SECONDS)
    return False
