"""The events of a run's journal, and their stored form.

The JSON names are released: they are in journals, exports and `loom up --json`. `_FORMATS` spells them out, so a
Python name can change freely. A field that was added after version 1 needs a default, since old journals lack it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from loomfile.model.job import JobKind, JobRecord, Revision
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Status
from loomfile.model.text import Text
from loomfile.model.usage import Usage
from loomfile.state.log import Record

if TYPE_CHECKING:
    from loomfile.model.result import StageResult

CardState = Literal["announced", "posting", "unsent", "posted", "closed"]


class RunCreated(NamedTuple):
    """The first event of a run."""

    run: str
    declared_vars: Sequence[str] = ()
    head: str | None = None  # only in place, in a repository; empty before the first commit
    force: bool = False
    keep: bool = False
    rehearsal: bool = False
    time: float = 0.0


class InvocationStarted(NamedTuple):
    """A `loom up` or `loom run` began to work on the run."""

    run: str
    command: str  # the words after `loom` that select the same stages again
    mode: str  # of the workspace
    prefix: str  # the pipeline's folder, from the top of the workspace
    base: Snapshot  # what stages start from
    base_digest: str
    origin: Snapshot  # what the checkout held, which differs from the base once a result has been applied to it
    origin_digest: str
    vars: Mapping[str, str]  # as they were given
    vars_digest: str
    name: str | None = None  # of the pipeline
    previous_status: Status | None = None  # of a run that it continues
    notifies: bool = False
    resumes_command: bool = False  # the jobs that the same command has made so far count as its own
    checkout_changed: bool = False  # the run goes on although the checkout has changed
    rehearsal: bool = False
    replaces: bool = False  # the result is to take the place of the applied one
    revised: bool = False  # a person has stepped in since its result was applied, so it keeps its base
    # Version 1 recorded none of these three.
    key_version: int | None = None
    applied: Sequence[Sequence[str]] | None = None  # the steps that the checkout has beyond the base
    expected: Sequence[Sequence[str]] | None = None  # the steps that must be made again for the base to serve
    time: float = 0.0

    @property
    def in_place(self) -> bool:
        return self.mode == "in-place"


class BaseChanged(NamedTuple):
    """The run gave up the base of an applied result, and starts from the checkout."""

    base: Snapshot
    base_digest: str
    why: str
    time: float = 0.0


class StagesDeclared(NamedTuple):
    """The instances in a group, a fan-out or, with an empty parent, the pipeline. They replace any earlier ones."""

    parent: str
    names: Sequence[str]
    waits: Mapping[str, Sequence[str]] | None = None  # the items of a fan-out have none
    values: Sequence[Any] | None = None  # of a fan-out's items, as `stored_value` gives them
    time: float = 0.0


class StageChanged(NamedTuple):
    """An instance started, began a round, or is pending again."""

    stage: str
    status: Status
    why: str | None = None
    round: int | None = None
    item_count: int | None = None
    job_ids: Sequence[str] = ()
    waits_until: float | None = None  # for a usage limit to reset
    time: float = 0.0


class JobStarted(NamedTuple):
    """A job's intent, recorded before its process starts."""

    job: JobRecord
    time: float = 0.0


class JobEnded(NamedTuple):
    """A job's process ended, and its outcome is in the job store."""

    job_id: str
    stage: str
    kind: JobKind
    seconds: float
    usage: Usage = Usage()
    time: float = 0.0


class StageEnded(NamedTuple):
    """An instance's result."""

    stage: str
    status: Status
    id: str  # of its envelope
    change: Change
    reason: str | None = None
    error: str = ""
    hint: str = ""
    text: Text = ""
    outputs: Any = {}  # noqa: RUF012 (never changed in place)
    handoff: Text = ""
    stderr: Text = ""
    exit_code: int | None = None
    blocks: bool = False  # stages that need it cannot start
    reused: bool = False
    key: Mapping[str, str] = {}
    job_ids: Sequence[str] = ()  # a group or a fan-out has one digest in their place
    parents: Sequence[str] = ()
    cli: str | None = None
    version: str | None = None
    model: str | None = None
    by: str | None = None  # who answered an approval
    revisions: Sequence[Revision] = ()  # oldest first
    conversation: str | None = None  # the CLI's id of it
    usage: Usage = Usage()
    seconds: float = 0.0
    time: float = 0.0


class Handoff(NamedTuple):
    """A handoff that an approval shows."""

    stage: str
    text: Text


class Asked(NamedTuple):
    """A question for a person, from an approval or from `loom ask` inside a stage."""

    id: str
    stage: str
    instance_id: str
    why: str
    question: str
    choices: Sequence[str] = ()
    via: Sequence[str] | None = None  # channels
    deadline: float | None = None
    answered: bool = False  # the answer was there before the question
    from_inside: bool = False  # from `loom ask`, which has none of the fields below
    revise: str | None = None  # the stage that a rejection goes back to
    handoffs: Sequence[Handoff] | None = None
    base_tree: str | None = None
    snapshot: Snapshot | None = None
    committed: Sequence[str] = ()  # the user's uncommitted files that stages have committed
    folder: str | None = None  # where the change can be tried
    time: float = 0.0

    @property
    def trees(self) -> tuple[str, str] | None:
        """The two sides of the diff that an approval shows."""
        return (self.base_tree, self.snapshot.tree) if self.base_tree and self.snapshot else None


class Answered(NamedTuple):
    """The engine acted on the answer to a question."""

    ask_id: str
    stage: str
    approved: bool
    message: str = ""
    choice: str | None = None
    by: str = ""
    timed_out: bool = False
    job_id: str | None = None  # only an approval's answer is a job
    time: float = 0.0


class Notice(NamedTuple):
    """A message for the user. One that listeners get without its being recorded has no time."""

    message: str
    stage: str | None = None
    time: float = 0.0


class CardChanged(NamedTuple):
    """How far a channel has got with showing a question."""

    channel: str
    ask_id: str
    state: CardState
    ref: dict[str, Any] | None = None  # finds a posted card again
    since: float | None = None  # when posting was first tried
    time: float = 0.0


class DownStarted(NamedTuple):
    """`loom down` began to stop a run that has no engine."""

    time: float = 0.0


class RunEnded(NamedTuple):
    """The last event of an invocation. A later one may continue the run."""

    status: Status
    partial: bool = False  # some stage was left out, or is stale
    finals: Sequence[str] | None = None  # the stages whose handoffs are the run's
    command: str | None = None  # goes on from here, where the invocation's own would not do
    result: Snapshot | None = None
    digest: str | None = None  # of the result's content
    unchecked: bool = False  # the result is a merge that has not passed the checks
    untouched: bool = False  # the checkout was compared, and is as it was
    replies: Sequence[str] | None = None  # the agent jobs in the result; version 1 did not record them
    named_by_writes: Sequence[str] = ()  # the user's uncommitted files that stages may undo
    left_history: Mapping[str, Sequence[str]] = {}  # the changed paths of each stage that left the run's commits
    reason: str | None = None  # these three say why there is no result
    error: str | None = None
    hint: str | None = None
    late: bool = False  # written by a later run, so the time since the last event was not spent on this one
    time: float = 0.0


class Output(NamedTuple):
    """Lines that a process printed. Only listeners get them, since the job's logs hold them already."""

    stage: str
    lines: Sequence[str]
    time: float = 0.0


Event = (
    RunCreated
    | InvocationStarted
    | BaseChanged
    | StagesDeclared
    | StageChanged
    | JobStarted
    | JobEnded
    | StageEnded
    | Asked
    | Answered
    | Notice
    | CardChanged
    | DownStarted
    | RunEnded
    | Output
)
Listener = Callable[[Event], None]


def result_event(result: "StageResult") -> StageEnded:
    """Returns the part of a result that the journal keeps. Empty values come out as they would be read back."""
    source = result.provenance
    return StageEnded(
        stage=result.stage,
        status=result.status,
        id=result.id,
        change=result.change,
        reason=result.reason,
        error=result.error,
        hint=result.hint,
        text=result.text,
        outputs=result.outputs or {},
        handoff=result.handoff,
        stderr=result.stderr,
        exit_code=result.exit_code,
        blocks=result.control.blocks,
        reused=source.reused,
        key=source.key,
        job_ids=source.job_ids,
        parents=source.parents,
        cli=source.cli or None,
        version=source.version or None,
        model=source.model or None,
        by=source.by or None,
        revisions=source.revisions,
        conversation=source.conversation,
        usage=source.usage,
        seconds=source.seconds,
    )


def stage_of(event: Event) -> str | None:
    """Returns the stage under whose name a view shows the event, or None for one about the whole run."""
    if isinstance(event, StageChanged | JobEnded | StageEnded | Asked | Answered | Notice | Output):
        return event.stage
    return None


def usage_json(usage: Usage) -> dict[str, Any]:
    """Returns all of a usage's fields, or none if nothing is known."""
    return usage._asdict() if usage != Usage() else {}


class _Field:
    """How one field is stored. None is always left out, and with `omit_empty` so is any other false value."""

    def __init__(
        self,
        stored: str,
        read: Callable[[Any], Any] | None = None,
        write: Callable[[Any], Any] | None = None,
        *,
        omit_empty: bool = False,
    ) -> None:
        self.stored = stored
        self.read = read
        self.write = write
        self.omit_empty = omit_empty


class _Format:
    """How one type of event is stored: its name, and its fields in the order in which they are written."""

    def __init__(self, event: str, /, **fields: _Field) -> None:
        self.event = event
        self.fields = {"time": _unless_empty("time"), **fields}
        self.readers = {field.stored: (name, field.read) for name, field in self.fields.items()}


def _unless_empty(stored: str) -> _Field:
    return _Field(stored, omit_empty=True)


def _revisions_from_json(stored: Sequence[Mapping[str, Any]]) -> tuple[Revision, ...]:
    return tuple(Revision(**fields) for fields in stored)


def _revisions_to_json(revisions: Sequence[Revision]) -> list[dict[str, Any]]:
    return [revision._asdict() for revision in revisions]


def _snapshot(stored: str) -> _Field:
    return _Field(stored, Snapshot.from_json, Snapshot.to_json)


def _read_handoffs(stored: list[Record]) -> list[Handoff]:
    return [Handoff(one["stage"], one["text"]) for one in stored]


def _write_handoffs(handoffs: Sequence[Handoff]) -> list[Record]:
    return [{"stage": one.stage, "text": one.text} for one in handoffs]


_USAGE = _Field("usage", lambda stored: Usage(*map(stored.get, Usage._fields)), usage_json, omit_empty=True)
_FORMATS: dict[type[Event], _Format] = {
    RunCreated: _Format(
        "run",
        run=_Field("run"),
        declared_vars=_Field("declared"),
        head=_Field("head"),
        force=_Field("force"),
        keep=_Field("keep"),
        rehearsal=_Field("rehearsal"),
    ),
    InvocationStarted: _Format(
        "up",
        run=_Field("run"),
        previous_status=_Field("continues", Status),
        notifies=_unless_empty("notifies"),
        resumes_command=_unless_empty("resumes"),
        checkout_changed=_unless_empty("disturbed"),
        command=_Field("again"),
        key_version=_Field("keys"),
        rehearsal=_Field("rehearsal"),
        mode=_Field("mode"),
        prefix=_Field("prefix"),
        base=_snapshot("base"),
        base_digest=_Field("base_digest"),
        applied=_Field("applied"),
        expected=_Field("expected"),
        replaces=_Field("replaces"),
        revised=_unless_empty("revised"),
        origin=_snapshot("origin"),
        origin_digest=_Field("origin_digest"),
        vars=_Field("vars"),
        vars_digest=_Field("vars_digest"),
        name=_Field("name"),
    ),
    BaseChanged: _Format("base", base=_snapshot("base"), base_digest=_Field("base_digest"), why=_Field("why")),
    StagesDeclared: _Format(
        "stages", parent=_Field("parent"), names=_Field("names"), waits=_Field("waits"), values=_Field("values")
    ),
    StageChanged: _Format(
        "stage",
        stage=_Field("stage"),
        status=_Field("status", Status),
        why=_Field("why"),
        round=_Field("round"),
        item_count=_Field("items"),
        job_ids=_unless_empty("works"),
        waits_until=_Field("until"),
    ),
    JobStarted: _Format("job", job=_Field("work", JobRecord.from_json, JobRecord.to_json)),
    JobEnded: _Format(
        "done",
        job_id=_Field("work"),
        stage=_Field("stage"),
        kind=_Field("kind"),
        seconds=_Field("seconds"),
        usage=_USAGE,
    ),
    StageEnded: _Format(
        "result",
        reason=_unless_empty("reason"),
        error=_unless_empty("error"),
        hint=_unless_empty("hint"),
        text=_unless_empty("text"),
        outputs=_unless_empty("outputs"),
        handoff=_unless_empty("handoff"),
        stderr=_unless_empty("stderr"),
        reused=_unless_empty("reused"),
        key=_unless_empty("key"),
        parents=_unless_empty("parents"),
        cli=_unless_empty("cli"),
        version=_unless_empty("version"),
        model=_unless_empty("model"),
        by=_unless_empty("by"),
        revisions=_Field("revisions", _revisions_from_json, _revisions_to_json, omit_empty=True),
        conversation=_unless_empty("conversation"),
        seconds=_unless_empty("seconds"),
        blocks=_unless_empty("blocks"),
        stage=_Field("stage"),
        status=_Field("status", Status),
        id=_Field("id"),
        change=_Field("change", Change.from_json, Change.to_json),
        job_ids=_unless_empty("works"),
        exit_code=_Field("exit_code"),
        usage=_USAGE,
    ),
    Asked: _Format(
        "ask",
        id=_Field("ask"),
        stage=_Field("stage"),
        instance_id=_Field("slot"),
        from_inside=_unless_empty("inside"),
        why=_Field("why"),
        question=_Field("question"),
        choices=_Field("choices"),
        via=_Field("via"),
        revise=_Field("revise"),
        handoffs=_Field("handoffs", _read_handoffs, _write_handoffs),
        base_tree=_Field("base"),
        snapshot=_snapshot("files"),
        committed=_unless_empty("committed"),
        folder=_Field("folder"),
        deadline=_Field("deadline"),
        answered=_Field("answered"),
    ),
    Answered: _Format(
        "answer",
        ask_id=_Field("ask"),
        stage=_Field("stage"),
        job_id=_Field("work"),
        approved=_Field("approved"),
        message=_Field("message"),
        choice=_Field("choice"),
        by=_Field("by"),
        timed_out=_Field("timed_out"),
    ),
    Notice: _Format("notice", message=_Field("message"), stage=_Field("stage")),
    CardChanged: _Format(
        "card",
        channel=_Field("channel"),
        ask_id=_Field("ask"),
        state=_Field("state"),
        ref=_Field("ref"),
        since=_Field("since"),
    ),
    DownStarted: _Format("down"),
    RunEnded: _Format(
        "end",
        status=_Field("status", Status),
        partial=_unless_empty("partial"),
        finals=_Field("finals"),
        command=_Field("again"),
        result=_snapshot("result"),
        untouched=_unless_empty("untouched"),
        unchecked=_unless_empty("unchecked"),
        replies=_Field("replies"),
        named_by_writes=_unless_empty("named"),
        left_history=_unless_empty("strayed"),
        reason=_Field("reason"),
        error=_Field("error"),
        hint=_Field("hint"),
        digest=_Field("digest"),
        late=_unless_empty("late"),
    ),
    Output: _Format("output", stage=_Field("stage"), lines=_Field("lines")),
}
_TYPES = {form.event: kind for kind, form in _FORMATS.items()}


def to_json(event: Event) -> Record:
    """Returns the event as the journal stores it and `loom up --json` prints it."""
    form = _FORMATS[type(event)]
    record: Record = {"event": form.event}
    for name, field in form.fields.items():
        value = getattr(event, name)
        if value is None:
            continue
        if field.write:
            value = field.write(value)
        if value or not field.omit_empty:
            record[field.stored] = value
    return record


def from_json(record: Record) -> Event | None:
    """Returns the event in a record, or None for a kind that only a later loom knows. Unknown fields are ignored."""
    kind = _TYPES.get(record["event"])
    if kind is None:
        return None
    readers = _FORMATS[kind].readers
    values = {}
    for stored, value in record.items():
        if stored in readers:
            name, read = readers[stored]
            values[name] = read(value) if read else value
    return kind(**values)


def parse_events(records: Iterable[Record]) -> Iterator[Event]:
    """Yields the event in each record of a known kind."""
    for record in records:
        if (event := from_json(record)) is not None:
            yield event
