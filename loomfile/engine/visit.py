"""One instance of a stage, from its inputs to its result: recall the work if it stands, else perform it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.engine import handoffs, support
from loomfile.engine.names import Lazy, Stages, diff_text
from loomfile.engine.run import Forecast, Inputs, Run, Scope
from loomfile.engine.turns import Clock
from loomfile.model.errors import StageError
from loomfile.model.files import Change, Files
from loomfile.model.result import Result
from loomfile.model.status import Reason, Status
from loomfile.model.usage import Usage
from loomfile.model.work import Work, WorkKind
from loomfile.process.jobs import Job
from loomfile.reuse import keys
from loomfile.reuse.recall import Wanted
from loomfile.reuse.selection import Mode, path_of
from loomfile.spec.pipeline import Node
from loomfile.spec.settings import Flow, Settings, settings
from loomfile.workspace.base import Place


class Command(NamedTuple):
    argv: Sequence[str]
    files: Mapping[str, bytes] = {}  # for the job's folder
    stdin: str | None = None  # one of them
    env: Mapping[str, str] = {}
    real: bool = True  # a rehearsed reply needs no services


class Spot(NamedTuple):
    """Where a command is about to run."""

    root: Path
    cwd: Path
    folder: Path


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
        self.works: dict[str, Work] = {}
        self.forecast: Forecast | None = None  # set once it is known to run
        self.clock = Clock(None)
        self._place: Place | None = None
        self._has_turn = False
        self._assumed: set[str] = set()

    def another(self, **changes: Any) -> Visit:
        """For one item of it, or a revision."""
        other = Visit(self.run, self.scope, self.node, self.inputs)
        carried = {name: getattr(self, name) for name in ("name", "slot", "names", "flow", "revisions")}
        vars(other).update(carried | changes)
        return other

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
    def may_write(self) -> bool:
        return self.settings.writes != () and self.settings.permissions != "read-only"

    def say(self, message: str) -> None:
        self.run.journal.notice(message, self.name)

    def wanted(self, kind: WorkKind, parts: Mapping[str, object], scripts: Iterable[str] = ()) -> Wanted:
        """What a work must match: `parts`, and all that any process of this stage depends on."""
        run, own = self.run, self.settings
        services = {name: [script and script[:2] for script in service] for name, service in own.services.items()}
        words = keys.words_in([*scripts, *(s.code for service in own.services.values() for s in service if s)])
        files = run.workspace.current(self.inputs.files, with_head="git" in words)
        reads = None if kind == "verify" else own.reads
        cache = self.scope.cache if own.cache is None else own.cache
        uncached = ""
        if self.always and not cache:
            uncached = "it always runs"
        elif cache is False:
            uncached = "cache is off"
        elif kind == "shell" and not cache and not self.inputs.waited and reads is None:
            uncached = "it has neither needs nor reads, so it runs in every new run"
        every = {
            **parts,
            "env": self.env,
            "cwd": self.cwd,
            "services": services,
            "artifacts": own.artifacts,
            "inherited": keys.named_variables(words - self.env.keys(), run.env),
            "head": "git" in words and [files.head, files.staged],
            "after": self.always and not cache and [result.works for result in self.inputs.waited],
            "reads": run.in_place and reads is not None and [reads],
            **{keys.NEED + path_of(need.stage): need.id for need in self.inputs.needs},
        }
        if kind != "agent":  # an agent's reply outlasts these; its checks do not
            every["setup"] = [script[:2] for script in run.provisions.setup]
        if kind != "agent" or reads:
            every["ignored files"] = run.workspace.ignored_digest(reads)
        key = keys.make_key(every, run.stand_ins | keys.secrets_in(self.env))
        return Wanted(kind, self.name, self.slot, key, files, reads, self.mode, self.tolerated, uncached)

    async def recall(self, wanted: Wanted) -> tuple[Work | None, str]:
        """A work, with the reason if it is stale; or the reason that there is none."""
        run = self.run
        if wanted.slot in run.jobs.adopted:
            await self._take_over(wanted)
        elif run.dry and wanted.slot in run.open_slots:
            return None, "the process that an earlier `loom up` left is taken over"
        work, why = run.memory.recall(wanted)
        if work and why == "kept":
            work, why = self._keep(work, wanted), ""
        elif work and why:
            run.stale = True
            run.memory.unsettled.add(work.id)
            run.say_once(f"its recorded result is used, though it is stale: {why}", self.name)
        if work:
            for earlier in (*run.store.conversation(work)[:-1], work):
                self.use(earlier)
        return work, why

    async def _take_over(self, wanted: Wanted) -> None:
        run = self.run
        intent, _ = run.jobs.adopted[wanted.slot]
        why = "" if wanted.mode is Mode.PASSIVE else run.memory.objection(intent, wanted, lenient=run.memory.keep)
        if why:
            self.say(f"stopping the process that an earlier `loom up` left: {why}")
        else:
            self.start("taken over from an earlier `loom up`")
        await run.jobs.settle(wanted.slot, stop=bool(why))

    def _keep(self, work: Work, wanted: Wanted) -> Work:
        """Record it again on today's files, so that it stays current without `--keep`."""
        run = self.run
        run.say_once("its reply is kept although files that it reads changed (--keep)", self.name)
        if run.dry or run.in_place:
            return work
        kept = work._replace(id=run.jobs.new_id(), key=run.memory.whole_key(wanted), logs=work.logs or work.id)
        run.workspace.pins.add([kept.change.before, kept.change.after])
        run.store.add(kept)
        if closed := run.store.marked("closed", work):
            run.store.mark("closed", [kept], closed)
        return kept

    def use(self, work: Work) -> None:
        self.works[work.id] = self.run.used[work.id] = work
        if self.run.in_place:
            self.run.memory.trusted.add(work.id)

    def start(self, why: str) -> None:
        if not self.forecast:
            self.forecast = Forecast("run", why)
            self.run.journal.record("stage", stage=self.name, status=Status.RUNNING, why=why)

    def require_go_ahead(self, why: str) -> None:
        """Nothing runs, and nobody is asked, on the strength of a yes from an earlier run."""
        if self.mode is Mode.PASSIVE:
            raise Unsettled(why)
        if self.inputs.borrowed and not self.always and not self.run.dry:
            raise Unsettled(why, self.inputs.borrowed)

    async def perform(
        self,
        wanted: Wanted,
        why: str,
        command: Callable[[Spot], Command],
        so_far: Change | None = None,
        **facts: Any,
    ) -> Work:
        """Run a process on the stage's files, or on `so_far`'s result. `facts` are fields of the work."""
        run = self.run
        self.require_go_ahead(why)
        if run.dry:
            return self._assume(wanted, why)
        place = await self.place()
        self.start(why)
        before = await support.arrange(run, self.name, place, so_far.after if so_far else wanted.files)
        if wanted.reads and run.workspace.reads_nothing(before, wanted.reads):
            run.say_once("`reads` matches no file, so no change to a file makes it run again", self.node.path)
        cwd = place.root / run.workspace.repo.prefix / (self.cwd or "")
        if self.cwd and not cwd.is_dir():
            raise StageError(Reason.WORKSPACE, f"its `cwd`, {self.cwd}, is not a folder", support.lacking(run))
        if not run.in_place and not cwd.resolve().is_relative_to(place.root):
            raise StageError(Reason.WORKSPACE, f"its `cwd`, {self.cwd}, is outside its worktree")
        cwd.mkdir(parents=True, exist_ok=True)  # git keeps no empty folder
        intent = Work(
            run.jobs.new_id(),
            wanted.kind,
            self.name,
            self.node.path,
            wanted.slot,
            run.memory.whole_key(wanted),
            so_far._replace(after=before) if so_far else Change.none(before),
            place=str(place.root),
            artifacts=self.settings.artifacts,
            may_edit=self.may_write,
            **facts,
        )
        folder = run.line.job(intent.id)
        work = await self._execute(intent, command(Spot(place.root, cwd, folder)), place, cwd)
        run.memory.made.add(work.id)
        self.use(work)
        return work

    async def _execute(self, intent: Work, command: Command, place: Place, cwd: Path) -> Work:
        run, folder = self.run, self.run.line.job(intent.id)
        for name, content in command.files.items():
            (folder / name).write_bytes(content)
        env = support.environment(run, self.name, place, {**self.env, **command.env})
        env["LOOM_INPUTS"] = str(handoffs.inputs_folder(run, self.inputs.needs))
        clocks = (self.clock, *self.scope.clocks)
        job = Job(folder, command.argv, cwd, env, folder / command.stdin if command.stdin else None, hold=place.hold)
        services = self.settings.services if command.real else {}
        async with support.serving(run, self.name, services, job, place) as job:
            shortest = min(clocks, key=lambda clock: clock.left)
            timeout = max(shortest.left, 0.001) if shortest.limit < math.inf else None
            with ExitStack() as stack:
                for clock in clocks:
                    stack.enter_context(clock.ticking())
                job = job._replace(timeout=timeout, merge_stderr=intent.kind == "verify")
                work = await run.jobs.execute(intent, job, place)
        return work

    def _assume(self, wanted: Wanted, why: str) -> Work:
        """A plan goes on as if the stage gave the same result as last time."""
        self.forecast = self.forecast or Forecast("run", why)
        work = None if wanted.slot in self._assumed else self.run.memory.last_success(wanted)
        if work is None:
            raise Unsettled(why)
        self._assumed.add(wanted.slot)
        return work

    async def place(self, prefer: str = "") -> Place:
        """The stage keeps its turn and its worktree through all its rounds."""
        run = self.run
        if not self._has_turn:
            alone = self.may_write and (self.node.kind != "shell" or self.settings.writes is not None)
            await run.jobs.turns.take(alone=run.in_place and alone)
            self._has_turn = True
        if self._place is None:
            self._place = await run.jobs.offload(partial(run.workspace.take, self.inputs.files, prefer))
        return self._place

    def leave(self) -> None:
        if self._place:
            self._place.release()
        if self._has_turn:
            self.run.jobs.turns.give_back()
        self._place, self._has_turn = None, False

    def result(self, status: Status, work: Work | None = None, **fields: Any) -> Result:
        works = self.works.values()
        usage = Usage()
        for one in works:
            usage = usage.plus(one.usage)
        result = Result(
            self.name,
            status,
            work.change if work else Change.none(self.inputs.files),
            self.inputs.files,
            self.slot,
            reused=bool(works) and self.forecast is None and self.run.memory.adopted.isdisjoint(self.works),
            works=tuple(one.logs or one.id for one in works),
            parents=tuple(need.id for need in self.inputs.needs),
            usage=usage,
            seconds=round(sum(one.seconds for one in works), 3),
            borrowed=self.inputs.borrowed,
            unsure=self.inputs.unsure,
        )
        if work:
            names = ("text", "stderr", "exit_code", "key", "cli", "version", "model", "by")
            fields = {name: getattr(work, name) for name in names} | fields
        return replace(result, **fields) if fields else result

    def failure(self, error: StageError, work: Work | None = None, **fields: Any) -> Result:
        return self.result(Status.FAILED, work, reason=error.reason, error=error.message, hint=error.hint, **fields)

    def files_after(self, change: Change) -> Files:
        if self.run.in_place:
            return change.after._replace(artifacts={})
        if self.settings.merge:
            return change.after
        return change.before._replace(artifacts=change.after.artifacts)
