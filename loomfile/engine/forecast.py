"""`loom plan` is the real engine with nothing run. This turns each stage's result into a forecast."""

from dataclasses import replace

from loomfile.engine.run import PlanEntry
from loomfile.engine.stage_run import StageRun
from loomfile.model.result import StageResult
from loomfile.model.status import Mode


def foresee(visit: StageRun, result: StageResult) -> StageResult:
    run = visit.run
    if run.selection.mode(visit.name) in (Mode.OFF, Mode.PASSIVE):
        return result
    forecast = visit.forecast or _judge(visit, result)
    run.forecast(visit.name, forecast)
    if visit.node.graph and result.stages is None and result.each is None:
        for path in run.pipeline.nodes:
            if path.startswith(f"{visit.node.path}."):
                run.forecast(visit.name + path.removeprefix(visit.node.path), forecast)
    if forecast.action == "reuse":
        return result
    gates = frozenset() if visit.always else visit.inputs.cached_approvals
    for gate in gates:
        verb = "has to" if forecast.action == "run" else "may have to"
        run.approvals.must_ask.setdefault(gate, PlanEntry(forecast.action, f"{visit.name} {verb} run"))
    assumed = result.assumed if forecast.action == "maybe" and result.assumed else frozenset({visit.name})
    return replace(result, assumed=assumed, reapprove=result.reapprove | gates)


def _judge(visit: StageRun, result: StageResult) -> PlanEntry:
    """For a stage that found no work of its own to do."""
    run, node = visit.run, visit.node
    parts = (*(result.each or ()), *(result.stages or {}).values())
    inside = [run.forecasts[part.stage].action for part in parts if part.stage in run.forecasts]
    if "run" in inside:
        return PlanEntry("run", f"{inside.count('run')} of the {len(inside)} inside it will run")
    if "maybe" in inside:
        return PlanEntry("maybe", f"{inside.count('maybe')} of the {len(inside)} inside it may run")
    known = node.path in run.store.nodes or (node.graph and any(p.startswith(f"{node.path}.") for p in run.store.nodes))
    if not result.ended and not known and node.stage.if_ is None:
        return PlanEntry("run", "it has not run before")
    if visit.inputs.assumed or not result.ended:
        return PlanEntry("maybe", f"it depends on {', '.join(sorted(visit.inputs.assumed)[:3]) or 'its needs'}")
    return PlanEntry("reuse", "it is current" if result.ok else f"{result.status}: {result.error}")
