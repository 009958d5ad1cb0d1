"""Slack, by incoming webhook or as an app."""

import html
from typing import Any

from loomfile.integrations.channels.base import Json, Message, fitted
from loomfile.integrations.channels.signals import Signal
from loomfile.integrations.channels.transport import Rate, Transport, Trouble, encoded, reply_of, unexpected
from loomfile.spec.models import ChannelDef

CLOCK_SKEW = 300
_POSTS = Rate("slack post", 1.0)
_THUMBS = {"+1": True, "thumbsup": True, "white_check_mark": True, "-1": False, "thumbsdown": False, "x": False}
_MAY_HAVE_WORKED = ("internal_error", "fatal_error")


def _form(message: Message, key: str = "") -> Json:
    def plain(kind: str, text: str) -> Json:
        return {"type": kind, "text": {"type": "plain_text", "text": html.escape(text, quote=False), "emoji": False}}

    def render(message: Message) -> Json:
        header: Json = plain("header", message.title) | ({"block_id": key} if key else {})
        return {"text": header["text"]["text"], "blocks": [header, *(plain("section", part) for part in message.parts)]}

    def fits(form: Json) -> bool:
        sizes = [len(block["text"]["text"]) for block in form["blocks"]]
        return sizes[0] <= 150 and max(sizes) <= 3000 and sum(sizes) <= 12_000

    return fitted(message, render, fits) | {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


class SlackHook:
    def __init__(self, channel: ChannelDef, transport: Transport) -> None:
        self._url = str(channel.url)
        self._transport = transport

    async def send(self, message: Message) -> None:
        rate = Rate(self._url, _POSTS.gap)
        response = await self._transport.request(rate, "POST", self._url, content=encoded(_form(message)))
        if not response.is_success:
            raise unexpected(response)


class SlackApp:
    unreadable = frozenset[object]({"missing_scope", "not_allowed_token_type"})

    def __init__(self, channel: ChannelDef, transport: Transport) -> None:
        self._channel = channel
        self._transport = transport

    async def send(self, message: Message) -> None:
        await self.post(message, "")

    async def post(self, message: Message, key: str) -> Json:
        reply = await self._call("chat.postMessage", {"channel": self._channel.chat, **_form(message, key)})
        return {"channel": reply["channel"], "ts": reply["ts"]}

    async def recover(self, key: str, since: float) -> Json | None:
        chat = self._channel.chat
        for posted in await self._messages("conversations.history", channel=chat, oldest=int(since - CLOCK_SKEW)):
            if "bot_id" in posted and any(block.get("block_id") == key for block in posted.get("blocks", ())):
                return {"channel": chat, "ts": posted["ts"]}
        return None

    async def update(self, ref: Json, message: Message) -> None:
        form = _form(message)
        await self._call("chat.update", {**ref, "text": form["text"], "blocks": form["blocks"]})

    async def reactions(self, ref: Json) -> list[Signal]:
        reply = await self._call("reactions.get", channel=ref["channel"], timestamp=ref["ts"], full="true")
        return [
            Signal(user, thumb=_THUMBS.get(reaction["name"].partition("::")[0]))
            for reaction in reply["message"].get("reactions", ())
            for user in reaction["users"]
        ]

    async def replies(self, ref: Json) -> list[Signal]:
        return [
            Signal(reply.get("user", ""), html.unescape(reply.get("text", "")).strip())
            for reply in await self._messages("conversations.replies", **ref)
            if reply["ts"] != ref["ts"] and "bot_id" not in reply  # an app can write in a person's name
        ]

    async def _messages(self, method: str, **query: Any) -> list[Json]:
        messages = []
        while True:
            reply = await self._call(method, limit=200, **query)
            messages += reply["messages"]
            if not (cursor := reply.get("response_metadata", {}).get("next_cursor")):
                return messages
            query["cursor"] = cursor

    async def _call(self, method: str, body: Json | None = None, **query: Any) -> Json:
        # 10 at once and 40 more in a minute is the 50 that each method allows.
        rate = _POSTS if method == "chat.postMessage" else Rate(method, 1.5, 10)
        response = await self._transport.request(
            rate,
            "POST" if body else "GET",
            f"{self._channel.base_url}/api/{method}",
            content=encoded(body) if body else None,
            params=query,
            headers={"Authorization": f"Bearer {self._channel.token}"},
        )
        reply = reply_of(response)
        if reply.get("ok") is True:
            return reply
        if error := reply.get("error"):
            raise Trouble(f"Slack says {error}", code=error, unsure=error in _MAY_HAVE_WORKED)
        raise unexpected(response)
