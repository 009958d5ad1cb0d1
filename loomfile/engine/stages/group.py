"""A group: a stage made of stages, which may repeat. Also how several results add up to one, as for a fan-out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from loomfile.engine import handoffs, joins
from loomfile.engine.context import Invocation, StageRun
from loomfile.engine.limits import TimeBudget
from loomfile.engine.scope import Lazy, Scope, Stages
from loomfile.engine.stages import checks
from loomfile.engine.stages.rounds import Rounds, reply_ids, require_a_stage_ran
from loomfile.model.digest import digest
from loomfile.model.errors import StageError, TemplateError, UsageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.spec.settings import file_env
from loomfile.spec.variables import bind_vars
from loomfile.state.events import (
    StageChanged,
)

RunGraph = Callable[[Invocation, Scope], Awaitable[tuple[Scope, list[StageResult]]]]


async def run_group(stage: StageRun, run_graph: RunGraph) -> StageResult:
    invocation, until = stage.invocation, stage.node.stage.until
    scope = _inner_scope(stage)
    parts: list[StageResult] = []  # of every round
    if stage.rejections:
        rejected = stage.rejections[-1].of
        parts.append(rejected)
        scope = scope._replace(inputs=scope.inputs.following(rejected)._replace(snapshot=rejected.change.after))
    number, rounds, previous = 0, Rounds(stage), None
    while True:
        number += 1
        this, shown_round = scope, None
        if until is not None:
            names = {**scope.names, "round": number, "previous": previous}
            this, shown_round = scope._replace(instance_id=f"{scope.instance_id}#{number}", names=names), number
        invocation.journal.record(StageChanged(stage.name, Status.RUNNING, round=shown_round))
        this, finals = await run_graph(invocation, this)
        results = [this.results[name] for name in this.graph.nodes]
        parts += results
        status, cause = standing(results, stage.tolerated)
        sides = [result.snapshot for result in finals]
        after = cause.change.after if cause else await joins.join(stage, sides, this.inputs.snapshot)
        inside = {**this.names, "stages": Stages(invocation.results, this, None), "vars": stage.names["vars"]}
        result = summed(stage, status, cause, parts, after).with_parts(stages=this.results, names=inside)
        result = replace(result, text=handoffs.gather(stage.blobs, finals, "text"))
        if cause:
            return result.with_parts(relays=(cause,) if cause.ended else None, finished=_finished_stages(stage, this))
        try:
            if until is not None:
                require_a_stage_ran(number, results)
            if until is None or stage.node.source.templates.condition(until, Lazy({}, inside, stage.context)):
                return _success(stage, result.with_parts(relays=tuple(finals)), after)
            rounds.require_another(number, results, after, parts)
        except StageError as error:
            return result.failed(error)
        previous = invocation.results.all_fields(this.results)
        scope = scope._replace(inputs=scope.inputs.following(result)._replace(snapshot=after))


def standing(results: Sequence[StageResult], tolerated: bool = False) -> tuple[Status, StageResult | None]:
    """Returns how a set of stages stands as a whole, and the one that decides it."""
    failed = [one for one in results if one.control.blocks and one.status in (Status.FAILED, Status.REJECTED)]
    unended = sorted((one for one in results if not one.ended), key=lambda one: one.status is not Status.WAITING)
    if failed and not (tolerated and unended):
        return Status.FAILED, failed[0]
    if stopped := [one for one in results if one.status is Status.CANCELLED]:
        return Status.CANCELLED, stopped[0]
    return (unended[0].status, unended[0]) if unended else (Status.SUCCEEDED, None)


def summed(
    stage: StageRun, status: Status, cause: StageResult | None, parts: Sequence[StageResult], after: Snapshot
) -> StageResult:
    """Returns the result of a stage that is made of these parts, and whose change ends in `after`."""
    result = stage.result(status, change=_change(stage, parts, after))
    if cause and cause.ended:
        result = replace(result, reason=cause.reason, error=f"{handoffs.short_name(cause)} {cause.status}")
    sources, controls = [part.provenance for part in parts], [part.control for part in parts]
    replies = reply_ids(stage, parts)
    return result.with_provenance(
        reused=any(one.reused for one in sources) and all(one.reused or not one.job_ids for one in sources),
        job_ids=(digest([one.job_ids for one in sources]),) if any(one.job_ids for one in sources) else (),
        reply=digest(replies) if replies else None,
        usage=Usage.total(one.usage for one in sources),
        seconds=round(sum(one.seconds for one in sources), 3),
    ).with_control(
        cached_approvals=stage.inputs.cached_approvals.union(*(one.cached_approvals for one in controls)),
        assumed=stage.assumed.union(*(one.assumed for one in controls)),
        reapprove=frozenset().union(*(one.reapprove for one in controls)),
    )


def _change(stage: StageRun, parts: Sequence[StageResult], after: Snapshot) -> Change:
    """Returns all that its parts did. The digest comes from theirs, so it too survives a rebase."""
    done = [part.change for part in parts if (part.ok or part.control.blocks) and part.change.digest]
    if not done:
        return Change(stage.inputs.snapshot, after)
    change = stage.workspace.combined(stage.inputs.snapshot, done, after)
    artifacts = tuple({path: None for one in done for path in one.artifacts})
    content = digest([one.digest for one in done]) if change.paths or artifacts else ""
    return change._replace(artifacts=artifacts, digest=content)


def _success(stage: StageRun, result: StageResult, merged: Snapshot) -> StageResult:
    checks.check_writes(stage, result.change)
    result = replace(result, snapshot=stage.handed_on(result.change))
    if stage.workspace.keeps_changes(merge=stage.settings.merge):
        lineage = stage.invocation.walk.lineage
        lineage.set(result.snapshot, lineage.last_writers(merged))
    return checks.with_requirement(stage, result)


def _finished_stages(stage: StageRun, scope: Scope) -> tuple[Snapshot, ...]:
    """Returns what `loom apply --unfinished` takes of a group: nothing, if the group has a check of its own."""
    settings, node = stage.settings, stage.node
    if not settings.merge or settings.writes is not None or node.stage.until is not None or "require" in node.written:
        return ()
    parts = (snapshot for name in scope.graph.nodes for snapshot in scope.results[name].parts.finished)
    return (*(result.snapshot for result in joins.furthest(scope.graph, scope.results)), *parts)


def _inner_scope(stage: StageRun) -> Scope:
    outer, settings, graph = stage.scope, stage.settings, stage.node.graph
    assert graph
    scope = Scope(
        graph,
        stage.inputs,
        stage.names,
        stage.own_env,
        group=stage.name,
        instance_id=stage.instance_id,
        outer=(outer, stage.node.name),
        cwd=stage.cwd,
        runs_on=stage.runs_on,
        cache=outer.cache if settings.cache is None else settings.cache,
        writes=stage.writes,
        tolerated=stage.tolerated,
        always=stage.always,
        budgets=(*outer.budgets, TimeBudget(settings.timeout)) if settings.timeout else outer.budgets,
        feedback=(*outer.feedback, *(one.message for one in stage.rejections)),
    )
    if graph.source is stage.node.source:
        return scope
    for key in ("workspace", "env_file", "limits", "budget"):
        if graph.source.written.get(key):
            notice = f"`{key}` in {graph.source.path.name} is not applied: the outermost file's holds"
            stage.invocation.journal.notice_once(notice, stage.node.path)
    try:
        names = {"vars": bind_vars(graph.source, settings.with_, stage.config.env)}
    except UsageError as error:
        raise TemplateError(f"`with`: {error.message}", error.hint) from None
    env = file_env(graph.source, {**names, "env": {**stage.config.env, **stage.env}})
    return scope._replace(names=names, env={**outer.env, **env, **settings.env}, outer=None)
