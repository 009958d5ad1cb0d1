"""Replaying a run's events, and following them while its engine lives."""

import json
import time
from collections.abc import Callable, Iterator

from loomfile.model.errors import LoomError
from loomfile.model.names import containers_of
from loomfile.model.status import Status
from loomfile.ops.inspect import find_stage, jobs_of
from loomfile.state.events import Event, JobEnded, JobStarted, Listener, Notice, parse_events
from loomfile.state.journal import RunState, StageJob, last_run
from loomfile.state.masks import load_masks
from loomfile.state.project import Project

LOOK_SECONDS = 0.1


def follow(
    project: Project, run: str | None, listener: Listener, ask: Callable[[RunState], None] | None = None
) -> RunState:
    """Passes a run's events and output to the listener until its engine ends.

    With no run named, that of an engine that is just starting is followed rather than the one before it.
    """
    from loomfile.engine.follow import Follower

    if not run and _is_starting(project):
        listener(Notice("waiting for the engine that is starting"))
        while _is_starting(project):
            time.sleep(LOOK_SECONDS)
    state = RunState(run or project.current() or "")
    followers: dict[str, Follower] = {}
    for events in _new_events(project, state):
        for event in events:
            if isinstance(event, JobStarted):
                followers[event.job.id] = Follower(event.job, project, listener)
            elif isinstance(event, JobEnded) and event.job_id in followers:
                followers.pop(event.job_id).look(last=True)
            listener(event)
        for follower in followers.values():
            follower.look(last=False)
        if ask and not events and state.status is Status.RUNNING:
            ask(state)
    return state


def growing_logs(project: Project, state: RunState, stage: str | None) -> Iterator[list[StageJob]]:
    """Yields the jobs so far at each poll, until the stage or the run has ended."""
    state = RunState(state.id)
    for events in _new_events(project, state):
        name = stage and state.stored_name(stage)
        if name in state.stages or name is None or state.status is not Status.RUNNING:
            yield jobs_of(project, state, stage)
            if name and _has_ended(state, name) and not events:
                return
        elif state.stages and name.partition(".")[0].partition("[")[0] not in state.stages:
            find_stage(state, name)


def _has_ended(state: RunState, stage: str) -> bool:
    """Whether it has a result, and no group around it may go another round."""
    may_repeat = any(state.stages[name].round for name in containers_of(stage) if name in state.stages)
    return stage in state.stages and state.stages[stage].has_result and not may_repeat


def _new_events(project: Project, state: RunState) -> Iterator[list[Event]]:
    """Yields the new events at each poll, applied to `state`, for as long as the engine lives."""
    with project.journal(state.id).open("rb", buffering=0) as journal:
        at = len(journal.readline())
        while True:
            live = project.is_live() and project.current() == state.id
            journal.seek(at)  # half a record may be cut off and written over, so it is read again
            records = journal.readall().split(b"\n")[:-1]
            at += sum(map(len, records)) + len(records)
            events = list(parse_events(map(json.loads, records)))
            for event in events:
                state.apply(event)
            load_masks(project)
            yield events
            if not live:
                break
            time.sleep(LOOK_SECONDS)
    if state.status is Status.RUNNING:
        raise LoomError(f"the engine of run {state.id} has died", f"`{project.command('up')}` takes its stages over.")


def _is_starting(project: Project) -> bool:
    return project.is_live() and not ((last := last_run(project)) and last.status is Status.RUNNING)
