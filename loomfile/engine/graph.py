"""The run loop. A group is this same loop on an inner graph."""

import math

import trio

from loomfile.engine.run import Run, Scope
from loomfile.engine.scheduler import Scheduler
from loomfile.engine.stage import run_stage
from loomfile.model.result import StageResult
from loomfile.model.status import Status
from loomfile.state.events import StageChanged, StagesDeclared


async def run_graph(run: Run, scope: Scope) -> tuple[Scope, list[StageResult]]:
    """Start each stage the moment its needs have ended. Returns the results, and those of the final stages."""
    scheduler = Scheduler(scope.graph)
    scope = scope._replace(results=scheduler.results)
    waits = {scope.instance(name): list(map(scope.instance, node.waits)) for name, node in scope.graph.nodes.items()}
    run.journal.record(StagesDeclared(parent=scope.group, names=list(waits), waits=waits))
    running: dict[str, trio.CancelScope] = {}
    send, receive = trio.open_memory_channel[tuple[str, StageResult | None]](math.inf)

    async def attend(name: str, cancel: trio.CancelScope) -> None:
        result = None
        with cancel:
            await trio.lowlevel.checkpoint_if_cancelled()
            result = await run_stage(run, scope, scope.graph.nodes[name], run_graph)
        send.send_nowait((name, result))

    async with trio.open_nursery() as nursery:
        ready = scheduler.roots()
        while ready or running:
            # One that was taken back may still be stopping.
            starting, ready = [n for n in ready if n not in running], [n for n in ready if n in running]
            for name in starting:
                running[name] = trio.CancelScope()
                nursery.start_soon(attend, name, running[name])
                if name != starting[-1]:
                    await trio.lowlevel.checkpoint()  # keeps the starts in the file's order
            name, result = await receive.receive()
            if running.pop(name).cancel_called or result is None:
                continue
            ready += scheduler.finish(name, result)
            if outdated := _outdated(scheduler, scope, name, result):
                undone, again = scheduler.invalidate(outdated)
                ready = [name for name in ready if name not in undone] + again
                for name in undone:
                    with run.jobs.guarded():
                        run.journal.record(StageChanged(scope.instance(name), Status.PENDING))
                    if name in running:
                        running[name].cancel()
    return scope, [scheduler.results[name] for name in scheduler.finals()]


def _outdated(scheduler: Scheduler, scope: Scope, name: str, result: StageResult) -> list[str]:
    """The stages to go through again: one that a gate sent back, or a gate that has to ask after all."""
    if result.sends_back:
        return [result.sends_back]
    if gates := result.reapprove - scope.inputs.cached_approvals:  # the others are for a graph further out
        return [name, *(other for other in scheduler.ended if scheduler.results[other].cached_approvals & gates)]
    return []
