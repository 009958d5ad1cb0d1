"""One `loom up`, from taking over what an earlier one left to the event that ends it. Owns the nurseries."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from loomfile.engine.approvals import hear_questions
from loomfile.engine.graph import run_graph
from loomfile.engine.jobs import Jobs
from loomfile.engine.outcome import outcome_of
from loomfile.engine.run import Run
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Mode, Status
from loomfile.state.answers import read_answer
from loomfile.state.events import RunEnded
from loomfile.state.project import STOP


@asynccontextmanager
async def attended(jobs: Jobs, wake: Callable[[], None] = lambda: None) -> AsyncIterator[trio.CancelScope]:
    """Runs the keeper and follows the jobs left open. Ctrl-C, SIGTERM and `loom down` cancel the scope."""
    with suppress(FileExistsError):
        os.mkfifo(jobs.project.bell, 0o600)

    async def serve() -> None:
        with trio.CancelScope(shield=True):
            await jobs.keeper.serve()

    async def hear_signals(signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            work.cancel()

    async def hear_bell(bell: int) -> None:
        while True:
            await trio.lowlevel.wait_readable(bell)
            if STOP in os.read(bell, 4096):
                work.cancel()
            wake()

    work = trio.CancelScope()
    bell = os.open(jobs.project.bell, os.O_RDWR | os.O_NONBLOCK)
    try:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as helpers:
                helpers.start_soon(serve)
                helpers.start_soon(hear_signals, signals)
                helpers.start_soon(hear_bell, bell)
                try:
                    with work:
                        async with trio.open_nursery() as nursery:
                            jobs.adopt_open_jobs(nursery)
                            with jobs.guarded():
                                yield work
                finally:
                    await jobs.leave_clusters()
                    jobs.keeper.close()
                    helpers.cancel_scope.cancel()
    finally:
        os.close(bell)


async def stop_open_jobs(jobs: Jobs) -> None:
    """With no engine to do it. One that has finished is recorded like any other."""
    jobs.giving_up = True
    async with attended(jobs) as work:
        work.cancel()


async def sit(run: Run, *, continued: bool, beside: Callable[[], Awaitable[None]] | None = None) -> None:
    """`beside` runs throughout, and is waited for after the run's last event."""
    async with trio.open_nursery() as nursery:
        if beside:
            nursery.start_soon(beside)
        ending: dict[str, Any] = {"status": Status.CANCELLED}
        async with attended(run.jobs, run.approvals.ring), trio.open_nursery() as listeners:
            listeners.start_soon(hear_questions, run)
            with run.jobs.guarded():
                outcome = await _go_as_far_as_possible(run, continued)
                await _settle_strays(run)
            ending = outcome
            listeners.cancel_scope.cancel()
        _close(run, ending)


async def _go_as_far_as_possible(run: Run, continued: bool) -> dict[str, Any]:
    while True:
        outcome = await _walk(run, continued)
        asks = run.journal.state.open_asks.values()
        answered_meanwhile = any(read_answer(run.project, run.id, ask.id) for ask in asks)
        if outcome["status"] is not Status.WAITING or not answered_meanwhile:
            return outcome


async def foresee_all(run: Run) -> None:
    await _walk(run, continued=False)


async def _walk(run: Run, continued: bool) -> dict[str, Any]:
    """Walks the graph, and once more if the trial of an old base has held stages back or has failed."""
    while True:
        run.trial.deferred.clear()
        scope, _ = await run_graph(run, run.top)
        outcome = await outcome_of(run, scope.results, continued=continued)
        if why := run.trial.objection(waiting=bool(run.journal.state.open_asks) or run.approvals.would_ask):
            run.move_to_checkout(f"{why}, so the run works on today's checkout (--replace redoes the applied result)")
        elif run.trial.holds_stages_back or not run.trial.deferred:
            return outcome
        run.forecasts.clear()


async def _settle_strays(run: Run) -> None:
    """Processes from an earlier `loom up` that no stage has asked for."""
    for instance_id, (intent, _, _) in list(run.jobs.adopted.items()):
        wanted = run.selection.mode(intent.stage) in (Mode.OFF, Mode.PASSIVE)
        if instance_id in run.jobs.adopted:
            doing = "waiting for" if wanted else "nothing needs it now; stopping"
            run.journal.notice(f"{doing} the process that an earlier `loom up` left", intent.stage)
        await run.jobs.settle(instance_id, stop=not wanted)


def _close(run: Run, ending: dict[str, Any]) -> None:
    """Success is recorded last."""
    state, workspace = run.journal.state, run.workspace
    if run.in_place:
        ending["result"] = left = workspace.checkout()
        current = [job for job in run.used.values() if job.id not in run.cache.unsettled]
        run.store.mark("left", current, left.to_json())
        if replies := [job for job in current if job.kind == "agent"]:
            run.store.mark("head", replies, workspace.repo.head())
    # A script that made a tag would fail to make it again, so the refs that later stages made do not outdate it.
    if makers := [job for job in run.used.values() if run.store.marked("refs", job)]:
        run.store.mark("refs", makers, workspace.repo.refs_digest())
    result: Snapshot | None = ending.get("result")
    workspace.pins.add([*run.snapshots, *([result] if result else [])])
    if result:
        ending |= {"digest": workspace.content_digest(result.tree)}
    if ending["status"] is Status.SUCCEEDED and not ending.get("partial"):
        _retire_overtaken(run)
    waiting = () if ending["status"] is Status.CANCELLED else state.open_asks.values()
    workspace.release_claims(keep=[run.project.ask_marker(run.id, ask.id) for ask in waiting])
    run.journal.record(RunEnded(**ending), sync=True)


def _retire_overtaken(run: Run) -> None:
    """A script may undo what it did before, so its rounds and revisions that this run left out count no more."""
    ran = {job.node for job in run.used.values() if job.kind == "shell" and job.run == run.id}
    slots = {job.instance_id for job in run.used.values()}
    others = (w for w in run.store.jobs.values() if w.kind == "shell" and w.node in ran and w.instance_id not in slots)
    run.store.mark("retired", others)
