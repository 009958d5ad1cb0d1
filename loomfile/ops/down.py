"""`loom down`: stop a run, whether its engine is alive, has died, or has exited to wait for a person."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from loomfile.model.errors import LoomError
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.state.events import DownStarted, Listener, Notice, RunEnded
from loomfile.state.journal import Journal, RunState, last_run
from loomfile.state.project import STOP, Project

if TYPE_CHECKING:
    from loomfile.integrations.channels.notifier import Notifier


def down(project: Project, say: Callable[[str], None] = lambda message: None) -> RunState | None:
    """Returns the run if it was stopped."""
    was_live = False
    while project.is_live():
        was_live = True
        project.ring(STOP)  # again and again, since an engine that is starting does not listen yet
        time.sleep(0.05)
    if not project.current():
        return None
    with project.locked():
        state = last_run(project)
        if state and (state.status in (Status.RUNNING, Status.WAITING) or state.open_asks or state.open_jobs):
            _cancel(project, state, say)
            return state
        return state if state and was_live and state.status is Status.CANCELLED else None


def _cancel(project: Project, state: RunState, say: Callable[[str], None]) -> None:
    import trio

    from loomfile.cache.environment import Environment
    from loomfile.cache.file_rules import InPlaceRules, WorktreeRules
    from loomfile.cache.job_cache import JobCache, Policy
    from loomfile.engine.edits import free_worktrees
    from loomfile.engine.invocation import stop_open_jobs
    from loomfile.engine.jobs import JobRunner
    from loomfile.engine.limits import JobLimiter
    from loomfile.process.runner import Keeper
    from loomfile.spec.settings import Limits
    from loomfile.state.store import JobStore
    from loomfile.workspace.in_place import InPlace
    from loomfile.workspace.repo import Repo
    from loomfile.workspace.worktrees import Worktrees

    kind, rules = (InPlace, InPlaceRules) if state.invocation.in_place else (Worktrees, WorktreeRules)
    workspace = kind(Repo.open(project.pipeline.parent), project.folder)
    end = RunEnded(Status.CANCELLED, result=state.end.result, digest=state.end.digest)
    listeners: list[Listener] = [lambda event: say(event.message) if isinstance(event, Notice) else None]
    with closing(Journal(state, project.journal(state.id), listeners)) as journal:
        channels = _channels(project, journal)
        listeners += [channels] if channels else []
        journal.record(DownStarted())
        with closing(JobStore(project.results, writable=True)) as store:
            environment = Environment(project.environments, {}, (), record=False)  # no key is made
            cache = JobCache(rules(store, workspace), environment, Policy(state.id))
            runner = JobRunner(project, journal, cache, Keeper(os.environ), JobLimiter(1), Limits({}))
            trio.run(stop_open_jobs, runner)
            free_worktrees(runner, state.id, state.asks.values(), ())
        # In place, the next `loom up` tells the user's edits from the stages' by comparing with this.
        if end.result is None and (left := workspace.final(None)):
            workspace.pins.add([left])
            end = end._replace(result=left)
        journal.record(end, sync=True)
        if channels:
            trio.run(channels.serve)


def _channels(project: Project, journal: Journal) -> Notifier | None:
    """Returns a notifier that closes the run's cards. A run can be stopped even when its pipeline no longer loads."""
    if project.rehearsal or not journal.state.invocation.notifies:
        return None
    from loomfile.engine.config import RunConfig
    from loomfile.integrations.channels.notifier import Notifier
    from loomfile.ops.target import Target
    from loomfile.spec.variables import bind_vars

    try:
        pipeline = Target(run=journal.state.id).load()
        given = journal.state.invocation.vars
        config = RunConfig.load(pipeline, project)
        names = config.with_vars(bind_vars(pipeline.graph.source, given, config.env)).names
    except LoomError as error:
        journal.notice(f"its channels were not told: {error.message}")
        return None
    return Notifier(pipeline, names, project, journal, MASK, nullcontext)
