"""Where branches meet: their files are merged, and the checks of what was merged run on the result.

If there is a conflict, or a check fails, the agent of `workspace.resolve` is asked to mend it.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from loomfile.cache.states import has_passed
from loomfile.engine import rechecks
from loomfile.engine.context import Helper, StageRun
from loomfile.engine.lineage import Writer, checking_stages
from loomfile.engine.scope import Inputs
from loomfile.engine.stages import checks
from loomfile.engine.stages.agent import Conversation, Verify
from loomfile.engine.stages.checks import CheckFailure
from loomfile.model.digest import digest
from loomfile.model.errors import JoinError, StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode, Reason
from loomfile.spec.pipeline import Graph
from loomfile.spec.settings import Settings, agent_settings
from loomfile.templates.shell import Script
from loomfile.workspace.joins import Conflict, combine, merge_trees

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


class Merged(NamedTuple):
    snapshot: Snapshot
    unchecked: Sequence[StageRun]  # the stages whose `verify` has to run on it


async def join(stage: StageRun, sides: Sequence[Snapshot], start: Snapshot) -> Snapshot:
    """Merges and checks. `start` is what every side began from."""
    return await checked(stage, await merge(stage, sides, start))


async def merge(stage: StageRun, sides: Sequence[Snapshot], start: Snapshot) -> Merged:
    lineage, repo, distinct = stage.invocation.walk.lineage, stage.workspace.repo, _distinct(sides, start)
    writers = lineage.last_of_all(distinct or [start])
    is_new = writers[1:] and all(set(writers) != set(lineage.last_writers(side)) for side in distinct or [start])
    unchecked = checking_stages(writers) if is_new else []
    merged, others = stage.workspace.start_merge(distinct, start)
    for side in others:
        tree = merge_trees(repo, merged, side)
        if isinstance(tree, Conflict):
            writers.append(Writer(await _settle(stage, tree, merged)))
            tree = writers[-1].result.change.after.tree
        merged = combine(repo, merged, side, tree, start, stage.say_once)
    lineage.set(merged, writers)
    return Merged(merged, unchecked)


async def checked(joining: StageRun, merged: Merged) -> Snapshot:
    """Returns the merged files once they pass, as `workspace.resolve` has mended them if it had to."""
    snapshot, stages = merged
    if not stages:
        return snapshot
    try:
        # A failure that an agent was paid to mend stands, or a flaky check would throw that work away.
        await rechecks.recheck(joining, stages, snapshot, failure_stands=_was_mended(joining, stages))
    except StageError as error:
        message = f"the changes of {rechecks.listed(stages)} were merged with others, and then {error.message}"
        if not isinstance(error, CheckFailure):
            raise JoinError(error.reason, message, error.hint) from None
        if not _has_resolver(joining):
            mend = ", or have an agent mend the merge with `workspace.resolve`" * joining.workspace.has_resolver
            hint = (
                f"Each passed on its own files, and is kept. Order the stages with `needs`{mend}. "
                "For a check that is not meant to hold after a merge, set `recheck: false`."
            )
            raise JoinError(Reason.VERIFY, message, hint) from None
        result = await _mend(joining, stages, snapshot, error)
        if not result.ok:
            raise JoinError(Reason.VERIFY, f"{message}\n{result.stage} could not mend that: {result.error}") from None
        joining.invocation.add_writer(Writer(result, joining.invocation.walk.lineage.last_writers(snapshot), stages))
        return result.snapshot
    return snapshot


def furthest(graph: Graph, results: Mapping[str, StageResult]) -> list[StageResult]:
    """Returns the last stages that ended well on each branch: the final ones, if all went well."""
    passed = {name for name in graph.nodes if results[name].ended and not results[name].control.blocks}
    passed -= {waited for name in passed for waited in graph.nodes[name].waits}
    return [results[name] for name in graph.nodes if name in passed]


def _distinct(sides: Sequence[Snapshot], start: Snapshot) -> list[Snapshot]:
    by_content: dict[object, Snapshot] = {}
    for side in sides:
        if side != start:
            artifacts = digest(side.artifacts) if side.artifacts else ""
            by_content.setdefault((side.commit, side.head, side.staged, side.history, artifacts), side)
    return list(by_content.values())


async def _settle(joining: StageRun, conflict: Conflict, ours: Snapshot) -> StageResult:
    """Has the resolver settle a conflict, or raises."""
    workspace = joining.workspace
    see_both = f"Both sides are kept: see `{joining.config.project.command('diff STAGE')}`."
    if not _has_resolver(joining):
        hint = f"{see_both} Order them with `needs`, or have an agent settle it with `workspace.resolve`."
        raise JoinError(Reason.CONFLICT, str(conflict), hint)
    paths = [workspace.from_folder(path) for path in conflict.paths]
    check = (
        f"for file in {shlex.join(paths)}; do\n"
        """  if [ -f "$file" ] && grep -nHE '^(<<<<<<<|>>>>>>>) ' -- "$file"; then exit 1; fi\n"""
        "done"
    )
    prompt = SETTLE_PROMPT.format(conflict=conflict, paths="\n".join(f"- {path}" for path in paths))
    settings = _resolver_settings(joining, prompt, (Script(check, (), "look for conflict markers"),))
    settings = replace(settings, reads=tuple(f"./{path}" for path in paths) or None)
    name = _resolver_name(f"{conflict.ours} with {conflict.theirs}", conflict.paths)
    marked = Snapshot(conflict.tree, workspace.repo.commit(conflict.tree, "conflict"), ours.head)
    notice = f"{conflict}; {settings.cli} is asked to settle it"
    result = await _run_resolver(joining, name, marked, Helper(settings), notice, checks.verify)
    if not result.ok:
        message = f"{conflict}, and {result.stage} could not settle it: {result.error}"
        raise JoinError(Reason.CONFLICT, message, see_both)
    return result


async def _mend(joining: StageRun, stages: Sequence[StageRun], merged: Snapshot, failure: CheckFailure) -> StageResult:
    """Has the resolver mend merged files that fail the checks of these stages."""
    prompt = MEND_PROMPT.format(stages=", ".join(sorted({stage.node.path for stage in stages})))
    helper = Helper(_resolver_settings(joining, prompt, rechecks.distinct_scripts(stages)), evidence=failure.evidence)

    async def verify(resolver: StageRun, reply: JobRecord) -> None:
        await rechecks.recheck(resolver, stages, reply.change.after, reply.logs or reply.id)

    whose = rechecks.listed(stages)
    notice = f"the merged files fail the `verify` of {whose}; {helper.settings.cli} is asked to mend them"
    return await _run_resolver(joining, _mender_name(stages), merged, helper, notice, verify)


def _has_resolver(joining: StageRun) -> bool:
    return joining.workspace.has_resolver and joining.config.workspace.resolve is not None


def _was_mended(joining: StageRun, stages: Sequence[StageRun]) -> bool:
    """Whether a reply that mended a merge of these stages has passed its checks."""
    store = joining.cache.store
    replies = store.of_instance(_mender_name(stages)) if _has_resolver(joining) else ()
    return any(reply.change.paths and has_passed(store, reply) for reply in replies)


def _mender_name(stages: Sequence[StageRun]) -> str:
    return _resolver_name(sorted(stage.instance_id for stage in stages))


def _resolver_name(*identity: object) -> str:
    return f"resolve-{digest(*identity)[:6]}"


def _resolver_settings(joining: StageRun, prompt: str, verify: tuple[Script, ...]) -> Settings:
    assert joining.config.workspace.resolve
    cli, model = joining.config.workspace.resolve
    return agent_settings(cli=cli, model=model, prompt=prompt, verify=verify)


async def _run_resolver(
    joining: StageRun, name: str, snapshot: Snapshot, helper: Helper, notice: str, verify: Verify
) -> StageResult:
    """Runs the resolver as a stage of its own, and reports its result."""
    invocation = joining.invocation
    inputs = Inputs(snapshot, cached_approvals=joining.inputs.cached_approvals, assumed=joining.assumed)
    source = joining.config.pipeline.graph.source
    node = replace(joining.node, name=name, path=name, kind="agent", source=source, graph=None)
    scope = invocation.walk.top._replace(inputs=inputs, always=joining.always)
    mode = Mode.PASSIVE if joining.mode is Mode.PASSIVE else Mode.NORMAL
    resolver = replace(StageRun.of(invocation, scope, node, inputs), mode=mode, helper=helper)
    resolver.reset_budget()
    # Several stages may meet the same merge; the first pays, and the others reuse.
    async with invocation.locks[name]:
        resolver.say_once(notice)
        try:
            result = await Conversation(resolver, verify).run()
        finally:
            resolver.progress.lease.release()
            invocation.strategy.helper_ended(joining, resolver)
    invocation.report(result.with_control(blocks=not result.ok))
    return result
