"""A shell stage: a bash script or an argv."""

from loomfile.engine import checks
from loomfile.engine.keying import want
from loomfile.engine.retries import error_of, retry
from loomfile.engine.visit import Visit
from loomfile.engine.works import Spot, lacking, perform, recall
from loomfile.model.errors import StageError
from loomfile.model.result import Result
from loomfile.model.status import Reason, Status
from loomfile.model.work import Work
from loomfile.reuse.selection import Mode
from loomfile.sites.base import Command, bash
from loomfile.spec.shell import Script


async def run_shell(visit: Visit) -> Result:
    run, script = visit.run, visit.settings.run
    assert script is not None
    scripted = run.rehearsal and run.rehearsal.script_for(visit.name)
    parts = {"run": script.identity if isinstance(script, Script) else script, "rehearsal": scripted}
    wanted = want(visit, "shell", parts, [script.code] if isinstance(script, Script) else script)

    def command(spot: Spot) -> Command:
        if run.rehearsal and scripted:
            return run.rehearsal.command(visit, spot)
        if isinstance(script, Script):
            return Command(bash(spot.folder / "script.sh"), spot.site.here(script).files(spot.folder, "script.sh"))
        return Command(spot.site.here(script))

    work, why = await recall(visit, wanted)
    latest = run.store.latest(visit.slot)
    if latest and latest.reason is Reason.LOST and visit.mode is not Mode.FRESH:
        return _failure(visit, error_of(latest), latest)
    attempt = work.attempt if work else 0
    while True:
        work = work or await perform(visit, wanted, why, command, attempt=attempt)
        result = _checked(visit, work)
        if result.reason is None:
            return result
        if run.store.marked("closed", work):
            if run.memory.is_final(work, result.reason, visit.tolerated):
                return result
            attempt = 0
        elif result.reason is not Reason.LOST and await retry(visit, StageError(result.reason, result.error), attempt):
            attempt += 1
        else:
            run.store.mark("closed", [work])
            return result
        work, why = None, f"it failed last time ({result.reason})"


def _checked(visit: Visit, work: Work) -> Result:
    if work.reason:
        return _failure(visit, error_of(work), work)
    try:
        outputs, _ = checks.typed_outputs(visit, work)
        checks.check_writes(visit, work.change)
    except StageError as error:
        return _failure(visit, error, work)
    result = visit.result(Status.SUCCEEDED, work, outputs=outputs, files=visit.files_after(work.change))
    return checks.with_requirement(visit, result)


def _failure(visit: Visit, error: StageError, work: Work) -> Result:
    if error.reason is Reason.EXIT:
        error.hint = lacking(visit)
    if error.reason is Reason.LOST:
        again = visit.run.line.command(f"run --stage '{visit.name}'")
        error.hint = f"It may have taken effect, so it runs again only when you say so: {again}"
    return visit.failure(error, work)
