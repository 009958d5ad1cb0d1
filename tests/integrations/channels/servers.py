"""Loopback stand-ins for Lark and Slack, after their API references. Every listing comes in pages of two."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tests.e2e.project import until


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


@dataclass
class Posted:
    id: str
    form: dict
    reactions: list = field(default_factory=list)  # (person, emoji, is a person)
    replies: list = field(default_factory=list)  # (person, text, in a thread)

    @property
    def text(self):
        return json.dumps(self.form, ensure_ascii=False)


class Server:
    def __init__(self):
        self.requests, self.hooks, self.cards, self.complaints = [], [], [], []
        self.faults = {}  # "METHOD /path" or a part of it: replies (status, body, headers) to give first
        self.stall_posts = False  # take a post, and never say so
        self.lock, self._closed = threading.Lock(), threading.Event()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url, raw = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
                request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, raw)
                status, body, headers = server._answer(request)
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in {**headers, "Content-Length": len(data)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(data)

            do_POST = do_PATCH = do_GET

            def log_message(self, *arguments):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def _answer(self, request):
        with self.lock:
            self.requests.append(request)
            for part, replies in self.faults.items():
                if replies and part in f"{request.method} {request.path}":
                    return replies.pop(0)
            stall = self.stall_posts and request.path.endswith(self.POST) and request.method == "POST"
            try:
                if "/hook/" in request.path:
                    self.hooks.append(request)
                    return 200, self.HOOK_REPLY, {}
                reply = self.route(request)
            except Exception as error:
                self.complaints.append(repr(error))
                return 400, "", {}
        if stall:
            self._closed.wait()
        return 200, reply, {}

    def close(self):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def card(self, index=0):
        return until(lambda: self.cards[index:], "a card")[0]

    def find(self, id):
        return next(card for card in self.cards if card.id == id)

    def channel(self, more=""):
        keys = f"type: {self.TYPE}, chat: room, approvers: [ann, bob], base_url: '{self.url}', poll: 100ms"
        return f"{{{keys}, events: [{more}]}}"


def page(items, token):
    start = int(token or 0)
    return items[start : start + 2], str(start + 2) if items[start + 2 :] else ""


class Lark(Server):
    TYPE, UP, DOWN, POST, HOOK_REPLY = "lark", "THUMBSUP", "ThumbsDown", "/im/v1/messages", '{"code": 0}'

    def __init__(self):
        super().__init__()
        self.env = {"LARK_APP_ID": "cli_1", "LARK_APP_SECRET": "the-app-credential"}
        self.token = "t-1"
        self.may_read = True
        self._uuids = {}

    def route(self, request):
        path, query = request.path.removeprefix("/open-apis"), request.query
        if path == "/auth/v3/tenant_access_token/internal":
            assert request.body == {"app_id": "cli_1", "app_secret": "the-app-credential"}
            return {"code": 0, "tenant_access_token": self.token, "expire": 7200}
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return {"code": 99991663, "msg": "Invalid access token"}
        id, _, reactions = path.removeprefix(self.POST).strip("/").partition("/")
        if request.method != "GET":
            return {"code": 0, "data": self._write(request, id)}
        if not (reactions or self.may_read):
            return {"code": 99991672, "msg": "Access denied"}
        items, token = page(self._reactions(id) if reactions else self._messages(query), query.get("page_token"))
        return {"code": 0, "data": {"items": items, "has_more": bool(token), "page_token": token}}

    def _write(self, request, id):
        form = json.loads(request.body["content"])
        assert len(request.raw) <= 30_000 and form["config"]["update_multi"]
        assert all(each["text"]["tag"] == "plain_text" for each in form["body"]["elements"])
        if id:
            self.find(id).form = form
            return {}
        uuid = request.body["uuid"]
        assert len(uuid) <= 50 and request.query["receive_id_type"] == "chat_id"
        if uuid not in self._uuids:
            self._uuids[uuid] = f"om_{len(self.cards)}"
            self.cards.append(Posted(self._uuids[uuid], form))
        return {"message_id": self._uuids[uuid], "chat_id": "room"}

    def _reactions(self, id):
        return [
            {
                "operator": {"operator_id": who, "operator_type": "user" if human else "app"},
                "reaction_type": {"emoji_type": emoji},
            }
            for who, emoji, human in self.find(id).reactions
        ]

    def _messages(self, query):
        listed, thread = [], query["container_id"] if query["container_id_type"] == "thread" else None
        for card in self.cards:
            own = {"thread_id": f"thread-{card.id}"} if any(reply[2] for reply in card.replies) else {}
            if not thread:
                listed.append({"message_id": card.id, "sender": {"id": "cli_1", "sender_type": "app"}, **own})
            for index, (who, text, threaded) in enumerate(card.replies):
                if thread == (own["thread_id"] if threaded else None):
                    body = {"content": json.dumps({"text": f"@_user_1 {text}"})}
                    said = {"sender": {"id": who, "sender_type": "user"}, "body": body, "deleted": False}
                    listed.append({"message_id": f"{card.id}-{index}", "parent_id": card.id, **said})
        return listed


class Slack(Server):
    TYPE, UP, DOWN, POST, HOOK_REPLY = "slack", "+1::skin-tone-2", "-1", "chat.postMessage", "ok"

    def __init__(self):
        super().__init__()
        self.env = {"SLACK_BOT_TOKEN": "xoxb-the-credential"}
        self.may_read = True

    def route(self, request):
        method, query = request.path.removeprefix("/api/"), request.query
        if request.headers["Authorization"] != "Bearer xoxb-the-credential":
            return {"ok": False, "error": "invalid_auth"}
        if method.startswith("chat."):
            return {"ok": True, "channel": "room", "ts": self._write(method, request.body)}
        if method == "reactions.get":
            given = self.find(query["timestamp"]).reactions
            reactions = [{"name": emoji, "users": [who], "count": 1} for who, emoji, human in given if human]
            return {"ok": True, "message": {"reactions": reactions}}
        if not self.may_read:
            return {"ok": False, "error": "missing_scope"}
        if method == "conversations.history":
            listed = [{"ts": card.id, "bot_id": "B1", **card.form} for card in self.cards]
        else:
            card = self.find(query["ts"])
            replies = [{"ts": f"2.{n}", "user": who, "text": text} for n, (who, text, _) in enumerate(card.replies)]
            listed = [{"ts": card.id, "bot_id": "B1", "text": "yes"}, *replies]
        messages, cursor = page(listed, query.get("cursor"))
        return {"ok": True, "messages": messages, "response_metadata": {"next_cursor": cursor}}

    def _write(self, method, form):
        assert len(form["text"]) <= 4000 and len(form["blocks"]) <= 50
        for block in form["blocks"]:
            assert block["text"]["type"] == "plain_text" and "<" not in block["text"]["text"]
            assert 0 < len(block["text"]["text"]) <= (150 if block["type"] == "header" else 3000)
        if method == "chat.update":
            self.find(form["ts"]).form = form
            return form["ts"]
        self.cards.append(Posted(f"1.{len(self.cards):06}", form))
        return self.cards[-1].id
