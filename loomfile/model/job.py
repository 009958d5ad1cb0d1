"""A job: one process, or one person's answer. It is the unit that loom pays for, records and reuses."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from loomfile.model.snapshot import Change
from loomfile.model.status import Reason
from loomfile.model.text import Text
from loomfile.model.usage import Usage

JobKind = Literal["agent", "shell", "verify", "approval", "edit"]
CANNOT_START = (126, 127)  # exit codes, as bash gives them
KILLED = (*range(-64, 0), *range(129, 160))
# A CLI that stops at a limit that the stage gave it has not crashed.
OWN_LIMIT = re.compile(r"\bmax(imum)?[\w -]{0,24}(turns|steps|budget)|error_max_|structured.output", re.IGNORECASE)


class Placement(NamedTuple):
    """Where a job runs, and what it may leave there."""

    workdir: str = ""
    remote: Sequence[str] = ()  # on a cluster: what finds the worktree again, starting with the address
    artifacts: Sequence[str] = ()  # globs
    may_edit: bool = False


class AgentCall(NamedTuple):
    """Which agent a job calls, and where the call stands in its conversation."""

    cli: str | None = None
    adapter: str | None = None  # the built-in adapter that reads its output
    model: str | None = None
    fallback: str | None = None  # which of the stage's fallbacks took the call
    ticket: str | None = None  # names the call to a service that runs it elsewhere
    version: str | None = None
    writes: Sequence[str] = ()  # globs, under which ignored files are kept too
    schema: Mapping[str, Any] | None = None
    parent: str | None = None  # the reply that this one follows
    round: int = 1
    totals: Usage = Usage()  # as the CLI last counted for the conversation
    session: str | None = None  # the conversation that it continues
    sandboxed: bool = False  # the CLI runs commands in a sandbox of its own
    capped: bool = False  # it is told how much of `budget.usd` is left
    idle_timeout: float | None = None  # the longest that it may be silent


class Outcome(NamedTuple):
    """How a job ended, apart from its file changes."""

    text: Text = ""
    stderr: Text = ""
    structured: Any = None
    exit_code: int | None = None
    reason: Reason | None = None  # None for a success
    error: str = ""
    hint: str = ""
    notices: Sequence[str] = ()  # about its files, for whoever reuses it
    seconds: float = 0.0
    lingered: float = 0.0  # how many of those an agent stayed on after its answer
    usage: Usage = Usage()
    conversation: str | None = None
    conversation_lost: bool = False
    in_doubt: bool = False  # it failed here, but may be going on elsewhere
    false_start: bool = False  # the CLI died before it called a model, in a way that a second start is likely to avoid
    resets_at: float | None = None  # when the usage limit that it met ends, in Unix time


class Decision(NamedTuple):
    """A person's answer to an approval."""

    by: str | None = None
    approved: bool = False
    revises: Sequence[str] = ()  # the results that a rejection sends back


class Revision(NamedTuple):
    """What a person did to a stage's result."""

    id: str
    action: Literal["revise", "edit", "chat"]
    by: str
    message: str = ""  # of `revise`

    @property
    def is_by_hand(self) -> bool:
        """Whether the person made the job's changes or saw them made, so that no agent is asked to mend them."""
        return self.action != "revise"


class JobRecord(NamedTuple):
    """A job. It is journalled with no outcome before its process starts, and stored whole once that has ended."""

    id: str  # "RUN/N": also names the folder of its logs
    kind: JobKind
    stage: str  # the instance's name, such as "group[2].build"
    node: str  # its definition, such as "group.build"
    instance_id: str  # the instance by item, round and revision; jobs with the same one replace each other
    key: Mapping[str, str]  # a digest for each thing that it depends on
    change: Change
    key_version: int = 1  # of the rules by which the key was made
    attempt: int = 0
    logs: str | None = None  # the job that holds its logs, when it was recorded again under a new key
    placement: Placement = Placement()
    call: AgentCall = AgentCall()
    outcome: Outcome = Outcome()
    decision: Decision = Decision()
    revision: Revision | None = None  # that it carries out

    @property
    def run(self) -> str:
        return self.id.partition("/")[0]

    @property
    def is_outage(self) -> bool:
        """Whether it exited for a reason that says nothing about the work: a crash, or a program that is missing."""
        if self.outcome.reason is not Reason.EXIT:
            return False
        if self.kind == "agent":
            return not OWN_LIMIT.search(self.outcome.error)
        return self.outcome.exit_code in CANNOT_START or self.outcome.exit_code in KILLED

    def with_outcome(self, **fields: Any) -> "JobRecord":
        return self._replace(outcome=self.outcome._replace(**fields))

    def to_json(self) -> dict[str, Any]:
        """Returns one flat object, less the fields that have their defaults."""
        data = {}
        for part in (self, self.placement, self.call, self.outcome, self.decision):
            defaults = part._field_defaults
            for name, stored in STORED_NAMES[type(part)].items():
                if (value := getattr(part, name)) != defaults.get(name, ...):
                    data[stored] = value._asdict() if isinstance(value, Usage | Revision) else value
        data["change"] = self.change.to_json()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "JobRecord":
        values = {**data, **{stored: read(data[stored]) for stored, read in _READERS.items() if stored in data}}

        def fields(part: type) -> dict[str, Any]:
            return {name: values[stored] for name, stored in STORED_NAMES[part].items() if stored in values}

        return cls(
            **fields(cls),
            placement=Placement(**fields(Placement)),
            call=AgentCall(**fields(AgentCall)),
            outcome=Outcome(**fields(Outcome)),
            decision=Decision(**fields(Decision)),
        )


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# Each field's name in JSON. Those names are released, so they stay when a field is renamed.
STORED_NAMES: dict[type, dict[str, str]] = {
    JobRecord: _same("id kind stage node key change key_version attempt logs revision") | {"instance_id": "slot"},
    Placement: _same("artifacts may_edit") | {"workdir": "place", "remote": "site"},
    AgentCall: _same("cli adapter model fallback ticket version writes schema parent round totals")
    | _same("session sandboxed capped idle_timeout"),
    Outcome: _same("text stderr structured exit_code reason error hint notices seconds usage")
    | _same("conversation conversation_lost in_doubt false_start resets_at lingered"),
    Decision: _same("by approved revises"),
}
_READERS: dict[str, Any] = {
    "change": Change.from_json,
    "reason": Reason,
    "revision": lambda fields: Revision(**fields),
    "usage": lambda fields: Usage(**fields),
    "totals": lambda fields: Usage(**fields),
}
