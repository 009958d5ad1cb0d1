"""One instance of a stage, from its inputs to its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from loomfile.engine.lease import Lease
from loomfile.engine.limits import TimeBudget
from loomfile.engine.names import Lazy, Stages, diff_text
from loomfile.engine.placing import may_leave
from loomfile.engine.run import Inputs, PlanEntry, Run, Scope
from loomfile.executors.base import Executor
from loomfile.model.errors import JoinError, StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Mode, Status
from loomfile.model.usage import Usage
from loomfile.spec.pipeline import Node
from loomfile.spec.runs_on import Demands, RunsOn
from loomfile.spec.settings import Flow, Settings, settings
from loomfile.state.events import StageChanged


class Revision(NamedTuple):
    message: str
    of: StageResult


class Deferred(Exception):
    """The stage has to run, and this is not the time."""

    def __init__(self, why: str, reapprove: frozenset[str] = frozenset()) -> None:
        self.why = why
        self.reapprove = reapprove


class StageRun:
    def __init__(self, run: Run, scope: Scope, node: Node, inputs: Inputs) -> None:
        self.run = run
        self.scope = scope
        self.node = node
        self.inputs = inputs
        self.name = scope.instance(node.name)
        self.instance_id = f"{scope.instance_id}.{node.name}" if scope.instance_id else node.name
        self.names = scope.names
        self.flow = Flow()
        self.revisions: tuple[Revision, ...] = ()
        self.behind: StageResult | None = None  # an earlier item that holds this one up
        self.inside: Mapping[str, Any] = {}  # a group's last round, for `until` and `handoff`
        self.evidence = ""  # added to the prompt, and no part of the key
        self.jobs: dict[str, JobRecord] = {}
        self.forecast: PlanEntry | None = None  # set once it is known to run
        self.clock = TimeBudget(None)
        self.assumed: set[str] = set()  # in a plan: slots whose last result has stood in for a new one

    def another(self, **changes: Any) -> StageRun:
        """For one item of it, or a revision."""
        other = StageRun(self.run, self.scope, self.node, self.inputs)
        carried = {name: getattr(self, name) for name in ("name", "instance_id", "names", "flow", "revisions")}
        vars(other).update(carried | changes)
        return other

    @cached_property
    def lease(self) -> Lease:
        return Lease(self.run, self.name)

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
            "diff": lambda: diff_text(run, run.base.tree, run.workspace.current(self.inputs.snapshot).tree),
            "__file__": lambda: lambda text: str(run.project.blobs.path(text)),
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

    def use(self, job: JobRecord) -> None:
        self.jobs[job.id] = self.run.used[job.id] = job
        if self.run.in_place:
            self.run.cache.trusted.add(job.id)

    def start(self, why: str) -> None:
        if not self.forecast:
            self.forecast = PlanEntry("run", why)
            self.run.journal.record(StageChanged(self.name, Status.RUNNING, why=why))

    def require_go_ahead(self, why: str, *, paid: bool = False) -> None:
        """Raises unless the stage may run now. Nothing runs, and nobody is asked, on a yes from an earlier run."""
        if self.mode is Mode.PASSIVE or not self.run.trial.admits(self.name, paid=paid):
            raise Deferred(why)
        if self.inputs.cached_approvals and not self.always and not self.run.dry:
            raise Deferred(why, self.inputs.cached_approvals)

    async def executor(self, prefer: JobRecord | None = None, cli: str | None = None) -> Executor:
        alone = self.may_write and (self.node.kind != "shell" or self.settings.writes is not None)
        return await self.lease.take(self.inputs.snapshot, self.demands, alone=alone, cli=cli, prefer=prefer)

    def result(self, status: Status, job: JobRecord | None = None, **fields: Any) -> StageResult:
        jobs = self.jobs.values()
        given: dict[str, Any] = {
            "change": job.change if job else Change.none(self.inputs.snapshot),
            "snapshot": self.inputs.snapshot,
            "reused": bool(jobs) and self.forecast is None and self.run.cache.adopted.isdisjoint(self.jobs),
            "job_ids": tuple(one.logs or one.id for one in jobs),
            "parents": tuple(need.id for need in self.inputs.needs),
            "usage": Usage.total(one.outcome.usage for one in jobs),
            "seconds": round(sum(one.outcome.seconds for one in jobs), 3),
            "cached_approvals": self.inputs.cached_approvals,
            "assumed": self.inputs.assumed,
        }
        if job:
            given |= {name: getattr(job.outcome, name) for name in ("text", "stderr", "exit_code")}
            given |= {name: getattr(job.call, name) for name in ("cli", "version", "model")}
            given |= {"key": job.key, "by": job.decision.by}
        return StageResult(self.name, status, instance_id=self.instance_id, **(given | fields))

    def failure(self, error: StageError, job: JobRecord | None = None, **fields: Any) -> StageResult:
        fields |= {"reason": error.reason, "error": error.message, "hint": error.hint}
        return self.result(Status.FAILED, job, at_join=isinstance(error, JoinError), **fields)

    def files_after(self, change: Change) -> Snapshot:
        if self.run.in_place:
            return change.after._replace(artifacts={})
        if self.settings.merge:
            return change.after
        return change.before._replace(artifacts=change.after.artifacts)
