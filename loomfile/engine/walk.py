"""The run loop, and what every stage goes through whatever its kind: its join, its `if`, its revisions, its handoff.

A group is this same loop on an inner graph.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import trio

from loomfile.engine import handoffs, joins
from loomfile.engine.approvals import PlanEntry
from loomfile.engine.context import Deferred, Invocation, Rejection, StageRun
from loomfile.engine.lineage import Writer, checking_stages
from loomfile.engine.scheduler import Scheduler
from loomfile.engine.scope import Inputs, Scope
from loomfile.engine.stages.agent import run_agent
from loomfile.engine.stages.approval import rejection_of, run_approval
from loomfile.engine.stages.for_each import run_items
from loomfile.engine.stages.group import run_group
from loomfile.engine.stages.shell import run_shell
from loomfile.executors.base import ExecutorLost
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.result import StageResult
from loomfile.model.status import Mode, Reason, Status
from loomfile.spec.pipeline import Node
from loomfile.spec.settings import flow
from loomfile.state.events import (
    StageChanged,
    StagesDeclared,
)

LOST_EXECUTOR_RETRIES = 2
STOPPED = "it is stopped, since a stage before it runs again"
KINDS: dict[str, Callable[[StageRun], Awaitable[StageResult]]] = {
    "agent": lambda stage: _run_leaf(stage, run_agent),
    "shell": lambda stage: _run_leaf(stage, run_shell),
    "approval": lambda stage: _run_leaf(stage, run_approval),
    "group": lambda stage: run_group(stage, run_graph),
}


async def run_graph(invocation: Invocation, scope: Scope) -> tuple[Scope, list[StageResult]]:
    """Starts each stage the moment its needs have ended. Returns the scope with all results, and the final ones."""
    scheduler = Scheduler(scope.graph)
    scope = scope._replace(results=scheduler.results)
    waits = {scope.instance(name): list(map(scope.instance, node.waits)) for name, node in scope.graph.nodes.items()}
    invocation.journal.record(StagesDeclared(scope.group, list(waits), waits))
    running: dict[str, trio.CancelScope] = {}
    heard: set[str] = set()  # the requests for which a stage has been gone through again
    send, receive = trio.open_memory_channel[tuple[str, StageResult | None]](math.inf)

    async def run_one(name: str, cancel: trio.CancelScope) -> None:
        result = None
        with cancel:
            await trio.lowlevel.checkpoint_if_cancelled()
            result = await _run_stage(invocation, scope, scope.graph.nodes[name])
        send.send_nowait((name, result))

    def revised() -> list[str]:
        """Returns the stages that have ended, and that a person has since asked to revise."""
        if not invocation.requests.unseen:
            return []
        ended = {scope.instance(name): name for name in scheduler.ended}
        return [ended[instance] for instance in invocation.requests.unseen_in(ended, heard)]

    with invocation.requests.telling(lambda: send.send_nowait(("", None))):
        async with trio.open_nursery() as nursery:
            ready = scheduler.roots()
            while ready or running:
                # One that was invalidated may still be stopping.
                starting, ready = [n for n in ready if n not in running], [n for n in ready if n in running]
                for name in starting:
                    running[name] = trio.CancelScope()
                    nursery.start_soon(run_one, name, running[name])
                    if name != starting[-1]:
                        await trio.lowlevel.checkpoint()  # keeps the starts in the file's order
                name, result = await receive.receive()
                outdated = []
                if name and not running.pop(name).cancel_called and result:
                    ready += scheduler.finish(name, result)
                    outdated = scheduler.outdated_by(name, scope.inputs.cached_approvals)
                if outdated := [*outdated, *revised()]:
                    undone, again = scheduler.invalidate(outdated)
                    ready = [name for name in ready if name not in undone] + again
                    for name in undone:
                        with invocation.runner.guarded():
                            if name in running and scope.graph.nodes[name].kind != "approval":
                                invocation.journal.notice(STOPPED, scope.instance(name))
                            invocation.journal.record(StageChanged(scope.instance(name), Status.PENDING))
                        if name in running:
                            running[name].cancel()
    return scope, [scheduler.results[name] for name in scheduler.finals()]


async def _run_stage(invocation: Invocation, scope: Scope, node: Node) -> StageResult:
    """Merges the files of the stage's needs, runs it if they allow that, and reports its result."""
    # In the graph's order, so that stages which join the same branches meet the same conflicts.
    waited = [scope.results[name] for name in sorted(node.waits, key=scope.graph.order.__getitem__)]
    sides, start = [result.snapshot for result in waited], scope.inputs.snapshot
    stage = StageRun.of(invocation, scope, node, _inputs(scope, node, waited))
    blocker = next((result for result in waited if result.control.blocks), None)
    unended = next((result for result in waited if not result.ended), None)
    with invocation.runner.guarded():
        try:
            if stage.mode is not Mode.OFF and (blocker or not unended):
                stage = _with_flow(stage)
            if stage.mode is Mode.OFF:
                result = stage.result(Status.PENDING, error="it was not asked for")
            elif blocker and not stage.flow.always:
                # An `always` stage further on gets its files, but no agent is paid to merge them.
                with suppress(StageError, Deferred):
                    stage = stage.on((await joins.merge(replace(stage, mode=Mode.PASSIVE), sides, start)).snapshot)
                result = _held_up(stage, blocker)
            elif unended:
                result = _held_up(stage, unended)
            else:
                try:
                    merged = await joins.merge(stage, sides, start)
                    stage = stage.on(merged.snapshot)
                    stage = stage.on(await joins.checked(stage, merged))
                except StageError as error:
                    result = await _after_failed_join(stage, error)
                else:
                    result = await _run_unless_skipped(stage)
        except (StageError, Deferred) as error:
            result = _interrupted(stage, error)
        return _report(stage, result, blocked=blocker is not None)


def _inputs(scope: Scope, node: Node, waited: Sequence[StageResult]) -> Inputs:
    given = scope.inputs
    needs = {result.stage: result for result in (*given.needs, *map(scope.find, node.needs))}
    return Inputs(
        waited[0].snapshot if waited else given.snapshot,
        tuple(needs.values()),
        (*given.waited, *waited),
        given.cached_approvals.union(*(result.control.cached_approvals for result in waited)),
        given.assumed.union(*(result.control.assumed for result in waited)),
    )


def _with_flow(stage: StageRun) -> StageRun:
    rendered = flow(stage.node, stage.context)
    return stage if rendered == stage.flow else replace(stage, flow=rendered)


async def _after_failed_join(stage: StageRun, error: StageError) -> StageResult:
    """Returns the failure, after running the stage all the same if it is an `always` stage."""
    if not stage.flow.always:
        return stage.failure(error)
    where = ", on one side's files" if error.reason is Reason.CONFLICT else ""
    stage.say(f"{error.headline}; it runs all the same{where}")
    ran = await _run_unless_skipped(stage)
    return stage.failure(error).with_provenance(job_ids=ran.provenance.job_ids)


async def _run_unless_skipped(stage: StageRun) -> StageResult:
    node = stage.node
    heeds_needs = node.needs and not stage.flow.always and not node.asks_after_skipped_needs
    if heeds_needs and all(stage.scope.find(name).status is Status.SKIPPED for name in node.needs):
        return stage.result(Status.SKIPPED, error="all its needs were skipped")
    if not node.asks_each_item and _is_ruled_out(stage):
        return stage.result(Status.SKIPPED, error="its `if` is false")
    if node.stage.for_each is None:
        return await _run_with_rejections(stage)
    return await run_items(stage, _run_item)


async def _run_item(stage: StageRun, behind: StageResult | None) -> StageResult:
    """Runs one item and reports its result. `behind` is an earlier item that holds it up."""
    with stage.invocation.runner.guarded():
        try:
            if behind:
                result = _held_up(stage, behind)
            elif stage.node.asks_each_item and _is_ruled_out(stage):
                result = stage.result(Status.SKIPPED, error="its `if` is false")
            else:
                result = await _run_with_rejections(stage)
        except (StageError, Deferred) as error:
            result = _interrupted(stage, error)
        return _report(stage, result, blocked=False)


def _is_ruled_out(stage: StageRun) -> bool:
    condition = stage.node.stage.if_
    return condition is not None and not stage.node.source.templates.condition(condition, stage.context)


def _held_up(stage: StageRun, by: StageResult) -> StageResult:
    if not by.ended:
        return stage.result(Status.PENDING, error=f"it waits for {by.stage}")
    if by.status is Status.BLOCKED:
        why = by.error
    elif by.status in (Status.SUCCEEDED, Status.SKIPPED):
        why = f"a stage before {by.stage} failed"
    else:
        why = f"{by.stage} {'failed' if by.status is Status.FAILED else 'was ' + by.status}"
    return stage.result(Status.BLOCKED, error=why)


async def _run_with_rejections(stage: StageRun) -> StageResult:
    """Runs the instance, and again for each rejection that has sent its result back."""
    attempt = stage
    while True:
        try:
            result = _with_handoff(attempt, await KINDS[stage.node.kind](attempt))
        finally:
            stage.progress.will_run = stage.progress.will_run or attempt.progress.will_run
        rejection = rejection_of(stage, result) if result.ok else None
        if rejection is None or stage.cache.why_disallowed(rejection, stage.mode):
            if result.ok and stage.node.kind != "group":
                _note_writer(attempt, result)
            return result
        stage.use(rejection)
        # No result names it, yet `loom clean` and `loom export` have to keep it, or the rejected work would be current.
        stage.invocation.journal.record(StageChanged(stage.name, Status.RUNNING, job_ids=[rejection.id]))
        rejections = (*attempt.rejections, Rejection(stage.blobs.read(rejection.outcome.text), result))
        attempt = stage.another(stage.name, f"{stage.instance_id}~{len(rejections)}", rejections=rejections)


def _note_writer(stage: StageRun, result: StageResult) -> None:
    """Records who last wrote the files that a stage hands on."""
    lineage, settings = stage.invocation.walk.lineage, stage.settings
    earlier = lineage.last_writers(stage.inputs.snapshot)
    if not (result.change.paths and stage.workspace.keeps_changes(merge=settings.merge)):
        lineage.set(result.snapshot, earlier)
        for writer in earlier if stage.node.kind == "shell" else ():
            writer.passed_by[stage.name] = stage
        return
    checked_by = [stage] if settings.verify and settings.recheck else []
    if stage.node.kind != "agent":  # it has no `verify`, and a formatter is not to hide the agent's
        checked_by = checking_stages(earlier)
    stage.invocation.add_writer(Writer(result, earlier, checked_by, stage.writes))


async def _run_leaf(stage: StageRun, run: Callable[[StageRun], Awaitable[StageResult]]) -> StageResult:
    """Runs a stage that has jobs of its own, unless --fail-fast stops it, and frees what it held."""
    walk = stage.invocation.walk
    with trio.CancelScope() as scope:
        if not stage.always:
            walk.stoppable.add(scope)
        try:
            if stage.always or not walk.first_failure:
                return await _despite_lost_executors(stage, run)
        finally:
            walk.stoppable.discard(scope)
            stage.progress.lease.release()
    return stage.result(Status.CANCELLED, error=f"{walk.first_failure} failed, under --fail-fast")


async def _despite_lost_executors(stage: StageRun, run: Callable[[StageRun], Awaitable[StageResult]]) -> StageResult:
    """Begins the stage again when its machine is lost. All that it finished is recorded, so only the rest repeats."""
    losses, most = 0, LOST_EXECUTOR_RETRIES
    while True:
        stage.reset_budget()
        try:
            return await run(stage)
        except ExecutorLost as lost:
            if (losses := losses + 1) > most:
                hint = "See whether its nodes run out of memory, and ask for more with `runs_on: {ray: {memory: …}}`."
                raise StageError(Reason.LOST, f"{lost}, after {most} retries", hint) from None
            stage.say(f"{lost}; trying again (retry {losses} of {most})")
            stage.progress.lease.release()


def _with_handoff(stage: StageRun, result: StageResult) -> StageResult:
    template = stage.node.stage.handoff
    if result.status not in (Status.SUCCEEDED, Status.FAILED, Status.REJECTED):
        return result
    result = replace(result, handoff=handoffs.default_handoff(stage.blobs, result))
    if template is None or not result.ok:
        return result
    context = stage.invocation.results.fields(result, result.parts.names, stage.context)
    result = result.with_parts(relays=None)
    try:
        return replace(result, handoff=stage.blobs.put(stage.node.source.templates.text(template, context)))
    except TemplateError as error:
        failed = result.failed(TemplateError(f"`handoff` at {error.message}", error.hint))
        return replace(failed, snapshot=stage.inputs.snapshot, handoff="")


def _interrupted(stage: StageRun, error: StageError | Deferred) -> StageResult:
    if isinstance(error, StageError):
        return stage.failure(error)
    entry = PlanEntry("run", f"{stage.name} has to run ({error.why})")
    stage.invocation.approvals.require_again(error.reapprove, entry)
    pending = stage.result(Status.PENDING, error=error.why)
    return pending.with_provenance(reused=False).with_control(reapprove=error.reapprove)


def _report(stage: StageRun, result: StageResult, *, blocked: bool) -> StageResult:
    """Decides whether the result blocks later stages, and journals it."""
    invocation = stage.invocation
    failed = result.status in (Status.FAILED, Status.REJECTED)
    stands = failed and (not stage.flow.allow_failure or _failed_at_join(result))
    if result.ended and not result.handoff and (failed or result.parts.each):
        result = replace(result, handoff=handoffs.default_handoff(stage.blobs, result))
    if stands or blocked or result.status in (Status.BLOCKED, Status.CANCELLED):
        result = result.with_control(blocks=result.ended)
    if stands and not stage.scope.tolerated and stage.config.fail_fast and not invocation.walk.first_failure:
        invocation.walk.first_failure = stage.name
        for scope in invocation.walk.stoppable:
            scope.cancel()
    result = invocation.strategy.conclude(stage, result)
    invocation.report(result)
    return result


def _failed_at_join(result: StageResult) -> bool:
    """Whether it failed where branches meet. That is never tolerated: later stages would go on without one side."""
    if result.parts.each is not None:
        return any(one.control.blocks for one in result.parts.each)
    return result.control.at_join
