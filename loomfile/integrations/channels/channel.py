"""One named channel during one `loom up`: its notices, its errors, and its part of the journal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import trio

from loomfile.integrations.channels.base import Json, Message, Outlet, cut
from loomfile.integrations.channels.transport import Trouble
from loomfile.integrations.channels.wording import Wording
from loomfile.spec.models import ChannelDef
from loomfile.state.events import Asked, CardChanged, CardState, Notice
from loomfile.state.journal import Journal
from loomfile.state.project import Project

LONGEST_HOLD = 90


@dataclass
class ChannelContext:
    """What all the channels share."""

    project: Project
    journal: Journal
    wording: Wording
    busy: Callable[[], AbstractContextManager[None]]
    nursery: trio.Nursery

    @property
    def ended(self) -> bool:
        """Whether the run's `end` is recorded, after which nothing else may be."""
        return self.journal.state.has_ended

    def say(self, message: str) -> None:
        message = cut(" ".join(self.wording.safe(message).split()), 400)
        if self.ended:
            self.journal.tell(Notice(message))
        else:
            self.journal.notice(message)


class Channel:
    def __init__(self, name: str, settings: ChannelDef, outlet: Outlet, context: ChannelContext) -> None:
        self.name = name
        self.settings = settings
        self.context = context
        self.posting = trio.StrictFIFOLock()
        self.unfinished = 0  # messages that are due and neither sent nor given up
        self._outlet = outlet
        self._said: set[str] = set()
        self._holds: set[trio.Event] = set()
        self._unannounced: dict[str, Asked] = {}

    def recalled(self, ask: Asked) -> CardChanged | None:
        return self.context.journal.state.cards.get((self.name, ask.id))

    def remember(self, ask: Asked, state: CardState, *, ref: Json | None = None, since: float | None = None) -> None:
        if not self.context.ended:
            self.context.journal.record(CardChanged(self.name, ask.id, state, ref, since), sync=True)

    def say_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self.context.say(f"channel {self.name}: {message}")

    def report(self, failure: str, error: Exception) -> None:
        """Tells the user of a failure, once for each kind. No exception of a channel may end the run."""
        trouble = error if isinstance(error, Trouble) else Trouble("unexpected reply", repr(error))
        self.say_once(trouble.kind, f"{failure} ({trouble})")
        for hold in self._holds:
            hold.set()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keeps `loom up` from leaving with exit 3, for a while, and only as long as the channel works."""

        async def hold() -> None:
            with self.context.busy(), trio.move_on_after(LONGEST_HOLD):
                await released.wait()

        self._holds.add(released := trio.Event())
        self.context.nursery.start_soon(hold)
        try:
            yield
        finally:
            self._holds.remove(released)
            released.set()

    def announce(self, ask: Asked) -> None:
        known = self.recalled(ask)
        if known is None or known.state == "unsent":
            self._unannounced[ask.id] = ask
            self.context.nursery.start_soon(self._announce)

    async def _announce(self) -> None:
        """Sends one notice for all the questions that have come since the last."""
        with self.holding():
            async with self.posting:
                asks, self._unannounced = list(self._unannounced.values()), {}
                if not asks:
                    return
                for each in asks:
                    self.remember(each, "announced")
                if not await self.notify(self.context.wording.waiting(asks)):
                    for each in asks:
                        self.remember(each, "unsent")

    def forget(self, ask_id: str) -> None:
        self._unannounced.pop(ask_id, None)

    async def notify(self, message: Message) -> bool:
        """Sends a notice. Returns False if it certainly did not arrive."""
        self.unfinished += 1
        arrived = True
        try:
            await self._outlet.send(message)
        except Exception as error:
            self.report(f"the `{message.status}` notice was not sent", error)
            arrived = is_unsure(error)
        self.unfinished -= 1
        return arrived


def is_unsure(error: Exception) -> bool:
    return not isinstance(error, Trouble) or error.unsure
