"""One instance of a stage, from its inputs to its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from loomfile.engine.names import Lazy, Stages, diff_text
from loomfile.engine.placing import may_leave
from loomfile.engine.run import Forecast, Inputs, Run, Scope
from loomfile.engine.seat import Seat
from loomfile.engine.turns import Clock
from loomfile.model.errors import JoinError, StageError
from loomfile.model.files import Change, Files
from loomfile.model.result import Result
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.model.work import Work
from loomfile.reuse.selection import Mode
from loomfile.sites.base import Site
from loomfile.spec.pipeline import Node
from loomfile.spec.runs_on import Demands, RunsOn
from loomfile.spec.settings import Flow, Settings, settings


class Revision(NamedTuple):
    message: str
    of: Result


class Unsettled(Exception):
    """The stage has to run, and this is not the time."""

    def __init__(self, why: str, asks_again: frozenset[str] = frozenset()) -> None:
        self.why = why
        self.asks_again = asks_again


class Visit:
    def __init__(self, run: Run, scope: Scope, node: Node, inputs: Inputs) -> None:
        self.run = run
        self.scope = scope
        self.node = node
        self.inputs = inputs
        self.name = scope.instance(node.name)
        self.slot = f"{scope.slot}.{node.name}" if scope.slot else node.name
        self.names = scope.names
        self.flow = Flow()
        self.revisions: tuple[Revision, ...] = ()
        self.behind: Result | None = None  # an earlier item that holds this one up
        self.inside: Mapping[str, Any] = {}  # a group's last round, for `until` and `handoff`
        self.evidence = ""  # added to the prompt, and no part of the key
        self.works: dict[str, Work] = {}
        self.forecast: Forecast | None = None  # set once it is known to run
        self.clock = Clock(None)
        self.assumed: set[str] = set()  # in a plan: slots whose last result has stood in for a new one

    def another(self, **changes: Any) -> Visit:
        """For one item of it, or a revision."""
        other = Visit(self.run, self.scope, self.node, self.inputs)
        carried = {name: getattr(self, name) for name in ("name", "slot", "names", "flow", "revisions")}
        vars(other).update(carried | changes)
        return other

    @cached_property
    def seat(self) -> Seat:
        return Seat(self.run, self.name)

    @cached_property
    def mode(self) -> Mode:
        return self.run.selection.mode(self.name)

    @property
    def tolerated(self) -> bool:
        return self.flow.allow_failure or self.scope.tolerated

    @property
    def always(self) -> bool:
        return self.flow.always or self.scope.always

    @property
    def context(self) -> Mapping[str, Any]:
        run = self.run
        lazy: dict[str, Callable[[], Any]] = {
            "env": lambda: {**run.env, **self.scope.env},
            "stages": lambda: Stages(run, self.scope, self.node.name),
            "diff": lambda: diff_text(run, run.base.tree, run.workspace.current(self.inputs.files).tree),
            "__file__": lambda: lambda text: str(run.line.blobs.path(text)),
        }
        return Lazy(lazy, self.names)

    @cached_property
    def settings(self) -> Settings:
        return settings(self.node, self.context)

    @cached_property
    def env(self) -> dict[str, str]:
        return {**self.scope.env, **self.settings.env}

    @property
    def cwd(self) -> str | None:
        return self.settings.cwd or self.scope.cwd

    @property
    def runs_on(self) -> RunsOn:
        return self.settings.runs_on or self.scope.runs_on

    @cached_property
    def demands(self) -> Demands | None:
        """Set if its processes go to a cluster."""
        if self.node.kind == "approval" or isinstance(self.runs_on, str):
            return None
        return self.runs_on if may_leave(self.run, self.node, self.settings) else None

    @property
    def is_resolver(self) -> bool:
        return self.node.kind == "agent" and self.node.path not in self.run.pipeline.nodes

    @property
    def writes(self) -> tuple[str, ...]:
        """Its own globs, or else those of the nearest group around it that has any."""
        return self.settings.writes or self.scope.writes

    @property
    def may_write(self) -> bool:
        return self.settings.writes != () and self.settings.permissions != "read-only"

    def say(self, message: str) -> None:
        self.run.journal.notice(message, self.name)

    def use(self, work: Work) -> None:
        self.works[work.id] = self.run.used[work.id] = work
        if self.run.in_place:
            self.run.memory.trusted.add(work.id)

    def start(self, why: str) -> None:
        if not self.forecast:
            self.forecast = Forecast("run", why)
            self.run.journal.record("stage", stage=self.name, status=Status.RUNNING, why=why)

    def require_go_ahead(self, why: str, *, paid: bool = False) -> None:
        """Raises unless the stage may run now. Nothing runs, and nobody is asked, on a yes from an earlier run."""
        if self.mode is Mode.PASSIVE or not self.run.trial.admits(self.name, paid=paid):
            raise Unsettled(why)
        if self.inputs.borrowed and not self.always and not self.run.dry:
            raise Unsettled(why, self.inputs.borrowed)

    async def site(self, prefer: Work | None = None, cli: str | None = None) -> Site:
        alone = self.may_write and (self.node.kind != "shell" or self.settings.writes is not None)
        return await self.seat.take(self.inputs.files, self.demands, alone=alone, cli=cli, prefer=prefer)

    def result(self, status: Status, work: Work | None = None, **fields: Any) -> Result:
        works = self.works.values()
        given: dict[str, Any] = {
            "change": work.change if work else Change.none(self.inputs.files),
            "files": self.inputs.files,
            "reused": bool(works) and self.forecast is None and self.run.memory.adopted.isdisjoint(self.works),
            "works": tuple(one.logs or one.id for one in works),
            "parents": tuple(need.id for need in self.inputs.needs),
            "usage": Usage.total(one.usage for one in works),
            "seconds": round(sum(one.seconds for one in works), 3),
            "borrowed": self.inputs.borrowed,
            "unsure": self.inputs.unsure,
        }
        if work:
            names = ("text", "stderr", "exit_code", "key", "cli", "version", "model", "by")
            given |= {name: getattr(work, name) for name in names}
        return Result(self.name, status, slot=self.slot, **(given | fields))

    def failure(self, error: StageError, work: Work | None = None, **fields: Any) -> Result:
        fields |= {"reason": error.reason, "error": error.message, "hint": error.hint}
        return self.result(Status.FAILED, work, at_join=isinstance(error, JoinError), **fields)

    def files_after(self, change: Change) -> Files:
        if self.run.in_place:
            return change.after._replace(artifacts={})
        if self.settings.merge:
            return change.after
        return change.before._replace(artifacts=change.after.artifacts)
