"""The turn of a conversation that a later stage, or a task dispatched with --from, carries on from."""

import json
from collections.abc import Sequence
from itertools import takewhile

from loomfile.model.job import JobRecord
from loomfile.state.project import Project
from loomfile.state.store import JobStore

TURN_FILE = "earlier.json"  # in a dispatched task's folder


def last_turn(store: JobStore, job_ids: Sequence[str]) -> JobRecord | None:
    """Returns the last agent's job among these."""
    jobs = (store.jobs[job_id] for job_id in reversed(job_ids) if job_id in store.jobs)
    return next((job for job in jobs if job.kind == "agent"), None)


def has_gone_on(store: JobStore, turn: JobRecord) -> bool:
    """Whether the job's conversation has had a later turn, as after a revision that was undone."""
    later = takewhile(lambda job: job.id != turn.id, reversed(store.jobs.values()))
    return any(
        job.outcome.conversation == turn.outcome.conversation
        and not job.logs  # a copy under another key
        and not (job.revision and job.revision.action == "edit")
        for job in later
    )


def read_turn(project: Project) -> JobRecord | None:
    """Returns the turn that a dispatched task carries on from, if it has one."""
    path = project.folder / TURN_FILE
    return JobRecord.from_json(json.loads(path.read_bytes())) if project.dispatched and path.exists() else None


def turn_file(turn: JobRecord) -> dict[str, bytes]:
    """Returns the file that `read_turn` reads, by name."""
    return {TURN_FILE: json.dumps(turn.to_json()).encode()}
