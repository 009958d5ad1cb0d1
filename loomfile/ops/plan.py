"""`loom plan`: the engine, with nothing run and nothing recorded."""

import re
from collections.abc import Sequence

import trio

from loomfile.engine.invocation import foresee_all
from loomfile.engine.run import Approvals, PlanEntry
from loomfile.engine.selection import Selection
from loomfile.model.names import path_of
from loomfile.ops.preparation import Preparation
from loomfile.ops.resume import Options
from loomfile.ops.target import Target
from loomfile.state.events import BaseChanged, Event, JobStarted, Listener
from loomfile.state.journal import Journal, RunState, read_run
from loomfile.state.store import JobStore


def plan(target: Target, options: Options) -> tuple[dict[str, PlanEntry], list[str]]:
    project = target.open_project()
    project.create()
    prepared = Preparation(target.load(), project, options, dry=True)
    notes = prepared.notes + prepared.opening.notes

    def note(event: Event) -> None:
        if isinstance(event, BaseChanged):
            notes.append(event.why)

    return forecast(prepared, [note]), notes


def forecast(prepared: Preparation, listeners: Sequence[Listener] = ()) -> dict[str, PlanEntry]:
    project, last = prepared.project, prepared.opening.continues
    inherited = (JobStarted(job) for job in prepared.inherited_jobs())
    state = read_run(project, last.id) if last else RunState("plan", inherited)
    run = prepared.run(Journal(state, None, listeners), JobStore(project.results), Approvals(), dry=True)
    trio.run(foresee_all, run)
    forecasts = {name: run.forecasts[name] for name in state.names() if name in run.forecasts} | run.forecasts
    if run.in_place:
        _mind_shared_folder(prepared.selection, forecasts)
    elif run.base != run.origin:
        _mind_applied_base(prepared, forecasts)
    return forecasts


def _mind_applied_base(prepared: Preparation, forecasts: dict[str, PlanEntry]) -> None:
    """After an apply, a stage that gives other changes than it did then has every stage start from the checkout."""
    scripts = {path for path, node in prepared.pipeline.nodes.items() if node.kind == "shell"}
    applied = scripts & {step.stage for step in prepared.opening.start.expected}
    if running := [name for name, one in forecasts.items() if one.action == "run" and path_of(name) in applied]:
        reused = [name for name, one in forecasts.items() if one.action == "reuse"]
        forecasts.update(dict.fromkeys(reused, PlanEntry("maybe", f"{running[0]} may not give what was applied")))


def _mind_shared_folder(selection: Selection, forecasts: dict[str, PlanEntry]) -> None:
    """In place, a stage that runs may change the files of any stage that has not ended by then."""
    leaves = [name for name in forecasts if selection.is_leaf(name)]
    running = [name for name in leaves if forecasts[name].action != "reuse"]
    safe = [name for name in leaves if forecasts[name].action == "reuse"]
    seen: set[str] = set()
    for name in running:  # it grows as stages turn out not to be safe
        if safe and path_of(name) not in seen:
            seen.add(path_of(name))
            ended = selection.before([path_of(name)])
            unsafe = [other for other in safe if path_of(other) not in ended]
            safe = [other for other in safe if path_of(other) in ended]
            forecasts.update(dict.fromkeys(unsafe, PlanEntry("maybe", f"{name} may change its files")))
            running += unsafe
        for container in (name[: step.start()] for step in re.finditer(r"[.[]", name)):
            if container in forecasts and forecasts[container].action == "reuse":
                forecasts[container] = PlanEntry("maybe", "stages inside it may run")
