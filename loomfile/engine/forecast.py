"""`loom plan` is the real engine with nothing run. This turns each stage's result into a forecast."""

from dataclasses import replace

from loomfile.engine.run import Forecast
from loomfile.engine.visit import Visit
from loomfile.model.result import Result
from loomfile.reuse.selection import Mode


def foresee(visit: Visit, result: Result) -> Result:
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
    gates = frozenset() if visit.always else visit.inputs.borrowed
    for gate in gates:
        verb = "has to" if forecast.action == "run" else "may have to"
        run.people.must_ask.setdefault(gate, Forecast(forecast.action, f"{visit.name} {verb} run"))
    unsure = result.unsure if forecast.action == "maybe" and result.unsure else frozenset({visit.name})
    return replace(result, unsure=unsure, asks_again=result.asks_again | gates)


def _judge(visit: Visit, result: Result) -> Forecast:
    """For a stage that found no work of its own to do."""
    run, node = visit.run, visit.node
    parts = (*(result.each or ()), *(result.stages or {}).values())
    inside = [run.forecasts[part.stage].action for part in parts if part.stage in run.forecasts]
    if "run" in inside:
        return Forecast("run", f"{inside.count('run')} of the {len(inside)} inside it will run")
    if "maybe" in inside:
        return Forecast("maybe", f"{inside.count('maybe')} of the {len(inside)} inside it may run")
    known = node.path in run.store.nodes or (node.graph and any(p.startswith(f"{node.path}.") for p in run.store.nodes))
    if not result.ended and not known and node.stage.if_ is None:
        return Forecast("run", "it has not run before")
    if visit.inputs.unsure or not result.ended:
        return Forecast("maybe", f"it depends on {', '.join(sorted(visit.inputs.unsure)[:3]) or 'its needs'}")
    return Forecast("reuse", "it is current" if result.ok else f"{result.status}: {result.error}")
