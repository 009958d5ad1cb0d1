"""What a walk of the graph comes to: the run's status, its merged result, and what `loom apply` has to know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from loomfile.engine import joins
from loomfile.engine.context import Deferred, Invocation, StageRun
from loomfile.engine.lineage import Writer
from loomfile.engine.stages.group import standing
from loomfile.model.errors import StageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode, Status
from loomfile.state.events import (
    RunEnded,
)

FINAL_JOIN = "result"  # stands where a stage's name would, in its notices and jobs


async def outcome_of(invocation: Invocation, results: Mapping[str, StageResult], *, continued: bool) -> RunEnded:
    graph, selection = invocation.config.pipeline.graph, invocation.config.selection
    in_order, finals = [results[name] for name in graph.nodes], joins.furthest(graph, results)
    status, _ = standing(in_order)
    partial = status is Status.PENDING or invocation.walk.has_stale_result
    if partial and status in (Status.PENDING, Status.SUCCEEDED):
        # A run that was under way stays open for the rest of its stages.
        status = Status.PENDING if continued else Status.SUCCEEDED
    outcome = RunEnded(status, partial, [result.stage for result in finals])
    stages = invocation.journal.state.stages
    targets = map(selection.stored_name, selection.targets)
    statuses = [stages[name].status if name in stages else Status.PENDING for name in targets]
    if selection.fresh and not any(one in (Status.PENDING, Status.WAITING) for one in statuses):
        outcome = outcome._replace(command="up")  # `loom run` once more would pay for them again

    sides = [result.snapshot for result in finals]
    parts = [snapshot for result in in_order for snapshot in result.parts.finished]
    joined = await _with_result(invocation, outcome, [*sides, *parts])
    if joined.result is None and parts and not _is_complete(outcome):
        invocation.journal.notice(f"the result leaves out the items that succeeded: {joined.error}")
        return await _with_result(invocation, outcome, sides)
    return joined


def _is_complete(outcome: RunEnded) -> bool:
    return outcome.status in (Status.SUCCEEDED, Status.PENDING)


async def _with_result(invocation: Invocation, outcome: RunEnded, sides: Sequence[Snapshot]) -> RunEnded:
    """Joins the run's last branches. If it is not complete nothing is paid or run, so the merge may stay unchecked."""
    walk, first = invocation.walk, next(iter(invocation.config.pipeline.graph.nodes.values()))
    node = replace(first, name=FINAL_JOIN, path=FINAL_JOIN, kind="group")
    stage = StageRun.of(invocation, walk.top, node, walk.top.inputs)
    stage = replace(stage, mode=Mode.NORMAL if _is_complete(outcome) else Mode.PASSIVE)
    try:
        merged = await joins.merge(stage, sides, walk.base)
        try:
            return outcome._replace(result=await joins.checked(stage, merged))
        except Deferred:
            return outcome._replace(result=merged.snapshot, unchecked=True)
    except StageError as error:
        status = Status.FAILED if _is_complete(outcome) else outcome.status
        return outcome._replace(status=status, reason=error.reason, error=error.message, hint=error.hint)
    except Deferred:
        return outcome._replace(error="the changes so far conflict")


def with_facts_for_apply(invocation: Invocation, outcome: RunEnded) -> RunEnded:
    """Adds the replies in the result, the files that `writes` names, and the stages that left their history."""
    if not (result := outcome.result) or not invocation.workspace.needs_apply:
        return outcome
    store, repo = invocation.cache.store, invocation.workspace.repo
    replies, named, strayed = list[str](), set[str](), dict[str, Sequence[str]]()
    for writer in invocation.walk.lineage.all_writers(result):
        change = writer.result.change
        if reply := store.jobs.get(writer.result.provenance.reply or ""):
            replies += [job.id for job in store.conversation(reply)]
        if writer.writes:
            named.update(_named_by_writes(invocation, writer))
        if repo.leaves_history(change.before.head, change.after.head):
            strayed[writer.result.stage] = change.paths
    return outcome._replace(replies=replies, named_by_writes=sorted(named), left_history=strayed)


def _named_by_writes(invocation: Invocation, writer: Writer[StageRun]) -> list[str]:
    """Returns the user's uncommitted files that the stage may undo. For a script, any glob names them."""
    repo, base = invocation.workspace.repo, invocation.walk.base
    writes, head = invocation.workspace.globs(writer.writes), repo.tree_of(base.head)
    paths = [path for path in writer.result.change.paths if path in repo.differences(head, base.tree)]
    if not writer.result.provenance.cli:
        return list(filter(writes.singles_out, paths))
    return [path for path in paths if writes.names(path, repo.listing(head))]
