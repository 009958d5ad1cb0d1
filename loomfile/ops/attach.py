"""Replaying a run's events, and following them while its engine lives."""

import json
import time

from loomfile.model.errors import LoomError
from loomfile.model.status import Status
from loomfile.state.journal import Listener, RunState, last_run
from loomfile.state.line import Line

LOOK_SECONDS = 0.1


def follow(line: Line, run: str, listener: Listener) -> RunState:
    """If an engine is just starting, its run is followed instead: `run`'s end is not what the user waits for."""
    if _is_starting(line):
        listener({"event": "notice", "time": time.time(), "message": "waiting for the engine that is starting"})
        while _is_starting(line):
            time.sleep(LOOK_SECONDS)
    run = line.current() or run
    state = RunState(run)
    with line.journal(run).open("rb", buffering=0) as journal:
        at = len(journal.readline())
        while True:
            live = line.is_live() and line.current() == run
            journal.seek(at)  # half a record may be cut off and written over, so it is read again
            for record in journal.readall().split(b"\n")[:-1]:
                at += len(record) + 1
                state.apply(event := json.loads(record))
                listener(event)
            if not live:
                break
            time.sleep(LOOK_SECONDS)
    if state.status is Status.RUNNING:
        raise LoomError(f"the engine of run {run} has died", f"`{line.command('up')}` takes its stages over.")
    return state


def _is_starting(line: Line) -> bool:
    return line.is_live() and not ((last := last_run(line)) and last.status is Status.RUNNING)
