"""What the live page can ask for and do, apart from HTTP."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from loomfile.integrations.web.details import Details
from loomfile.integrations.web.overview import WHOLE_RUN, heading, overview, stage_id
from loomfile.integrations.web.page import TEXT_BYTES
from loomfile.model.digest import digest
from loomfile.model.errors import LoomError, UsageError
from loomfile.ops import approvals
from loomfile.ops.down import down
from loomfile.ops.target import Target
from loomfile.state.events import Event, parse_events
from loomfile.state.journal import RunState, read_events, read_run
from loomfile.state.log import FORMAT
from loomfile.state.masks import load_masks
from loomfile.state.project import Project
from loomfile.state.registry import entries
from loomfile.views.text import safe

MOST_PAST_RUNS = 50  # beside the last run of every pipeline
HEADER = b'{"format":%d}\n' % FORMAT
MILESTONES = re.compile(rb'\n(\{"event":"(?:run|up|end)",.*)(?=\n)')
ASK = b'\n{"event":"ask",'


def _version(project: Project, run: str) -> str:
    """Returns a digest that changes with the journal, with an answer left beside it, and with the engine's death."""
    journal = project.journal(run)
    live = project.current() == run and project.is_live()
    return digest(journal.stat().st_size, journal.parent.stat().st_mtime_ns, project.current(), live)


@lru_cache(maxsize=1024)
def _heading(project: Project, run: str, version: str) -> dict[str, Any] | None:
    return _read_heading(project, run)


@lru_cache(maxsize=4)
def _read(project: Project, run: str, version: str) -> tuple[RunState, list[Event], Details]:
    events = read_events(project, run)
    if not (state := RunState(run, events)).has_started:
        raise UsageError(f"run {run} has not begun")
    return state, events, Details(project, state, events, TEXT_BYTES)


class Runs:
    """The runs that the page can show. Each is named `PROJECT/RUN`, since an import has one id in two folders."""

    def __init__(self, target: Target) -> None:
        self._here: list[Project] = []
        try:
            self._here = [target.project_to_read(), target.open_project(), target.open_project(rehearsal=True)]
        except UsageError:  # the page is of use in any folder
            if target.files or target.project_name:
                raise
        self._projects: dict[str, Project] = {}

    def _look(self) -> Iterator[tuple[str, Project]]:
        for project in (*self._here, *(entry.project for entry in entries())):
            self._projects.setdefault(digest(str(project.folder)), project)
        yield from self._projects.items()

    def listing(self) -> dict[str, Any]:
        folders = sorted(((run, key) for key, project in self._look() for run in project.run_folders()), reverse=True)
        # Only the newest are looked into. The folder of a dropped run may stay, for its logs.
        found = ((run, key) for run, key in folders if self._projects[key].journal(run).exists())
        last = {(current, key) for key, project in self._projects.items() if (current := project.current())}
        wanted = sorted({*islice(found, MOST_PAST_RUNS), *last}, reverse=True)
        runs = []
        for run, key in wanted:
            project = self._projects[key]
            try:
                load_masks(project)
                if shown := _heading(project, run, _version(project, run)):
                    runs.append(shown | {"id": f"{key}/{run}", "folder": safe(str(project.pipeline.parent))})
            except FileNotFoundError:  # dropped by `loom clean`
                continue
            except (LoomError, OSError):  # opening it tells why
                runs.append({"id": f"{key}/{run}", "title": run, "status": "unreadable"})
        here = [f"{digest(str(project.folder))}/{project.current()}" for project in self._here if project.current()]
        return {"runs": runs, "older": any(entry not in last for entry in found), "here": next(iter(here), None)}

    def find(self, name: str) -> tuple[Project, str]:
        key, _, run = name.partition("/")
        project = self._projects.get(key) or dict(self._look()).get(key)
        if project is None or run not in project.runs_matching(run):
            raise UsageError("there is no such run", "`loom clean` may have dropped it.")
        load_masks(project)
        return project, run

    def overview(self, name: str, seen: str) -> dict[str, Any] | None:
        """Returns a run's overview, or None if `seen` is its present version."""
        project, run = self.find(name)
        if (version := _version(project, run)) == seen:
            return None
        state, events, _ = _read(project, run, version)
        return overview(project, state, events) | {"version": version}

    def details(self, name: str, stage: str) -> dict[str, Any]:
        project, run = self.find(name)
        state, _, details = _read(project, run, _version(project, run))
        return details.of_run() if stage == WHOLE_RUN else details.of_stage(_named(state, stage))

    def answer(self, name: str, given: Mapping[str, Any]) -> None:
        """Answers a question. A choice comes as its position, since the page has only its masked text."""
        project, run = self.find(name)
        match given:
            case {
                "ask": str(ask_id),
                "approved": bool(approved),
                "message": str(message),
                "choice": int() | None as at,
            }:
                ask = read_run(project, run).asks.get(ask_id)
            case _:
                ask = None
        if ask is None:
            raise UsageError("that is no answer to a question of this run")
        choice = dict(enumerate(ask.choices)).get(at) if approved and at is not None else None
        approvals.answer(project, ask.stage, approved=approved, message=message, choice=choice, shown=(run, ask_id))


def cancel(project: Project, run: str) -> None:
    if project.current() != run:
        raise UsageError(f"run {run} is over: a newer run has taken its place")
    if not down(project):
        raise UsageError(f"run {run} had ended already")


def _named(state: RunState, stage: str) -> str:
    for name in state.stages:
        if stage_id(name) == stage:
            return name
    raise UsageError("this run has no such stage")


def _read_heading(project: Project, run: str) -> dict[str, Any] | None:
    """Returns a run's line in the page's list, at a cost that hardly grows with the run."""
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
