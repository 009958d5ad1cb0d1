"""Finds the call that was cut off, whose files and conversation the next call goes on from."""

import shlex

from loomfile.cache.job_cache import JobSpec
from loomfile.engine.context import StageRun
from loomfile.model.job import JobRecord
from loomfile.model.status import Mode, Reason

# After these, the recorded files are not those that the conversation speaks of.
WITHOUT_ITS_FILES = (Reason.WORKSPACE, Reason.DENIED, Reason.CLUSTER)


def last_interrupted(stage: StageRun, spec: JobSpec, after: JobRecord | None) -> list[JobRecord]:
    """Returns the calls in a row that failed on today's inputs, the last first, with their files on today's.

    `after` is the reply that they have to follow. Calls that got nowhere give an empty list.
    """
    cache = stage.cache
    jobs = cache.rules.candidates(spec.kind, cache.store.of_instance(spec.instance_id))
    if not any(job.outcome.reason for job in jobs):
        return []
    place = {job.id: index for index, job in enumerate(jobs)}
    jobs = sorted(jobs, key=lambda job: place.get(job.logs or "", place[job.id]))  # a kept reply is as old as it was
    last = next((job for job in jobs if _is_current(stage, spec, job)), None)
    if last is None or not last.outcome.reason or last.outcome.in_doubt:
        return []
    before = cache.store.conversation(last)[::-1]
    if after and not _follows(stage, last, after):
        return []
    reply = cache.store.last_reply(last)
    failed = [
        job for job in before[: before.index(reply) if reply else None] if job.outcome.reason not in WITHOUT_ITS_FILES
    ]
    if not any(job.outcome.conversation or _has_written(job, reply) for job in failed):
        return []
    rebased = [cache.rebased(job, spec) for job in failed]
    if rebased[0] is None:
        stage.say_once("the changes of its interrupted call no longer apply, so it starts without them")
        return []
    return [job for job in rebased if job]


def _is_current(stage: StageRun, spec: JobSpec, job: JobRecord) -> bool:
    if job.outcome.reason and "after" in job.key:  # an `always` stage runs again after each failure, its own too
        spec = spec._replace(key={**spec.key, "after": job.key["after"]})
    return not stage.cache.stale_reason(job, spec, lenient=stage.cache.policy.keep)


def _follows(stage: StageRun, job: JobRecord, reply: JobRecord) -> bool:
    return (reply.logs or reply.id) in {one.logs or one.id for one in stage.cache.store.conversation(job)}


def overtakes(stage: StageRun, spec: JobSpec, reply: JobRecord) -> bool:
    """Whether an interrupted call has to be finished before this earlier reply can be the result.

    That holds for one that began afresh, as `loom run --stage` asks, and in place for one whose changes lie on the
    reply's. Otherwise the reply may pass today's checks as it is, for nothing.
    """
    if reply.outcome.reason or stage.mode not in (Mode.NORMAL, Mode.FRESH):
        return False
    if not (failed := last_interrupted(stage, spec, None)):
        return False
    return not _follows(stage, failed[0], reply) or (not stage.workspace.needs_apply and _has_written(failed[0], reply))


def _has_written(job: JobRecord, reply: JobRecord | None) -> bool:
    start = reply.change.after if reply else job.change.before
    return _work_in(job) != (reply.change.digest if reply else "", start.head)


def _work_in(job: JobRecord) -> tuple[str, str | None]:
    return job.change.digest, job.change.after.head


def to_resume(failed: list[JobRecord], cli: str) -> JobRecord:
    """Returns the call for that CLI to go on from: its own conversation if no other has changed the files since."""
    same_files = [job for job in failed if _work_in(job) == _work_in(failed[0])]
    own = [job for job in same_files if job.call.cli == cli]
    crashes = [job for job in own if job.outcome.reason is Reason.EXIT and job.is_outage]
    if crashes[1:] and crashes[0] is own[0]:  # it has failed again and got no further, as when it has grown too long
        return own[0].with_outcome(conversation=None)
    return next((job for job in own if job.outcome.conversation), failed[0])


def what_is_kept(stage: StageRun, job: JobRecord) -> str:
    """Says that a failed call's work is not lost, if it has any."""
    outcome, command = job.outcome, stage.config.project.command
    kept = ["changes"] * bool(job.change.paths) + ["conversation"] * bool(outcome.conversation)
    if not (kept and outcome.reason) or outcome.reason in WITHOUT_ITS_FILES or outcome.in_doubt:
        return ""
    shown = f" `{command(f'diff {shlex.quote(stage.name)}')}` shows them." if job.change.paths else ""
    return f"The next call goes on from its {' and '.join(kept)}.{shown}"
