"""What a walk of the graph comes to: the run's status, its merged result, and what `loom apply` has to know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from loomfile.engine import joins
from loomfile.engine.lineage import Writer
from loomfile.engine.run import Run
from loomfile.engine.stage_run import Deferred, StageRun
from loomfile.engine.stages.group import standing
from loomfile.model.errors import StageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode, Status

FINAL_JOIN = "result"  # stands where a stage's name would, in its notices and jobs


async def outcome_of(run: Run, results: Mapping[str, StageResult], *, continued: bool) -> dict[str, Any]:
    """Returns the fields of the `end` event."""
    in_order = [results[name] for name in run.pipeline.graph.nodes]
    finals = joins.furthest(run.pipeline.graph, results)
    status, _ = standing(in_order)
    partial = status is Status.PENDING or run.stale
    if partial and status in (Status.PENDING, Status.SUCCEEDED):
        # A run that was under way stays open for the rest of its stages.
        status = Status.PENDING if continued else Status.SUCCEEDED
    outcome: dict[str, Any] = {"status": status, "partial": partial, "finals": [r.stage for r in finals]}
    stages, targets = run.journal.state.stages, run.selection.targets
    if run.selection.fresh and all(
        name in stages and stages[name].status not in (Status.PENDING, Status.WAITING) for name in targets
    ):
        outcome["command"] = "up"  # `loom run` once more would pay for them again
    complete = status in (Status.SUCCEEDED, Status.PENDING)
    sides = [result.snapshot for result in finals]
    parts = [snapshot for result in in_order for snapshot in result.finished_parts]
    merged = await _final_join(run, [*sides, *parts], complete=complete)
    if "result" not in merged and parts and not complete:
        run.journal.notice(f"the result leaves out the items that succeeded: {merged['error']}")
        merged = await _final_join(run, sides, complete=complete)
    if "reason" in merged and complete:
        outcome["status"] = Status.FAILED
    return outcome | merged


async def _final_join(run: Run, sides: Sequence[Snapshot], *, complete: bool) -> dict[str, Any]:
    """For a run that is not complete nothing is paid or run, so the merge may stay unchecked."""
    node = replace(next(iter(run.pipeline.graph.nodes.values())), name=FINAL_JOIN, path=FINAL_JOIN, kind="group")
    visit = StageRun(run, run.top, node, run.top.inputs)
    visit.mode = Mode.NORMAL if complete else Mode.PASSIVE
    try:
        merged = await joins.merge(visit, sides, run.base)
        try:
            snapshot = await joins.checked(visit, merged)
        except Deferred:
            return {"result": merged.snapshot, "unchecked": True, **_for_apply(run, merged.snapshot)}
    except StageError as error:
        return {"reason": error.reason, "error": error.message, "hint": error.hint}
    except Deferred:
        return {"error": "the changes so far conflict"}
    return {"result": snapshot, **_for_apply(run, snapshot)}


def _for_apply(run: Run, result: Snapshot) -> dict[str, Any]:
    """The replies in the result, the files that `writes` names, and the stages that left their history."""
    if run.in_place or run.dry:
        return {}
    replies, named, strayed = list[str](), set[str](), dict[str, Sequence[str]]()
    for writer in run.lineage.all_writers(result):
        change = writer.result.change
        if reply := run.store.jobs.get(writer.result.reply or ""):
            replies += [job.id for job in run.store.conversation(reply)]
        if writer.writes:
            named.update(_named_by_writes(run, writer))
        if run.workspace.repo.leaves_history(change.before.head, change.after.head):
            strayed[writer.result.stage] = change.paths
    return {"replies": replies, "named_by_writes": sorted(named), "left_history": strayed}


def _named_by_writes(run: Run, writer: Writer) -> list[str]:
    """The user's uncommitted files that the stage may undo. A script does as it was told, so any glob will do."""
    repo, writes = run.workspace.repo, run.workspace.globs(writer.writes)
    head = repo.tree_of(run.base.head)
    paths = [path for path in writer.result.change.paths if path in repo.differences(head, run.base.tree)]
    if not writer.result.cli:
        return list(filter(writes.singles_out, paths))
    return [path for path in paths if writes.names(path, repo.listing(head))]
