"""One question in one chat, from posting it to showing how it ended.

In the journal a card is `posting` (which may have worked), `unsent`, `posted` or `closed`. The intent is recorded
before the request, so a restart knows when it has to look before it posts.
"""

import time
from contextlib import nullcontext

import trio

from loomfile.integrations.channels.base import Chat, Json
from loomfile.integrations.channels.channel import Channel, is_unsure
from loomfile.integrations.channels.signals import Signal, read_signals
from loomfile.integrations.channels.transport import Trouble
from loomfile.model.digest import digest
from loomfile.state.answers import leave_answer, read_answer
from loomfile.state.events import Asked, CardChanged

LONGEST_BACKOFF = 120
CLOSING_TRIES = 3


class Card:
    def __init__(self, channel: Channel, chat: Chat, run: str, ask: Asked, known: CardChanged | None) -> None:
        self.ask = ask
        self._channel = channel
        self._context = channel.context
        self._chat = chat
        self._run = run
        self._key = f"loom-{digest(run, ask.id, channel.name)}"[:50]
        self._ref: Json | None = known.ref if known else None
        self._unsure_since: float | None = known.since if known and known.state == "posting" else None
        self._lacking: str | None = ""  # as the card shows it; None if the card may say that it is closed
        self._open = False
        self._closing: str | None = None
        self._reads_replies = True
        self._interruptible = trio.CancelScope()
        self._one_task = trio.StrictFIFOLock()

    def open(self, *, redraw: bool) -> None:
        if not self._open:
            self._open, self._closing = True, None
            if redraw and self._ref:
                self._lacking = None
            self._context.nursery.start_soon(self._attend)

    def leave(self) -> None:
        """Stops polling, and leaves the card as it is for the next `loom up`."""
        self._open = False
        self._interruptible.cancel()

    def close(self, why: str) -> None:
        if self._closing is None:
            self._closing = why
            self.leave()
            self._context.nursery.start_soon(self._show_end, why)

    async def _attend(self) -> None:
        async with self._one_task:
            pause = poll = self._channel.settings.poll or 0
            first = True
            while self._open:
                with self._channel.holding() if first else nullcontext():
                    worked = await self._step()
                first, pause = False, poll if worked else max(poll, min(2 * pause, LONGEST_BACKOFF))
                if self._open:
                    with trio.move_on_after(pause) as self._interruptible:
                        await trio.sleep_forever()

    async def _step(self) -> bool:
        try:
            if self._ref is None:
                await self._post()
            elif self._open:
                with trio.CancelScope() as self._interruptible:
                    await self._poll(self._ref)
        except Exception as error:
            failure = "answers cannot be read" if self._ref else "a card was not posted"
            if self._unsure_since:
                failure = "a card may be missing, and is not posted twice"
            self._channel.report(f"{failure}; `loom approve` still works", error)
            return False
        return True

    async def _post(self) -> None:
        """Posts the card, or finds the one posted before. Never interrupted, or a card might stay open unrecorded."""
        async with self._channel.posting:
            if not self._open:
                return
            found = await self._chat.recover(self._key, self._unsure_since) if self._unsure_since else None
            was_unsure = self._unsure_since is not None
            self._ref, self._unsure_since = found or await self._send(), None
            self._channel.remember(self.ask, "posted", ref=self._ref)
        if was_unsure and self._open:  # it may have been there for long enough to be answered
            await self._poll(self._ref)

    async def _send(self) -> Json:
        message, earlier = await self._context.wording.card(self.ask), self._unsure_since
        self._unsure_since = earlier or time.time()
        self._channel.remember(self.ask, "posting", since=self._unsure_since)
        try:
            return await self._chat.post(message, self._key)
        except Exception as error:
            if not (earlier or is_unsure(error)):
                self._unsure_since = None
                self._channel.remember(self.ask, "unsent")
            raise

    async def _poll(self, ref: Json) -> None:
        signals = [*await self._chat.reactions(ref), *await self._replies(ref)]
        approvers = self._channel.settings.approvers
        answer, lacking = read_signals(self.ask, [signal for signal in signals if signal.person in approvers])
        if answer and (self.ask.deadline is None or time.time() <= self.ask.deadline):
            answer = answer._replace(by=f"{answer.by} in {self._channel.name}")
            leave_answer(self._context.project, self._run, self.ask.id, answer)
            self._open = False
        elif lacking != self._lacking:
            await self._chat.update(ref, await self._context.wording.card(self.ask, lacking))
            if self._lacking is None:
                self._channel.remember(self.ask, "posted", ref=ref)
            self._lacking = lacking

    async def _replies(self, ref: Json) -> list[Signal]:
        """Returns the replies, or none if the app may not read them. That takes a broader permission than reactions."""
        try:
            return await self._chat.replies(ref) if self._reads_replies else []
        except Trouble as trouble:
            if trouble.code not in self._chat.unreadable:
                raise
            self._reads_replies = False
            self._channel.say_once("replies", f"the app may not read replies, so only reactions count ({trouble})")
            return []

    async def _show_end(self, why: str) -> None:
        self._channel.unfinished += (due := self._ref is not None)
        async with self._one_task:
            for attempt in range(CLOSING_TRIES if self._ref or self._unsure_since else 0):
                await trio.sleep(attempt)
                if self._open or await self._update_for_good(why) or self._context.ended:
                    break
        self._channel.unfinished -= due

    async def _update_for_good(self, why: str) -> bool:
        try:
            if self._ref is None and self._unsure_since:
                self._ref = await self._chat.recover(self._key, self._unsure_since)
            if self._ref:
                answer = read_answer(self._context.project, self._run, self.ask.id)
                self._lacking = None
                await self._chat.update(self._ref, await self._context.wording.closed_card(self.ask, answer, why))
                if self._run == self._context.journal.state.id:
                    self._channel.remember(self.ask, "closed", ref=self._ref)
        except Exception as error:
            self._channel.report("a card was not updated", error)
            return False
        return True
