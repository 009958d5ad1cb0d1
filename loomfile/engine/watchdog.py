"""Finds the agent calls that have to be stopped: those that have gone silent, and all once the budget is spent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from loomfile.engine.follow import Follower
from loomfile.model.durations import in_words
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.spec.settings import Limits
from loomfile.state.journal import RunState
from loomfile.state.mailbox import Mailbox

LOOK_SECONDS = 0.1
TO_GO_ON = "Raise `budget` and continue the run; its work so far is kept."


def overspent(limits: Limits, spent: Usage) -> str:
    """Says that the run has spent its `budget`, if it has."""
    if limits.usd is not None and (spent.usd or 0) >= limits.usd:
        return f"the run has spent its budget (${spent.usd or 0:g} of ${limits.usd:g})"
    if limits.tokens is not None and spent.tokens >= limits.tokens:
        return f"the run has spent its budget ({spent.tokens:,} of {limits.tokens:,} tokens)"
    return ""


class Watchdog:
    def __init__(self, state: RunState, limits: Limits) -> None:
        self._state, self._limits = state, limits
        self._running: dict[str, Usage] = {}  # what each call has used so far, until the journal has it
        self.calls = 0  # that are running, or waiting for room

    @contextmanager
    def counting_call(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    @property
    def spent(self) -> Usage:
        """What the run has spent, with its running calls."""
        self._running = {job: usage for job, usage in self._running.items() if job in self._state.open_jobs}
        return Usage.total([self._state.usage, *self._running.values()])

    async def watch(self, intent: JobRecord, folder: Path, follower: Follower) -> StageError:
        """Returns why the call has to be stopped, once it has."""
        idle, last_output, heard = intent.call.idle_timeout, 0.0, trio.current_time()
        while True:
            await trio.sleep(LOOK_SECONDS)
            # Only just after it has used more: a call whose CLI gives usage at its end is left to get there.
            if (used := follower.usage) != self._running.get(intent.id, Usage()):
                self._running[intent.id] = used
                if said := overspent(self._limits, self.spent):
                    return StageError(Reason.BUDGET, f"{said}, so the call was stopped", TO_GO_ON)
            if not idle:
                continue
            if (written := follower.last_output()) != last_output or Mailbox.of(folder).is_waiting():
                last_output, heard = written, trio.current_time()  # a timer, which stops while a laptop sleeps
            elif trio.current_time() - heard >= idle:
                hint = "If it runs commands that take so long, give it a longer `idle_timeout`."
                return StageError(Reason.IDLE, f"it was silent for {in_words(idle)}", hint)
