"""A fan-out: one instance of a stage for each item, side by side or one by one."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import trio

from loomfile.documents.limits import ITEMS
from loomfile.engine import handoffs, joins, rechecks
from loomfile.engine.context import StageRun
from loomfile.engine.lineage import checking_stages
from loomfile.engine.scope import Inputs
from loomfile.engine.stages.group import standing, summed
from loomfile.model.digest import digest
from loomfile.model.errors import TemplateError
from loomfile.model.items import stored_value
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode, Status
from loomfile.state.events import (
    StageChanged,
    StagesDeclared,
)

RunItem = Callable[[StageRun, StageResult | None], Awaitable[StageResult]]  # with an earlier item that holds it up


async def run_items(stage: StageRun, run_item: RunItem) -> StageResult:
    items = stage.node.source.templates.items(stage.node.stage.for_each, stage.context)
    _count(stage, len(items))
    stage = _without_the_list(stage, items)
    stage.config.selection.declare_items(stage.name, items)
    instances = _instances(stage, items)
    if stage.mode is not Mode.PASSIVE:
        stage.cache.retire_items(stage.instance_id, {one.instance_id for one in instances})
    stage.invocation.journal.record(StageChanged(stage.name, Status.RUNNING, item_count=len(items)))
    values = [stored_value(item) for item in items]
    stage.invocation.journal.record(StagesDeclared(stage.name, [one.name for one in instances], values=values))
    if stage.flow.sequential:
        each, after = await _one_by_one(instances, stage.inputs, run_item)
    else:
        each = await _side_by_side(instances, stage.flow.parallel or len(instances), run_item)
        after = stage.inputs.snapshot
    each = [replace(result, item=item) for result, item in zip(each, items, strict=True)]

    status, cause = standing(each, stage.scope.tolerated)
    finished = tuple(result.snapshot for result in each if result.ok)
    if cause:  # for `loom diff` alone
        after = cause.change.after
    elif stage.flow.sequential:
        after = await joins.checked(stage, joins.Merged(after, _overtaken_checks(stage, finished)))
    else:
        after = await joins.join(stage, [result.snapshot for result in each], after)
    result = summed(stage, status, cause, each, after)
    result = result.with_parts(each=tuple(each), relays=tuple(each), finished=finished if cause else ())
    text = handoffs.gather(stage.blobs, each, "text")
    result = replace(result, text=text, snapshot=stage.inputs.snapshot if cause else after)

    failed = [one for one in each if one.status in (Status.FAILED, Status.REJECTED)]
    if failed and (not cause or cause.ended):
        names = ", ".join(handoffs.short_name(one) for one in failed[:10]) + ", ..." * (len(failed) > 10)
        error = f"{len(failed)} of {len(each)} items failed: {names}"
        return replace(result, status=Status.FAILED, reason=failed[0].reason, error=error)
    if each and all(one.status is Status.SKIPPED for one in each):
        return replace(result, status=Status.SKIPPED, error="every item was skipped")
    return result


def _count(stage: StageRun, items: int) -> None:
    """Counts the items towards the limit of their `for_each`, or raises."""
    walk, path = stage.invocation.walk, stage.node.path
    total = walk.item_totals[path] + items - walk.list_sizes[stage.name]  # a later round replaces the earlier one's
    if total > ITEMS:
        raise TemplateError(f"`for_each` has {total:,} items over all the items around it; the limit is {ITEMS:,}")
    walk.item_totals[path], walk.list_sizes[stage.name] = total, items


def _without_the_list(stage: StageRun, items: Sequence[Any]) -> StageRun:
    needs = list(stage.inputs.needs)
    for index, need in enumerate(needs):
        if handoffs.short_name(need) in stage.node.item_sources:
            needs[index] = handoffs.less_the_list(stage.blobs, need, items)
    return replace(stage, inputs=stage.inputs._replace(needs=tuple(needs)))


def _instances(stage: StageRun, items: Sequence[Any]) -> list[StageRun]:
    """Returns an instance for each item. Its name has the item's index, and its id the item's value."""
    instances, seen = [], Counter[str]()
    for index, item in enumerate(items):
        seen[identity := digest(item)] += 1  # the same item twice is two instances
        instance_id = f"{stage.instance_id}[{identity[:12]}-{seen[identity]}]"
        instances.append(stage.another(f"{stage.name}[{index}]", instance_id, names={**stage.names, "item": item}))
    return instances


def _overtaken_checks(stage: StageRun, items: Sequence[Snapshot]) -> list[StageRun]:
    """Returns, for items that ran one by one, the stages whose `verify` has not run on what the last item left."""
    lineage = stage.invocation.walk.lineage
    given = lineage.last_writers(stage.inputs.snapshot)
    writers = [writer for snapshot in items for writer in lineage.last_writers(snapshot) if writer not in given]
    last = checking_stages(lineage.last_writers(items[-1])) if items else []
    return rechecks.beyond(checking_stages(writers), last)


async def _one_by_one(
    instances: list[StageRun], inputs: Inputs, run_item: RunItem
) -> tuple[list[StageResult], Snapshot]:
    each: list[StageResult] = []
    for instance in instances:
        behind = each[-1] if each and (each[-1].control.blocks or not each[-1].ended) else None
        each.append(await run_item(replace(instance, inputs=inputs), behind))
        inputs = inputs.following(each[-1])
    return each, inputs.snapshot


async def _side_by_side(instances: list[StageRun], at_once: int, run_item: RunItem) -> list[StageResult]:
    results: dict[int, StageResult] = {}
    room = trio.Semaphore(at_once)

    async def run_one(index: int) -> None:
        results[index] = await run_item(instances[index], None)
        room.release()

    async with trio.open_nursery() as nursery:
        for index in range(len(instances)):
            await room.acquire()  # also a checkpoint, which keeps the starts in order
            nursery.start_soon(run_one, index)
    return [results[index] for index in range(len(instances))]
