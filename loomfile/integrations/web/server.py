"""`loom ui`'s server. It can approve, so it answers only its own page, in the hands of whoever started it.

The token keeps out other users of the machine, `Host` a name that was pointed at the loopback address, and
`Origin` another site's page. The token is not a cookie, which the browser would send to every port of the host.
"""

import hmac
import json
import logging
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from loomfile.integrations.web.page import document
from loomfile.integrations.web.runs import Runs, cancel
from loomfile.model.errors import LoomError, MissingExtra, UsageError
from loomfile.ops.approvals import refuse_inside_stage
from loomfile.ops.target import Target
from loomfile.views.text import safe

LOOPBACK = "127.0.0.1"
REQUEST_BYTES = 1 << 20


class App:
    def __init__(self, runs: Runs) -> None:
        self.token = secrets.token_urlsafe(24)
        self._runs = runs
        self._page, policy = document()
        self._headers = {
            "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
        }
        self._alone = threading.Lock()  # the mask and the writing of an answer are made for one thread

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        status, body = self._respond(request)
        kind = "text/html" if isinstance(body, bytes) else "application/json"
        headers = {**self._headers, "Content-Type": f"{kind}; charset=utf-8"}
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()]

    def _respond(self, request: WSGIEnvironment) -> tuple[HTTPStatus, Any]:
        token, _, path = request["PATH_INFO"].removeprefix("/").partition("/")
        if problem := self._objection(request, token):
            return HTTPStatus.FORBIDDEN, {"error": problem}
        try:
            return self._route(request, path)
        except (LoomError, OSError) as error:
            with self._alone:
                return HTTPStatus.CONFLICT, {"error": safe(str(error))}

    def _objection(self, request: WSGIEnvironment, token: str) -> str | None:
        host = request.get("HTTP_HOST", "")
        if host.partition(":")[0] not in (LOOPBACK, "localhost"):  # any port, so that `ssh -L` may choose one
            return f"this page is served only as {LOOPBACK} or localhost"
        own = f"http://{host}"
        if request.get("HTTP_ORIGIN", own if request["REQUEST_METHOD"] == "GET" else None) != own:
            return "only loom's own page may ask this"
        if not hmac.compare_digest(token.encode(), self.token.encode()):
            return "open the whole address that `loom ui` printed; each start makes a new one"
        return None

    def _route(self, request: WSGIEnvironment, path: str) -> tuple[HTTPStatus, Any]:
        query = dict(parse_qsl(request.get("QUERY_STRING", "")))
        runs, run = self._runs, query.get("run", "")
        with self._alone:
            match request["REQUEST_METHOD"], path:
                case "GET", "":
                    return HTTPStatus.OK, self._page
                case "GET", "runs":
                    return HTTPStatus.OK, runs.listing()
                case "GET", "run":
                    return HTTPStatus.OK, runs.overview(run, query.get("seen", ""))
                case "GET", "stage":
                    return HTTPStatus.OK, runs.details(run, query.get("stage", ""))
                case "POST", "answer":
                    runs.answer(run, _sent(request))
                    return HTTPStatus.OK, None
                case "POST", "cancel":
                    to_cancel = runs.find(run)
                case _:
                    return HTTPStatus.NOT_FOUND, {"error": "there is no such page"}
        cancel(*to_cancel)  # takes seconds, in which the page goes on showing the stages stop
        return HTTPStatus.OK, None


def _sent(request: WSGIEnvironment) -> Any:
    try:
        return json.load(request["wsgi.input"])
    except (ValueError, RecursionError) as error:
        raise UsageError("the request holds no JSON") from error


def serve(target: Target, port: int, announce: Callable[[str], None]) -> None:
    """Serves the page on the loopback address until Ctrl-C."""
    refuse_inside_stage()
    try:
        from waitress.server import TcpWSGIServer
    except ImportError as error:
        raise MissingExtra("ui") from error
    app = App(Runs(target))
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a request that waits its turn is no news
    try:
        server = TcpWSGIServer(app, host=LOOPBACK, port=port, max_request_body_size=REQUEST_BYTES)
    except OSError as error:
        raise UsageError(f"cannot listen on port {port}: {error.strerror}", "Leave out --port.") from error
    announce(f"http://{LOOPBACK}:{server.getsockname()[1]}/{app.token}/")
    server.run()
