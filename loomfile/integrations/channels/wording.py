"""What cards and notices say. Every text is masked whole, before anything cuts or escapes it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import trio

from loomfile.integrations.channels.base import Message, harmless
from loomfile.model.digest import decode
from loomfile.model.errors import LoomError
from loomfile.model.status import Status
from loomfile.state.answers import Answer
from loomfile.state.events import Asked, Handoff, RunEnded, StageChanged
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.text import committed_warning
from loomfile.workspace.repo import Repo

MOST_LISTED = 10


class Wording:
    def __init__(self, name: str, project: Project, state: RunState, mask: Callable[[str], str]) -> None:
        self._name = name
        self._project = project
        self._state = state
        self._items = state.items
        self._mask = mask
        self._reader = trio.CapacityLimiter(1)

    def safe(self, text: str) -> str:
        return self._mask(harmless(self._mask(text)))  # dropping colour codes can join a secret's halves

    async def card(self, ask: Asked, lacking: str = "") -> Message:
        how = f"{_how_to_reply(ask)}\n{self._commands(ask)}"
        return self._message(
            f"{self._items.shown(ask.stage)} is waiting",
            Status.WAITING,
            [lacking, *await self._shown(ask), how, self._where()],
        )

    async def closed_card(self, ask: Asked, answer: Answer | None, why: str) -> Message:
        if answer is None:
            word, status, verdict = "is no longer waiting", Status.CANCELLED, f"No answer counts here: {why}."
        elif answer.timed_out:
            word, status, verdict = "timed out", Status.FAILED, "Nobody answered in time."
        else:
            done = "rejected" if not answer.approved else "answered" if ask.from_inside else "approved"
            word, status = f"was {done}", Status.SUCCEEDED if answer.approved else Status.FAILED
            verdict = ": ".join(filter(None, [f"{done.capitalize()} by {answer.by}", answer.choice, answer.message]))
        return self._message(f"{self._items.shown(ask.stage)} {word}", status, [verdict, *await self._shown(ask)])

    def waiting(self, asks: Sequence[Asked]) -> Message:
        title = f"{len(asks)} stages are waiting" if asks[1:] else f"{self._items.shown(asks[0].stage)} is waiting"
        parts = _some([f"{self._question(ask)}\n{self._commands(ask)}" for ask in asks], "stages")
        return self._notice(title, Status.WAITING, parts, [ask.stage for ask in asks])

    def limited(self, event: StageChanged) -> Message:
        return self._notice(
            f"{self._items.shown(event.stage)} is {event.why}",
            Status.WAITING,
            ["It goes on by itself."],
            [event.stage],
            until=event.waits_until,
        )

    def ending(self, end: RunEnded) -> Message:
        stages, status = self._state.stages, end.status
        wrong = [name for name, stage in stages.items() if stage.failed]
        statuses = [stage.status for stage in stages.values()]
        tally = ", ".join(f"{statuses.count(each)} {each}" for each in Status if each in statuses)
        errors = {name: self._items.in_message(stages[name].result.error, name) for name in wrong}
        problems = [f"{self._items.shown(name)}: {errors[name] or stages[name].status}" for name in wrong]
        partly = "Only a part of the pipeline was run." if end.partial else ""
        parts = [
            self._items.in_message(end.error or ""),
            *_some(problems, "stages"),
            partly,
            tally and f"Stages: {tally}",
        ]
        return self._notice(f"the run {'was ' * (status is Status.CANCELLED)}{status}", status, parts, wrong)

    def _notice(self, title: str, status: str, parts: Sequence[str], stages: Sequence[str], **more: Any) -> Message:
        facts = {"run": self._state.id, "pipeline": self.safe(self._name), "stages": [*map(self.safe, stages)]}
        if labels := {
            self.safe(name): self.safe(self._items.shown(name)) for name in stages[:MOST_LISTED] if "[" in name
        }:
            more["labels"] = labels
        return self._message(title, status, [*parts, self._where()], **facts, **more)

    def _message(self, title: str, status: str, parts: Iterable[str], **facts: Any) -> Message:
        return Message(self.safe(f"{self._name}: {title}"), status, tuple(map(self.safe, filter(None, parts))), facts)

    def _where(self) -> str:
        return f"Run {self._state.id} in {self._project.pipeline.parent}"

    def _commands(self, ask: Asked) -> str:
        name = self._items.argument(ask.stage)
        given = f" --choice {'|'.join(ask.choices)}" if ask.choices else " -m TEXT" * ask.from_inside
        return f"At a terminal: {self._project.command(f'approve {name}{given}')}"

    async def _shown(self, ask: Asked) -> list[str]:
        return await trio.to_thread.run_sync(self._read, ask, abandon_on_cancel=True, limiter=self._reader)

    def _read(self, ask: Asked) -> list[str]:
        handoffs = _some([self._handoff(each) for each in ask.handoffs or ()], "handoffs")
        return [
            self._question(ask),
            committed_warning(ask.committed),
            *handoffs,
            self._changes(ask.trees) if ask.trees else "",
        ]

    def _handoff(self, handoff: Handoff) -> str:
        try:
            text = self._project.blobs.read(handoff.text, "the handoff")
        except (LoomError, OSError) as error:
            text = f"[not shown: {error}]"
        return f"From {self._items.shown(handoff.stage)}:\n{text}"

    def _changes(self, trees: tuple[str, str]) -> str:
        options = ("--stat=1000", "--stat-graph-width=10", "--stat-count=20")  # wide, so that git cuts no name
        try:
            stat = decode(Repo.open(self._project.pipeline.parent).diff(*trees, *options))
        except (LoomError, OSError) as error:
            return f"The changes cannot be shown: {error}"
        return f"Changes so far:\n{stat.rstrip()}" if stat else "No file has changed so far."

    def _question(self, ask: Asked) -> str:
        return f"{self._items.shown(ask.stage)} asks: {ask.question.strip()}"


def _some(parts: list[str], noun: str) -> list[str]:
    more = len(parts) - MOST_LISTED
    return [*parts[:MOST_LISTED], f"[{more} more {noun} not shown]"] if more > 0 else parts


def _how_to_reply(ask: Asked) -> str:
    if ask.choices:
        yes = f"Reply to this message with one of: {', '.join(ask.choices)}."
    elif ask.from_inside:
        return "Reply to this message with your answer, or react with 👎 to refuse."
    else:
        yes = "To approve, react with 👍 or reply yes."
    if ask.revise:
        return f'{yes} To send it back to {ask.revise}, reply "no: what to change". To reject it, reply stop.'
    return f'{yes} To reject, react with 👎 or reply "no: why".'
