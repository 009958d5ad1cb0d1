"""A run's line in the page's list, at a cost that hardly grows with the run."""

import json
import re
from contextlib import suppress
from typing import Any

from loomfile.integrations.web.overview import heading
from loomfile.state.events import parse_events
from loomfile.state.journal import RunState, read_run
from loomfile.state.log import FORMAT
from loomfile.state.project import Project

HEADER = b'{"format":%d}\n' % FORMAT
MILESTONES = re.compile(rb'\n(\{"event":"(?:run|up|end)",.*)(?=\n)')
ASK = b'\n{"event":"ask",'


def read_heading(project: Project, run: str) -> dict[str, Any] | None:
    state = _state_without_stages(project, run) or read_run(project, run)
    return heading(project, state) if state.has_started else None


def _state_without_stages(project: Project, run: str) -> RunState | None:
    """Returns a run's state from its `run`, `up` and `end` events alone, or None if those will not do.

    The stages are nearly all of a journal, and matter here only to whether a question can still be answered.
    """
    journal = project.journal(run).read_bytes()
    if journal.startswith(HEADER) and not (project.current() == run and ASK in journal):
        with suppress(ValueError):  # reading all of it names the damaged line
            return RunState(run, parse_events(map(json.loads, MILESTONES.findall(journal))))
    return None
