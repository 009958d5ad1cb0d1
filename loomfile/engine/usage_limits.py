"""Usage limits that CLIs have reported, and waiting for them to reset."""

import time
from collections.abc import Hashable

import trio

from loomfile.engine.context import StageRun
from loomfile.model.durations import clock_time
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.secrets import secrets_in
from loomfile.model.status import Reason, Status
from loomfile.spec.settings import Choice
from loomfile.state.events import StageChanged
from loomfile.workspace.variables import HOMES, is_ci

LONGEST_WAIT = 6 * 3600.0
MARGIN_SECONDS = 1.0  # the time is given in whole seconds
LOOK_SECONDS = 5.0  # at the wall clock, which unlike a timer runs on while a laptop sleeps


class UsageLimits:
    """The limits that stand between one stage and each of its CLIs, which other stages may have met first."""

    def __init__(self, stage: StageRun, choices: list[Choice]) -> None:
        self._stage, self._choices = stage, choices
        self._resets = stage.invocation.memos.limit_resets
        self._waited = 0.0  # since a call last got anywhere

    def _key(self, index: int) -> Hashable:
        """Returns what a limit applies to: one CLI under one login.

        A fallback to another model of the same CLI is tried all the same, since a limit may be one model's.
        """
        stage, choice = self._stage, self._choices[index]
        secrets = secrets_in(stage.env)
        login = sorted(item for item in stage.env.items() if HOMES.fullmatch(item[0]) or item[1] in secrets)
        is_other_model = any(earlier.cli == choice.cli for earlier in self._choices[:index])
        return choice.cli, is_other_model and choice.model, *login, *sorted(stage.withheld)

    def note(self, index: int, reply: JobRecord) -> None:
        """Learns from a call with that choice of CLI."""
        outcome = reply.outcome
        if outcome.usage.output_tokens:
            self._waited = 0.0
        if outcome.reason is Reason.QUOTA and outcome.resets_at:
            self._resets[self._key(index)] = outcome.resets_at

    def resets_at(self, index: int) -> float | None:
        """Returns the end of the limit on that choice, if one holds."""
        until = self._resets.get(self._key(index)) if self._resets else None
        return until if until and until > time.time() else None

    def error(self, index: int) -> StageError | None:
        """Returns the error that a call with that choice would end in."""
        if not self.resets_at(index):
            return None
        return StageError(Reason.QUOTA, f"{self._choices[index].cli} has reached its usage limit")

    def first_to_reset(self) -> int | None:
        limited = {index: until for index in range(len(self._choices)) if (until := self.resets_at(index))}
        return min(limited, key=limited.__getitem__, default=None)

    async def wait(self, index: int, error: StageError) -> None:
        """Waits until the limit on that choice resets. Raises `error`, with the time, if that is too far off."""
        stage, until, cli = self._stage, self.resets_at(index) or 0.0, self._choices[index].cli
        self._waited += until - time.time()
        if self._waited > self._longest_wait():
            up = stage.config.project.command("up")
            error.message += f"\n{cli}'s usage limit resets at {clock_time(until)}."
            error.hint = f"Run `{up}` then. To have it wait that long, set `retry: {{wait: DURATION}}`."
            raise error
        stage.require_go_ahead(f"{cli} has reached its usage limit", paid=True)
        journal = stage.invocation.journal
        stage.progress.lease.release()
        why = f"waiting for {cli}'s usage limit to reset, until {clock_time(until)}"
        journal.record(StageChanged(stage.name, Status.RUNNING, why, waits_until=until))
        with stage.invocation.runner.limiter.busy():
            while (left := until + MARGIN_SECONDS - time.time()) > 0:
                await trio.sleep(min(left, LOOK_SECONDS))
        if stage.progress.will_run:  # or else `start` is yet to say why it runs
            journal.record(StageChanged(stage.name, Status.RUNNING, f"{cli}'s usage limit has reset"))

    def _longest_wait(self) -> float:
        if (wait := self._stage.settings.retry.wait) is not None:
            return wait
        return 0.0 if is_ci(self._stage.config.env) else LONGEST_WAIT
