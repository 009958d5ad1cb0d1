"""Calls in doubt that no call will repeat, and that may still be costing money elsewhere."""

from collections.abc import Iterator
from itertools import takewhile

from loomfile.engine.stage_run import StageRun


def abandoned(visit: StageRun, instance_id: str, cli: str, ticket: str) -> Iterator[tuple[str, str | None]]:
    """Names each since the last good reply, and gives the ticket and session of those that `cli` can cancel."""
    run = visit.run
    failed = list(takewhile(lambda job: job.outcome.reason, run.store.of_instance(instance_id)))
    for old, work in {work.call.ticket: work for work in reversed(failed)}.items():
        if old and old != ticket and work.outcome.in_doubt:
            cure = "cancelling it" if work.call.cli == cli else "cancel it there"
            run.say_once(f"its earlier call {old} may still be running on {work.call.cli}: {cure}", visit.name)
            if work.call.cli == cli:
                parent = run.store.jobs.get(work.call.parent or "")
                yield old, parent.outcome.conversation if parent else None
