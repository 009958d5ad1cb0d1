"""What all the stages of one `loom up` share, and what each inherits from the graph around it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import trio

from loomfile.cache.job_cache import JobCache
from loomfile.engine.jobs import Jobs
from loomfile.engine.limits import TimeBudget
from loomfile.engine.lineage import Lineage, Writer
from loomfile.engine.selection import Selection
from loomfile.engine.trial import Trial
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.secrets import SECRET_LENGTH, secrets_in
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Status
from loomfile.spec.pipeline import Graph, Pipeline
from loomfile.spec.runs_on import RunsOn
from loomfile.spec.settings import Limits, WorkspaceSettings
from loomfile.state.answers import Answer
from loomfile.state.events import Asked, BaseChanged, result_event
from loomfile.state.masks import hide_secrets, learn_secrets
from loomfile.workspace.steps import Step

if TYPE_CHECKING:
    from loomfile.engine.rehearsal import Rehearsal

Action = Literal["reuse", "maybe", "run"]
Asker = Callable[[Asked], Awaitable[Answer | None]]


class PlanEntry(NamedTuple):
    action: Action
    why: str


@dataclass
class Approvals:
    """How gates and stages get their answers."""

    asker: Asker | None = None  # at a terminal
    wait: bool = False
    in_advance: list[tuple[str, str | None]] = field(default_factory=list)  # (stage, choice)
    channels: Sequence[str] = ()  # those that can take an answer
    carried: Mapping[str, Asked] = field(default_factory=dict)  # asks that were open when this engine began
    must_ask: dict[str, PlanEntry] = field(default_factory=dict)  # gates whose earlier yes will not do, by slot
    would_ask: bool = False  # in a plan: a gate has no answer
    rung: trio.Event = field(default_factory=trio.Event)
    listening: dict[Path, tuple[str, str, trio.CancelScope]] = field(default_factory=dict)
    someone_runs: trio.Event = field(default_factory=trio.Event)
    terminal: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)

    def ring(self) -> None:
        self.rung.set()
        self.rung = trio.Event()

    @contextmanager
    def heard_from(self, job: Path, stage: str, instance_id: str) -> Iterator[None]:
        """While it runs, this job may ask questions."""
        self.listening[job] = (stage, instance_id, scope := trio.CancelScope())
        self.someone_runs.set()
        try:
            yield
        finally:
            del self.listening[job]
            scope.cancel()


class Run:
    def __init__(
        self,
        pipeline: Pipeline,
        jobs: Jobs,
        cache: JobCache,
        *,
        base: Snapshot,
        origin: Snapshot,
        expected: Sequence[Step],
        variables: Mapping[str, Any],
        env: Mapping[str, str],
        env_files: Mapping[str, str],
        file_env: Mapping[str, str],
        provisions: WorkspaceSettings,
        limits: Limits,
        selection: Selection,
        approvals: Approvals,
        rehearsal: Rehearsal | None = None,
        fail_fast: bool = False,
        dry: bool = False,
    ) -> None:
        self.pipeline = pipeline
        self.jobs = jobs
        self.cache = cache
        self.base = base
        self.origin = origin  # the checkout
        self.trial = Trial(selection, expected)
        self.lineage = Lineage()
        self.env = env  # inherited, with env_file's
        self.env_files = env_files
        self.file_env = file_env
        self.provisions = provisions
        self.limits = limits
        self.selection = selection
        self.approvals = approvals
        self.rehearsal = rehearsal
        self.fail_fast = fail_fast
        self.dry = dry  # a plan: nothing runs and nothing is recorded
        self.project, self.journal, self.store, self.workspace = (
            jobs.project,
            jobs.journal,
            jobs.store,
            jobs.workspace,
        )
        self.id = self.journal.state.id
        self.in_place = self.workspace.mode == "in-place"
        self.top = Scope(pipeline.graph, Inputs(base), {"vars": variables}, file_env)
        self.secret_names = pipeline.secret_names
        self._secrets: set[str] = set()
        self.mask_secrets({**env, **file_env})
        # Text that is no part of any key. Not a short secret, such as a PIN, which also turns up by chance.
        secrets = secrets_in(dict(sorted(env.items())), self.secret_names).items()
        self.stand_ins = {str(self.project.folder): "LOOM_STATE"} | {
            v: n for v, n in secrets if len(v) >= SECRET_LENGTH
        }
        self.environment = cache.environment
        self.private_parts: dict[str, set[str]] = defaultdict(set)  # of each stage's key: those that hold a secret
        self.untimed_ids: dict[str, str] = {}  # by envelope id
        self.open_instances = {self.journal.state.jobs[job_id].instance_id for job_id in self.journal.state.open_jobs}

        self.forecasts: dict[str, PlanEntry] = {}
        self.used: dict[str, JobRecord] = {}  # everything that this engine's results rest on
        self.snapshots: list[Snapshot] = []
        self.stale = False  # some result was taken although it is not current
        self.first_failure = ""  # under --fail-fast
        self.stoppable: set[trio.CancelScope] = set()
        self.locks: dict[str, trio.Lock] = defaultdict(trio.Lock)
        self.queues: dict[str, trio.Semaphore] = {}
        self.versions: dict[tuple[str, ...], str | None] = {}  # by CLI and node
        self.input_folders: dict[str, Path] = {}
        self.list_sizes = Counter[str]()  # of each fan-out
        self.item_totals = Counter[str]()  # of each `for_each` in the file, which fans out once per item around it
        self._said: set[tuple[str, str | None]] = set()

    @cached_property
    def before_agents(self) -> set[str]:
        """The stages whose results may reach an agent: those before one, and those in a group with one."""
        agents = [path for path, node in self.pipeline.nodes.items() if node.kind == "agent"]
        tops = {path.partition(".")[0] for path in agents}
        return self.selection.before(agents) | {path for path in self.pipeline.nodes if path.partition(".")[0] in tops}

    def mask_secrets(self, env: Mapping[str, str]) -> None:
        self.mask_values(secrets_in(env, self.secret_names))

    def mask_values(self, values: Iterable[str]) -> None:
        if new := set(values) - self._secrets:
            self._secrets.update(new)
            if self.dry:
                hide_secrets(new)
            else:
                learn_secrets(self.project, new)

    def say_once(self, message: str, stage: str | None = None) -> None:
        if (message, stage) not in self._said:
            self._said.add((message, stage))
            self.journal.notice(message, stage)

    def report(self, result: StageResult) -> None:
        if result.status is Status.WAITING and result.stage in self.journal.state.open_asks:
            return  # its `ask` event says more
        self.journal.record(result_event(result))
        if result.change.digest:
            self.snapshots += [result.change.before, result.change.after]

    def add_writer(self, writer: Writer) -> None:
        result = writer.result
        self.lineage.set(result.snapshot, [writer])
        if self.trial.is_open:
            differences = self.workspace.repo.differences(result.change.before.tree, result.change.after.tree)
            self.trial.confirm(Step.of(result.stage, differences))

    def move_to_checkout(self, why: str) -> None:
        """Makes the next walk of the graph begin from the checkout, and not from the base of an applied run."""
        base = self.origin
        self.base, self.top = base, self.top._replace(inputs=Inputs(base))
        self.trial, self.lineage = Trial(self.selection), Lineage()
        self.stale, self.first_failure = False, ""
        self.used.clear()
        self.forecasts.clear()
        self.approvals.must_ask.clear()
        self.workspace.start_from(base)
        self.journal.notice(why)
        self.journal.record(BaseChanged(base, self.workspace.content_digest(base.tree), why))

    def forecast(self, stage: str, forecast: PlanEntry) -> None:
        """A stage is met once in each round; the costliest meeting counts."""
        order = ("reuse", "maybe", "run")
        known = self.forecasts.get(stage)
        if known is None or order.index(forecast.action) > order.index(known.action):
            self.forecasts[stage] = forecast

    def failed(self, stage: str) -> None:
        if self.fail_fast and not self.first_failure:
            self.first_failure = stage
            for scope in self.stoppable:
                scope.cancel()


class Inputs(NamedTuple):
    snapshot: Snapshot
    needs: tuple[StageResult, ...] = ()  # whose handoffs it is given: its groups' needs, then its own
    waited: tuple[StageResult, ...] = ()  # those, and the stages that its templates name
    cached_approvals: frozenset[str] = frozenset()
    assumed: frozenset[str] = frozenset()

    def following(self, result: StageResult) -> Inputs:
        """For the next round, item or revision."""
        return self._replace(
            snapshot=result.snapshot,
            cached_approvals=self.cached_approvals | result.cached_approvals,
            assumed=self.assumed | result.assumed,
        )


class Scope(NamedTuple):
    """One pass through one graph."""

    graph: Graph
    inputs: Inputs
    names: Mapping[str, Any]  # for templates: vars, and perhaps item, round and previous
    env: Mapping[str, str]
    results: Mapping[str, StageResult] = {}
    group: str = ""  # the instance that this is the inside of
    instance_id: str = ""
    outer: tuple[Scope, str] | None = None  # the graph around it, and the group's name there
    cwd: str | None = None
    cache: bool | None = None
    writes: tuple[str, ...] = ()
    runs_on: RunsOn = "local"
    tolerated: bool = False
    always: bool = False
    clocks: tuple[TimeBudget, ...] = ()
    feedback: tuple[str, ...] = ()  # what people said in sending the group back

    def instance(self, name: str) -> str:
        return f"{self.group}.{name}" if self.group else name

    def find(self, name: str) -> StageResult:
        if name in self.graph.nodes or self.outer is None:
            return self.results[name]
        return self.outer[0].find(name)
