"""Where branches meet: their files are merged, and the checks of what was merged run on the result."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loomfile.engine import rechecks, resolver
from loomfile.engine.lineage import Writer
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages.checks import CheckFailure
from loomfile.model.digest import digest
from loomfile.model.errors import JoinError, StageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Reason
from loomfile.spec.pipeline import Graph
from loomfile.workspace.joins import Conflict, combine, merge_histories, merge_trees


class Merged(NamedTuple):
    snapshot: Snapshot
    unchecked: Sequence[StageRun]  # the stages whose `verify` has to run on them


async def join(visit: StageRun, sides: Sequence[Snapshot], start: Snapshot) -> Snapshot:
    """Merges and checks. `start` is what every side began from."""
    return await checked(visit, await merge(visit, sides, start))


async def merge(visit: StageRun, sides: Sequence[Snapshot], start: Snapshot) -> Merged:
    run, distinct = visit.run, _distinct(sides, start)
    writers = run.lineage.last_of_all(distinct or [start])
    is_new = writers[1:] and all(set(writers) != set(run.lineage.last_writers(side)) for side in distinct or [start])
    unchecked = checking_stages(writers) if is_new else []
    if run.in_place:
        snapshot = start._replace(history=merge_histories(*distinct) or start.history)
    else:
        snapshot = distinct[0] if distinct else start
        for side in distinct[1:]:
            tree = merge_trees(run.workspace.repo, snapshot, side)
            if isinstance(tree, Conflict):
                writers.append(Writer(await _settled(visit, tree, snapshot)))
                tree = writers[-1].result.change.after.tree
            snapshot = combine(
                run.workspace.repo, snapshot, side, tree, start, lambda said: run.say_once(said, visit.name)
            )
    run.lineage.set(snapshot, writers)
    return Merged(snapshot, unchecked)


def checking_stages(writers: Sequence[Writer]) -> list[StageRun]:
    return list(dict.fromkeys(stage for writer in writers for stage in writer.checked_by))


async def checked(visit: StageRun, merged: Merged) -> Snapshot:
    """Returns the merged files once they pass, as `workspace.resolve` has mended them if it had to."""
    run, (snapshot, stages) = visit.run, merged
    try:
        # A miss that an agent was paid to mend stands, or a flaky check would throw that work away.
        await rechecks.recheck(visit, stages, snapshot, miss_stands=resolver.has_mended(run, stages))
    except StageError as error:
        message = f"the changes of {rechecks.listed(stages)} were merged with others, and then {error.message}"
        if not isinstance(error, CheckFailure):
            raise JoinError(error.reason, message, error.hint) from None
        if run.provisions.resolve is None or run.in_place:
            mend = "" if run.in_place else ", or have an agent mend the merge with `workspace.resolve`"
            hint = (
                f"Each passed on its own files, and is kept. Order the stages with `needs`{mend}. "
                "For a check that is not meant to hold after a merge, set `recheck: false`."
            )
            raise JoinError(Reason.VERIFY, message, hint) from None
        result = await resolver.mend(visit, stages, snapshot, error)
        if not result.ok:
            raise JoinError(Reason.VERIFY, f"{message}\n{result.stage} could not mend that: {result.error}") from None
        run.add_writer(Writer(result, run.lineage.last_writers(snapshot), tuple(stages)))
        return result.snapshot
    return snapshot


def furthest(graph: Graph, results: Mapping[str, StageResult]) -> list[StageResult]:
    """Returns the last stages that ended well on each branch: the final ones, if all went well."""
    passed = {name for name in graph.nodes if results[name].ended and not results[name].blocks}
    passed -= {waited for name in passed for waited in graph.nodes[name].waits}
    return [results[name] for name in graph.nodes if name in passed]


def _distinct(sides: Sequence[Snapshot], start: Snapshot) -> list[Snapshot]:
    by_content: dict[object, Snapshot] = {}
    for side in sides:
        if side != start:
            artifacts = digest(side.artifacts) if side.artifacts else ""
            by_content.setdefault((side.commit, side.head, side.staged, side.history, artifacts), side)
    return list(by_content.values())


async def _settled(visit: StageRun, conflict: Conflict, ours: Snapshot) -> StageResult:
    see_both = f"Both sides are kept: see `{visit.run.project.command('diff STAGE')}`."
    if visit.run.provisions.resolve is None:
        hint = f"{see_both} Order them with `needs`, or have an agent settle it with `workspace.resolve`."
        raise JoinError(Reason.CONFLICT, str(conflict), hint)
    result = await resolver.settle(visit, conflict, ours)
    if not result.ok:
        raise JoinError(
            Reason.CONFLICT, f"{conflict}, and {result.stage} could not settle it: {result.error}", see_both
        )
    return result
