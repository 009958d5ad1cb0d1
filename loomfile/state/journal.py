"""A run's journal, and the state that its events add up to. Status, history and the lock derive from it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from loomfile.model.errors import UsageError
from loomfile.model.items import ItemNames
from loomfile.model.job import JobRecord, Revision
from loomfile.model.names import parse_name, path_of
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Status
from loomfile.model.text import Text
from loomfile.model.usage import Usage, unpriced
from loomfile.state.events import (
    Answered,
    Asked,
    BaseChanged,
    CardChanged,
    DownStarted,
    Event,
    InvocationStarted,
    JobEnded,
    JobStarted,
    Listener,
    Notice,
    RunCreated,
    RunEnded,
    StageChanged,
    StageEnded,
    StagesDeclared,
    parse_events,
    to_json,
)
from loomfile.state.log import Log, read_log
from loomfile.state.project import Project

SomeEvent = TypeVar("SomeEvent", bound=Event)

# These two stand in until there is a real one, so that a view can read any field without asking first.
_NO_RESULT = StageEnded("", Status.PENDING, "", Change.none(Snapshot("", "")))
_NO_END = RunEnded(Status.PENDING)


class StageState(NamedTuple):
    """How one instance stands, by its last `stage`, `ask` or `result` event."""

    status: Status
    since: float = 0.0
    why: str | None = None  # it runs, or asks
    round: int | None = None
    job_ids: Sequence[str] = ()
    waits_until: float | None = None  # for a usage limit to reset
    ask: Asked | None = None
    result: StageEnded = _NO_RESULT  # empty unless `has_result`

    @property
    def has_result(self) -> bool:
        return self.result is not _NO_RESULT

    @property
    def failed(self) -> bool:
        """Whether it failed or was rejected."""
        return self.status in (Status.FAILED, Status.REJECTED)

    def snapshots(self) -> list[Snapshot]:
        """Returns the snapshots that its result or its question refers to."""
        if self.has_result:
            return [self.result.change.before, self.result.change.after]
        return [self.ask.snapshot] if self.ask and self.ask.snapshot else []

    def cancelled(self) -> "StageState":
        result = self.result._replace(status=Status.CANCELLED) if self.has_result else self.result
        why = None if self.waits_until else self.why
        return self._replace(status=Status.CANCELLED, why=why, waits_until=None, result=result)


class StageJob(NamedTuple):
    """A job under the name of the instance that ran or reused it."""

    stage: str
    label: str  # the instance's name as shown, with the item that the job was for
    id: str
    record: JobRecord | None  # None if `loom clean` has dropped it
    ended: bool

    @property
    def kind(self) -> str | None:
        return self.record.kind if self.record else None

    @property
    def by_hand(self) -> Revision | None:
        """The revision, if a person made the job, which then has no process and no logs."""
        revision = self.record.revision if self.record else None
        return revision if revision and revision.is_by_hand else None


class RunState:
    """What a run's events add up to. The engine and every view read this one model."""

    def __init__(self, run: str, events: Iterable[Event] = ()) -> None:
        self.id = run
        self.status = Status.PENDING
        self.created = RunCreated(run)
        self.end = _NO_END  # of the last invocation; empty unless `has_ended`
        self.stages: dict[str, StageState] = {}
        self.items = ItemNames()
        self.waits: dict[str, Sequence[str]] = {}  # the instances beside it that each waits for
        self.jobs: dict[str, JobRecord] = {}  # the intent of every process, by id
        self.open_jobs: set[str] = set()
        self.asks: dict[str, Asked] = {}  # by id
        self.closed_asks: set[str] = set()  # the ids of those whose answer an engine has acted on
        self.answers: dict[str, str] = {}  # the job that holds each approval's answer, by the id of its ask
        self.open_asks: dict[str, Asked] = {}  # by stage
        self.cards: dict[tuple[str, str], CardChanged] = {}  # the last one, by channel and ask
        self.used: set[str] = set()  # the jobs that this run made or reused
        self.used_since_change: set[str] = set()  # those that it has used since the checkout last changed under it
        self.usage = Usage()
        self.spent: dict[str, tuple[float, Usage]] = {}  # by each stage's processes
        self.calls: dict[str, Usage] = {}  # what each agent job that has ended used, by id
        self.seconds = 0.0  # with an engine running
        self.updated = 0.0
        self.failure_count = 0  # how often it has failed or been cancelled
        self.checkout_change_count = 0  # how often it went on although the checkout had changed
        self.command_jobs: set[str] = set()  # the jobs made since its command was first given
        self._invocation: InvocationStarted | None = None
        self._children: dict[str, list[str]] = {}
        self._item_jobs: dict[str, str] = {}  # the instance in a fan-out that last made or used each job, by id
        self._earlier_labels: dict[str, str] = {}  # of the jobs that left those when their fan-out got another list
        for event in events:
            self.apply(event)

    @property
    def has_started(self) -> bool:
        """Whether it has an invocation. An engine may be killed between creating a run and starting it."""
        return self._invocation is not None

    @property
    def has_ended(self) -> bool:
        """Whether its last invocation has recorded an end."""
        return self.end is not _NO_END

    @property
    def invocation(self) -> InvocationStarted:
        """The last invocation of a run that `has_started`, with the base that it has now."""
        assert self._invocation is not None
        return self._invocation

    @property
    def base(self) -> Snapshot:
        return self.invocation.base

    @property
    def origin(self) -> Snapshot:
        return self.invocation.origin

    @property
    def result(self) -> Snapshot | None:
        return self.end.result

    @property
    def finals(self) -> Sequence[str]:
        """The stages whose handoffs are the run's."""
        return self.end.finals or ()

    @property
    def resume_command(self) -> str:
        """The words after `loom` that go on from here."""
        return self.end.command or self.invocation.command

    def waiting_for_limits(self) -> dict[str, float]:
        """Returns the stages that wait for a usage limit to reset, each with the time."""
        return {name: stage.waits_until for name, stage in self.stages.items() if stage.waits_until}

    def names(self, parent: str = "") -> list[str]:
        """Returns every instance, each followed by those inside it."""
        return [name for child in self._children.get(parent, ()) for name in (child, *self.names(child))]

    def children(self, parent: str) -> Sequence[str]:
        return self._children.get(parent, ())

    def stored_name(self, typed: str) -> str:
        """Returns a typed name with its items' indexes, or as it is if no stage has it. Raises for an unknown item."""
        if typed in self.stages or "[" not in typed:
            return typed
        parts = parse_name(typed, set(map(path_of, self.stages)))
        return self.items.resolve(parts) if parts else typed

    def label_of_job(self, job_id: str, stage: str) -> str:
        """Returns the shown name of the instance that a job was for, whose index may be another item's by now."""
        if job_id in self._item_jobs:
            return self.items.shown(self._item_jobs[job_id])
        return self._earlier_labels.get(job_id) or self.items.shown(stage)

    def cost_leaves_out(self, job_ids: Iterable[str] | None = None) -> list[str]:
        """Returns the CLIs that reported no cost for these calls, or for any of the run's."""
        calls = (one for one in (self.calls if job_ids is None else job_ids) if one in self.calls and one in self.jobs)
        return unpriced((self.jobs[one].call.cli, self.calls[one]) for one in calls)

    def handoff_of(self, name: str) -> Text:
        """Returns a stage's handoff, which is empty if the run has no such stage or no result of it."""
        return self.stages[name].result.handoff if name in self.stages else ""

    def snapshots(self) -> Iterator[Snapshot]:
        """Yields the snapshots of the run and of its stages."""
        if self.has_started:
            yield from filter(None, (self.base, self.origin, self.result))
        for stage in self.stages.values():
            yield from stage.snapshots()

    def apply(self, event: Event) -> None:
        """Updates the state by one event."""
        if self.status is Status.RUNNING and not _follows_a_gap(event):
            self.seconds += event.time - self.updated
        self.updated = event.time
        match event:
            case StageChanged():
                stage = StageState(event.status, event.time, event.why, event.round, event.job_ids, event.waits_until)
                self._set(event.stage, stage)
            case JobStarted(job=job):
                self.jobs[job.id] = job
                self.open_jobs.add(job.id)
                self.used.add(job.id)
                self.used_since_change.add(job.id)
                self.command_jobs.add(job.id)
                if "[" in job.stage:
                    self._item_jobs[job.id] = job.stage
            case JobEnded():
                self._end_job(event)
            case StageEnded():
                self._set(event.stage, StageState(event.status, event.time, job_ids=event.job_ids, result=event))
            case RunCreated():
                self.created = event
            case InvocationStarted():
                self._start(event)
            case BaseChanged() if self._invocation:  # a plan has none
                self._invocation = self._invocation._replace(
                    base=event.base, base_digest=event.base_digest, applied=[], expected=[], replaces=False
                )
            case StagesDeclared():
                self._declare(event)
            case Asked():
                self.asks[event.id] = self.open_asks[event.stage] = event
                self.closed_asks.discard(event.id)
                self._set(event.stage, StageState(Status.WAITING, event.time, event.why, ask=event))
            case Answered():
                self.closed_asks.add(event.ask_id)
                if event.job_id:
                    self.command_jobs.add(event.job_id)
                    self.answers[event.ask_id] = event.job_id
            case CardChanged():
                self.cards[event.channel, event.ask_id] = event
            case RunEnded():
                self._end(event)

    def _start(self, event: InvocationStarted) -> None:
        if not event.resumes_command:
            self.command_jobs = set()
        if event.checkout_changed:
            self.checkout_change_count += 1
            self.used_since_change = set()
        self._invocation, self.end, self.status = event, _NO_END, Status.RUNNING

    def _end_job(self, event: JobEnded) -> None:
        self.open_jobs.discard(event.job_id)
        if event.kind == "agent":
            self.calls[event.job_id] = event.usage
        seconds, usage = self.spent.get(event.stage, (0.0, Usage()))
        if event.usage != Usage():
            usage = usage.plus(event.usage)
            self.usage = self.usage.plus(event.usage)
        self.spent[event.stage] = (seconds + event.seconds, usage)

    def _declare(self, event: StagesDeclared) -> None:
        if (earlier := self.items.lists.get(event.parent)) and earlier.values != event.values:
            for job_id in [one for one, stage in self._item_jobs.items() if stage.startswith(f"{event.parent}[")]:
                self._earlier_labels[job_id] = self.items.shown(self._item_jobs.pop(job_id))
        self.items.declare(event.parent, event.values)
        for name in self.names(event.parent):
            self._children.pop(name, None)
            self.open_asks.pop(name, None)
            del self.stages[name]
        self._children[event.parent] = list(event.names)
        self.stages.update(dict.fromkeys(event.names, StageState(Status.PENDING)))
        waits = event.waits or {}
        self.waits.update({name: waits.get(name, ()) for name in event.names})

    def _set(self, name: str, stage: StageState) -> None:
        if name not in self.stages:  # an agent that settles a conflict is declared by no file
            self._children.setdefault("", []).append(name)
        self.stages[name] = stage
        if "[" in name:
            self._item_jobs.update(dict.fromkeys(stage.job_ids, name))
        self.used.update(stage.job_ids)
        self.used_since_change.update(stage.job_ids)
        if stage.status is not Status.WAITING:
            self.open_asks.pop(name, None)

    def _end(self, event: RunEnded) -> None:
        self.end, self.status = event, event.status
        self.failure_count += self.status in (Status.FAILED, Status.CANCELLED)
        if self.status is Status.CANCELLED:
            self.open_asks.clear()
            for name, stage in self.stages.items():
                if stage.status in (Status.RUNNING, Status.WAITING):
                    self.stages[name] = stage.cancelled()


def _follows_a_gap(event: Event) -> bool:
    """Whether another process than the last event's wrote it, so that no engine ran in between."""
    return isinstance(event, (InvocationStarted, DownStarted)) or (isinstance(event, RunEnded) and event.late)


class Journal:
    """Records each event, then tells the listeners. With no path, as in a plan, it only tells."""

    def __init__(self, state: RunState, path: Path | None, listeners: Sequence[Listener] = ()) -> None:
        self.state = state
        self._log = Log(path) if path else None
        self._listeners = listeners
        self._said: set[tuple[str, str | None]] = set()

    def record(self, event: SomeEvent, *, sync: bool = False) -> SomeEvent:
        """Appends the event with the present time, applies it and tells the listeners. Returns it with that time."""
        timed = cast(SomeEvent, event._replace(time=round(time.time(), 3)))
        if self._log:
            self._log.append(to_json(timed), sync=sync)
        self.state.apply(timed)
        self.tell(timed)
        return timed

    def notice(self, message: str, stage: str | None = None) -> None:
        self.record(Notice(message, stage))

    def notice_once(self, message: str, stage: str | None = None) -> None:
        if (message, stage) not in self._said:
            self._said.add((message, stage))
            self.notice(message, stage)

    def tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def close(self) -> None:
        if self._log:
            self._log.close()


def read_events(project: Project, run: str) -> list[Event]:
    return list(parse_events(read_log(project.journal(run))))


def read_run(project: Project, run: str) -> RunState:
    return RunState(run, read_events(project, run))


def last_run(project: Project) -> RunState | None:
    state = read_run(project, run) if (run := project.current()) else None
    return state if state and state.has_started else None


def find_run(project: Project, wanted: str | None) -> RunState:
    """Returns the run whose id starts or ends with `wanted`, or else the last."""
    if wanted:
        matches = project.runs_matching(wanted)
        if len(matches) == 1 and (state := read_run(project, matches[0])).has_started:
            return state
        problem = f"{len(matches)} runs match `{wanted}`" if matches[1:] else f"there is no run `{wanted}`"
        raise UsageError(problem, f"`{project.command('history')}` lists them.")
    if last := last_run(project):
        return last
    raise UsageError(f"{project.pipeline.name} has not run yet", f"Start it with `{project.command('up')}`.")
