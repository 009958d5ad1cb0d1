"""What the live page can ask for and do, apart from HTTP."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from loomfile.model.digest import digest
from loomfile.model.errors import LoomError, UsageError
from loomfile.ops import decide
from loomfile.ops.down import down
from loomfile.ops.target import Target
from loomfile.state.journal import RunState, read_run
from loomfile.state.line import Line
from loomfile.state.log import Record, read_log
from loomfile.state.masks import recall_secrets
from loomfile.state.registry import entries
from loomfile.views.excerpts import safe
from loomfile.web.details import Details
from loomfile.web.headings import read_heading
from loomfile.web.overview import WHOLE_RUN, overview, stage_id
from loomfile.web.page import TEXT_BYTES

MOST_PAST_RUNS = 50  # beside the last run of every pipeline


def _version(line: Line, run: str) -> str:
    """Changes with the journal, with an answer left beside it, and with the engine's death."""
    journal = line.journal(run)
    live = line.current() == run and line.is_live()
    return digest(journal.stat().st_size, journal.parent.stat().st_mtime_ns, line.current(), live)


@lru_cache(maxsize=1024)
def _heading(line: Line, run: str, version: str) -> dict[str, Any] | None:
    return read_heading(line, run)


@lru_cache(maxsize=4)
def _read(line: Line, run: str, version: str) -> tuple[RunState, list[Record], Details]:
    events = read_log(line.journal(run))
    if not (state := RunState(run, events)).sitting:
        raise UsageError(f"run {run} has not begun")
    return state, events, Details(line, state, events, TEXT_BYTES)


class Runs:
    """A run is named `LINE/RUN`, since an imported one has the same id in two folders."""

    def __init__(self, target: Target) -> None:
        self._here: list[Line] = []
        try:
            self._here = [target.line_to_read(), target.line(), target.line(rehearsal=True)]
        except UsageError:  # the page is of use in any folder
            if target.files or target.project:
                raise
        self._lines: dict[str, Line] = {}

    def _look(self) -> Iterator[tuple[str, Line]]:
        for line in (*self._here, *(entry.line for entry in entries())):
            self._lines.setdefault(digest(str(line.folder)), line)
        yield from self._lines.items()

    def listing(self) -> dict[str, Any]:
        folders = sorted(((run, key) for key, line in self._look() for run in line.run_folders()), reverse=True)
        # Only the newest are looked into. The folder of a dropped run may stay, for its logs.
        found = ((run, key) for run, key in folders if self._lines[key].journal(run).exists())
        last = {(current, key) for key, line in self._lines.items() if (current := line.current())}
        wanted = sorted({*islice(found, MOST_PAST_RUNS), *last}, reverse=True)
        runs = []
        for run, key in wanted:
            line = self._lines[key]
            try:
                recall_secrets(line)
                if shown := _heading(line, run, _version(line, run)):
                    runs.append(shown | {"id": f"{key}/{run}", "folder": safe(str(line.pipeline.parent))})
            except FileNotFoundError:  # dropped by `loom clean`
                continue
            except (LoomError, OSError):  # opening it tells why
                runs.append({"id": f"{key}/{run}", "title": run, "status": "unreadable"})
        here = [f"{digest(str(line.folder))}/{line.current()}" for line in self._here if line.current()]
        return {"runs": runs, "older": any(entry not in last for entry in found), "here": next(iter(here), None)}

    def find(self, name: str) -> tuple[Line, str]:
        key, _, run = name.partition("/")
        line = self._lines.get(key) or dict(self._look()).get(key)
        if line is None or run not in line.runs_matching(run):
            raise UsageError("there is no such run", "`loom clean` may have dropped it.")
        recall_secrets(line)
        return line, run

    def overview(self, name: str, seen: str) -> dict[str, Any] | None:
        """None if the page has it already."""
        line, run = self.find(name)
        if (version := _version(line, run)) == seen:
            return None
        state, events, _ = _read(line, run, version)
        return overview(line, state, events) | {"version": version}

    def details(self, name: str, stage: str) -> dict[str, Any]:
        line, run = self.find(name)
        state, _, details = _read(line, run, _version(line, run))
        return details.of_run() if stage == WHOLE_RUN else details.of_stage(_named(state, stage))

    def answer(self, name: str, given: Mapping[str, Any]) -> None:
        """A choice comes as its position, since the page has only its masked text."""
        line, run = self.find(name)
        match given:
            case {
                "ask": str(ask_id),
                "approved": bool(approved),
                "message": str(message),
                "choice": int() | None as at,
            }:
                ask = read_run(line, run).asks.get(ask_id)
            case _:
                ask = None
        if ask is None:
            raise UsageError("that is no answer to a question of this run")
        choice = dict(enumerate(ask["choices"])).get(at) if approved and at is not None else None
        decide.answer(line, ask["stage"], approved=approved, message=message, choice=choice, shown=(run, ask_id))


def cancel(line: Line, run: str) -> None:
    if line.current() != run:
        raise UsageError(f"run {run} is over: a newer run has taken its place")
    if not down(line):
        raise UsageError(f"run {run} had ended already")


def _named(state: RunState, stage: str) -> str:
    for name in state.stages:
        if stage_id(name) == stage:
            return name
    raise UsageError("this run has no such stage")
