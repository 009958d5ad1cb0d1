"""What every stage goes through, whatever its kind: may it start, its `if`, its revisions, its handoff."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio

from loomfile.engine import handoffs, joins
from loomfile.engine.forecast import foresee
from loomfile.engine.limits import TimeBudget
from loomfile.engine.lineage import Writer
from loomfile.engine.names import fields_of
from loomfile.engine.run import Inputs, PlanEntry, Run, Scope
from loomfile.engine.stage_run import Deferred, Revision, StageRun
from loomfile.engine.stages import group
from loomfile.engine.stages.agent import run_agent
from loomfile.engine.stages.approval import rejection_of, run_approval
from loomfile.engine.stages.group import RunGraph
from loomfile.engine.stages.shell import run_shell
from loomfile.executors.base import ExecutorLost
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.result import StageResult
from loomfile.model.status import Mode, Reason, Status
from loomfile.spec.pipeline import Node
from loomfile.spec.settings import flow
from loomfile.state.events import StageChanged

LOST_NODE_RETRIES = 2
LEAVES: dict[str, Callable[[StageRun], Awaitable[StageResult]]] = {
    "agent": run_agent,
    "shell": run_shell,
    "approval": run_approval,
}


async def run_stage(run: Run, scope: Scope, node: Node, run_graph: RunGraph) -> StageResult:
    # In the graph's order, so that stages which join the same branches meet the same conflicts.
    waited = [scope.results[name] for name in sorted(node.waits, key=scope.graph.order.__getitem__)]
    needs = [scope.find(name) for name in node.needs]
    given = scope.inputs
    inputs = Inputs(
        waited[0].snapshot if waited else given.snapshot,
        tuple({result.stage: result for result in (*given.needs, *needs)}.values()),
        (*given.waited, *waited),
        given.cached_approvals.union(*(result.cached_approvals for result in waited)),
        given.assumed.union(*(result.assumed for result in waited)),
    )
    visit = StageRun(run, scope, node, inputs)
    blocker = next((result for result in waited if result.blocks), None)
    unended = next((result for result in waited if not result.ended), None)

    async def body(visit: StageRun) -> StageResult:
        if visit.mode is Mode.OFF:
            return visit.result(Status.PENDING, error="it was not asked for")
        if unended and not blocker:
            return _held_up(visit, unended)
        visit.flow = flow(node, visit.context)
        if blocker and not visit.flow.always:
            visit.mode = Mode.PASSIVE  # an `always` stage further on gets its files, but no agent is paid to merge them
            with suppress(StageError, Deferred):
                await merge_needs()
            return _held_up(visit, blocker)
        if unended:
            return _held_up(visit, unended)
        try:
            snapshot = await joins.checked(visit, await merge_needs())
            visit.inputs = visit.inputs._replace(snapshot=snapshot)
        except StageError as conflict:
            if not visit.flow.always:
                raise
            where = ", on one side's files" if conflict.reason is Reason.CONFLICT else ""
            visit.say(f"{conflict.headline}; it runs all the same{where}")
            return visit.failure(conflict, job_ids=(await go_on()).job_ids)
        return await go_on()

    async def merge_needs() -> joins.Merged:
        merged = await joins.merge(visit, [result.snapshot for result in waited], given.snapshot)
        visit.inputs = visit.inputs._replace(snapshot=merged.snapshot)
        return merged

    async def go_on() -> StageResult:
        heeds_needs = not visit.flow.always and not node.asks_after_skipped_needs
        if needs and all(need.status is Status.SKIPPED for need in needs) and heeds_needs:
            return visit.result(Status.SKIPPED, error="all its needs were skipped")
        if not node.asks_each_item and _is_ruled_out(visit):
            return visit.result(Status.SKIPPED, error="its `if` is false")
        if node.stage.for_each is None:
            return await _instance(visit, run_graph)
        return await group.fan_out(visit, partial(_settled, body=partial(_instance, run_graph=run_graph)))

    return await _settled(visit, body, blocked=blocker is not None)


def _is_ruled_out(visit: StageRun) -> bool:
    condition = visit.node.stage.if_
    return condition is not None and not visit.node.source.templates.condition(condition, visit.context)


def _held_up(visit: StageRun, by: StageResult) -> StageResult:
    if not by.ended:
        return visit.result(Status.PENDING, error=f"it waits for {by.stage}")
    if by.status in (Status.BLOCKED, Status.SUCCEEDED, Status.SKIPPED):
        return visit.result(
            Status.BLOCKED,
            error=by.error if by.status is Status.BLOCKED else f"a stage before {by.stage} failed",
        )
    return visit.result(
        Status.BLOCKED, error=f"{by.stage} {'failed' if by.status is Status.FAILED else 'was ' + by.status}"
    )


async def _instance(visit: StageRun, run_graph: RunGraph) -> StageResult:
    run, node = visit.run, visit.node
    if visit.behind:
        return _held_up(visit, visit.behind)
    if node.asks_each_item and _is_ruled_out(visit):
        return visit.result(Status.SKIPPED, error="its `if` is false")
    instance_id, attempt = visit.instance_id, visit
    while True:
        if node.kind == "group":
            result = await group.run_group(attempt, run_graph)
        else:
            try:
                result = await _leaf(attempt)
            finally:
                visit.forecast = visit.forecast or attempt.forecast
        result = _with_handoff(attempt, result)
        rejection = rejection_of(run, result) if result.ok else None
        if rejection is None or run.cache.disallowed(rejection, visit.mode):
            if result.ok and node.kind != "group":
                _trace(attempt, result)
            return result
        visit.use(rejection)
        # No result names it, yet `loom clean` and `loom export` have to keep it, or the rejected work would be current.
        run.journal.record(StageChanged(visit.name, Status.RUNNING, job_ids=[rejection.id]))
        revisions = (*attempt.revisions, Revision(run.project.blobs.read(rejection.outcome.text), result))
        attempt = visit.another(instance_id=f"{instance_id}~{len(revisions)}", revisions=revisions)


def _trace(visit: StageRun, result: StageResult) -> None:
    """Records who last wrote the files that a stage hands on."""
    run, own = visit.run, visit.settings
    earlier = run.lineage.last_writers(visit.inputs.snapshot)
    if result.change.paths and (own.merge or run.in_place):
        checked_by = [visit] if own.verify and own.recheck else []
        if visit.node.kind == "shell":  # it has no `verify`, and a formatter is not to hide the agent's
            checked_by = joins.checking_stages(earlier)
        run.add_writer(Writer(result, earlier, tuple(checked_by), visit.writes))
    else:
        run.lineage.set(result.snapshot, earlier)


async def _leaf(visit: StageRun) -> StageResult:
    run = visit.run
    if visit.node.kind != "approval":
        visit.clock = TimeBudget(visit.settings.timeout)
    with trio.CancelScope() as scope:
        if not visit.always:
            run.stoppable.add(scope)
        try:
            if visit.always or not run.first_failure:
                return await _despite_lost_nodes(visit)
        finally:
            run.stoppable.discard(scope)
            visit.lease.leave()
    return visit.result(Status.CANCELLED, error=f"{run.first_failure} failed, under --fail-fast")


async def _despite_lost_nodes(visit: StageRun) -> StageResult:
    """All that it has finished is recorded, so beginning again repeats only what was lost."""
    losses = 0
    while True:
        try:
            return await LEAVES[visit.node.kind](visit)
        except ExecutorLost as lost:
            if (losses := losses + 1) > LOST_NODE_RETRIES:
                hint = "See whether its nodes run out of memory, and ask for more with `runs_on: {ray: {memory: …}}`."
                raise StageError(Reason.LOST, f"{lost}, after {LOST_NODE_RETRIES} retries", hint) from None
            visit.say(f"{lost}; trying again (retry {losses} of {LOST_NODE_RETRIES})")
            visit.lease.leave()
            visit.clock = TimeBudget(visit.settings.timeout)


def _with_handoff(visit: StageRun, result: StageResult) -> StageResult:
    run, template = visit.run, visit.node.stage.handoff
    if result.status not in (Status.SUCCEEDED, Status.FAILED, Status.REJECTED):
        return result
    result = replace(result, handoff=handoffs.default_handoff(run.project.blobs, result))
    if template is None or not result.ok:
        return result
    context = fields_of(run, result, visit.inside, visit.context)
    try:
        text = visit.node.source.templates.text(template, context)
    except TemplateError as error:
        failed = replace(result, status=Status.FAILED, snapshot=visit.inputs.snapshot, handoff="", relays=None)
        return replace(failed, reason=error.reason, error=f"`handoff` at {error.message}", hint=error.hint)
    return replace(result, handoff=run.project.blobs.put(text), relays=None)


async def _settled(
    visit: StageRun, body: Callable[[StageRun], Awaitable[StageResult]], *, blocked: bool = False
) -> StageResult:
    """Turns whatever happens into a result, and reports it."""
    run = visit.run
    with run.jobs.guarded():
        try:
            result = await body(visit)
        except StageError as error:
            result = visit.failure(error)
        except Deferred as unsettled:
            result = visit.result(Status.PENDING, error=unsettled.why, reapprove=unsettled.reapprove, reused=False)
            for gate in unsettled.reapprove:
                run.approvals.must_ask.setdefault(gate, PlanEntry("run", f"{visit.name} has to run ({unsettled.why})"))
        failed = result.status in (Status.FAILED, Status.REJECTED)
        stands = failed and (not visit.flow.allow_failure or _failed_at_join(result))
        if result.ended and not result.handoff and (failed or result.each):
            result = replace(result, handoff=handoffs.default_handoff(run.project.blobs, result))
        if stands or blocked or result.status in (Status.BLOCKED, Status.CANCELLED):
            result = replace(result, blocks=result.ended)
        if stands and not visit.scope.tolerated:
            run.failed(visit.name)
        if run.dry:
            result = foresee(visit, result)
        run.report(result)
    return result


def _failed_at_join(result: StageResult) -> bool:
    """That is never tolerated: the stages after it would go on without one side."""
    if result.each is not None:
        return any(one.blocks for one in result.each)
    return result.at_join
