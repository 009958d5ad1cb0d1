"""The state of a job, and the one function that changes it.

A state is not stored as such. It follows from the marks in the results log, whose names are released:

    closed   its verdict was reported; for a reply, under the checks with this digest
    passed   it has passed its checks at some time
    retired  a later job has overtaken its effects, or a person has undone it
"""

from enum import Enum

from loomfile.model.job import JobRecord
from loomfile.state.store import JobStore


class JobState(Enum):
    RUNNING = "its process has not been recorded"
    RECORDED = "it has ended, and no verdict on it has been reported"
    PASSED = "a reply that has passed its checks; if it misses later ones, it gets more rounds"
    FAILED = "its failure was reported, so it is tried again unless `allow_failure` lets it stand"
    REOPENED = "a reply that once passed, and whose follow-up broke off"
    RETIRED = "it is never current again"


class Move(Enum):
    RECORD = "record"
    PASS = "pass"
    FAIL = "fail"
    REOPEN = "reopen"
    RETIRE = "retire"


TRANSITIONS: dict[JobState, dict[Move, JobState]] = {
    JobState.RUNNING: {Move.RECORD: JobState.RECORDED},
    JobState.RECORDED: {
        Move.PASS: JobState.PASSED,
        Move.FAIL: JobState.FAILED,
        Move.REOPEN: JobState.RECORDED,
        Move.RETIRE: JobState.RETIRED,
    },
    JobState.FAILED: {
        Move.PASS: JobState.PASSED,
        Move.FAIL: JobState.FAILED,
        Move.REOPEN: JobState.RECORDED,
        Move.RETIRE: JobState.RETIRED,
    },
    JobState.PASSED: {
        Move.PASS: JobState.PASSED,
        Move.FAIL: JobState.PASSED,
        Move.REOPEN: JobState.REOPENED,
        Move.RETIRE: JobState.RETIRED,
    },
    JobState.REOPENED: {
        Move.PASS: JobState.PASSED,
        Move.FAIL: JobState.PASSED,
        Move.REOPEN: JobState.REOPENED,
        Move.RETIRE: JobState.RETIRED,
    },
    # `loom run --stage` may take a retired script's result as a stale one, and find its outputs wrong.
    JobState.RETIRED: {Move.FAIL: JobState.RETIRED, Move.RETIRE: JobState.RETIRED},
}


class IllegalMove(Exception):
    """Raised for a move that the table lacks, which is a bug in loom."""


def state_of(store: JobStore, job: JobRecord) -> JobState:
    if job.id not in store.jobs:
        return JobState.RUNNING
    if store.marked("retired", job):
        return JobState.RETIRED
    if store.marked("passed", job):
        return JobState.PASSED if store.marked("closed", job) else JobState.REOPENED
    return JobState.FAILED if store.marked("closed", job) else JobState.RECORDED


def has_passed(store: JobStore, job: JobRecord) -> bool:
    return state_of(store, job) in (JobState.PASSED, JobState.REOPENED)


def is_reported(store: JobStore, job: JobRecord) -> bool:
    """Whether a verdict on the job has been reported. Retiring the job does not undo that."""
    return bool(store.marked("closed", job))


def judged_by(store: JobStore, job: JobRecord) -> str:
    """Returns the digest of the checks under which a reply's verdict was reported, or nothing."""
    closed = store.marked("closed", job)
    return closed if isinstance(closed, str) else ""


def make_move(store: JobStore, job: JobRecord, move: Move, checks: str = "") -> None:
    """Changes the job's state. `checks` is the digest of those that judged a reply."""
    state = state_of(store, job)
    if move not in TRANSITIONS[state]:
        raise IllegalMove(f"job {job.id} is {state.name.lower()}, so it cannot {move.value}")
    match move:
        case Move.RECORD:
            store.add(job)
        case Move.PASS:
            store.mark("closed", [job], checks or True)
            store.mark("passed", [job])
        case Move.FAIL:
            store.mark("closed", [job], checks or True)
        case Move.REOPEN:
            store.mark("closed", [job], None)
        case Move.RETIRE:
            store.mark("retired", [job])
