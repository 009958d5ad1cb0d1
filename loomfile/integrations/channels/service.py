"""What a service has to offer."""

from typing import Protocol, runtime_checkable

from loomfile.integrations.channels.message import Json, Message
from loomfile.integrations.channels.signals import Signal


class Outlet(Protocol):
    """A service that takes notices. Every call raises Trouble if it fails."""

    async def send(self, message: Message) -> None: ...


@runtime_checkable
class Chat(Outlet, Protocol):
    """An app in a chat. A `ref` is whatever finds a card again; the journal keeps it."""

    unreadable: frozenset[object]  # the codes that say it is not allowed to read replies

    async def post(self, message: Message, key: str) -> Json: ...

    async def recover(self, key: str, since: float) -> Json | None:
        """Returns the ref of a post whose outcome is unknown, or None if posting again makes no second card."""

    async def update(self, ref: Json, message: Message) -> None: ...

    async def reactions(self, ref: Json) -> list[Signal]: ...

    async def replies(self, ref: Json) -> list[Signal]:
        """Returns the replies to a card, oldest first."""
