"""Turns a run's events into notices and cards. Nothing that happens here can fail the run or hold up a stage."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import trio

from loomfile.integrations.channels.base import Chat, Outlet
from loomfile.integrations.channels.card import Card
from loomfile.integrations.channels.channel import Channel, ChannelContext
from loomfile.integrations.channels.lark import LarkApp, LarkHook
from loomfile.integrations.channels.slack import SlackApp, SlackHook
from loomfile.integrations.channels.transport import Transport
from loomfile.integrations.channels.webhook import Webhook
from loomfile.integrations.channels.wording import Wording
from loomfile.model.errors import LoomError
from loomfile.model.status import Status
from loomfile.spec.models import ChannelDef
from loomfile.spec.notify import CREDENTIALS, channel_settings
from loomfile.spec.pipeline import Pipeline
from loomfile.state.events import Answered, Asked, CardChanged, Event, RunEnded, StageChanged, StageEnded
from loomfile.state.journal import Journal, RunState, read_run
from loomfile.state.project import Project

SHUTDOWN_SECONDS = 5.0
SHUTDOWN_SECONDS_IF_CANCELLED = 1.5

_HOOKS: dict[str, Callable[[ChannelDef, Transport], Outlet]] = {
    "lark": LarkHook,
    "feishu": LarkHook,
    "slack": SlackHook,
    "webhook": Webhook,
}
_APPS: dict[str, Callable[[ChannelDef, Transport], Chat]] = {"lark": LarkApp, "feishu": LarkApp, "slack": SlackApp}
_Heard = Asked | Answered | StageChanged | StageEnded
_UNDER_WAY = (Status.PENDING, Status.RUNNING, Status.WAITING)


class Notifier:
    def __init__(
        self,
        pipeline: Pipeline,
        names: Mapping[str, Any],
        project: Project,
        journal: Journal,
        mask: Callable[[str], str],
        busy: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._source = pipeline.graph.source
        self._names = names
        self._project = project
        self._journal = journal
        self._mask = mask
        self._busy = busy
        self._carried = {ask.id for ask in journal.state.open_asks.values()}
        self._inbox, self._events = trio.open_memory_channel[_Heard | RunEnded](math.inf)
        self._limits_told: set[str | None] = set()
        self._transport = Transport()
        self._credentials: list[str] = []
        self._channels: dict[str, Channel] = {}
        self._chats: dict[str, Chat] = {}
        self._asks: dict[str, Asked] = {}  # the open one of each stage
        self._cards: dict[str, dict[str, Card]] = {}  # by ask, then channel

    def __call__(self, event: Event) -> None:
        if isinstance(event, Asked | Answered | StageEnded | RunEnded):
            self._inbox.send_nowait(event)
        elif isinstance(event, StageChanged) and event.waits_until and event.why not in self._limits_told:
            self._limits_told.add(event.why)  # once, however many stages wait for it
            self._inbox.send_nowait(event)

    async def serve(self) -> None:
        """Handles events until the messages that the `end` event calls for are sent or given up."""
        name = self._source.file.name or self._project.pipeline.parent.name
        wording = Wording(name, self._project, self._journal.state, self._masked)
        try:
            async with trio.open_nursery() as nursery:
                context = ChannelContext(self._project, self._journal, wording, self._busy, nursery)
                self._connect(context)
                self._take_over()
                while not isinstance(event := await self._events.receive(), RunEnded):
                    self._hear(event, context)
                self._end(event, context)
                cancelled = event.status is Status.CANCELLED
                nursery.cancel_scope.relative_deadline = (
                    SHUTDOWN_SECONDS_IF_CANCELLED if cancelled else SHUTDOWN_SECONDS
                )
            for channel in self._channels.values():
                if channel.unfinished:
                    channel.say_once("late", f"gave up waiting to send {channel.unfinished} of its messages")
        finally:
            with trio.move_on_after(0.2, shield=True):
                await self._transport.close()

    def _masked(self, text: str) -> str:
        for credential in self._credentials:
            text = text.replace(credential, "***")
        return self._mask(text)

    def _connect(self, context: ChannelContext) -> None:
        for name in self._source.file.notify:
            try:
                settings = channel_settings(self._source, name, self._names)
            except LoomError as error:
                context.say(f"channel {name} is off: {error.message}")
                continue
            self._credentials += filter(None, (getattr(settings, key) for key in CREDENTIALS))
            # An error page may quote the path alone, and its last part is the secret one.
            if len(tail := (settings.url or "").rpartition("/")[2]) >= 12:
                self._credentials.append(tail)
            outlet = (_APPS if settings.chat else _HOOKS)[str(settings.type)](settings, self._transport)
            self._channels[name] = Channel(name, settings, outlet, context)
            if isinstance(outlet, Chat) and settings.approvers:
                self._chats[name] = outlet
        self._credentials.sort(key=len, reverse=True)

    def _take_over(self) -> None:
        """Adopts or closes the cards that earlier engines left open, in this run and in the one before it."""
        state = self._journal.state
        for name, ask, known in self._left_open(state):
            card = self._card(name, ask, known)
            if ask.id in state.closed_asks:
                card.close("it was answered")
            else:
                self._asks[ask.stage] = ask
        earlier = [run for run in self._project.run_ids() if run < state.id] if self._chats else []
        if earlier and not state.invocation.previous_status:
            last = read_run(self._project, earlier[-1])
            for name, ask, known in self._left_open(last):
                if ask.id not in last.closed_asks:
                    Card(self._channels[name], self._chats[name], last.id, ask, known).close("a new run has begun")

    def _left_open(self, state: RunState) -> list[tuple[str, Asked, CardChanged]]:
        return [
            (name, state.asks[ask], known)
            for (name, ask), known in state.cards.items()
            if name in self._chats and known.state in ("posting", "posted")
        ]

    def _card(self, name: str, ask: Asked, known: CardChanged | None) -> Card:
        cards = self._cards.setdefault(ask.id, {})
        if name not in cards:
            cards[name] = Card(self._channels[name], self._chats[name], self._journal.state.id, ask, known)
        cards[name].ask = ask
        return cards[name]

    def _hear(self, event: _Heard, context: ChannelContext) -> None:
        current = self._asks.get(event.stage)
        if isinstance(event, Asked):
            if current and current.id != event.id:
                self._close(current.stage, current.id, "a newer question has taken its place")
            self._asks[event.stage] = event
            if not event.answered:
                self._ask(event, context)
        elif isinstance(event, StageChanged):
            for channel in self._channels.values():
                if Status.WAITING in channel.settings.events:
                    context.nursery.start_soon(channel.notify, context.wording.limited(event))
        elif isinstance(event, Answered):
            self._close(event.stage, event.ask_id, "it was answered")
        elif current and event.status not in _UNDER_WAY:
            self._close(current.stage, current.id, f"the stage ended as {event.status}")

    def _ask(self, ask: Asked, context: ChannelContext) -> None:
        via = ask.via or ()
        for name in via:
            if name not in self._source.file.notify:
                context.say(f"{ask.stage} cannot ask in `{name}`: there is no such channel")
        for name, channel in self._channels.items():
            if name in via and name in self._chats:
                self._card(name, ask, channel.recalled(ask)).open(redraw=ask.id not in self._carried)
                continue
            if name in via:
                channel.say_once("via", "it cannot take answers, which needs `chat` and `approvers`")
            if Status.WAITING in channel.settings.events:
                channel.announce(ask)

    def _close(self, stage: str, ask_id: str, why: str) -> None:
        if stage in self._asks and self._asks[stage].id == ask_id:
            del self._asks[stage]
        for channel in self._channels.values():
            channel.forget(ask_id)
        for card in self._cards.get(ask_id, {}).values():
            card.close(why)

    def _end(self, end: RunEnded, context: ChannelContext) -> None:
        status = end.status
        for channel in self._channels.values():
            if status != Status.WAITING and status in channel.settings.events:
                context.nursery.start_soon(channel.notify, context.wording.ending(end))
        waiting = {ask.id for ask in self._journal.state.open_asks.values()}
        for ask in [*self._asks.values(), *(card.ask for cards in self._cards.values() for card in cards.values())]:
            if ask.id not in waiting:
                why = "the run was cancelled" if status is Status.CANCELLED else "the run has gone on"
                self._close(ask.stage, ask.id, why)
        for cards in self._cards.values():
            for card in cards.values():
                card.leave()
