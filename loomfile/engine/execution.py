"""How a stage comes by a job: from the cache if one is current, and otherwise by running it."""

import math
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trio

from loomfile.cache import keys
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.scripts import words_in
from loomfile.engine import handoffs
from loomfile.engine.backends import Backend
from loomfile.engine.config import RunConfig
from loomfile.engine.context import Deferred, JobPaths, Launch, StageRun, Strategy
from loomfile.executors.base import Command, ExecRequest, Executor, Setup
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord, Placement
from loomfile.model.secrets import without_secrets
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Mode, Reason
from loomfile.spec.settings import given_variables
from loomfile.state.mailbox import Mailbox
from loomfile.state.masks import learn_secrets

PASSING_OUTAGES = (Reason.QUOTA, Reason.SERVER)
NEVER_RETRIED = (Reason.AUTH, Reason.MISSING, Reason.TEMPLATE, Reason.CANCELLED, Reason.BUDGET)
FIRST_BACKOFF_SECONDS = 15


async def find_job(stage: StageRun, spec: JobSpec) -> tuple[JobRecord | None, str]:
    """Returns a recorded job, with the reason if it is stale; or None, and the reason that there is none."""
    invocation = stage.invocation
    _convert_old_keys(stage, spec)
    if why := await invocation.strategy.take_over(stage, spec):
        return None, why
    job, why, kept = stage.cache.lookup(spec)
    if job is None:
        return None, why
    if kept:
        stage.say_once(kept)
        job = invocation.strategy.keep(stage, job, spec)
    if why:
        invocation.walk.has_stale_result = True
        stage.say_once(f"its recorded result is used, though it is stale: {why}")
    elif job.kind == "shell" and (changed := stage.cache.change_within_run(job, spec)):
        invocation.journal.notice_once(f"{changed}; this run's finished scripts stand (--restart runs them again)")
    for notice in job.outcome.notices:
        stage.say_once(notice)
    for earlier in (*stage.cache.store.conversation(job)[:-1], job):
        stage.use(earlier)
    return job, why


def _convert_old_keys(stage: StageRun, spec: JobSpec) -> None:
    adopted = stage.invocation.runner.adopted.get(spec.instance_id)
    is_script = spec.kind == "shell"
    is_costly = bool(stage.inputs.cached_approvals) or (is_script and stage.node.path in stage.config.before_agents)
    converted = stage.cache.convert_keys(spec, [adopted.intent] if adopted else [], trust_scripts=is_costly)
    if is_script and not spec.uncached and any(job.id not in stage.cache.policy.of_this_run for job in converted):
        again = rerun_command(stage)
        stage.say(f"an earlier loom did not record its environment, so it is taken to be today's; if not: {again}")


async def run_job(stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
    """Runs a job for which the cache has nothing, or raises Deferred."""
    stage.require_go_ahead(launch.why, paid=spec.kind == "agent")
    return await stage.invocation.strategy.run_job(stage, spec, launch)


async def retry(stage: StageRun, error: StageError, attempt: int) -> bool:
    """Whether the stage has another try. If so, it says that and waits out the delay."""
    times, delay, any_failure, _ = stage.settings.retry
    worth_it = error.reason in (*PASSING_OUTAGES, Reason.IDLE) or (any_failure and error.reason not in NEVER_RETRIED)
    if attempt >= times or not worth_it or any(budget.left <= 0 for budget in stage.scope.budgets):
        return False
    stage.require_go_ahead(f"it failed last time ({error.reason})", paid=stage.node.kind == "agent")
    if delay is None:
        delay = FIRST_BACKOFF_SECONDS * 4 ** min(attempt, 2) if error.reason in PASSING_OUTAGES else 0
    when = f" in {delay:g} s" if delay else ""
    notice = f"{error.headline}; trying again{when} (retry {attempt + 1} of {times})"
    await stage.invocation.strategy.wait_to_retry(stage, notice, delay)
    stage.reset_budget()
    return True


def error_of(job: JobRecord) -> StageError:
    outcome = job.outcome
    assert outcome.reason
    hint = "Give it longer with `timeout`." if outcome.reason is Reason.TIMEOUT else outcome.hint
    return StageError(outcome.reason, outcome.error, hint)


def rerun_command(stage: StageRun) -> str:
    return stage.config.project.command(f"run --stage {shlex.quote(stage.name)}")


def lacking_hint(stage: StageRun) -> str:
    """Returns a hint that names the ignored folders which the worktree lacks, if any are known."""
    if not (folders := stage.backend.lacking_folders()):
        return ""
    return (
        f"Its worktree lacks these ignored folders of the checkout: {', '.join(folders[:6])}. "
        "If it needs them, make them with `workspace.setup` or bring them with `workspace.copy`."
    )


async def materialize(stage: StageRun, executor: Executor, snapshot: Snapshot) -> Snapshot:
    """Puts the files in the executor's folder, runs `setup` there if need be, and returns what a stage will find."""
    config, commands, branch = stage.config, stage.config.workspace.setup_commands, private_branch(stage)
    if not commands:
        return await executor.materialize(snapshot, branch, None)
    named = words_in(script.code for script in config.workspace.setup) - config.file_env.keys()
    inherited = stage.backend.passed_on("workspace.setup", keys.named_variables(named, config.env))
    own = given_variables(config.file_env)
    variables = without_secrets({**inherited, **config.env_files, **own}, config.pipeline.secret_names)
    digests = [digest(one.run.identity, one.reads, variables, stage.workspace.ignored_digest(None)) for one in commands]
    run, force = stage.invocation.journal.state.id, stage.invocation.journal.state.created.force
    setup = Setup(commands, digests, stage.backend.variables(own), config.withheld, run, force)
    return await executor.materialize(snapshot, branch, executor.relocate(setup))


async def _materialize_own_work(stage: StageRun, executor: Executor, so_far: Change, parent: str | None) -> Snapshot:
    """Puts an agent's files so far in the folder. They may be half done, and it can mend them only if it is called."""
    last = stage.cache.store.jobs.get(parent or "")
    if last and last.outcome.reason and last.change.after == so_far.after and await executor.go_on_from(last.id):
        return so_far.after
    try:
        return await materialize(stage, executor, so_far.after)
    except StageError as error:
        if error.reason is not Reason.SETUP or not so_far.paths:
            raise
        stage.say("workspace.setup fails on its changes so far, so it goes on without the rest of that")
        return await executor.materialize(so_far.after, private_branch(stage), None)


def private_branch(stage: StageRun) -> str:
    """Returns the branch that HEAD is on in its worktree.

    The stages of one task share the name, so that one can open a pull request for what another pushed. Other tasks,
    and the items of a fan-out, push under other names.
    """
    invocation, project = stage.invocation, stage.config.project
    task = invocation.walk.base.head, invocation.journal.state.invocation.vars_digest
    items = re.findall(r"\[[^]]*\]", stage.instance_id)
    return f"loom-task-{digest(project.folder.name, task, items)[:10]}"


class Live(Strategy):
    """Runs real processes, and asks real people."""

    def backend(self, stage: StageRun) -> Backend:
        runs_on = "local" if stage.node.kind == "approval" else stage.runs_on
        return stage.invocation.runner.backends.choose(stage.config, stage.node, stage.settings, runs_on)

    def mask(self, config: RunConfig, secrets: Iterable[str]) -> None:
        learn_secrets(config.project, secrets)

    async def take_over(self, stage: StageRun, spec: JobSpec) -> str:
        runner, cache = stage.invocation.runner, stage.cache
        if not (adopted := runner.adopted.get(spec.instance_id)):
            return ""
        why = "" if spec.mode is Mode.PASSIVE else cache.stale_reason(adopted.intent, spec, lenient=cache.policy.keep)
        messages = (
            stage.invocation.requests.take(stage.name, spec.instance_id, "revise") if spec.kind == "agent" else []
        )
        if messages and not (adopted.intent.revision and adopted.intent.revision.id == messages[-1].id):
            why = why or "there is a message for it"
        if why:
            stage.say(f"stopping the process that an earlier `loom up` left: {why}")
        else:
            stage.start("taken over from an earlier `loom up`")
        folder = runner.project.job(adopted.intent.id)
        with stage.invocation.approvals.listening_to(folder, stage.name, stage.instance_id):
            await runner.wait_for_adopted(spec.instance_id, stop=bool(why))
        return ""

    def keep(self, stage: StageRun, job: JobRecord, spec: JobSpec) -> JobRecord:
        if not stage.cache.rules.can_record_again():
            return job
        return stage.cache.record_again(job, spec, stage.invocation.runner.new_id())

    def require_fresh_approvals(self, stage: StageRun, why: str) -> None:
        if stage.inputs.cached_approvals and not stage.always:
            raise Deferred(why, stage.inputs.cached_approvals)

    async def run_job(self, stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
        if launch.with_cli:
            launch = await launch.with_cli()
        executor = await stage.executor()
        if not stage.config.project.shown_folder.exists():
            stage.config.project.show()
        stage.start(f"{launch.why}; on {executor.host}" if executor.host else launch.why)
        with _hinting(stage, Reason.SETUP):
            if launch.so_far:
                before = await _materialize_own_work(stage, executor, launch.so_far, launch.call.parent)
            else:
                before = await materialize(stage, executor, spec.files.snapshot)
        with _hinting(stage, Reason.WORKSPACE):
            cwd = await executor.working_folder(stage.cwd)
        if spec.files.reads and stage.workspace.reads_nothing(before, spec.files.reads):
            notice = "`reads` matches no file, so no change to a file makes it run again"
            stage.invocation.journal.notice_once(notice, stage.node.path)
        intent = JobRecord(
            stage.invocation.runner.new_id(),
            spec.kind,
            stage.name,
            stage.node.path,
            spec.instance_id,
            stage.cache.rules.with_files(spec.key, spec.files),
            launch.so_far._replace(after=before) if launch.so_far else Change.none(before),
            key_version=keys.VERSION,
            attempt=launch.attempt,
            placement=Placement(str(executor.root), executor.location, stage.settings.artifacts, stage.may_write),
            call=launch.call,
            revision=launch.revision,
        )
        folder = executor.relocate(stage.config.project.job(intent.id))
        command = launch.command(JobPaths(executor, cwd, folder, await executor.site(stage.settings.services)))
        job = await _execute(stage, intent, command, executor, cwd)
        if is_recorded := job.id in stage.cache.store.jobs:
            stage.use(job)
            stage.cache.note_own_refs(job)
            stage.cache.rules.note_ran(job)
        stage.backend.check_survived(executor, job, recorded=is_recorded)
        return job

    async def wait_to_retry(self, stage: StageRun, notice: str, seconds: float) -> None:
        stage.say(notice)
        with stage.invocation.runner.limiter.busy():
            await trio.sleep(seconds)

    async def decide(
        self, stage: StageRun, why: str, earlier: JobRecord | None, ask: Callable[[], Awaitable[JobRecord | None]]
    ) -> JobRecord | None:
        return await ask()


def exec_request(stage: StageRun, job_id: str, command: Command, cwd: Path) -> ExecRequest:
    """Returns the command with the stage's variables, services and guard."""
    own = {"LOOM_RUN": job_id.partition("/")[0], "LOOM_INPUTS": str(handoffs.inputs_folder(stage))}
    env, services = {**stage.backend.variables(stage.env), **own}, stage.settings.services if command.real else {}
    guarded = stage.node.kind != "shell" if stage.settings.sandbox is None else stage.settings.sandbox
    return ExecRequest(job_id, command, cwd, env, services, stage.withheld, guarded and not command.is_driver)


async def _execute(stage: StageRun, intent: JobRecord, command: Command, executor: Executor, cwd: Path) -> JobRecord:
    """Starts the job's services and its process, within the time that the stage and its groups have left."""
    invocation, folder = stage.invocation, stage.config.project.job(intent.id)
    request = exec_request(stage, intent.id, command, cwd)
    request = request._replace(
        env=executor.relocate(request.env),
        services=executor.relocate(request.services),
        merge_stderr=intent.kind == "verify",
        direct_stdout=intent.call.adapter is not None,
    )
    budgets = (stage.progress.budget, *stage.scope.budgets)
    with ExitStack() as stack:
        for budget in budgets:
            stack.enter_context(budget.ticking())
        try:
            with _hinting(stage, Reason.SERVICE):
                await executor.prepare(request, min(budget.left for budget in budgets))
            left, began = min(budget.left for budget in budgets), trio.current_time()
            with invocation.approvals.listening_to(folder, stage.name, stage.instance_id):
                job = await invocation.runner.execute(intent, executor, max(left, 0.001) if left < math.inf else None)
        except BaseException:
            if not invocation.runner.has_crashed:
                await executor.abandon()
            raise
    for budget in budgets:
        budget.limit += job.outcome.lingered  # or its checks would have no time left
    if Mailbox.of(folder).pause_file.exists():
        for budget in budgets:
            budget.limit += trio.current_time() - began - job.outcome.seconds  # the time spent waiting for a person
    return job


@contextmanager
def _hinting(stage: StageRun, reason: Reason) -> Iterator[None]:
    """Adds the hint about ignored folders to an error with that reason."""
    try:
        yield
    except StageError as error:
        if error.reason is reason:
            error.hint = error.hint or lacking_hint(stage)
        raise
