"""A run's journal, and the state that its events add up to. Status, history and the lock derive from it."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from loomfile.model.errors import UsageError
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.state.log import Log, Record, read_log
from loomfile.state.project import Project

Listener = Callable[[Record], None]


class RunState:
    def __init__(self, run: str, events: Iterable[Record] = ()) -> None:
        self.id = run
        self.status = Status.PENDING
        self.opening: Record = {}  # the `run` event
        self.invocation: Record = {}  # the last `up` event
        self.ending: Record = {}  # the `end` event since then
        self.stages: dict[str, Record] = {}  # each instance's last `stage` or `result` event
        self.waits: dict[str, list[str]] = {}  # the instances beside it that each waits for
        self.jobs: dict[str, Record] = {}  # the intent of every process, by id
        self.open_jobs: set[str] = set()
        self.asks: dict[str, Record] = {}
        self.open_asks: dict[str, Record] = {}  # by stage
        self.cards: dict[tuple[str, str], Record] = {}  # the last `card` event, by channel and ask
        self.used: set[str] = set()  # works that this run made or reused
        self.usage = Usage()
        self.spent: dict[str, tuple[float, Usage]] = {}  # by each stage's processes
        self.seconds = 0.0  # with an engine at work
        self.updated = 0.0
        self.setbacks = 0  # how often it has failed or been cancelled
        self.disturbances = 0  # how often it went on although the checkout had changed
        self.recent: set[str] = set()  # works made since its command was first given
        self._children: dict[str, list[str]] = {}
        for event in events:
            self.apply(event)

    @property
    def base(self) -> Snapshot:
        return Snapshot.from_json(self.invocation["base"])

    @property
    def origin(self) -> Snapshot:
        """What the checkout held, which differs from the base once a result has been applied to it."""
        return Snapshot.from_json(self.invocation["origin"])

    @property
    def result(self) -> Snapshot | None:
        return Snapshot.from_json(self.ending["result"]) if "result" in self.ending else None

    @property
    def again(self) -> str:
        """The command that goes on from here."""
        return str(self.ending.get("again") or self.invocation["again"])

    def names(self, parent: str = "") -> list[str]:
        """Every instance, each followed by those inside it."""
        return [name for child in self._children.get(parent, ()) for name in (child, *self.names(child))]

    def children(self, parent: str) -> Sequence[str]:
        return self._children.get(parent, ())

    def apply(self, event: Record) -> None:
        if self.status is Status.RUNNING and event["event"] not in ("up", "down") and "late" not in event:
            self.seconds += event["time"] - self.updated
        self.updated = event["time"]
        match event["event"]:
            case "run":
                self.opening = event
            case "up":
                self.recent = self.recent if event.get("resumes") else set()
                self.disturbances += event.get("disturbed", False)
                self.invocation, self.ending, self.status = event, {}, Status.RUNNING
            case "base":
                moved = {name: event[name] for name in ("base", "base_digest")}
                self.invocation = {**self.invocation, **moved, "applied": [], "expected": [], "replaces": False}
            case "stages":
                self._declare(event["parent"], event["names"])
                self.waits.update({name: event.get("waits", {}).get(name, []) for name in event["names"]})
            case "stage" | "result":
                self._move(event)
            case "job":
                self.jobs[event["work"]["id"]] = event["work"]
                self.open_jobs.add(event["work"]["id"])
                self.used.add(event["work"]["id"])
                self.recent.add(event["work"]["id"])
            case "done":
                self._spend(event)
            case "ask":
                self.asks[event["ask"]] = self.open_asks[event["stage"]] = event
                self._move({**event, "status": Status.WAITING})
            case "answer":
                self.recent.update([event["work"]] if "work" in event else ())
                self.asks[event["ask"]] = {**self.asks[event["ask"]], "closed": True}
            case "card":
                self.cards[event["channel"], event["ask"]] = event
            case "end":
                self._end(event)

    def _spend(self, event: Record) -> None:
        self.open_jobs.discard(event["work"])
        seconds, usage = self.spent.get(event["stage"], (0.0, Usage()))
        if "usage" in event:
            usage, self.usage = (total.plus(Usage(**event["usage"])) for total in (usage, self.usage))
        self.spent[event["stage"]] = (seconds + event["seconds"], usage)

    def _declare(self, parent: str, names: list[str]) -> None:
        for name in self.names(parent):
            self._children.pop(name, None)
            self.open_asks.pop(name, None)
            del self.stages[name]
        self._children[parent] = list(names)
        self.stages.update({name: {"status": Status.PENDING} for name in names})

    def _move(self, event: Record) -> None:
        name = event["stage"]
        if name not in self.stages:  # an agent that settles a conflict is declared by no file
            self._children.setdefault("", []).append(name)
        self.stages[name] = event
        self.used.update(event.get("works", ()))
        if event["status"] != Status.WAITING:
            self.open_asks.pop(name, None)

    def _end(self, event: Record) -> None:
        self.ending, self.status = event, Status(event["status"])
        self.setbacks += self.status in (Status.FAILED, Status.CANCELLED)
        if self.status is Status.CANCELLED:
            self.open_asks.clear()
            for name, stage in self.stages.items():
                if stage["status"] in (Status.RUNNING, Status.WAITING):
                    self.stages[name] = {**stage, "status": Status.CANCELLED}


class Journal:
    """Records each event, then tells the listeners. With no path, as in a plan, it only tells."""

    def __init__(self, state: RunState, path: Path | None, listeners: Sequence[Listener] = ()) -> None:
        self.state = state
        self._log = Log(path) if path else None
        self._listeners = listeners
        self._said: set[tuple[str, str | None]] = set()

    def record(self, event: str, *, sync: bool = False, **fields: Any) -> Record:
        record = {"event": event, "time": round(time.time(), 3)}
        record |= {name: value for name, value in fields.items() if value is not None}
        if self._log:
            self._log.append(record, sync=sync)
        self.state.apply(record)
        self.tell(record)
        return record

    def notice(self, message: str, stage: str | None = None) -> None:
        self.record("notice", message=message, stage=stage)

    def notice_once(self, message: str, stage: str | None = None) -> None:
        if (message, stage) not in self._said:
            self._said.add((message, stage))
            self.notice(message, stage)

    def tell(self, event: Record) -> None:
        for listener in self._listeners:
            listener(event)

    def close(self) -> None:
        if self._log:
            self._log.close()


def read_run(project: Project, run: str) -> RunState:
    return RunState(run, read_log(project.journal(run)))


def last_run(project: Project) -> RunState | None:
    state = read_run(project, run) if (run := project.current()) else None
    return state if state and state.invocation else None


def find_run(project: Project, wanted: str | None) -> RunState:
    """The run whose id starts or ends with `wanted`, or else the last."""
    if wanted:
        matches = project.runs_matching(wanted)
        if len(matches) == 1 and (state := read_run(project, matches[0])).invocation:
            return state
        problem = f"{len(matches)} runs match `{wanted}`" if matches[1:] else f"there is no run `{wanted}`"
        raise UsageError(problem, f"`{project.command('history')}` lists them.")
    if last := last_run(project):
        return last
    raise UsageError(f"{project.pipeline.name} has not run yet", f"Start it with `{project.command('up')}`.")
