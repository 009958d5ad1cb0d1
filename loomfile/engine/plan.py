"""`loom plan`'s strategy: the real walk of the graph, with nothing run and nothing recorded.

A stage that has to run is taken to give the result that it gave last time, so that the walk can go on.
"""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from loomfile.cache.job_cache import JobSpec
from loomfile.cache.states import JobState
from loomfile.engine.approvals import PlanEntry
from loomfile.engine.config import RunConfig
from loomfile.engine.context import Deferred, JobPaths, Launch, StageRun
from loomfile.engine.execution import Live
from loomfile.engine.forecast import Calls, CallsAgent
from loomfile.executors.base import Command, Site
from loomfile.executors.local import LocalExecutor
from loomfile.model.job import JobRecord, Outcome
from loomfile.model.names import containers_of
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change
from loomfile.model.status import Mode
from loomfile.model.text import Text
from loomfile.process.jobs import probe
from loomfile.spec.settings import Settings
from loomfile.state.masks import hide_secrets

CHEAPEST_FIRST = ("reuse", "maybe", "run")


class Plan(Live):
    def __init__(self, open_jobs: Iterable[JobRecord] = ()) -> None:
        """`open_jobs` are the intents of the processes that an earlier invocation left."""
        self.entries: dict[str, PlanEntry] = {}
        self.calls = Calls()
        self._open = {job.instance_id: job for job in open_jobs}
        self._taken_over: dict[str, CallsAgent] = {}  # by instance id
        self._kept: set[str] = set()  # the stages whose results are kept on changed files
        self._may_differ: set[str] = set()  # the stages that may not give their recorded result, even if checks pass
        self._assumed: set[tuple[object, str]] = set()  # jobs whose last result has stood in for a new one

    def mask(self, config: RunConfig, secrets: Iterable[str]) -> None:
        hide_secrets(secrets)

    async def take_over(self, stage: StageRun, spec: JobSpec) -> str:
        intent = self._open.get(spec.instance_id)
        if intent is None or stage.cache.stale_reason(intent, spec, lenient=stage.cache.policy.keep):
            return ""
        end = probe(stage.config.project.job(intent.id))
        has_failed = end is not None and (end.cause, end.code) != ("exit", 0)
        self._taken_over[spec.instance_id] = None if has_failed else False
        return "the process that an earlier `loom up` left is taken over"

    def keep(self, stage: StageRun, job: JobRecord, spec: JobSpec) -> JobRecord:
        self._kept.add(stage.name)
        return job

    def require_fresh_approvals(self, stage: StageRun, why: str) -> None:
        """Lets the stage go on. `conclude` has the approvals ask again."""

    async def run_job(self, stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
        stage.progress.will_run = stage.progress.will_run or PlanEntry("run", launch.why)
        self._note_job(stage, spec)
        asked = (stage.progress, spec.instance_id)
        job = None if asked in self._assumed else stage.cache.last_success(spec)
        if job is None:
            raise Deferred(launch.why)
        self._assumed.add(asked)
        return job

    def _note_job(self, stage: StageRun, spec: JobSpec) -> None:
        """Notes whether the job calls an agent, or may lead to a call. A check that passed is taken to pass again."""
        if spec.kind == "agent":
            self.calls.note(stage.name, stage.instance_id, self._taken_over.get(spec.instance_id, True))
        elif stage.node.kind == "agent" and not stage.helper and _may_fail(stage, spec):
            self.calls.note(stage.name, stage.instance_id, None)
            self._may_differ.add(stage.name)
        if spec.kind != "verify":
            self._may_differ.update((stage.name, *containers_of(stage.name)))

    async def wait_to_retry(self, stage: StageRun, notice: str, seconds: float) -> None:
        """Returns at once."""

    async def decide(
        self, stage: StageRun, why: str, earlier: JobRecord | None, ask: Callable[[], Awaitable[JobRecord | None]]
    ) -> JobRecord | None:
        if earlier and earlier.decision.approved:
            return earlier
        stage.invocation.approvals.would_ask = True
        raise Deferred(why)

    def helper_ended(self, joining: StageRun, helper: StageRun) -> None:
        if not (entry := helper.progress.will_run):
            return
        if helper.name == joining.name:  # a check, which is a job of the joining stage
            joining.progress.will_run = joining.progress.will_run or entry
        else:
            self._note(helper.name, entry)
            joining.progress.assumed.add(helper.name)

    def conclude(self, stage: StageRun, result: StageResult) -> StageResult:
        if stage.config.selection.mode(stage.name) in (Mode.OFF, Mode.PASSIVE):
            return result
        entry, parts, control = stage.progress.will_run or self._judge(stage, result), result.parts, result.control
        self._note(stage.name, entry)
        if entry.action != "reuse":
            self._note_doubt(stage, result, entry)
        if stage.node.graph and parts.stages is None and parts.each is None:
            for path in stage.config.pipeline.nodes:
                if path.startswith(f"{stage.node.path}."):
                    self._note(stage.name + path.removeprefix(stage.node.path), entry)
        if entry.action == "reuse":
            return result
        if stage.node.stage.until is not None:  # what runs in one round may change the next
            for name in [name for name in self.entries if name.startswith(f"{stage.name}.")]:
                self._note(name, PlanEntry("maybe", f"a later round of {stage.name} may differ"))
        approvals = frozenset() if stage.always else stage.inputs.cached_approvals
        verb = "has to" if entry.action == "run" else "may have to"
        stage.invocation.approvals.require_again(approvals, PlanEntry(entry.action, f"{stage.name} {verb} run"))
        assumed = control.assumed if entry.action == "maybe" and control.assumed else frozenset({stage.name})
        return result.with_control(assumed=assumed, reapprove=control.reapprove | approvals)

    def forget_walk(self) -> None:
        self.entries.clear()
        self.calls = Calls()
        self._may_differ.clear()

    def _note_doubt(self, stage: StageRun, result: StageResult, entry: PlanEntry) -> None:
        """Notes whether a stage that is not simply reused may come to call an agent."""
        was_looked_up = bool(stage.progress.will_run or result.provenance.job_ids)
        is_in_doubt = not was_looked_up or not self._may_differ.isdisjoint(stage.assumed)
        if is_in_doubt or not result.ended:
            self._may_differ.update((stage.name, *containers_of(stage.name)))
        if stage.node.kind == "agent" and result.parts.each is None:
            is_new = entry.action == "run" and not was_looked_up
            self.calls.note(stage.name, stage.instance_id, True if is_new else None if is_in_doubt else False)

    def _note(self, stage: str, entry: PlanEntry) -> None:
        """Keeps the costliest entry, since a stage is met once in each round."""
        known = self.entries.get(stage)
        if known is None or CHEAPEST_FIRST.index(entry.action) > CHEAPEST_FIRST.index(known.action):
            self.entries[stage] = entry

    def _judge(self, stage: StageRun, result: StageResult) -> PlanEntry:
        """Returns the entry of a stage that found no job of its own to run."""
        node, recorded = stage.node, stage.cache.store.nodes
        parts = (*(result.parts.each or ()), *(result.parts.stages or {}).values())
        inside = [self.entries[part.stage].action for part in parts if part.stage in self.entries]
        if "run" in inside:
            return PlanEntry("run", f"{inside.count('run')} of the {len(inside)} inside it will run")
        if "maybe" in inside:
            return PlanEntry("maybe", f"{inside.count('maybe')} of the {len(inside)} inside it may run")
        known = node.path in recorded or (node.graph and any(path.startswith(f"{node.path}.") for path in recorded))
        if not result.ended and not known and node.stage.if_ is None:
            return PlanEntry("run", "it has not run before")
        if stage.assumed or not result.ended:
            return PlanEntry("maybe", f"it depends on {', '.join(sorted(stage.assumed)[:3]) or 'its needs'}")
        if result.ok and stage.name in self._kept:
            what = "reply" if node.kind == "agent" else "result"
            return PlanEntry("reuse", f"its {what} is kept on the changed files")
        return PlanEntry("reuse", "it is current" if result.ok else f"{result.status}: {result.error}")


def _may_fail(stage: StageRun, check: JobSpec) -> bool:
    """Whether the check has failed on these files, or is of a reply that has yet to pass or has a turn unfinished."""
    store = stage.cache.store
    last = store.latest(check.instance_id)
    if last and last.outcome.reason and not stage.cache.stale_reason(last, check):
        return True
    replies = [job for job in stage.progress.jobs.values() if job.kind == "agent"]
    if not replies:
        return False
    turn = store.latest(stage.instance_id)
    is_cut_off = turn is not None and bool(turn.outcome.reason) and turn.call.parent is not None
    return is_cut_off or stage.cache.state(replies[-1]) is not JobState.PASSED


class DryRun(Plan):
    """A plan that keeps the command of its one agent call, for `loom dispatch --dry-run`."""

    def __init__(self, printed: Text) -> None:
        """`printed` is taken to be the output of any script before the agent."""
        super().__init__()
        self._printed = printed
        self.call: tuple[Settings, Path, Command] | None = None
        self.error = ""

    async def run_job(self, stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
        if spec.kind == "shell":
            change, outcome = Change.none(spec.files.snapshot), Outcome(text=self._printed)
            return JobRecord(
                "plan/1", "shell", stage.name, stage.node.path, spec.instance_id, {}, change, outcome=outcome
            )
        project, repo = stage.config.project, stage.workspace.repo
        # A dry run's workspace is the checkout, whose paths stand for a worktree's.
        checkout = stage.workspace.take(spec.files.snapshot)
        executor = LocalExecutor(stage.invocation.runner.backends.machine, stage.name, checkout)
        cwd = repo.folder / (stage.cwd or "")
        self.call = (stage.settings, cwd, launch.command(JobPaths(executor, cwd, project.folder, Site())))
        raise Deferred(launch.why)

    def conclude(self, stage: StageRun, result: StageResult) -> StageResult:
        self.error = result.error
        return super().conclude(stage, result)
