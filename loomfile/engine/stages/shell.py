"""A shell stage: a bash script or an argv."""

from loomfile.cache.states import Move
from loomfile.engine.context import JobPaths, Launch, StageRun
from loomfile.engine.execution import error_of, find_job, lacking_hint, retry, run_job
from loomfile.engine.keying import declared_parts, job_spec
from loomfile.engine.stages import checks, edited, revisions
from loomfile.executors.base import Command, bash
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.status import Mode, Reason, Status
from loomfile.templates.shell import Script


async def run_shell(stage: StageRun) -> StageResult:
    cache, script = stage.cache, stage.settings.run
    assert script is not None
    parts = {**declared_parts(stage), "rehearsal": stage.invocation.strategy.scripted(stage.name)}
    spec = job_spec(stage, "shell", parts, [script.code] if isinstance(script, Script) else script)

    def command(paths: JobPaths) -> Command:
        if isinstance(script, Script):
            return Command(
                bash(paths.folder / "script.sh"), paths.executor.relocate(script).files(paths.folder, "script.sh")
            )
        return Command(paths.executor.relocate(script))

    revisions.undo_and_save(stage)
    job, why = await find_job(stage, spec)
    latest = cache.store.latest(stage.instance_id)
    if latest and latest.outcome.reason is Reason.LOST and stage.mode is not Mode.FRESH:
        return _failure(stage, error_of(latest), latest)
    attempt = job.attempt if job else 0
    while True:
        job = job or await run_job(stage, spec, Launch(why, command, attempt))
        result = _checked(stage, job)
        if result.reason is None:
            return await _with_edits(stage, job, result)
        if cache.is_reported(job):
            if cache.failure_stands(job, result.reason, stage.tolerated):
                return result
            attempt = 0
        elif result.reason is not Reason.LOST and await retry(stage, StageError(result.reason, result.error), attempt):
            attempt += 1
        else:
            cache.move(job, Move.FAIL)
            return result
        job, why = None, f"it failed last time ({result.reason})"


async def _with_edits(stage: StageRun, job: JobRecord, result: StageResult) -> StageResult:
    """Returns the result with what people have changed in it."""
    change = revisions.laid_over(stage, job.change, result.id)
    if change == job.change:
        return result
    job = job._replace(change=change)
    try:
        await edited.check(stage, change)
    except StageError as error:
        return stage.failure(error, job)
    return _checked(stage, job)


def _checked(stage: StageRun, job: JobRecord) -> StageResult:
    if job.outcome.reason:
        return _failure(stage, error_of(job), job)
    try:
        outputs, _ = checks.typed_outputs(stage, job)
        checks.check_writes(stage, job.change)
    except StageError as error:
        return _failure(stage, error, job)
    result = stage.result(Status.SUCCEEDED, job, outputs=outputs, snapshot=stage.handed_on(job.change))
    return checks.with_requirement(stage, result)


def _failure(stage: StageRun, error: StageError, job: JobRecord) -> StageResult:
    if error.reason is Reason.EXIT:
        error.hint = lacking_hint(stage)
    if error.reason is Reason.LOST:
        again = stage.config.project.command(f"run --stage '{stage.name}'")
        error.hint = f"It may have taken effect, so it runs again only when you say so: {again}"
    return stage.failure(error, job)
