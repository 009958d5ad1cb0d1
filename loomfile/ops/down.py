"""`loom down`: stop a run, whether its engine is alive, dead, or gone home to wait for a person."""

import time
from contextlib import closing

from loomfile.model.status import Status
from loomfile.state.journal import Journal, RunState, last_run
from loomfile.state.line import STOP, Line


def down(line: Line) -> RunState | None:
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
            _cancel(line, state)
            return state
        return state if state and was_live and state.status is Status.CANCELLED else None


def _cancel(line: Line, state: RunState) -> None:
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
    with closing(Journal(state, line.journal(state.id))) as journal:
        journal.record("down")
        with closing(Store(line.results, writable=True)) as store:
            trio.run(stop_open_jobs, Jobs(line, journal, store, workspace, Keeper({}), Turns(1)))
        workspace.release_claims()
        if workspace.mode == "in-place" and "result" not in so_far:
            # The next `loom up` tells the user's edits from the stages' by comparing with this.
            left = workspace.checkout()
            workspace.pins.add([left])
            so_far["result"] = left.to_json()
        journal.record("end", status=Status.CANCELLED, **so_far, sync=True)
