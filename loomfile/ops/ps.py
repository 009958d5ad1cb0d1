"""`loom ps`: this user's runs, in every repository."""

import json
import os
from contextlib import suppress
from typing import Any

from loomfile.model.errors import LoomError
from loomfile.model.status import Status
from loomfile.ops.inspect import status
from loomfile.state.events import RunEnded, from_json
from loomfile.state.journal import read_run
from loomfile.state.masks import load_masks
from loomfile.state.project import Project
from loomfile.state.registry import entries

ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED, Status.PENDING)
TAIL_BYTES = 4096


def list_runs(*, ended_too: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the runs, newest first, and a message for each project that could not be read."""
    runs, problems = list[dict[str, Any]](), []
    for project, _ in entries():
        try:
            load_masks(project)
            current = [run for run in [project.current()] if run and not _has_ended(project, run)]
            runs += filter(None, (_describe(project, run) for run in (project.run_ids() if ended_too else current)))
        except (LoomError, OSError) as error:
            problems.append(str(error))
    shown = [run for run in runs if ended_too or run["status"] not in ENDED]
    return sorted(shown, key=lambda run: run["run"], reverse=True), problems


def _has_ended(project: Project, run: str) -> bool:
    """Whether the journal's last line ends the run, which spares reading the rest."""
    with suppress(ValueError, OSError, LookupError), project.journal(run).open("rb") as journal:
        journal.seek(max(0, os.fstat(journal.fileno()).st_size - TAIL_BYTES))
        last = from_json(json.loads(journal.read().splitlines()[-1]))
        return isinstance(last, RunEnded) and last.status in ENDED
    return False


def _describe(project: Project, run: str) -> dict[str, Any] | None:
    if not (state := read_run(project, run)).has_started:
        return None
    stands = status(project, state)
    del stands["stages"]
    leaves = {name: state.stages[name] for name in state.names() if not state.children(name)}
    active = [name for name, stage in leaves.items() if stage.status in (Status.RUNNING, Status.WAITING)]
    return stands | {
        "started": state.created.time,
        "folder": str(project.pipeline.parent),
        "pipeline": None if project.dispatched else project.pipeline.name,
        "project": None if project.dispatched else project.name,
        "name": state.invocation.name,
        "running": [name for name, stage in leaves.items() if stage.status is Status.RUNNING],
        "waits_until": state.waiting_for_limits(),
        "waiting": [name for name, stage in leaves.items() if stage.status is Status.WAITING],
        "items": {name: item for name in active if (item := state.items.as_json(name))},
    }
