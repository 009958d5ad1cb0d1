"""Running stages' `verify` commands again on files that were merged."""

from collections.abc import Sequence
from dataclasses import replace

from loomfile.cache.scripts import words_in
from loomfile.engine.lease import Lease
from loomfile.engine.limits import TimeBudget
from loomfile.engine.run import PlanEntry
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks
from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot, some_of
from loomfile.model.status import Mode
from loomfile.templates.shell import Script

OF_ONE_STAGE = frozenset({"LOOM_STAGE", "LOOM_INPUTS"})


class Recheck(StageRun):
    """The `verify` of stages that run it alike, with their environment, as a job of the stage that joins them."""

    def __init__(self, joining: StageRun, stages: Sequence[StageRun], snapshot: Snapshot, *, miss_stands: bool) -> None:
        first, run = stages[0], joining.run
        inputs = first.inputs._replace(snapshot=snapshot, cached_approvals=joining.inputs.cached_approvals)
        super().__init__(run, first.scope._replace(clocks=joining.scope.clocks), first.node, inputs)
        self.name = joining.name
        owner = joining.instance_id if joining.is_resolver else ""
        self.instance_id = f"merge-{digest([owner, *sorted(stage.instance_id for stage in stages)])}"
        self.settings = replace(first.settings, verify=distinct_scripts(stages))
        self.mode = Mode.PASSIVE if joining.mode is Mode.PASSIVE else Mode.NORMAL
        self.flow = first.flow._replace(always=joining.always)
        self.lease = Lease(run, first.name)
        self.clock = TimeBudget(sum(stage.settings.timeout or 0 for stage in stages))
        self._stages = stages
        self._miss_stands = miss_stands

    @property
    def tolerated(self) -> bool:
        return self._miss_stands

    def start(self, why: str) -> None:
        """The joining stage has not started yet, so this is only a notice."""
        self.forecast = PlanEntry("run", why)
        self.say(f"running the `verify` of {listed(self._stages)} on the merged files")


def listed(stages: Sequence[StageRun]) -> str:
    return some_of(list(dict.fromkeys(stage.name for stage in stages)), 5)


def distinct_scripts(stages: Sequence[StageRun]) -> tuple[Script, ...]:
    return tuple({script.identity: script for stage in stages for script in stage.settings.verify}.values())


def beyond(stages: Sequence[StageRun], passed: Sequence[StageRun]) -> list[StageRun]:
    """Returns those stages that have a command which is not among those that have passed."""
    done = {command for stage in passed for command in _commands(stage)}
    return [stage for stage in stages if not done.issuperset(_commands(stage))]


async def recheck(
    joining: StageRun,
    stages: Sequence[StageRun],
    snapshot: Snapshot,
    reply: str | None = None,
    *,
    miss_stands: bool = False,
) -> None:
    """Runs each distinct command once, and raises the first miss. `miss_stands` reuses a recorded miss."""
    for group in _sharing_commands(stages):
        check = Recheck(joining, group, snapshot, miss_stands=miss_stands)
        # Several stages may join the same branches; the first checks, and the others reuse.
        async with joining.run.locks[check.instance_id]:
            try:
                await checks.verify_files(check, snapshot, "the merged files have to be checked", reply)
            finally:
                check.lease.leave()
                if joining.run.dry and check.forecast:
                    joining.forecast = joining.forecast or check.forecast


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
    surroundings = _surroundings(stage)
    return [(surroundings, script.identity) for script in stage.settings.verify]


def _surroundings(stage: StageRun) -> str:
    """A digest of all that makes the same command another."""
    own = stage.settings
    services = {name: [script and script.identity for script in both] for name, both in own.services.items()}
    is_its_own = not OF_ONE_STAGE.isdisjoint(words_in(script.code for script in own.verify))
    return digest(stage.cwd, stage.env, services, repr(stage.runs_on), is_its_own and stage.instance_id)
