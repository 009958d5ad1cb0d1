"""Finds the conversation that a stage with `continues` starts from.

The stage always gets a fork, so the earlier conversation stays as its own stage left it. A CLI forks a conversation at
its end, which is why one that has gone on since the recorded result is not used.
"""

from typing import NamedTuple

from loomfile.engine.clis import Cli
from loomfile.engine.context import StageRun
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.state import carried


class Source(NamedTuple):
    """What a stage continues."""

    name: str  # for notices
    job: JobRecord | None = None  # the last turn, which names the conversation
    obstacle: str = ""  # why no CLI can fork it

    def obstacle_for(self, cli: Cli) -> str:
        """Says why that CLI cannot have the conversation, if there is a reason."""
        if self.job and self.job.call.cli != cli.name:
            return f"it is {self.job.call.cli}'s, and this call is to {cli.name}"
        return self.obstacle or ("" if cli.adapter.forks else f"{cli.name} cannot fork one")

    def turn_for(self, cli: Cli) -> JobRecord | None:
        """Returns the turn to fork, if that CLI can."""
        return None if self.obstacle_for(cli) else self.job


def continued(stage: StageRun) -> StageResult | None:
    """Returns the result of the stage that `continues` names."""
    return stage.scope.find(stage.node.continues) if stage.node.continues and not stage.helper else None


def key_part(stage: StageRun) -> list[str | None] | None:
    """Returns what stands for the continued stage in a key: its result, and the turn that its conversation ended on."""
    if (result := continued(stage)) is None:
        return None
    job = _last_turn(stage, result)  # not the conversation's id, which an export leaves out
    return [result.id, job and (job.logs or job.id)]


def source_of(stage: StageRun) -> Source | None:
    """Returns what the stage continues: an earlier stage, or for a dispatched task an earlier run."""
    if result := continued(stage):
        if not ((job := _last_turn(stage, result)) and job.outcome.conversation):
            return Source(result.stage, obstacle="there is none here")
        has_gone_on = carried.has_gone_on(stage.cache.store, job)
        return Source(result.stage, job, "it has gone on since that result" * has_gone_on)
    if not stage.helper and (job := carried.read_turn(stage.config.project)):
        return Source(f"run {job.run}", job)
    return None


def _last_turn(stage: StageRun, result: StageResult) -> JobRecord | None:
    return carried.last_turn(stage.cache.store, [*result.provenance.job_ids, result.provenance.reply or ""])
