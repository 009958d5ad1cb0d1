"""The unit that loom pays for and reuses: one process, or one person's answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from loomfile.model.files import Change
from loomfile.model.status import Reason
from loomfile.model.text import Text
from loomfile.model.usage import Usage

WorkKind = Literal["agent", "shell", "verify", "approval"]
CANNOT_START = (126, 127)  # exit codes, as bash gives them
# A CLI that stops at a limit that the stage gave it has not crashed.
OWN_LIMIT = re.compile(r"\bmax(imum)?[\w -]{0,24}(turns|steps|budget)|error_max_|structured.output", re.IGNORECASE)
KILLED = (*range(-64, 0), *range(129, 160))


class Work(NamedTuple):
    """Journalled as an intent before the spawn, with the first two groups of fields; stored whole after."""

    id: str  # "RUN/N": also names the folder of its logs
    kind: WorkKind
    stage: str  # the instance, such as "group[2].build"
    node: str  # its definition, such as "group.build"
    slot: str  # the instance by item, round and revision; works in one slot replace each other
    key: Mapping[str, str]  # a digest for each thing that it depends on
    change: Change

    key_version: int = 1  # of the rules by which the key was made
    place: str = ""  # the worktree that it ran in
    site: Sequence[str] = ()  # for a worktree on a cluster: what finds it again, starting with the address
    artifacts: Sequence[str] = ()  # globs
    writes: Sequence[str] = ()  # an agent's globs, under which ignored files travel too
    cli: str | None = None
    adapter: str | None = None  # the built-in adapter that reads its output
    model: str | None = None
    fallback: str | None = None  # which of the stage's fallbacks took the call
    ticket: str | None = None  # names the call to a service that runs it elsewhere
    version: str | None = None
    may_edit: bool = False
    schema: Mapping[str, Any] | None = None
    parent: str | None = None  # the reply that this one follows
    round: int = 1
    attempt: int = 0
    totals: Usage = Usage()  # as the CLI last counted for the conversation

    text: Text = ""
    stderr: Text = ""
    structured: Any = None
    exit_code: int | None = None
    reason: Reason | None = None
    error: str = ""
    hint: str = ""
    notices: Sequence[str] = ()  # about its files, for whoever reuses it
    seconds: float = 0.0
    usage: Usage = Usage()
    conversation: str | None = None
    conversation_lost: bool = False
    in_doubt: bool = False  # it failed here, but may be going on elsewhere
    by: str | None = None  # who answered
    approved: bool = False
    revises: Sequence[str] = ()  # the results that a rejection sends back
    logs: str | None = None  # the work that holds its logs, when it was recorded again under a new key

    @property
    def run(self) -> str:
        return self.id.partition("/")[0]

    @property
    def is_outage(self) -> bool:
        """Whether it exited for a reason that says nothing about the work: a crash, or a program that is missing."""
        if self.reason is not Reason.EXIT:
            return False
        if self.kind == "agent":
            return not OWN_LIMIT.search(self.error)
        return self.exit_code in CANNOT_START or self.exit_code in KILLED

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {
            name: value for name, value, usual in zip(self._fields, self, _DEFAULTS, strict=True) if value != usual
        }
        data["change"] = self.change.to_json()
        for name in ("usage", "totals"):
            if name in data:
                data[name] = data[name]._asdict()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Work":
        fields = {**data, "change": Change.from_json(data["change"])}
        for name in ("usage", "totals"):
            if name in data:
                fields[name] = Usage(**data[name])
        if "reason" in data:
            fields["reason"] = Reason(data["reason"])
        return cls(**fields)


_DEFAULTS = [Work._field_defaults.get(name, ...) for name in Work._fields]
