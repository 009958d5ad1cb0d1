"""The three objects that every part of the engine is given: the `Invocation`, a `StageRun`, and the `Strategy`.

They refer to each other, so they share a module.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import trio

from loomfile.cache.job_cache import JobCache, JobSpec, Origin
from loomfile.engine.approvals import Approvals, PlanEntry
from loomfile.engine.backends import Backend
from loomfile.engine.config import RunConfig
from loomfile.engine.jobs import JobRunner, Lease
from loomfile.engine.limits import TimeBudget
from loomfile.engine.lineage import Lineage, Writer
from loomfile.engine.requests import Requests
from loomfile.engine.scope import Inputs, Lazy, ResultReader, Scope, Stages
from loomfile.engine.trial import Trial
from loomfile.executors.base import Command, Executor, Site
from loomfile.model.errors import JoinError, StageError
from loomfile.model.job import AgentCall, JobRecord, Revision
from loomfile.model.result import Control, Provenance, StageResult
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Mode, Status
from loomfile.model.usage import Usage
from loomfile.spec.pipeline import Node
from loomfile.spec.runs_on import RunsOn
from loomfile.spec.settings import Flow, Settings, given_variables, settings
from loomfile.state.answers import Answer
from loomfile.state.blobs import Blobs
from loomfile.state.events import (
    StageChanged,
    result_event,
)
from loomfile.workspace.base import Workspace
from loomfile.workspace.steps import Step


class Walk:
    """What a walk of the graph has found so far. An invocation begins another when it changes its base."""

    def __init__(self, config: RunConfig, base: Snapshot, expected: Sequence[Step] = ()) -> None:
        self.base = base
        self.top = Scope(config.pipeline.graph, Inputs(base), {"vars": config.variables}, config.file_env)
        self.trial = Trial(config.selection, expected)
        self.lineage: Lineage[StageRun] = Lineage()
        self.has_stale_result = False
        self.first_failure = ""  # under --fail-fast
        self.stoppable: set[trio.CancelScope] = set()  # what --fail-fast cancels
        self.list_sizes = Counter[str]()  # of each fan-out
        self.item_totals = Counter[str]()  # of each `for_each` in the file, which fans out once per item around it


class Memos:
    """What an invocation works out once and needs again."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()  # those that are masked already
        self.private_parts: dict[str, set[str]] = defaultdict(set)  # of each stage's key: those that hold a secret
        self.untimed_ids: dict[str, str] = {}  # by envelope id
        self.versions: dict[tuple[str, ...], str | None] = {}  # by CLI and node
        self.limit_resets: dict[Hashable, float] = {}  # the usage limits that calls have met
        self.input_folders: dict[str, Path] = {}
        self.snapshots: list[Snapshot] = []  # those that events name, to be pinned at the end


class Invocation:
    """One `loom up`, `loom run` or `loom plan`. A run has several if it is continued."""

    def __init__(
        self, config: RunConfig, runner: JobRunner, approvals: Approvals, strategy: Strategy, walk: Walk
    ) -> None:
        self.config = config
        self.runner = runner
        self.approvals = approvals
        self.strategy = strategy
        self.walk = walk
        self.journal, self.cache, self.workspace = runner.journal, runner.cache, runner.workspace
        self.results = ResultReader(config.project.blobs, self.workspace)
        self.memos = Memos()
        self.requests = Requests(config.project, self.journal.state.id, writable=self.cache.store.writable)
        self.locks: dict[str, trio.Lock] = defaultdict(trio.Lock)  # for jobs that several joins need

    def mask(self, secrets: Iterable[str]) -> None:
        if new := set(secrets) - self.memos.secrets:
            self.memos.secrets.update(new)
            self.strategy.mask(self.config, new)

    def report(self, result: StageResult) -> None:
        """Journals a stage's result."""
        if result.status is Status.WAITING and result.stage in self.journal.state.open_asks:
            return  # its `ask` event says more
        self.journal.record(result_event(result))
        if result.change.digest:
            self.memos.snapshots += [result.change.before, result.change.after]

    def add_writer(self, writer: Writer[StageRun]) -> None:
        """Notes that a stage's changes go on to later stages."""
        result = writer.result
        self.walk.lineage.set(result.snapshot, [writer])
        if self.walk.trial.is_open:
            differences = self.workspace.repo.differences(result.change.before.tree, result.change.after.tree)
            self.walk.trial.confirm(Step.of(result.stage, differences))


class Rejection(NamedTuple):
    message: str
    of: StageResult


class Deferred(Exception):
    """Raised when a stage needs to run but may not yet: in a plan, or behind an approval that must ask again."""

    def __init__(self, why: str, reapprove: frozenset[str] = frozenset()) -> None:
        self.why = why
        self.reapprove = reapprove


class Helper(NamedTuple):
    """What sets apart a stage that loom adds at a join: a check of the merged files, or the agent that mends them."""

    settings: Settings
    notice: str = ""  # said when it starts, in place of a status, by one that goes under the joining stage's name
    evidence: str = ""  # added to the prompt, and no part of the key


class Progress:
    """What a stage has done so far. It is the only part of a `StageRun` that changes."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.jobs: dict[str, JobRecord] = {}
        self.will_run: PlanEntry | None = None  # set once it is known not to be reused
        self.budget = TimeBudget(None)
        self.assumed: set[str] = set()  # in a plan: helpers whose result is only assumed


@dataclass(frozen=True, eq=False)
class StageRun:
    """One instance of a stage, with its inputs."""

    invocation: Invocation
    scope: Scope
    node: Node
    inputs: Inputs
    name: str
    instance_id: str
    mode: Mode
    names: Mapping[str, Any]  # for templates: the scope's, and perhaps an item
    progress: Progress
    flow: Flow = Flow()  # noqa: RUF009
    rejections: tuple[Rejection, ...] = ()
    helper: Helper | None = None

    @classmethod
    def of(cls, invocation: Invocation, scope: Scope, node: Node, inputs: Inputs) -> StageRun:
        name = scope.instance(node.name)
        instance_id = f"{scope.instance_id}.{node.name}" if scope.instance_id else node.name
        mode, progress = invocation.config.selection.mode(name), Progress(Lease(invocation.runner, name))
        return cls(invocation, scope, node, inputs, name, instance_id, mode, scope.names, progress)

    def another(self, name: str, instance_id: str, **changes: Any) -> StageRun:
        """Returns one item of it, or a revision, which has done nothing yet."""
        mode, progress = self.config.selection.mode(name), Progress(Lease(self.invocation.runner, name))
        return replace(self, name=name, instance_id=instance_id, mode=mode, progress=progress, **changes)

    def on(self, snapshot: Snapshot) -> StageRun:
        """Returns it with other files as its input."""
        if snapshot == self.inputs.snapshot and not self.progress.assumed:
            return self
        return replace(self, inputs=self.inputs._replace(snapshot=snapshot, assumed=self.assumed))

    @property
    def config(self) -> RunConfig:
        return self.invocation.config

    @property
    def cache(self) -> JobCache:
        return self.invocation.cache

    @property
    def workspace(self) -> Workspace:
        return self.invocation.workspace

    @property
    def blobs(self) -> Blobs:
        return self.invocation.config.project.blobs

    @property
    def context(self) -> Mapping[str, Any]:
        """What its templates see."""
        reader, base = self.invocation.results, self.invocation.walk.base
        lazy: dict[str, Callable[[], Any]] = {
            "env": lambda: {**self.config.env, **given_variables(self.scope.env)},
            "stages": lambda: Stages(reader, self.scope, self.node.name),
            "diff": lambda: reader.diff(base.tree, self.workspace.current(self.inputs.snapshot).tree),
            "__file__": lambda: self.config.names["__file__"],
        }
        return Lazy(lazy, self.names)

    @cached_property
    def settings(self) -> Settings:
        return self.helper.settings if self.helper else settings(self.node, self.context)

    @cached_property
    def own_env(self) -> dict[str, str | None]:
        """The variables that the pipeline sets for it. None withholds one."""
        return {**self.scope.env, **self.settings.env}

    @cached_property
    def env(self) -> dict[str, str]:
        return given_variables(self.own_env)

    @cached_property
    def withheld(self) -> frozenset[str]:
        return frozenset(self.own_env.keys() - self.env.keys())

    @cached_property
    def backend(self) -> Backend:
        return self.invocation.strategy.backend(self)

    @property
    def cwd(self) -> str | None:
        return self.settings.cwd or self.scope.cwd

    @property
    def runs_on(self) -> RunsOn:
        return self.settings.runs_on or self.scope.runs_on

    @property
    def writes(self) -> tuple[str, ...]:
        """Its own globs, or else those of the nearest group around it that has any."""
        return self.settings.writes or self.scope.writes

    @property
    def may_write(self) -> bool:
        return self.settings.writes != () and self.settings.permissions != "read-only"

    @property
    def tolerated(self) -> bool:
        return self.flow.allow_failure or self.scope.tolerated

    @property
    def always(self) -> bool:
        return self.flow.always or self.scope.always

    @property
    def assumed(self) -> frozenset[str]:
        return self.inputs.assumed | self.progress.assumed

    def say(self, message: str) -> None:
        self.invocation.journal.notice(message, self.name)

    def say_once(self, message: str) -> None:
        self.invocation.journal.notice_once(message, self.name)

    def use(self, job: JobRecord) -> None:
        """Notes that its result rests on the job."""
        self.progress.jobs[job.id] = job
        self.cache.use(job)

    def forget_jobs(self) -> None:
        """Notes that its result rests on none of the jobs so far."""
        self.progress.jobs.clear()

    def reset_budget(self) -> None:
        """Gives it its whole `timeout`."""
        self.progress.budget = TimeBudget(self.settings.timeout)

    def start(self, why: str) -> None:
        """Journals that it runs, the first time that it does."""
        if self.progress.will_run:
            return
        self.progress.will_run = PlanEntry("run", why)
        if self.helper and self.helper.notice:
            self.say(self.helper.notice)
        else:
            self.invocation.journal.record(StageChanged(self.name, Status.RUNNING, why))

    def require_go_ahead(self, why: str, *, paid: bool = False) -> None:
        """Raises Deferred unless the stage may run now."""
        if self.mode is Mode.PASSIVE or not self.invocation.walk.trial.admits(self.name, paid=paid):
            raise Deferred(why)
        self.invocation.strategy.require_fresh_approvals(self, why)

    async def executor(self, prefer: JobRecord | None = None, cli: str | None = None) -> Executor:
        may_write = self.may_write and (self.node.kind != "shell" or self.settings.writes is not None)
        lease, snapshot = self.progress.lease, self.inputs.snapshot
        return await lease.acquire(self.backend, snapshot, may_write=may_write, cli=cli, prefer=prefer)

    def handed_on(self, change: Change) -> Snapshot:
        return self.workspace.handed_on(change, merge=self.settings.merge).without_stash()

    def result(self, status: Status, job: JobRecord | None = None, **fields: Any) -> StageResult:
        """Returns its result, with the text and changes of `job`. Later stages get its inputs, unless `fields` says."""
        jobs = self.progress.jobs
        was_adopted = any(self.cache.is_from(job_id, Origin.ADOPTED) for job_id in jobs)
        provenance = Provenance(
            reused=bool(jobs) and self.progress.will_run is None and not was_adopted,
            job_ids=tuple(one.logs or one.id for one in jobs.values()),
            parents=tuple(need.id for need in self.inputs.needs),
            revisions=tuple(dict.fromkeys(one.revision for one in jobs.values() if one.revision)),
            usage=Usage.total(one.outcome.usage for one in jobs.values()),
            seconds=round(sum(one.outcome.seconds for one in jobs.values()), 3),
        )
        given: dict[str, Any] = {"change": Change.none(self.inputs.snapshot), "snapshot": self.inputs.snapshot}
        if job:
            call, outcome = job.call, job.outcome
            given.update(change=job.change, text=outcome.text, stderr=outcome.stderr, exit_code=outcome.exit_code)
            provenance = provenance._replace(
                key=job.key,
                cli=call.cli,
                version=call.version,
                model=call.model,
                by=job.decision.by,
                conversation=outcome.conversation,
            )
        control = Control(cached_approvals=self.inputs.cached_approvals, assumed=self.assumed)
        given.update(fields, provenance=provenance, control=control)
        return StageResult(self.name, self.instance_id, status, **given)

    def failure(self, error: StageError, job: JobRecord | None = None) -> StageResult:
        return self.result(Status.FAILED, job).failed(error).with_control(at_join=isinstance(error, JoinError))


class JobPaths(NamedTuple):
    """Where a command is about to run."""

    executor: Executor
    cwd: Path
    folder: Path  # the job's own, for its files and logs
    site: Site


class Launch(NamedTuple):
    """How to run a job for which the cache has nothing."""

    why: str
    command: Callable[[JobPaths], Command]
    attempt: int = 0
    so_far: Change | None = None  # the changes of the replies that it follows
    call: AgentCall = AgentCall()
    prompt: Callable[[], str] | None = None
    revision: Revision | None = None
    # For an agent: finds an installed CLI, and returns the launch that uses it. A real run does that first.
    with_cli: Callable[[], Awaitable[Launch]] | None = None


class Strategy(ABC):
    """How an invocation carries out what the walk of the graph asks for: really, as a plan, or as a rehearsal."""

    @abstractmethod
    def backend(self, stage: StageRun) -> Backend:
        """Returns where the stage's jobs run."""

    @abstractmethod
    def mask(self, config: RunConfig, secrets: Iterable[str]) -> None:
        """Hides these values in all that is shown from now on."""

    @abstractmethod
    async def take_over(self, stage: StageRun, spec: JobSpec) -> str:
        """Deals with a process that an earlier invocation left for the job. Returns why it has no record, if so."""

    @abstractmethod
    def keep(self, stage: StageRun, job: JobRecord, spec: JobSpec) -> JobRecord:
        """Returns the job to use for a reply that --keep has kept."""

    @abstractmethod
    def require_fresh_approvals(self, stage: StageRun, why: str) -> None:
        """Raises Deferred if the stage would run on a yes from an earlier run."""

    @abstractmethod
    async def run_job(self, stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
        """Returns the record of a job for which the cache has nothing."""

    @abstractmethod
    async def wait_to_retry(self, stage: StageRun, notice: str, seconds: float) -> None:
        """Says that the stage is tried again, and waits."""

    @abstractmethod
    async def decide(
        self, stage: StageRun, why: str, earlier: JobRecord | None, ask: Callable[[], Awaitable[JobRecord | None]]
    ) -> JobRecord | None:
        """Returns an approval's answer, or None while it waits. `earlier` is an answer that no longer counts."""

    def scripted(self, stage: str) -> list[Any]:
        """Returns what stands in for the stage's jobs, as data for their keys. It is empty for a real stage."""
        return []

    def answer_in_advance(self, stage: StageRun) -> Answer | None:
        """Returns an approval's answer if the strategy has one."""
        return None

    def helper_ended(self, joining: StageRun, helper: StageRun) -> None:  # noqa: B027
        """Notes that a check or an agent which a join needed is over."""

    def conclude(self, stage: StageRun, result: StageResult) -> StageResult:
        """Returns the result to report."""
        return result

    def forget_walk(self) -> None:  # noqa: B027
        """Notes that the graph is to be walked again."""
