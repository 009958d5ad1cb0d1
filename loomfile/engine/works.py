"""How a stage comes by its work: recall it if it stands, else perform it."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import trio

from loomfile.cache import keys, version_1
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.scripts import words_in
from loomfile.engine import handoffs, placing
from loomfile.engine.run import PlanEntry, Run
from loomfile.engine.stage_run import Deferred, StageRun
from loomfile.executors.base import Command, ExecRequest, Executor, ExecutorLost, Setup
from loomfile.model.errors import StageError
from loomfile.model.job import AgentCall, JobRecord, Placement
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Mode, Reason
from loomfile.state.mailbox import Mailbox


class JobPaths(NamedTuple):
    """Where a command is about to run."""

    executor: Executor
    cwd: Path
    folder: Path


async def recall(visit: StageRun, spec: JobSpec) -> tuple[JobRecord | None, str]:
    """A work, with the reason if it is stale; or the reason that there is none."""
    run = visit.run
    _convert_old_keys(visit, spec)
    if spec.instance_id in run.jobs.adopted:
        await _take_over(visit, spec)
    elif run.dry and spec.instance_id in run.open_instances:
        return None, "the process that an earlier `loom up` left is taken over"
    job, why, kept = run.cache.lookup(spec)
    if job is None:
        return None, why
    if kept:
        job = _keep(visit, job, spec)
    if why:
        run.stale = True
        if run.cache.files_objection(run.store.jobs[job.id], spec):
            run.cache.unsettled.add(job.id)
        run.say_once(f"its recorded result is used, though it is stale: {why}", visit.name)
    elif job.kind == "shell" and (changed := _changed_within_run(run, job, spec)):
        run.say_once(f"{changed}; this run's finished scripts stand (--restart runs them again)")
    for notice in job.outcome.notices:
        run.say_once(notice, visit.name)
    for earlier in (*run.store.conversation(job)[:-1], job):
        visit.use(earlier)
    return job, why


def _changed_within_run(run: Run, job: JobRecord, spec: JobSpec) -> str:
    if names := run.environment.changed_since(job.key.get("environment")):
        return f"{keys.files_changed(names)} in the environment"
    same_variables = job.key.get("environment") == spec.key.get("environment")
    return "a secret changed" if same_variables and job.key.get("secrets") != spec.key.get("secrets") else ""


def _convert_old_keys(visit: StageRun, spec: JobSpec) -> None:
    """Gives today's key to the slot's works that are current by version 1's rules."""
    run = visit.run
    open_job = [run.jobs.adopted[spec.instance_id].intent] if spec.instance_id in run.jobs.adopted else []
    if not (old := version_1.unconverted(run.store, [*run.store.of_instance(spec.instance_id), *open_job])):
        return
    if spec.kind != "agent":
        # A script's environment was not recorded, so it runs again, unless that could cost a call or an approval.
        is_costly = visit.inputs.cached_approvals or (spec.kind == "shell" and visit.node.path in run.before_agents)
        old = [job for job in old if is_costly or job.id in run.cache.of_this_run]
    converted = version_1.convert(run.store, old, spec.version_1_key(), spec.key)
    if spec.kind == "agent" and spec.snapshot.head and converted and spec.minds_head():
        run.store.mark("head", converted, spec.snapshot.head)  # it did not count then
    if spec.kind == "shell" and not spec.uncached and any(w.id not in run.cache.of_this_run for w in converted):
        again = run.project.command(f"run --stage {shlex.quote(visit.name)}")
        visit.say(f"an earlier loom did not record its environment, so it is taken to be today's; if not: {again}")


async def _take_over(visit: StageRun, spec: JobSpec) -> None:
    run = visit.run
    intent = run.jobs.adopted[spec.instance_id].intent
    why = "" if spec.mode is Mode.PASSIVE else run.cache.stale_reason(intent, spec, lenient=run.cache.keep)
    if why:
        visit.say(f"stopping the process that an earlier `loom up` left: {why}")
    else:
        visit.start("taken over from an earlier `loom up`")
    with run.approvals.heard_from(run.project.job(intent.id), visit.name, visit.instance_id):
        await run.jobs.settle(spec.instance_id, stop=bool(why))


def _keep(visit: StageRun, job: JobRecord, spec: JobSpec) -> JobRecord:
    """Record it again on today's files, so that it stays current without `--keep`."""
    run = visit.run
    run.say_once("its reply is kept although files that it reads changed (--keep)", visit.name)
    if run.dry or run.in_place:
        return job
    key = run.cache.whole_key(spec)
    kept = job._replace(id=run.jobs.new_id(), key=key, key_version=keys.VERSION, logs=job.logs or job.id)
    run.workspace.pins.add([kept.change.before, kept.change.after])
    run.store.add(kept)
    if closed := run.store.marked("closed", job):
        run.store.mark("closed", [kept], closed)
    return kept


async def perform(
    visit: StageRun,
    spec: JobSpec,
    why: str,
    command: Callable[[JobPaths], Command],
    so_far: Change | None = None,
    **facts: Any,
) -> JobRecord:
    """Run a process on the stage's files, or on `so_far`'s result. `facts` are fields of the work."""
    run = visit.run
    visit.require_go_ahead(why)
    if run.dry:
        return _assume(visit, spec, why)
    executor = await visit.executor()
    visit.start(f"{why}; on {executor.host}" if executor.host else why)
    with _hinting(visit, Reason.SETUP):
        before = await materialize(run, executor, so_far.after if so_far else spec.snapshot)
    with _hinting(visit, Reason.WORKSPACE):
        cwd = await executor.working_folder(visit.cwd)
    if spec.reads and run.workspace.reads_nothing(before, spec.reads):
        run.say_once("`reads` matches no file, so no change to a file makes it run again", visit.node.path)
    intent = JobRecord(
        run.jobs.new_id(),
        spec.kind,
        visit.name,
        visit.node.path,
        spec.instance_id,
        run.cache.whole_key(spec),
        so_far._replace(after=before) if so_far else Change.none(before),
        key_version=keys.VERSION,
        attempt=facts.pop("attempt", 0),
        placement=Placement(str(executor.root), executor.where, visit.settings.artifacts, visit.may_write),
        call=AgentCall(**facts),
    )
    job = await _execute(
        visit, intent, command(JobPaths(executor, cwd, executor.here(run.project.job(intent.id)))), executor, cwd
    )
    if job.placement.remote and job.id not in run.store.jobs:
        raise ExecutorLost(f"its process on {executor.host} never started")
    run.cache.made.add(job.id)
    visit.use(job)
    if "refs" in job.key and (refs := run.workspace.repo.refs_digest()) != job.key["refs"]:
        run.store.mark("refs", [job], refs)  # a tag that it made does not outdate it
    if job.placement.remote and job.outcome.reason is Reason.LOST and job.kind != "shell":
        raise ExecutorLost(f"its process on {executor.host} was lost")
    return job


async def materialize(run: Run, executor: Executor, snapshot: Snapshot) -> Snapshot:
    """Returns what a stage will find there."""
    if not run.provisions.setup:
        return await executor.materialize(snapshot, None)
    if executor.where:
        named = words_in(script.code for script in run.provisions.setup) - run.file_env.keys()
        placing.less_those_left_behind(run, "workspace.setup", keys.named_variables(named, run.env))
    setup = Setup(
        run.provisions.setup, run.provisions.setup_digest, placing.variables(run, executor, run.file_env), run.id
    )
    return await executor.materialize(snapshot, executor.here(setup))


def lacking(visit: StageRun) -> str:
    """What `setup` has made on a node is not known here."""
    run = visit.run
    if (visit.demands and run.provisions.setup) or not (folders := run.workspace.lacking()):
        return ""
    return (
        f"Its worktree lacks these ignored folders of the checkout: {', '.join(folders[:6])}. "
        "If it needs them, make them with `workspace.setup` or bring them with `workspace.copy`."
    )


@contextmanager
def _hinting(visit: StageRun, reason: Reason) -> Iterator[None]:
    try:
        yield
    except StageError as error:
        if error.reason is reason:
            error.hint = error.hint or lacking(visit)
        raise


async def _execute(visit: StageRun, intent: JobRecord, command: Command, executor: Executor, cwd: Path) -> JobRecord:
    run, folder = visit.run, visit.run.project.job(intent.id)
    inputs = str(handoffs.inputs_folder(run, visit.inputs.needs))
    env = executor.here({**placing.variables(run, executor, visit.env), "LOOM_RUN": run.id, "LOOM_INPUTS": inputs})
    services = executor.here(visit.settings.services) if command.real else {}
    request = ExecRequest(
        intent.id, command, cwd, env, services, intent.kind == "verify", intent.call.adapter is not None
    )
    clocks = (visit.clock, *visit.scope.clocks)
    with ExitStack() as stack:
        for clock in clocks:
            stack.enter_context(clock.ticking())
        try:
            with _hinting(visit, Reason.SERVICE):
                await executor.prepare(request, min(clock.left for clock in clocks))
            left, began = min(clock.left for clock in clocks), trio.current_time()
            with run.approvals.heard_from(folder, visit.name, visit.instance_id):
                job = await run.jobs.execute(intent, executor, max(left, 0.001) if left < math.inf else None)
        except BaseException:
            if not run.jobs.leaving:
                await executor.abandon()
            raise
    if Mailbox.of(folder).pause_file.exists():
        for clock in clocks:
            clock.limit += trio.current_time() - began - job.outcome.seconds  # the time spent waiting for a person
    return job


def _assume(visit: StageRun, spec: JobSpec, why: str) -> JobRecord:
    """A plan goes on as if the stage gave the same result as last time."""
    visit.forecast = visit.forecast or PlanEntry("run", why)
    job = None if spec.instance_id in visit.assumed else visit.run.cache.last_success(spec)
    if job is None:
        raise Deferred(why)
    visit.assumed.add(spec.instance_id)
    return job
