"""Where branches meet: their files are merged, and `workspace.resolve` has an agent settle conflicts."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from loomfile.engine.agent import run_agent
from loomfile.engine.run import Inputs
from loomfile.engine.turns import Clock
from loomfile.engine.visit import Visit
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.files import Files
from loomfile.model.status import Reason
from loomfile.reuse.selection import Mode
from loomfile.spec.settings import Settings, agent_settings
from loomfile.spec.shell import Script
from loomfile.workspace.joins import Conflict, combine, merge_histories, merge_trees

RESOLVE_PROMPT = """\
{conflict}, working side by side. Settle the conflict so that the intent of both is kept.

The files are:
{paths}

Where they hold conflict markers, each side is labelled with its stage. A file without markers was \
deleted, renamed or replaced on one side. Leave no marker, and change nothing that the conflict does not call for."""


async def join(visit: Visit, sides: Sequence[Files], start: Files) -> Files:
    """`start` is what every side began from."""
    run, distinct = visit.run, list[Files]()
    seen = set()
    for side in sides:
        identity = (
            side.commit,
            side.head,
            side.staged,
            side.history,
            digest(side.artifacts) if side.artifacts else "",
        )
        if side != start and identity not in seen:
            seen.add(identity)
            distinct.append(side)
    if run.in_place:
        return start._replace(history=merge_histories(*distinct) or start.history)
    joined = distinct[0] if distinct else start
    for side in distinct[1:]:
        tree = merge_trees(run.workspace.repo, joined, side)
        if isinstance(tree, Conflict):
            tree = await _resolve(visit, tree, joined)
        joined = combine(run.workspace.repo, joined, side, tree, start, lambda said: run.say_once(said, visit.name))
    return joined


async def _resolve(visit: Visit, conflict: Conflict, ours: Files) -> str:
    run = visit.run
    see_both = f"Both sides are kept: see `{run.line.command('diff STAGE')}`."
    if run.provisions.resolve is None:
        hint = f"{see_both} Order them with `needs`, or have an agent settle it with `workspace.resolve`."
        raise StageError(Reason.CONFLICT, str(conflict), hint)
    marked = Files(conflict.tree, run.workspace.repo.commit(conflict.tree, "conflict"), ours.head)
    inputs = Inputs(marked, borrowed=visit.inputs.borrowed, unsure=visit.inputs.unsure)
    sides = f"{conflict.ours} with {conflict.theirs}"
    name = "resolve-" + digest(sides, conflict.paths)[:6]
    node = replace(visit.node, name=name, path=name, kind="agent", source=run.pipeline.graph.source, graph=None)
    agent = Visit(run, run.top._replace(inputs=inputs, always=visit.always), node, inputs)
    agent.settings = _settings(agent, conflict)
    agent.mode = Mode.PASSIVE if visit.mode is Mode.PASSIVE else Mode.NORMAL
    agent.clock = Clock(agent.settings.timeout)
    # Several stages may meet the same conflict; the first pays, and the others reuse.
    async with run.locks[name]:
        run.say_once(f"{conflict}; {agent.settings.cli} is asked to settle it", name)
        try:
            result = await run_agent(agent)
        finally:
            agent.seat.leave()
            if agent.forecast:
                run.forecast(name, agent.forecast)
    run.report(result)
    if not result.ok:
        raise StageError(Reason.CONFLICT, f"{conflict}, and {name} could not settle it: {result.error}", see_both)
    if run.dry and agent.forecast:
        visit.inputs = visit.inputs._replace(unsure=visit.inputs.unsure | {name})
    return result.change.after.tree


def _settings(agent: Visit, conflict: Conflict) -> Settings:
    run = agent.run
    assert run.provisions.resolve
    paths = [run.workspace.from_folder(path) for path in conflict.paths]
    check = (
        f"for file in {shlex.join(paths)}; do\n"
        """  if [ -f "$file" ] && grep -nHE '^(<<<<<<<|>>>>>>>) ' -- "$file"; then exit 1; fi\n"""
        "done"
    )
    cli, model = run.provisions.resolve
    return agent_settings(
        prompt=RESOLVE_PROMPT.format(conflict=conflict, paths="\n".join(f"- {path}" for path in paths)),
        cli=cli,
        model=model,
        reads=tuple(f"./{path}" for path in paths) or None,
        verify=(Script(check, (), "look for conflict markers"),),
    )
