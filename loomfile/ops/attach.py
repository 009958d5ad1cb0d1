"""Replaying a run's events, and following them while its engine lives."""

import json
import time

from loomfile.model.errors import LoomError
from loomfile.model.status import Status
from loomfile.state.journal import Listener, RunState
from loomfile.state.line import Line

LOOK_SECONDS = 0.1


def follow(line: Line, run: str, listener: Listener) -> RunState:
    state, unread = RunState(run), b""
    with line.journal(run).open("rb") as journal:
        journal.readline()
        while True:
            live = line.is_live() and line.current() == run
            *records, unread = (unread + journal.read()).split(b"\n")
            for event in map(json.loads, records):
                state.apply(event)
                listener(event)
            if not live:
                break
            time.sleep(LOOK_SECONDS)
    if state.status is Status.RUNNING:
        raise LoomError(f"the engine of run {run} has died", f"`{line.command('up')}` takes its stages over.")
    return state
