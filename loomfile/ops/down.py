"""`loom down`: stop a run, whether its engine is alive, dead, or gone home to wait for a person."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from loomfile.model.errors import LoomError
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.state.journal import Journal, Listener, RunState, last_run
from loomfile.state.line import STOP, Line

if TYPE_CHECKING:
    from loomfile.channels.switchboard import Switchboard


def down(line: Line, say: Callable[[str], None] = lambda message: None) -> RunState | None:
    """Returns the run if it was stopped."""
    was_live = False
    while line.is_live():
        was_live = True
        line.ring(STOP)  # again and again, since an engine that is starting does not listen yet
        time.sleep(0.05)
    if not line.current():
        return None
    with line.locked():
        state = last_run(line)
        if state and (state.status in (Status.RUNNING, Status.WAITING) or state.open_asks or state.open_jobs):
            _cancel(line, state, say)
            return state
        return state if state and was_live and state.status is Status.CANCELLED else None


def _cancel(line: Line, state: RunState, say: Callable[[str], None]) -> None:
    import trio

    from loomfile.engine.jobs import Jobs
    from loomfile.engine.sitting import stop_open_jobs
    from loomfile.engine.turns import Turns
    from loomfile.process.runner import Keeper
    from loomfile.state.store import Store
    from loomfile.workspace.in_place import InPlace
    from loomfile.workspace.repo import Repo
    from loomfile.workspace.worktrees import Worktrees

    kind = InPlace if state.sitting["mode"] == "in-place" else Worktrees
    workspace = kind(Repo.open(line.pipeline.parent), line.folder)
    so_far = {name: state.ending[name] for name in ("result", "digest") if name in state.ending}
    listeners: list[Listener] = [lambda event: say(event["message"]) if event["event"] == "notice" else None]
    with closing(Journal(state, line.journal(state.id), listeners)) as journal:
        channels = _channels(line, journal)
        listeners += [channels] if channels else []
        journal.record("down")
        with closing(Store(line.results, writable=True)) as store:
            trio.run(stop_open_jobs, Jobs(line, journal, store, workspace, Keeper(os.environ), Turns(1)))
        workspace.release_claims()
        if workspace.mode == "in-place" and "result" not in so_far:
            # The next `loom up` tells the user's edits from the stages' by comparing with this.
            left = workspace.checkout()
            workspace.pins.add([left])
            so_far["result"] = left.to_json()
        journal.record("end", status=Status.CANCELLED, **so_far, sync=True)
        if channels:
            trio.run(channels.serve)


def _channels(line: Line, journal: Journal) -> Switchboard | None:
    """To close the run's cards. A run can be stopped even when its pipeline no longer loads."""
    if line.rehearsal or not journal.state.sitting.get("notifies"):
        return None
    from loomfile.channels.switchboard import Switchboard
    from loomfile.ops.target import Target
    from loomfile.spec.settings import file_env
    from loomfile.spec.variables import bind_vars, load_env_files

    try:
        pipeline = Target(run=journal.state.id).load()
        env = {**os.environ, **load_env_files(pipeline)}
        names = {"vars": bind_vars(pipeline.graph.source, journal.state.sitting["vars"], env), "env": env}
        env |= file_env(pipeline.graph.source, names)
    except LoomError as error:
        journal.notice(f"its channels were not told: {error.message}")
        return None
    return Switchboard(pipeline, names, line, journal, MASK, nullcontext)
