"""Rate limits with 50 cards, on a virtual clock."""

import httpx
import pytest
import trio
from trio.testing import MockClock

from loomfile.integrations.channels.base import Message
from loomfile.integrations.channels.lark import LarkApp
from loomfile.integrations.channels.slack import SlackApp
from loomfile.integrations.channels.transport import Transport
from loomfile.spec.models import ChannelDef

REPLY = {"ok": True, "channel": "c", "ts": "1", "message": {}, "messages": []}
REPLY |= {"code": 0, "tenant_access_token": "t", "expire": 7200, "data": {"message_id": "m", "chat_id": "c"}}


@pytest.mark.parametrize(
    ("app", "limits"),
    [
        (SlackApp, [("postMessage", 1, 1), ("reactions.get", 60, 50), ("replies", 60, 50), ("update", 60, 50)]),
        (LarkApp, [("POST /open-apis/im", 1, 5), ("GET", 1, 50), ("GET", 60, 1000), ("PATCH", 1, 5)]),
    ],
)
def test_fifty_cards_stay_within_the_limits(app, limits):
    calls = []

    def answer(request):
        calls.append((f"{request.method} {request.url.path}", trio.current_time()))
        return httpx.Response(200, json=REPLY)

    async def attend(chat):
        ref = await chat.post(message := Message("title", "waiting", ()), "key")
        for _ in range(2):
            await chat.reactions(ref)
            await chat.replies(ref)
        await chat.update(ref, message)

    async def main():
        transport = Transport()
        transport._client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        chat = app(ChannelDef(chat="c", base_url="http://127.0.0.1"), transport)
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(attend, chat)

    trio.run(main, clock=MockClock(autojump_threshold=0))
    for name, seconds, most in limits:
        times = [time for call, time in calls if name in call]
        assert len(times) >= 50
        assert all(later - earlier >= seconds - 1e-6 for earlier, later in zip(times, times[most:], strict=False))
