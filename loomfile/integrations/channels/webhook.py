"""A webhook of the user's own: JSON, signed if there is a secret."""

import hmac
import time

from loomfile.integrations.channels.base import Json, Message, fitted
from loomfile.integrations.channels.transport import Rate, Transport, encoded, unexpected
from loomfile.spec.models import ChannelDef

BODY_BYTES = 64_000


class Webhook:
    def __init__(self, channel: ChannelDef, transport: Transport) -> None:
        self._channel = channel
        self._transport = transport

    async def send(self, message: Message) -> None:
        body = encoded(fitted(message, _body, lambda body: len(body["text"].encode()) < BODY_BYTES))
        headers = {}
        if secret := self._channel.secret:
            now = str(int(time.time()))
            signature = hmac.digest(secret.encode(), f"{now}.".encode() + body, "sha256").hex()
            headers = {"X-Loom-Timestamp": now, "X-Loom-Signature": f"sha256={signature}"}
        rate = Rate("webhook", 0.2, 5)
        response = await self._transport.request(rate, "POST", str(self._channel.url), content=body, headers=headers)
        if not response.is_success:
            raise unexpected(response)


def _body(message: Message) -> Json:
    return {"event": message.status, **message.facts, "text": "\n\n".join((message.title, *message.parts))}
