"""What every service is sent and has to offer, and how a message is made harmless and small enough."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from loomfile.integrations.channels.signals import Signal

Json = dict[str, Any]

LONGEST_TITLE = 140
LONGEST_PART = 2900

_COLORS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r(?=\n)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_MENTIONS = re.compile(r"@(?=(?:everyone|channel|here|all)\b)|<(?=[!@]|at\b)", re.IGNORECASE)


class Message(NamedTuple):
    """A notice or a card in no service's format: plain text throughout, with secrets already masked."""

    title: str
    status: str
    parts: tuple[str, ...]
    facts: Mapping[str, Any] = {}  # for a program that receives it


def harmless(text: str) -> str:
    """Returns the text without control characters, and with mentions broken in case it is forwarded."""
    return _MENTIONS.sub("\\g<0>\u200b", _CONTROLS.sub("\ufffd", _COLORS.sub("", text)))


def cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = max(1, (limit - 40) // 2)
    return f"{text[:kept]} [… {len(text) - 2 * kept:,} characters cut …] {text[-kept:]}"


def fitted(message: Message, render: Callable[[Message], Json], fits: Callable[[Json], bool]) -> Json:
    """Renders a message, cutting its longest parts until it fits. Escaping makes text grow, so it measures last."""
    limit = LONGEST_PART
    while True:
        parts = tuple(cut(part, limit) for part in message.parts)
        form = render(message._replace(title=cut(message.title, min(limit, LONGEST_TITLE)), parts=parts))
        if fits(form) or limit < 60:
            return form
        limit = limit * 3 // 4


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
