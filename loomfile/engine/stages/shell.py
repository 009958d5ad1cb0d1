"""A shell stage: a bash script or an argv."""

from loomfile.engine.keying import want
from loomfile.engine.retries import error_of, retry
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks
from loomfile.engine.works import JobPaths, lacking, perform, recall
from loomfile.executors.base import Command, bash
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.status import Mode, Reason, Status
from loomfile.templates.shell import Script


async def run_shell(visit: StageRun) -> StageResult:
    run, script = visit.run, visit.settings.run
    assert script is not None
    scripted = run.rehearsal and run.rehearsal.script_for(visit.name)
    parts = {"run": script.identity if isinstance(script, Script) else script, "rehearsal": scripted}
    spec = want(visit, "shell", parts, [script.code] if isinstance(script, Script) else script)

    def command(paths: JobPaths) -> Command:
        if run.rehearsal and scripted:
            return run.rehearsal.command(visit, paths)
        if isinstance(script, Script):
            return Command(
                bash(paths.folder / "script.sh"), paths.executor.here(script).files(paths.folder, "script.sh")
            )
        return Command(paths.executor.here(script))

    job, why = await recall(visit, spec)
    latest = run.store.latest(visit.instance_id)
    if latest and latest.outcome.reason is Reason.LOST and visit.mode is not Mode.FRESH:
        return _failure(visit, error_of(latest), latest)
    attempt = job.attempt if job else 0
    while True:
        job = job or await perform(visit, spec, why, command, attempt=attempt)
        result = _checked(visit, job)
        if result.reason is None:
            return result
        if run.store.marked("closed", job):
            if run.cache.is_final(job, result.reason, visit.tolerated):
                return result
            attempt = 0
        elif result.reason is not Reason.LOST and await retry(visit, StageError(result.reason, result.error), attempt):
            attempt += 1
        else:
            run.store.mark("closed", [job])
            return result
        job, why = None, f"it failed last time ({result.reason})"


def _checked(visit: StageRun, job: JobRecord) -> StageResult:
    if job.outcome.reason:
        return _failure(visit, error_of(job), job)
    try:
        outputs, _ = checks.typed_outputs(visit, job)
        checks.check_writes(visit, job.change)
    except StageError as error:
        return _failure(visit, error, job)
    result = visit.result(Status.SUCCEEDED, job, outputs=outputs, snapshot=visit.files_after(job.change))
    return checks.with_requirement(visit, result)


def _failure(visit: StageRun, error: StageError, job: JobRecord) -> StageResult:
    if error.reason is Reason.EXIT:
        error.hint = lacking(visit)
    if error.reason is Reason.LOST:
        again = visit.run.project.command(f"run --stage '{visit.name}'")
        error.hint = f"It may have taken effect, so it runs again only when you say so: {again}"
    return visit.failure(error, job)
