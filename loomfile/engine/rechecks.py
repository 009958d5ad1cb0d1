"""Running stages' `verify` commands again on files that were merged."""

from collections.abc import Sequence
from dataclasses import replace

from loomfile.cache.scripts import words_in
from loomfile.engine.context import Helper, Progress, StageRun
from loomfile.engine.jobs import Lease
from loomfile.engine.limits import TimeBudget
from loomfile.engine.stages import checks
from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot, some_of
from loomfile.model.status import Mode
from loomfile.templates.shell import Script

OF_ONE_STAGE = frozenset({"LOOM_STAGE", "LOOM_INPUTS"})


async def recheck(
    joining: StageRun,
    stages: Sequence[StageRun],
    snapshot: Snapshot,
    reply: str | None = None,
    *,
    failure_stands: bool = False,
) -> None:
    """Runs each distinct command once, and raises the first failure. `failure_stands` reuses a recorded one."""
    # Each check takes a lease of its own, which could otherwise wait for ever for the room that this one holds.
    joining.progress.lease.release()
    for group in _sharing_commands(stages):
        check = _as_job_of(joining, group, snapshot, failure_stands)
        # Several stages may join the same branches; the first checks, and the others reuse.
        async with joining.invocation.locks[check.instance_id]:
            try:
                await checks.verify_files(check, snapshot, "the merged files have to be checked", reply)
            finally:
                check.progress.lease.release()
                joining.invocation.strategy.helper_ended(joining, check)


def listed(stages: Sequence[StageRun]) -> str:
    return some_of(list(dict.fromkeys(stage.name for stage in stages)), 5)


def distinct_scripts(stages: Sequence[StageRun]) -> tuple[Script, ...]:
    return tuple({script.identity: script for stage in stages for script in stage.settings.verify}.values())


def beyond(stages: Sequence[StageRun], passed: Sequence[StageRun]) -> list[StageRun]:
    """Returns those stages that have a command which is not among those that have passed."""
    done = {command for stage in passed for command in _commands(stage)}
    return [stage for stage in stages if not done.issuperset(_commands(stage))]


def _as_job_of(joining: StageRun, stages: Sequence[StageRun], snapshot: Snapshot, failure_stands: bool) -> StageRun:
    """Returns a stage that runs these stages' `verify`, with their environment, under the joining stage's name."""
    first, owner = stages[0], joining.instance_id if joining.helper else ""
    settings = replace(first.settings, verify=distinct_scripts(stages))
    helper = Helper(settings, notice=f"running the `verify` of {listed(stages)} on the merged files")
    instance_id = f"merge-{digest([owner, *sorted(stage.instance_id for stage in stages)])}"
    check = as_helper(joining, first, snapshot, instance_id, helper, failure_stands=failure_stands)
    check.progress.budget = TimeBudget(sum(stage.settings.timeout or 0 for stage in stages))
    return check


def as_helper(
    owner: StageRun,
    stage: StageRun,
    snapshot: Snapshot,
    instance_id: str,
    helper: Helper,
    *,
    failure_stands: bool = False,
) -> StageRun:
    """Returns the stage on other files, with its own environment, under the owner's name."""
    return replace(
        stage,
        scope=stage.scope._replace(budgets=owner.scope.budgets, tolerated=failure_stands),
        inputs=stage.inputs._replace(snapshot=snapshot, cached_approvals=owner.inputs.cached_approvals),
        name=owner.name,
        instance_id=instance_id,
        mode=Mode.PASSIVE if owner.mode is Mode.PASSIVE else Mode.NORMAL,
        progress=Progress(Lease(owner.invocation.runner, stage.name)),
        flow=stage.flow._replace(always=owner.always, allow_failure=False),
        rejections=(),
        helper=helper,
    )


def _sharing_commands(stages: Sequence[StageRun]) -> list[list[StageRun]]:
    """Groups the stages that have a command in common. Each group starts from clean files."""
    groups = {stage: [stage] for stage in stages}
    first_with: dict[object, StageRun] = {}
    for stage in stages:
        for command in _commands(stage):
            ours, theirs = groups[stage], groups[first_with.setdefault(command, stage)]
            if ours is not theirs:
                theirs += ours
                groups.update(dict.fromkeys(ours, theirs))
    return list({id(group): group for group in groups.values()}.values())


def _commands(stage: StageRun) -> list[object]:
    """Returns each `verify` command, with a digest of all that makes the same command another."""
    settings = stage.settings
    services = {name: [script and script.identity for script in both] for name, both in settings.services.items()}
    is_its_own = not OF_ONE_STAGE.isdisjoint(words_in(script.code for script in settings.verify))
    where = (stage.cwd, repr(stage.runs_on), settings.sandbox)
    surroundings = digest(where, stage.env, sorted(stage.withheld), services, is_its_own and stage.instance_id)
    return [(surroundings, script.identity) for script in settings.verify]
