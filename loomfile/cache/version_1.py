"""Keeps jobs that were recorded under version 1 of the keys current, so that an upgrade calls no agent.

A key cannot be converted, since it holds only digests. So today's inputs are digested by the old rules too, and a job
that matches those is marked with today's key.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from loomfile.cache.keys import Key, differences, make_key
from loomfile.model.job import JobRecord
from loomfile.model.secrets import SECRET_LENGTH
from loomfile.state.events import StageEnded
from loomfile.state.journal import RunState, read_events
from loomfile.state.project import Project
from loomfile.state.store import JobStore

_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIALS?|(API_?|ACCESS_|AUTH_|PRIVATE_|SIGNING_)KEY)(_|$)", re.IGNORECASE
)
_ENVIRONMENTS = ("env", "inherited", "env_file")


def key_of(parts: Mapping[str, object], env: Mapping[str, str], declared: Collection[str], state: str) -> Key:
    """Returns the key as version 1 made it. The variables in `parts` have their values, secrets too."""

    def credentials(variables: Mapping[str, str]) -> list[str]:
        return sorted(
            name
            for name, value in variables.items()
            if name in declared or (len(value) >= SECRET_LENGTH and _CREDENTIAL.search(name))
        )

    by_name = {
        part: {**variables, **dict.fromkeys(credentials(variables))}
        for part, variables in parts.items()
        if part in _ENVIRONMENTS and isinstance(variables, Mapping)
    }
    stand_ins = {env[name]: name for name in credentials(env) if len(env[name]) >= SECRET_LENGTH}
    return make_key({**parts, **by_name}, {state: "LOOM_STATE"} | stand_ins)


def unconverted(store: JobStore, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    return [job for job in jobs if job.key_version == 1 and not store.marked("key", job)]


def convert(store: JobStore, jobs: Iterable[JobRecord], old: Key, new: Key) -> list[JobRecord]:
    """Marks those jobs that have the old key with the new one, and returns them."""
    matching = [job for job in jobs if not differences(job.key, old)]
    for job in matching:
        files = {"files": job.key["files"]} if "files" in job.key else {}
        store.mark("key", [job], {**new, **files})
    return matching


def keep_replies_current(store: JobStore, project: Project, last: RunState) -> None:
    """Marks the replies that a run under version 1 reused as current on that run's files.

    More files count now, and one that changed before the upgrade would otherwise outdate them.
    """
    if last.invocation.key_version is not None or last.invocation.mode != "worktree" or last.end.partial:
        return
    for event in read_events(project, last.id):
        if isinstance(event, StageEnded) and event.reused and event.cli:
            jobs = [store.jobs[work] for work in event.job_ids if work in store.jobs]
            store.mark("left", (job for job in jobs if job.kind == "agent"), event.change.before.to_json())
