"""The agent of `workspace.resolve`, which settles a conflict, or mends merged files that miss their checks."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loomfile.engine import rechecks
from loomfile.engine.limits import TimeBudget
from loomfile.engine.run import Inputs, Run
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks
from loomfile.engine.stages.agent import Conversation, Verify
from loomfile.engine.stages.checks import CheckFailure
from loomfile.model.digest import digest
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode
from loomfile.spec.settings import agent_settings
from loomfile.templates.shell import Script
from loomfile.workspace.joins import Conflict

SETTLE_PROMPT = """\
{conflict}, working side by side. Settle the conflict so that the intent of both is kept.

The files are:
{paths}

Where they hold conflict markers, each side is labelled with its stage. A file without markers was \
deleted, renamed or replaced on one side. Leave no marker, and change nothing that the conflict does not call for."""

MEND_PROMPT = """\
The changes of several stages ({stages}) each passed their checks, and were then merged. The merged files fail those \
checks. Mend them so that the intent of every change is kept. Do not weaken or remove a check, and change nothing that \
the failure does not call for."""


async def settle(joining: StageRun, conflict: Conflict, ours: Snapshot) -> StageResult:
    run = joining.run
    marked = Snapshot(conflict.tree, run.workspace.repo.commit(conflict.tree, "conflict"), ours.head)
    paths = [run.workspace.from_folder(path) for path in conflict.paths]
    check = (
        f"for file in {shlex.join(paths)}; do\n"
        """  if [ -f "$file" ] && grep -nHE '^(<<<<<<<|>>>>>>>) ' -- "$file"; then exit 1; fi\n"""
        "done"
    )
    agent = _agent(
        joining,
        _name(f"{conflict.ours} with {conflict.theirs}", conflict.paths),
        marked,
        prompt=SETTLE_PROMPT.format(conflict=conflict, paths="\n".join(f"- {path}" for path in paths)),
        reads=tuple(f"./{path}" for path in paths) or None,
        verify=(Script(check, (), "look for conflict markers"),),
    )
    return await _run(joining, agent, f"{conflict}; {agent.settings.cli} is asked to settle it", checks.verify)


async def mend(joining: StageRun, stages: Sequence[StageRun], merged: Snapshot, miss: CheckFailure) -> StageResult:
    prompt = MEND_PROMPT.format(stages=", ".join(sorted({stage.node.path for stage in stages})))
    agent = _agent(joining, _mender(stages), merged, prompt=prompt, verify=rechecks.distinct_scripts(stages))
    agent.evidence = miss.evidence

    async def verify(visit: StageRun, reply: JobRecord) -> None:
        await rechecks.recheck(visit, stages, reply.change.after, reply.logs or reply.id)

    said = (
        f"the merged files fail the `verify` of {rechecks.listed(stages)}; {agent.settings.cli} is asked to mend them"
    )
    return await _run(joining, agent, said, verify)


def has_mended(run: Run, stages: Sequence[StageRun]) -> bool:
    """Whether a reply that mended a merge of these stages has passed its checks."""
    replies = run.store.of_instance(_mender(stages)) if run.provisions.resolve and stages else ()
    return any(reply.change.paths and run.store.marked("passed", reply) for reply in replies)


def _mender(stages: Sequence[StageRun]) -> str:
    return _name(sorted(stage.instance_id for stage in stages))


def _name(*identity: object) -> str:
    return f"resolve-{digest(*identity)[:6]}"


def _agent(joining: StageRun, name: str, snapshot: Snapshot, **settings: Any) -> StageRun:
    run = joining.run
    assert run.provisions.resolve
    cli, model = run.provisions.resolve
    inputs = Inputs(snapshot, cached_approvals=joining.inputs.cached_approvals, assumed=joining.inputs.assumed)
    node = replace(joining.node, name=name, path=name, kind="agent", source=run.pipeline.graph.source, graph=None)
    agent = StageRun(run, run.top._replace(inputs=inputs, always=joining.always), node, inputs)
    agent.settings = agent_settings(cli=cli, model=model, **settings)
    agent.mode = Mode.PASSIVE if joining.mode is Mode.PASSIVE else Mode.NORMAL
    agent.clock = TimeBudget(agent.settings.timeout)
    return agent


async def _run(joining: StageRun, agent: StageRun, notice: str, verify: Verify) -> StageResult:
    run = joining.run
    # Several stages may meet the same merge; the first pays, and the others reuse.
    async with run.locks[agent.name]:
        run.say_once(notice, agent.name)
        try:
            result = await Conversation(agent, verify).run()
        finally:
            agent.lease.leave()
            if agent.forecast:
                run.forecast(agent.name, agent.forecast)
    run.report(replace(result, blocks=not result.ok))
    if run.dry and agent.forecast:
        joining.inputs = joining.inputs._replace(assumed=joining.inputs.assumed | {agent.name})
    return result
