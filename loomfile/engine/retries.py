"""What to do about a failure: let it stand, or try again."""

import trio

from loomfile.engine.limits import TimeBudget
from loomfile.engine.stage_run import StageRun
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.status import Reason

PASSING_OUTAGES = (Reason.QUOTA, Reason.SERVER)
NEVER_RETRIED = (Reason.AUTH, Reason.MISSING, Reason.TEMPLATE, Reason.CANCELLED)
FIRST_BACKOFF_SECONDS = 15


def error_of(job: JobRecord) -> StageError:
    assert job.outcome.reason
    hint = "Give it longer with `timeout`." if job.outcome.reason is Reason.TIMEOUT else job.outcome.hint
    return StageError(job.outcome.reason, job.outcome.error, hint)


async def retry(visit: StageRun, error: StageError, attempt: int) -> bool:
    """Says so and waits out the delay, if the stage has another try."""
    times, delay, any_failure = visit.settings.retry
    worth_it = error.reason in PASSING_OUTAGES or (any_failure and error.reason not in NEVER_RETRIED)
    if attempt >= times or not worth_it or any(clock.left <= 0 for clock in visit.scope.clocks):
        return False
    visit.require_go_ahead(f"it failed last time ({error.reason})", paid=visit.node.kind == "agent")
    if delay is None:
        delay = FIRST_BACKOFF_SECONDS * 4 ** min(attempt, 2) if error.reason in PASSING_OUTAGES else 0
    if not visit.run.dry:
        when = f" in {delay:g} s" if delay else ""
        visit.say(f"{error.headline}; trying again{when} (retry {attempt + 1} of {times})")
        with visit.run.jobs.limiter.busy():
            await trio.sleep(delay)
    visit.clock = TimeBudget(visit.settings.timeout)
    return True
