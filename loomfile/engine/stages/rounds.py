"""When a repeating group has to stop although `until` is false: its rounds ran out, or they no longer do anything."""

from collections.abc import Iterator, Sequence

from loomfile.engine import handoffs
from loomfile.engine.context import StageRun
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Reason, Status
from loomfile.model.text import stable_id

IDLE_ROUNDS = 3


class Rounds:
    """The rounds of one group. Each reason to stop holds until it has been reported; the next `loom up` goes on."""

    def __init__(self, stage: StageRun) -> None:
        self._stage = stage
        self._granted = stage.settings.rounds
        self._tree = stage.inputs.snapshot.tree
        self._last: object = None  # the last round's files and replies
        self._alike = 0  # how many rounds in a row have had those

    def require_another(
        self, number: int, results: Sequence[StageResult], after: Snapshot, parts: Sequence[StageResult]
    ) -> None:
        """Raises unless a round may follow this one, which gave `results`. `parts` has those of every round."""
        stage, replies = self._stage, list(_replies(results))
        said = [(reply.stage, reply.status, stable_id(reply.text), reply.outputs) for reply in replies]
        artifacts = {path: entry[:2] for path, entry in after.artifacts.items()}
        if changes := [result.change for result in results if result.change.digest]:
            # In place the folder may be further on than a round that is reused, so its own changes have to tell.
            self._tree = stage.workspace.combined(stage.inputs.snapshot, changes, after).after.tree
        this = (said, self._tree, artifacts) if replies else None
        self._last, self._alike = this, self._alike + 1 if this and this == self._last else 1
        go_on = f"`{stage.config.project.command('up')}`"
        if self._alike >= IDLE_ROUNDS:
            if not self._has_gone_on(number, replies):
                message = f"the last {IDLE_ROUNDS} rounds gave the same files and replies, and `until` is still false"
                self._stop(parts, message, f"Mend what the agents cannot, or their prompts. Then {go_on} goes on.")
            self._alike = 0
        if number >= self._granted:
            message = f"`until` is still false after {number} round{'s' * (number > 1)}"
            self._stop(parts, message, f"{go_on} grants {stage.settings.rounds} more.")
            self._granted, self._alike = self._granted + stage.settings.rounds, 0

    def _stop(self, parts: Sequence[StageResult], message: str, hint: str) -> None:
        """Raises, unless an earlier invocation has reported that the group stopped here."""
        stage = self._stage
        # Shell stages may run anew in each run, so where there are replies they alone identify the attempt.
        attempt = digest(stage.instance_id, reply_ids(stage, parts) or [part.provenance.job_ids for part in parts])
        if stage.cache.report_now(attempt) or stage.tolerated:
            raise StageError(Reason.UNTIL, message, "" if stage.tolerated else hint)

    def _has_gone_on(self, number: int, replies: Sequence[StageResult]) -> bool:
        """Whether the next round was paid for after these replies, as it was before loom stopped idle loops."""
        store = self._stage.cache.store
        following = store.instances_under(f"{self._stage.instance_id}#{number + 1}.")
        later = [job.id for one in following for job in store.of_instance(one) if job.kind == "agent" and not job.logs]
        ours = [job_id for reply in replies for job_id in reply.provenance.job_ids if job_id in store.jobs]
        ours = [job_id for job_id in ours if store.jobs[job_id].kind == "agent"]
        return bool(later and ours) and max(map(_order, later)) > max(map(_order, ours))


def _order(job_id: str) -> tuple[str, int]:
    run, _, number = job_id.partition("/")
    return run, int(number)


def _replies(results: Sequence[StageResult]) -> Iterator[StageResult]:
    """Yields the results of the agents among these stages, and inside them."""
    for result in results:
        if result.provenance.cli:
            yield result
        inner = result.parts.stages or {}
        yield from _replies([*(result.parts.each or ()), *(inner[name] for name in sorted(inner))])


def reply_ids(stage: StageRun, parts: Sequence[StageResult]) -> list[str]:
    """Returns the ids of the parts' replies. One that was kept on other files goes by the id that it first had."""
    jobs, ids = stage.cache.store.jobs, filter(None, (part.provenance.reply for part in parts))
    return [(one in jobs and jobs[one].logs) or one for one in ids]


def require_a_stage_ran(number: int, results: Sequence[StageResult]) -> None:
    """Fails a round in which every stage was skipped: it did nothing that `until` could judge."""
    leaves = list(results)
    while any(result.parts.stages for result in leaves):  # a group succeeds even if all its stages were skipped
        leaves = [inner for result in leaves for inner in (result.parts.stages or {"": result}).values()]
    if all(result.status is Status.SKIPPED for result in leaves):
        whys = "".join(f"\n- {handoffs.short_name(result)}: {result.error}" for result in leaves)
        hint = "Let one stage run in every round. To skip the whole loop, give the group an `if`."
        raise StageError(Reason.UNTIL, f"every stage of round {number} was skipped:{whys}", hint)
