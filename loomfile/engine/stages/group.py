"""Stages made of stages: groups, which may repeat, and fan-outs."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import trio

from loomfile.documents.limits import ITEMS
from loomfile.engine import handoffs, joins, rechecks
from loomfile.engine.limits import TimeBudget
from loomfile.engine.names import Lazy, Stages, results_of
from loomfile.engine.run import Inputs, Run, Scope
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks
from loomfile.model.digest import digest
from loomfile.model.errors import StageError, TemplateError, UsageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Mode, Reason, Status
from loomfile.model.usage import Usage
from loomfile.spec.settings import file_env
from loomfile.spec.variables import bind_vars
from loomfile.state.events import StageChanged, StagesDeclared

RunGraph = Callable[[Run, Scope], Awaitable[tuple[Scope, list[StageResult]]]]
RunInstance = Callable[[StageRun], Awaitable[StageResult]]


def standing(results: Sequence[StageResult], tolerated: bool = False) -> tuple[Status, StageResult | None]:
    """How a set of stages stands as a whole, and the one that decides it."""
    failed = [r for r in results if r.blocks and r.status in (Status.FAILED, Status.REJECTED)]
    unended = sorted((r for r in results if not r.ended), key=lambda r: r.status is not Status.WAITING)
    if failed and not (tolerated and unended):
        return Status.FAILED, failed[0]
    if stopped := [r for r in results if r.status is Status.CANCELLED]:
        return Status.CANCELLED, stopped[0]
    return (unended[0].status, unended[0]) if unended else (Status.SUCCEEDED, None)


def _summed(
    visit: StageRun, status: Status, cause: StageResult | None, parts: Sequence[StageResult], **fields: Any
) -> StageResult:
    if cause and cause.ended:
        fields = {"reason": cause.reason, "error": f"{handoffs.short_name(cause)} {cause.status}"} | fields
    return visit.result(
        status,
        reused=any(part.reused for part in parts) and all(part.reused or not part.job_ids for part in parts),
        job_ids=(digest([part.job_ids for part in parts]),) if any(part.job_ids for part in parts) else (),
        reply=digest(replies) if (replies := [part.reply for part in parts if part.reply]) else None,
        usage=Usage.total(part.usage for part in parts),
        seconds=round(sum(part.seconds for part in parts), 3),
        cached_approvals=visit.inputs.cached_approvals.union(*(part.cached_approvals for part in parts)),
        assumed=visit.inputs.assumed.union(*(part.assumed for part in parts)),
        reapprove=frozenset().union(*(part.reapprove for part in parts)),
        **fields,
    )


def _change(visit: StageRun, parts: Sequence[StageResult], snapshot: Snapshot) -> Change:
    """All that its parts did. The digest comes from theirs, so it too survives being laid on other files."""
    before = visit.inputs.snapshot
    done = [part.change for part in parts if (part.ok or part.blocks) and part.change.digest]
    paths = {path: None for change in done for path in change.paths}
    if visit.run.in_place and done:
        before, snapshot = done[0].before, done[-1].after
    elif done:
        paths = dict.fromkeys(visit.run.workspace.repo.differences(before.tree, snapshot.tree))
    artifacts = tuple({path: None for change in done for path in change.artifacts})
    content = digest([change.digest for change in done]) if paths or artifacts else ""
    return Change(before, snapshot, tuple(paths), artifacts, content)


async def run_group(visit: StageRun, run_graph: RunGraph) -> StageResult:
    run, until = visit.run, visit.node.stage.until if visit.node.kind == "group" else None
    scope = _inner_scope(visit)
    parts: list[StageResult] = []
    if visit.revisions:
        rejected = visit.revisions[-1].of
        parts.append(rejected)
        scope = scope._replace(inputs=scope.inputs.following(rejected)._replace(snapshot=rejected.change.after))
    number, granted, previous = 0, visit.settings.rounds, None
    while True:
        number += 1
        this = scope
        if until is not None:
            names = {**scope.names, "round": number, "previous": previous}
            this = scope._replace(instance_id=f"{scope.instance_id}#{number}", names=names)
        run.journal.record(StageChanged(visit.name, Status.RUNNING, round=None if until is None else number))
        this, finals = await run_graph(run, this)
        results = [this.results[name] for name in this.graph.nodes]
        parts += results
        status, cause = standing(results, visit.tolerated)
        snapshot = (
            await joins.join(visit, [r.snapshot for r in finals], this.inputs.snapshot)
            if not cause
            else cause.change.after
        )
        result = _summed(visit, status, cause, parts, stages=this.results, change=_change(visit, parts, snapshot))
        visit.inside = {**this.names, "stages": Stages(run, this, None), "vars": visit.names["vars"]}
        result = replace(result, text=handoffs.gather(run.project.blobs, finals, "text"))
        if cause:
            return replace(
                result, relays=(cause,) if cause.ended else None, finished_parts=_finished_stages(visit, this)
            )
        try:
            if until is not None:
                _check_a_stage_ran(number, results)
            if until is None or visit.node.source.templates.condition(until, Lazy({}, visit.inside, visit.context)):
                checks.check_writes(visit, result.change)
                result = replace(result, snapshot=visit.files_after(result.change), relays=tuple(finals))
                if run.in_place:  # there its files are those of whichever part came last
                    run.lineage.set(result.snapshot, run.lineage.last_writers(snapshot))
                return checks.with_requirement(visit, result)
            if number >= granted:
                granted += _more_rounds(visit, number, parts)
        except StageError as error:
            return replace(result, status=Status.FAILED, reason=error.reason, error=error.message, hint=error.hint)
        previous = results_of(run, this.results)
        scope = scope._replace(inputs=scope.inputs.following(result)._replace(snapshot=snapshot))


def _finished_stages(visit: StageRun, scope: Scope) -> tuple[Snapshot, ...]:
    """What `loom apply --unfinished` takes of a group: nothing, if the group has a check of its own."""
    own, stage = visit.settings, visit.node.stage
    if not own.merge or own.writes is not None or stage.until is not None or "require" in visit.node.written:
        return ()
    parts = (snapshot for name in scope.graph.nodes for snapshot in scope.results[name].finished_parts)
    return (*(result.snapshot for result in joins.furthest(scope.graph, scope.results)), *parts)


def _check_a_stage_ran(number: int, results: Sequence[StageResult]) -> None:
    """Fails a round in which every stage was skipped: it did nothing that `until` could judge."""
    stages = list(results)
    while any(result.stages for result in stages):  # a group succeeds even if all its stages were skipped
        stages = [inner for result in stages for inner in (result.stages.values() if result.stages else [result])]
    if all(result.status is Status.SKIPPED for result in stages):
        whys = "".join(f"\n- {handoffs.short_name(result)}: {result.error}" for result in stages)
        hint = "Let one stage run in every round. To skip the whole loop, give the group an `if`."
        raise StageError(Reason.UNTIL, f"every stage of round {number} was skipped:{whys}", hint)


def _more_rounds(visit: StageRun, number: int, parts: Sequence[StageResult]) -> int:
    """Rounds that ran out are granted again, once that failure has been reported to someone."""
    # Shell stages may run anew in each run, so where there are replies they alone identify the attempt.
    attempt: object = [part.reply for part in parts if part.reply] or [part.job_ids for part in parts]
    run, verdict = visit.run, digest(visit.instance_id, attempt)
    if verdict not in run.store.exhausted:
        run.store.exhaust(verdict)
        run.cache.made.add(verdict)
    if verdict in run.cache.made or visit.tolerated:
        raise StageError(
            Reason.UNTIL,
            f"`until` is still false after {number} round{'s' * (number > 1)}",
            "" if visit.tolerated else f"`{run.project.command('up')}` grants {visit.settings.rounds} more.",
        )
    return visit.settings.rounds


def _inner_scope(visit: StageRun) -> Scope:
    run, outer, own, graph = visit.run, visit.scope, visit.settings, visit.node.graph
    assert graph
    scope = Scope(
        graph,
        visit.inputs,
        visit.names,
        visit.env,
        group=visit.name,
        instance_id=visit.instance_id,
        outer=(outer, visit.node.name),
        cwd=visit.cwd,
        runs_on=visit.runs_on,
        cache=outer.cache if own.cache is None else own.cache,
        writes=visit.writes,
        tolerated=visit.tolerated,
        always=visit.always,
        clocks=(*outer.clocks, TimeBudget(own.timeout)) if own.timeout else outer.clocks,
        feedback=(*outer.feedback, *(revision.message for revision in visit.revisions)),
    )
    if graph.source is visit.node.source:
        return scope
    for key in ("workspace", "env_file", "limits", "budget"):
        if graph.source.written.get(key):
            run.say_once(
                f"`{key}` in {graph.source.path.name} is not applied: the outermost file's holds",
                visit.node.path,
            )
    try:
        names = {"vars": bind_vars(graph.source, own.with_, run.env)}
    except UsageError as error:
        raise TemplateError(f"`with`: {error.message}", error.hint) from None
    env = file_env(graph.source, {**names, "env": {**run.env, **visit.env}})
    return scope._replace(names=names, env={**outer.env, **env, **own.env}, outer=None)


def _count(visit: StageRun, items: int) -> None:
    run, path = visit.run, visit.node.path
    total = run.item_totals[path] + items - run.list_sizes[visit.name]  # a later round replaces the earlier one's
    if total > ITEMS:
        raise TemplateError(f"`for_each` has {total:,} items over all the items around it; the limit is {ITEMS:,}")
    run.item_totals[path], run.list_sizes[visit.name] = total, items


async def fan_out(visit: StageRun, run_instance: RunInstance) -> StageResult:
    run, flow = visit.run, visit.flow
    items = visit.node.source.templates.items(visit.node.stage.for_each, visit.context)
    _count(visit, len(items))
    visit.inputs = visit.inputs._replace(
        needs=tuple(
            handoffs.less_the_list(run.project.blobs, need, items)
            if handoffs.short_name(need) in visit.node.list_makers
            else need
            for need in visit.inputs.needs
        )
    )
    visits, seen = [], Counter[str]()
    for index, item in enumerate(items):
        seen[identity := digest(item)] += 1  # the same item twice is two instances
        instance_id = f"{visit.instance_id}[{identity[:12]}-{seen[identity]}]"
        visits.append(
            visit.another(name=f"{visit.name}[{index}]", instance_id=instance_id, names={**visit.names, "item": item})
        )
    if visit.mode is not Mode.PASSIVE:
        # Deploying the item v2 undoes the item v1, so what scripts did for items that have left counts no more.
        listed, start = {one.instance_id for one in visits}, len(visit.instance_id)
        gone = [
            instance_id
            for instance_id in run.store.instances_under(f"{visit.instance_id}[")
            if instance_id[: instance_id.index("]", start) + 1] not in listed
        ]
        run.store.mark(
            "retired", (w for instance_id in gone if (w := run.store.latest(instance_id)) and w.kind == "shell")
        )
    run.journal.record(StageChanged(visit.name, Status.RUNNING, item_count=len(items)))
    run.journal.record(StagesDeclared(parent=visit.name, names=[one.name for one in visits]))
    if flow.sequential:
        each, snapshot = await _one_by_one(visits, visit.inputs, run_instance)
    else:
        each, snapshot = (
            await _side_by_side(visits, flow.parallel or len(visits), run_instance),
            visit.inputs.snapshot,
        )
    each = [replace(result, item=item) for result, item in zip(each, items, strict=True)]
    status, cause = standing(each, visit.scope.tolerated)
    finished = tuple(result.snapshot for result in each if result.ok)
    if cause:  # for `loom diff` alone
        snapshot = cause.change.after
    elif flow.sequential:
        snapshot = await joins.checked(visit, joins.Merged(snapshot, _overtaken_checks(visit, finished)))
    else:
        snapshot = await joins.join(visit, [result.snapshot for result in each], snapshot)
    leftovers = [result for result in each if result.status in (Status.FAILED, Status.REJECTED)]
    fields: dict[str, Any] = {"finished_parts": finished} if cause else {"snapshot": snapshot}
    if leftovers and (not cause or cause.ended):
        names = ", ".join(handoffs.short_name(result) for result in leftovers[:10])
        status, cause = Status.FAILED, leftovers[0]
        fields["error"] = f"{len(leftovers)} of {len(each)} items failed: {names}{', ...' * (len(leftovers) > 10)}"
    elif each and all(result.status is Status.SKIPPED for result in each):
        status, fields["error"] = Status.SKIPPED, "every item was skipped"
    text = handoffs.gather(run.project.blobs, each, "text")
    change = _change(visit, each, snapshot)
    return _summed(visit, status, cause, each, each=tuple(each), relays=tuple(each), text=text, change=change, **fields)


def _overtaken_checks(visit: StageRun, items: Sequence[Snapshot]) -> list[StageRun]:
    """For items that ran one by one: the stages whose `verify` has not run on what the last item left."""
    lineage = visit.run.lineage
    given = lineage.last_writers(visit.inputs.snapshot)
    writers = list(
        dict.fromkeys(one for snapshot in items for one in lineage.last_writers(snapshot) if one not in given)
    )
    last = joins.checking_stages(lineage.last_writers(items[-1])) if items else []
    return rechecks.beyond(joins.checking_stages(writers), last)


async def _one_by_one(
    visits: list[StageRun], inputs: Inputs, run_instance: RunInstance
) -> tuple[list[StageResult], Snapshot]:
    each: list[StageResult] = []
    for visit in visits:
        visit.inputs = inputs
        visit.behind = each[-1] if each and (each[-1].blocks or not each[-1].ended) else None
        each.append(await run_instance(visit))
        inputs = inputs.following(each[-1])
    return each, inputs.snapshot


async def _side_by_side(visits: list[StageRun], at_once: int, run_instance: RunInstance) -> list[StageResult]:
    results: dict[int, StageResult] = {}
    room = trio.Semaphore(at_once)

    async def one(index: int) -> None:
        results[index] = await run_instance(visits[index])
        room.release()

    async with trio.open_nursery() as nursery:
        for index in range(len(visits)):
            await room.acquire()  # also a checkpoint, which keeps the starts in order
            nursery.start_soon(one, index)
    return [results[index] for index in range(len(visits))]
