"""How one instance of a stage ended: its envelope, its file changes, and what later stages inherit."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from loomfile.model.digest import digest_bytes
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason, Status
from loomfile.model.text import Text, stable_id, without_places
from loomfile.model.usage import Usage


@dataclass(frozen=True, eq=False)
class StageResult:
    stage: str
    status: Status
    change: Change  # its own, whether or not that travels
    snapshot: Snapshot  # what later stages get
    instance_id: str = ""
    reason: Reason | None = None
    error: str = ""  # why it did not succeed
    hint: str = ""
    text: Text = ""
    outputs: Any = field(default_factory=dict)
    handoff: Text = ""
    exit_code: int | None = None
    stderr: Text = ""
    blocks: bool = False  # stages that need it cannot start
    at_join: bool = False  # it failed where branches meet
    finished_parts: tuple[Snapshot, ...] = ()  # of a fan-out or group that did not succeed: what its other parts made

    reused: bool = False
    key: Mapping[str, str] = field(default_factory=dict)
    job_ids: tuple[str, ...] = ()  # the recorded work that it rests on
    reply: str | None = None  # the one among them that a revision continues from
    parents: tuple[str, ...] = ()
    cli: str | None = None
    version: str | None = None
    model: str | None = None
    by: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    item: Any = None
    each: tuple[StageResult, ...] | None = None
    stages: Mapping[str, StageResult] | None = None
    relays: tuple[StageResult, ...] | None = None  # results whose handoffs stand for its own

    cached_approvals: frozenset[str] = frozenset()  # gates up to here that were passed on an earlier run's yes
    assumed: frozenset[str] = frozenset()  # in a plan: stages up to here whose result is only assumed
    reapprove: frozenset[str] = frozenset()  # borrowed gates that must ask before this stage can run
    sends_back: str | None = None  # the stage that a rejection returns to

    @property
    def ok(self) -> bool:
        return self.status is Status.SUCCEEDED

    @property
    def ended(self) -> bool:
        return self.status not in (Status.PENDING, Status.WAITING)

    @cached_property
    def id(self) -> str:
        """The envelope's id. Content alone, so that the same result leaves later stages current."""
        content = (
            self.status,
            self.reason,
            stable_id(self.text),
            self.outputs,
            stable_id(self.handoff),
            self.change.digest,
        )
        return digest_bytes(without_places(json.dumps(content, sort_keys=True).encode()))

    def to_json(self) -> dict[str, Any]:
        named = ("reason", "error", "hint", "text", "outputs", "handoff", "stderr", "reused", "key")
        facts = ("parents", "cli", "version", "model", "by", "seconds", "item", "blocks")
        data = {name: value for name in named + facts if (value := getattr(self, name))}
        data |= {"stage": self.stage, "status": self.status, "id": self.id, "change": self.change.to_json()}
        if self.job_ids:
            data["works"] = self.job_ids
        if self.exit_code is not None:
            data["exit_code"] = self.exit_code
        if self.usage != Usage():
            data["usage"] = self.usage._asdict()
        return data
