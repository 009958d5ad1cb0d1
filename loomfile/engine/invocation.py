"""One invocation, from taking over what an earlier one left to the event that ends it. It owns the nurseries."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import trio

from loomfile.engine import edits
from loomfile.engine.context import Invocation, Walk
from loomfile.engine.jobs import JobRunner
from loomfile.engine.outcome import outcome_of, with_facts_for_apply
from loomfile.engine.walk import run_graph
from loomfile.model.errors import LoomError
from loomfile.model.snapshot import Snapshot, some_of
from loomfile.model.status import Mode, Status
from loomfile.state.events import (
    BaseChanged,
    RunEnded,
)
from loomfile.state.project import STOP


async def invoke(
    invocation: Invocation, origin: Snapshot, *, continued: bool, beside: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Takes the run as far as it can go. `beside` runs throughout, and is waited for after the last event."""
    runner, approvals = invocation.runner, invocation.approvals

    def wake() -> None:
        approvals.wake()
        invocation.requests.reload()

    async with trio.open_nursery() as nursery:
        if beside:
            nursery.start_soon(beside)
        ending = RunEnded(Status.CANCELLED)
        async with _supervised(runner, wake), trio.open_nursery() as listeners:
            listeners.start_soon(approvals.serve_questions)
            with runner.guarded():
                outcome = await walk(invocation, origin, continued=continued)
                await _settle_unclaimed(invocation)
                while invocation.requests.unseen or (outcome.status is Status.WAITING and _was_answered(invocation)):
                    outcome = await walk(invocation, origin, continued=continued)
            ending = outcome
            listeners.cancel_scope.cancel()
        _close(invocation, ending)


async def stop_open_jobs(runner: JobRunner) -> None:
    """Stops the processes that a dead invocation left. One that has finished is recorded like any other."""
    async with _supervised(runner, giving_up=True) as scope:
        scope.cancel()


async def walk(invocation: Invocation, origin: Snapshot, *, continued: bool) -> RunEnded:
    """Walks the graph, and once more if the trial of an old base has held stages back or has failed.

    `origin` is the checkout.
    """
    while True:
        trial = invocation.walk.trial
        trial.deferred.clear()
        invocation.requests.unseen.clear()
        scope, _ = await run_graph(invocation, invocation.walk.top)
        outcome = await outcome_of(invocation, scope.results, continued=continued)
        waiting = bool(invocation.journal.state.open_asks) or invocation.approvals.would_ask
        if why := trial.why_refuted(waiting=waiting):
            notice = f"{why}, so the run works on today's checkout (--replace redoes the applied result)"
            _change_base(invocation, origin, notice)
        elif trial.holds_stages_back or not trial.deferred:
            return outcome
        invocation.strategy.forget_walk()


def _change_base(invocation: Invocation, base: Snapshot, why: str) -> None:
    invocation.walk = Walk(invocation.config, base)
    invocation.cache.used.clear()
    invocation.approvals.must_ask.clear()
    invocation.workspace.start_from(base)
    invocation.journal.notice(why)
    base_digest = invocation.workspace.content_digest(base.tree)
    invocation.journal.record(BaseChanged(base, base_digest, why))


@asynccontextmanager
async def _supervised(
    runner: JobRunner, wake: Callable[[], None] = lambda: None, *, giving_up: bool = False
) -> AsyncIterator[trio.CancelScope]:
    """Runs the keeper and follows the jobs left open. Ctrl-C, SIGTERM and `loom down` cancel the scope."""
    keeper, fifo = runner.backends.machine.keeper, runner.project.bell
    with suppress(FileExistsError):
        os.mkfifo(fifo, 0o600)

    async def serve() -> None:
        with trio.CancelScope(shield=True):
            await keeper.serve()

    async def read_signals(signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            scope.cancel()

    async def read_fifo() -> None:
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            if STOP in os.read(descriptor, 4096):
                scope.cancel()
            wake()

    scope = trio.CancelScope()
    descriptor = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    try:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as background:
                background.start_soon(serve)
                background.start_soon(read_signals, signals)
                background.start_soon(read_fifo)
                try:
                    with scope:
                        async with trio.open_nursery() as nursery:
                            runner.adopt_open_jobs(nursery, giving_up=giving_up)
                            with runner.guarded():
                                yield scope
                finally:
                    await runner.backends.close(in_use=bool(runner.journal.state.open_jobs))
                    keeper.close()
                    background.cancel_scope.cancel()
    finally:
        os.close(descriptor)


def _was_answered(invocation: Invocation) -> bool:
    """Whether a waiting approval has been answered since it gave up."""
    return any(invocation.approvals.answer_to(ask.id) for ask in invocation.journal.state.open_asks.values())


async def _settle_unclaimed(invocation: Invocation) -> None:
    """Waits for, or stops, the processes from an earlier invocation that no stage has asked for."""
    runner = invocation.runner
    for instance_id, (intent, _, _) in list(runner.adopted.items()):
        wanted = invocation.config.selection.mode(intent.stage) in (Mode.OFF, Mode.PASSIVE)
        if instance_id in runner.adopted:
            doing = "waiting for" if wanted else "nothing needs it now; stopping"
            invocation.journal.notice(f"{doing} the process that an earlier `loom up` left", intent.stage)
        await runner.wait_for_adopted(instance_id, stop=not wanted)


def _close(invocation: Invocation, outcome: RunEnded) -> None:
    """Pins the run's snapshots, frees its worktrees and, last of all, records how it ended."""
    state, workspace = invocation.journal.state, invocation.workspace
    result = workspace.final(outcome.result)
    workspace.pins.add([*invocation.memos.snapshots, *([result] if result else [])])
    invocation.cache.finish(result, is_whole=outcome.status is Status.SUCCEEDED and not outcome.partial)
    waiting = () if outcome.status is Status.CANCELLED else state.open_asks.values()
    if outcome.status is Status.FAILED:
        edits.keep_edits_for_later(invocation.runner, state.id, [a for a in state.asks.values() if a not in waiting])
    edits.free_worktrees(invocation.runner, state.id, state.asks.values(), waiting)
    if outcome.status is Status.SUCCEEDED and not outcome.partial:
        unused = list(invocation.requests.pending.values())
        edits.give_up(invocation.runner, unused, "the run did not come to that stage again")
        invocation.requests.done(unused)
    digest = workspace.content_digest(result.tree) if result else None
    end = with_facts_for_apply(invocation, outcome)._replace(result=result, digest=digest)
    invocation.journal.record(end._replace(untouched=_is_untouched(invocation)), sync=True)


def _is_untouched(invocation: Invocation) -> bool:
    """Whether the checkout was compared and is as it was. If it is not, that is said."""
    journal = invocation.journal
    try:
        changes = invocation.workspace.disturbed()
    except LoomError as error:
        journal.notice(f"your checkout could not be compared with what it was: {error.message}")
        return False
    if changes:
        journal.notice(f"changed in your checkout while stages ran, by you or by one of them: {some_of(changes, 20)}")
    return changes == [] and not journal.state.invocation.checkout_changed
