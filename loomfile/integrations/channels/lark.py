"""Lark and Feishu, by custom-bot webhook or as an app. Only `code == 0` is success, whatever the HTTP status."""

import base64
import hmac
import json
import math
import os
import re
import time
from typing import Any

import httpx
import trio

from loomfile.integrations.channels.base import Json, Message, fitted
from loomfile.integrations.channels.signals import Signal
from loomfile.integrations.channels.transport import Rate, Transport, Trouble, encoded, reply_of, unexpected
from loomfile.spec.models import ChannelDef

CARD_BYTES = 18_000  # a webhook takes 20 KB, an app 30
CLOCK_SKEW = 60
UUID_SECONDS = 3500  # for an hour, a uuid sends only once
RENEW_EARLY = 600

_WRITES = Rate("lark write", 0.25)
_READS = Rate("lark read", 0.2, 30)
_TOKEN_INVALID = 99991663
_RATE_LIMITED = (99991400, 230020, 11232)
_THUMBS = {"THUMBSUP": True, "CheckMark": True, "ThumbsDown": False, "CrossMark": False}
_COLORS = {"waiting": "orange", "succeeded": "green", "failed": "red"}


def _card(message: Message) -> Json:
    def plain(text: str) -> Json:
        return {"tag": "plain_text", "content": text}

    def render(message: Message) -> Json:
        return {
            "schema": "2.0",
            "config": {"update_multi": True},
            "header": {"template": _COLORS.get(message.status, "grey"), "title": plain(message.title)},
            "body": {"elements": [{"tag": "div", "text": plain(part)} for part in message.parts]},
        }

    return fitted(message, render, lambda card: len(encoded(_content(card))) <= CARD_BYTES)


def _content(card: Json) -> Json:
    return {"content": encoded(card).decode()}


def _limited(reply: Json) -> bool:
    return reply.get("code") in _RATE_LIMITED


def _checked(response: httpx.Response) -> Json:
    reply = reply_of(response)
    if "code" not in reply:
        raise unexpected(response)
    if code := reply["code"]:
        raise Trouble(f"Lark says {code}", str(reply.get("msg", "")), code=code, unsure=response.is_server_error)
    return reply


def sign(timestamp: str, secret: str) -> str:
    return base64.b64encode(hmac.digest(f"{timestamp}\n{secret}".encode(), b"", "sha256")).decode()


class LarkHook:
    def __init__(self, channel: ChannelDef, transport: Transport) -> None:
        self._channel = channel
        self._transport = transport

    async def send(self, message: Message) -> None:
        body: Json = {"msg_type": "interactive", "card": _card(message)}
        if secret := self._channel.secret:
            now = str(int(time.time()))
            body |= {"timestamp": now, "sign": sign(now, secret)}
        url = str(self._channel.url)
        _checked(await self._transport.request(Rate(url, 0.65, 3), "POST", url, _limited, content=encoded(body)))


class LarkApp:
    unreadable = frozenset[object]({99991672, 230027})

    def __init__(self, channel: ChannelDef, transport: Transport) -> None:
        self._channel = channel
        self._transport = transport
        self._token, self._token_ends, self._renewing = "", 0.0, trio.Lock()
        # A chat can only be listed whole, so all the cards share one listing, which grows from where it stopped.
        self._replies: dict[str, Json] = {}
        self._listed_from = self._listed_to = math.inf
        self._listed_at, self._listing = -math.inf, trio.Lock()

    async def send(self, message: Message) -> None:
        await self.post(message, os.urandom(16).hex())

    async def post(self, message: Message, key: str) -> Json:
        body = {"receive_id": self._channel.chat, "msg_type": "interactive", "uuid": key, **_content(_card(message))}
        kind = "open_id" if str(self._channel.chat).startswith("ou_") else "chat_id"
        posted = await self._call("POST", "", body, receive_id_type=kind)
        return {"id": posted["message_id"], "chat": posted["chat_id"], "time": _created(posted) or int(time.time())}

    async def recover(self, key: str, since: float) -> Json | None:
        if time.time() - since > UUID_SECONDS:
            raise Trouble("Lark recognises a repeated message for only an hour")
        return None

    async def update(self, ref: Json, message: Message) -> None:
        await self._call("PATCH", f"/{ref['id']}", _content(_card(message)))

    async def reactions(self, ref: Json) -> list[Signal]:
        return [
            Signal(each["operator"]["operator_id"], thumb=_THUMBS.get(each["reaction_type"]["emoji_type"]))
            for each in await self._items(f"/{ref['id']}/reactions", user_id_type="open_id")
            if each["operator"]["operator_type"] == "user"
        ]

    async def replies(self, ref: Json) -> list[Signal]:
        found = await self._in_thread(ref) + await self._in_chat(ref)
        return [
            Signal(each["sender"]["id"], _text(each))
            for each in sorted({each["message_id"]: each for each in found}.values(), key=_created)
            if each["sender"]["sender_type"] == "user" and not each.get("deleted")
        ]

    async def _in_thread(self, ref: Json) -> list[Json]:
        """Returns the messages in the card's thread. It has a `thread_id` once somebody starts one."""
        around = await self._chat(ref, start_time=ref["time"] - CLOCK_SKEW, end_time=ref["time"] + CLOCK_SKEW)
        thread = next((each.get("thread_id") for each in around if each["message_id"] == ref["id"]), None)
        return await self._items("", container_id_type="thread", container_id=thread) if thread else []

    async def _in_chat(self, ref: Json) -> list[Json]:
        wanted, since = trio.current_time(), ref["time"] - CLOCK_SKEW
        async with self._listing:
            if self._listed_at < wanted or since < self._listed_from:
                began, start = trio.current_time(), since if since < self._listed_from else self._listed_to
                listed = await self._chat(ref, start_time=start)
                self._replies |= {each["message_id"]: each for each in listed if each.get("parent_id")}
                self._listed_at, self._listed_from = began, min(since, self._listed_from)
                self._listed_to = max([start, *(_created(each) - CLOCK_SKEW for each in listed)])
        # Not by `root_id`: a yes to somebody's remark about the card is not a yes to the card.
        return [each for each in self._replies.values() if each["parent_id"] == ref["id"]]

    async def _chat(self, ref: Json, **query: Any) -> list[Json]:
        return await self._items("", container_id_type="chat", container_id=ref["chat"], **query)

    async def _items(self, path: str, **query: Any) -> list[Json]:
        items: list[Json] = []
        while True:
            page = await self._call("GET", path, page_size=50, **query)
            items += page.get("items") or ()
            if not (page.get("page_token") and page.get("has_more", True)):
                return items
            query["page_token"] = page["page_token"]

    async def _call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        async def attempt(token: str) -> Json:
            headers = {"Authorization": f"Bearer {token}"}
            rate = _WRITES if body else _READS
            reply = await self._request(rate, method, f"im/v1/messages{path}", body, params=query, headers=headers)
            return reply.get("data") or {}

        token = await self._valid_token()
        try:
            return await attempt(token)
        except Trouble as trouble:
            if trouble.code != _TOKEN_INVALID:
                raise
        return await attempt(await self._valid_token(refused=token))

    async def _valid_token(self, refused: str | None = None) -> str:
        async with self._renewing:
            if self._token == refused or time.time() >= self._token_ends:
                app = {"app_id": self._channel.app_id, "app_secret": self._channel.app_secret}
                try:
                    reply = await self._request(_READS, "POST", "auth/v3/tenant_access_token/internal", app)
                except Trouble as trouble:
                    trouble.unsure = False  # the call that needed the token was never made
                    raise
                self._token = reply["tenant_access_token"]
                self._token_ends = time.time() + reply["expire"] - RENEW_EARLY
            return self._token

    async def _request(self, rate: Rate, method: str, path: str, body: Json | None, **options: Any) -> Json:
        url, content = f"{self._channel.base_url}/open-apis/{path}", encoded(body) if body else None
        return _checked(await self._transport.request(rate, method, url, _limited, content=content, **options))


def _created(message: Json) -> int:
    return int(message.get("create_time", 0)) // 1000


def _text(message: Json) -> str:
    """Returns the text of a plain or rich-text message, less the mention that a client puts before a reply."""
    try:
        body = json.loads(message["body"]["content"])
        lines = ("".join(piece.get("text", "") for piece in line) for line in body.get("content", ()))
        return re.sub(r"^(\s*@_user_\d+)+", "", body.get("text") or "\n".join(lines)).strip()
    except (ValueError, AttributeError, TypeError):
        return ""  # a picture, a file, a forwarded conversation
