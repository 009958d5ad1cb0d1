"""Dropping old runs, with the jobs, texts and snapshots that only they needed."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from loomfile.cache.environment import forget_environments
from loomfile.cache.states import JobState, state_of
from loomfile.integrations.ray.node import remove_cache
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.ops.apply import replies_in
from loomfile.state.applied import Applied, read_applied, rewrite_applied
from loomfile.state.journal import RunState, read_run
from loomfile.state.project import Project, is_live
from loomfile.state.requests import read_requests
from loomfile.state.store import JobStore
from loomfile.state.visits import read_visits
from loomfile.workspace.folders import remove
from loomfile.workspace.git import GitError
from loomfile.workspace.pins import Pins
from loomfile.workspace.pool import Pool, remove_abandoned_pools, remove_version_1_worktrees
from loomfile.workspace.repo import Repo

KEPT_REPLIES = 100  # of each instance, besides those that a kept run used
BLOB = re.compile(rb'"blob":"([0-9a-f]+)"')


class Cleaned(NamedTuple):
    dropped: list[str]
    spared: list[str]  # runs that hold the only copy of unapplied work


def clean(project: Project, *, keep: int, may_lose: Callable[[list[str]], bool]) -> Cleaned:
    with project.locked(), closing(JobStore(project.results, writable=True)) as store:
        return prune(project, Repo.open(project.pipeline.parent), store, keep=keep, replies=0, may_lose=may_lose)


def remove_worktrees(project: Project) -> int:
    repo = Repo.open(project.pipeline.parent)
    remove_version_1_worktrees(repo)
    return Pool(repo).remove_idle() + remove_cache(repo.root)


def prune(
    project: Project,
    repo: Repo,
    store: JobStore,
    *,
    keep: int,
    replies: int = KEPT_REPLIES,
    may_lose: Callable[[list[str]], bool] = lambda runs: False,
) -> Cleaned:
    """Drops all but the newest `keep` runs, and the last one while it has processes open."""
    states = [read_run(project, run) for run in project.run_ids()]
    recent = {state.id for state in states[::-1][:keep]}
    recent |= {state.id for state in states if state.id == project.current() and (keep or state.open_jobs)}
    unapplied = _unapplied(project, store, states, recent)
    spared = [] if unapplied and may_lose(unapplied) else unapplied
    kept = [state for state in states if state.id in recent or state.id in spared]
    if project.current() not in {state.id for state in kept}:
        (project.folder / "current").unlink(missing_ok=True)

    jobs = _jobs_to_keep(store, kept, replies) if kept else []
    store.keep_only(jobs)
    applied = _applies_to_keep(project, {*recent, *spared}) if kept else []
    if project.applied.exists():
        rewrite_applied(project, applied)

    # A result that is still current keeps its logs, in the folder of the run that made it.
    logs = {job_id for state in kept if state.id in recent for job_id in state.used}
    for run in set(project.run_folders()) - recent:
        _empty(project, run, logs, journal=run in spared)
    snapshots = [snapshot for job in jobs for snapshot in _snapshots_of_job(store, job)]
    snapshots += [snapshot for state in kept for snapshot in _snapshots_of_run(state)]
    edited = (*read_requests(project), *(visit.request for visit in read_visits(project)))
    snapshots += [snapshot for one in edited if one.change for snapshot in (one.change.before, one.change.after)]
    snapshots += [snapshot for one in applied for snapshot in one.snapshots]
    Pins(repo, project.folder).keep_only(snapshots)
    _drop_blobs(project, kept)
    forget_environments(project.environments, (store.key_of(job).get("environment") for job in jobs))
    if not kept:
        remove(project.folder / "copied")
    _drop_objects(project, repo)
    remove_abandoned_pools()
    return Cleaned([state.id for state in states if state not in kept], spared)


def _applies_to_keep(project: Project, recent: set[str]) -> list[Applied]:
    """Returns the applies of recent runs, the last one, and the last that can be a base or be taken back."""
    log = read_applied(project)
    lasts = [log[-1:], [one for one in log if one.base][-1:], [one for one in log if one.after or one.branch][-1:]]
    return [one for one in log if one.run in recent or [one] in lasts]


def _unapplied(project: Project, store: JobStore, states: list[RunState], recent: set[str]) -> list[str]:
    """Returns the runs with an agent's changes, checked or not, that are in no newer run, checkout or branch.

    A run whose apply was forced counts too, since it holds what that took from the user.
    """
    log = [one for one in read_applied(project) if not one.started]
    states = [
        state for state in states if state.has_started and not state.invocation.in_place and not project.rehearsal
    ]
    unmarked = {one.tree for one in log if one.replies is None}  # version 1 marked no reply as applied
    for state in states:
        if state.result and state.result.tree in unmarked:
            store.mark("applied", (store.jobs[job_id] for job_id in replies_in(state, store)))
    elsewhere = {job.change.digest for job in store.jobs.values() if store.marked("applied", job)}
    forced = {one.run for one in log if one.forced}
    found = []
    for state in reversed(states):
        jobs = (store.jobs[job_id] for job_id in state.used if job_id in store.jobs)
        changes = {job.change.digest for job in jobs if job.kind == "agent" and job.change.paths}
        # A script's changes can be had again for nothing, so they count only in the last run.
        result = state.result.tree if state.result and state.id == project.current() else None
        is_last = result not in (None, state.base.tree, state.origin.tree, *(one.tree for one in log))
        if state.id not in recent and (changes - elsewhere or is_last or state.id in forced):
            found.append(state.id)
        elsewhere |= changes
    return found[::-1]


def _jobs_to_keep(store: JobStore, kept: list[RunState], replies: int) -> list[JobRecord]:
    used = {job_id for state in kept for job_id in state.used}
    newer: Counter[str] = Counter()
    chosen: set[str] = set()
    for job in reversed(store.jobs.values()):
        room = KEPT_REPLIES if job.kind == "edit" else replies if job.kind != "shell" else 0
        latest = not newer[job.instance_id] and state_of(store, job) is not JobState.RETIRED
        if job.id in used or job.logs in used or latest or newer[job.instance_id] < room:
            chosen.update(one.id for one in store.conversation(job))
        newer[job.instance_id] += 1
    return [job for job in store.jobs.values() if job.id in chosen]


def _empty(project: Project, run: str, logs: set[str], *, journal: bool) -> None:
    folder = project.runs / run
    for name in os.listdir(folder):
        if f"{run}/{name}" not in logs and not (journal and folder / name == project.journal(run)):
            remove(folder / name)
    if not os.listdir(folder):
        folder.rmdir()


def _snapshots_of_job(store: JobStore, job: JobRecord) -> Iterator[Snapshot]:
    yield from (job.change.before, job.change.after)
    if left := store.marked("left", job):
        yield Snapshot.from_json(left)


def _snapshots_of_run(state: RunState) -> Iterator[Snapshot]:
    yield from state.snapshots()
    for job in state.jobs.values():
        yield from (job.change.before, job.change.after)


def _drop_blobs(project: Project, kept: list[RunState]) -> None:
    if not project.blobs.folder.is_dir() or any(state.open_jobs for state in kept):
        return
    holders = [project.results, *(project.journal(state.id) for state in kept)]
    named = {name.decode() for path in holders if path.exists() for name in BLOB.findall(path.read_bytes())}
    for name in set(os.listdir(project.blobs.folder)) - named:
        remove(project.blobs.folder / name)


def _drop_objects(project: Project, repo: Repo) -> None:
    """Prunes the snapshot store, which no `git gc` sees. Outside git, the projects of a folder share it."""
    repo.store.compact()
    if repo.git_dir or any(is_live(folder) for folder in project.home.glob("*/") if folder != project.folder):
        return
    with suppress(GitError):  # the next time will do
        repo.drop_unreachable(project.home.glob("*/index"))
