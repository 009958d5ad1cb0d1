"""How one instance of a stage ended: its envelope, its file changes, and what later stages inherit."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from loomfile.model.digest import digest_bytes
from loomfile.model.errors import StageError
from loomfile.model.job import Revision
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason, Status
from loomfile.model.text import Text, normalize_paths, stable_id
from loomfile.model.usage import Usage


class Provenance(NamedTuple):
    """The jobs that a result rests on, who did them, and what they cost."""

    reused: bool = False
    key: Mapping[str, str] = {}
    job_ids: tuple[str, ...] = ()
    reply: str | None = None  # the one among them that a revision continues from
    parents: tuple[str, ...] = ()  # the envelope ids of its needs
    cli: str | None = None
    version: str | None = None
    model: str | None = None
    by: str | None = None
    revisions: tuple[Revision, ...] = ()
    conversation: str | None = None
    usage: Usage = Usage()
    seconds: float = 0.0


class Parts(NamedTuple):
    """The results inside that of a group or a fan-out."""

    each: tuple[StageResult, ...] | None = None
    stages: Mapping[str, StageResult] | None = None
    names: Mapping[str, Any] = {}  # a group's last round, as `until`, `require` and `handoff` see it
    relays: tuple[StageResult, ...] | None = None  # results whose handoffs stand for its own
    finished: tuple[Snapshot, ...] = ()  # if it did not succeed: what its successful parts made


class Control(NamedTuple):
    """What a result tells the scheduler and the stages after it."""

    blocks: bool = False  # stages that need it cannot start
    at_join: bool = False  # it failed where branches meet
    cached_approvals: frozenset[str] = frozenset()  # approvals up to here that passed on an earlier run's yes
    reapprove: frozenset[str] = frozenset()  # those of them that must ask before this stage can run
    assumed: frozenset[str] = frozenset()  # in a plan: stages up to here whose result is only assumed
    sends_back: str | None = None  # the stage that a rejection returns to


@dataclass(frozen=True, eq=False)
class StageResult:
    stage: str
    instance_id: str
    status: Status
    change: Change  # its own, whether or not later stages get it
    snapshot: Snapshot  # what later stages get
    reason: Reason | None = None
    error: str = ""  # why it did not succeed
    hint: str = ""
    text: Text = ""
    outputs: Any = field(default_factory=dict)
    handoff: Text = ""
    exit_code: int | None = None
    stderr: Text = ""
    item: Any = None
    provenance: Provenance = Provenance()  # noqa: RUF009
    parts: Parts = Parts()  # noqa: RUF009
    control: Control = Control()  # noqa: RUF009

    @property
    def ok(self) -> bool:
        return self.status is Status.SUCCEEDED

    @property
    def ended(self) -> bool:
        return self.status not in (Status.PENDING, Status.WAITING)

    @cached_property
    def id(self) -> str:
        """The envelope's id: a digest of its content alone, so that the same result leaves later stages current."""
        text, handoff = stable_id(self.text), stable_id(self.handoff)
        content = (self.status, self.reason, text, self.outputs, handoff, self.change.digest)
        return digest_bytes(normalize_paths(json.dumps(content, sort_keys=True).encode()))

    def with_provenance(self, **fields: Any) -> StageResult:
        return replace(self, provenance=self.provenance._replace(**fields))

    def with_parts(self, **fields: Any) -> StageResult:
        return replace(self, parts=self.parts._replace(**fields))

    def with_control(self, **fields: Any) -> StageResult:
        return replace(self, control=self.control._replace(**fields))

    def failed(self, error: StageError) -> StageResult:
        """Returns it as a failure with that error."""
        return replace(self, status=Status.FAILED, reason=error.reason, error=error.message, hint=error.hint)
