"""`loom plan`: the engine, with nothing run and nothing recorded."""

from collections.abc import Sequence
from typing import NamedTuple

import trio

from loomfile.engine.approvals import Askers, PlanEntry
from loomfile.engine.forecast import Forecast
from loomfile.engine.invocation import walk
from loomfile.engine.plan import Plan
from loomfile.engine.selection import Selection
from loomfile.model.errors import UsageError
from loomfile.model.items import ItemNames
from loomfile.model.names import containers_of, path_of
from loomfile.ops.preparation import Prepared, make_invocation, prepare
from loomfile.ops.resume import Options
from loomfile.ops.target import Target
from loomfile.state.events import (
    BaseChanged,
    Event,
    JobStarted,
    Listener,
    StagesDeclared,
)
from loomfile.state.journal import Journal, RunState, read_run
from loomfile.state.store import JobStore
from loomfile.workspace.in_place import InPlace


class Planned(NamedTuple):
    stages: dict[str, Forecast]
    notes: list[str]  # that `loom up` would open with
    items: ItemNames


def plan(target: Target, options: Options, strategy: Plan | None = None) -> Planned:
    """Returns what each stage would do."""
    project = target.open_project()
    project.create()
    prepared = prepare(target.load(), project, options, writer=False)
    notes, items = prepared.notes + prepared.decision.notes, ItemNames()

    def note(event: Event) -> None:
        if isinstance(event, BaseChanged):
            notes.append(items.in_message(event.why))
        elif isinstance(event, StagesDeclared):
            items.declare(event.parent, event.values)

    stages = plan_entries(prepared, [note], strategy)
    try:
        prepared.config.selection.require_named_items()
    except UsageError as error:
        if not any(one.action == "run" for one in stages.values()):
            raise
        notes.append(f"{error.message}, unless a stage that has to run changes its list")
    return Planned(stages, notes, items)


def plan_entries(
    prepared: Prepared, listeners: Sequence[Listener] = (), strategy: Plan | None = None
) -> dict[str, Forecast]:
    project, last, origin = prepared.config.project, prepared.decision.continues, prepared.decision.origin
    inherited = (JobStarted(job) for job in prepared.inherited_jobs())
    state = read_run(project, last.id) if last else RunState("plan", inherited)
    strategy = strategy or Plan(state.jobs[job_id] for job_id in state.open_jobs)
    journal = Journal(state, None, listeners)
    invocation = make_invocation(prepared, journal, JobStore(project.results), strategy, Askers())
    trio.run(lambda: walk(invocation, origin, continued=False))
    entries = {name: strategy.entries[name] for name in state.names() if name in strategy.entries} | strategy.entries
    if isinstance(prepared.workspace, InPlace):
        _mind_shared_folder(prepared.config.selection, entries)
    elif invocation.walk.base != origin:
        _mind_applied_base(prepared, entries)
    return strategy.calls.forecasts(entries, prepared.config.pipeline, invocation.cache.store)


def _mind_applied_base(prepared: Prepared, entries: dict[str, PlanEntry]) -> None:
    """Turns `reuse` into `maybe` if an applied script runs, since other changes would move the run to the checkout."""
    scripts = {path for path, node in prepared.config.pipeline.nodes.items() if node.kind == "shell"}
    applied = scripts & {step.stage for step in prepared.decision.start.expected}
    if running := [name for name, one in entries.items() if one.action == "run" and path_of(name) in applied]:
        reused = [name for name, one in entries.items() if one.action == "reuse"]
        entries.update(dict.fromkeys(reused, PlanEntry("maybe", f"{running[0]} may not give what was applied")))


def _mind_shared_folder(selection: Selection, entries: dict[str, PlanEntry]) -> None:
    """Turns `reuse` into `maybe` where a stage that runs in place may first change the files."""
    leaves = [name for name in entries if selection.is_leaf(name)]
    running = [name for name in leaves if entries[name].action != "reuse"]
    safe = [name for name in leaves if entries[name].action == "reuse"]
    seen: set[str] = set()
    for name in running:  # it grows as stages turn out not to be safe
        if safe and path_of(name) not in seen:
            seen.add(path_of(name))
            ended = selection.before([path_of(name)])
            unsafe = [other for other in safe if path_of(other) not in ended]
            safe = [other for other in safe if path_of(other) in ended]
            entries.update(dict.fromkeys(unsafe, PlanEntry("maybe", f"{name} may change its files")))
            running += unsafe
        for container in containers_of(name):
            if container in entries and entries[container].action == "reuse":
                entries[container] = PlanEntry("maybe", "stages inside it may run")
