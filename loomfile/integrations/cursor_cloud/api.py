"""HTTP to Cursor: where the key may go, which requests are tried again, and what the user can do about each error."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any

import httpx
from httpx_sse import ServerSentEvent, connect_sse

from loomfile import __version__
from loomfile.agents import stream
from loomfile.agents.stream import Fields, one_line, parse
from loomfile.integrations.cursor_cloud.request import KEY_VARIABLE, say
from loomfile.model.errors import StageError
from loomfile.model.secrets import MASK
from loomfile.model.status import Reason

_LOGIN = f"Set {KEY_VARIABLE} to a current key from Cursor's dashboard"
_AFRESH = "`loom run --stage STAGE` starts a new agent."
_CODES = {
    "validation_error": (Reason.EXIT, "Check the stage's `model` and `flags`, the machine's or pool's name too."),
    "missing_body": (Reason.EXIT, "The request arrived empty; check any proxy between here and Cursor."),
    "unauthorized": (Reason.AUTH, ""),
    "api_key_not_found": (Reason.AUTH, ""),
    "plan_required": (Reason.AUTH, "Use the key of an account whose Cursor plan includes cloud agents."),
    "role_forbidden": (Reason.AUTH, "Ask the team's admin for a role that may start agents, or use another key."),
    "feature_unavailable": (Reason.AUTH, "Ask the team's admin to turn the feature on, or drop its flag."),
    "integration_not_connected": (Reason.AUTH, "Connect the repository's host to Cursor, and give it the repository."),
    "agent_not_found": (Reason.EXIT, f"The agent was deleted, or belongs to another key. {_AFRESH}"),
    "run_not_found": (Reason.EXIT, f"The run was deleted, or belongs to another key. {_AFRESH}"),
    "agent_busy": (Reason.SERVER, "Wait for the agent's other run, or cancel it in Cursor, then run `loom up` again."),
    "agent_archived": (Reason.EXIT, f"Unarchive the agent in Cursor. Or {_AFRESH}"),
    "agent_id_conflict": (Reason.EXIT, f"The agent belongs to another key: use that one. Or {_AFRESH}"),
    "rate_limit_exceeded": (Reason.QUOTA, "Run fewer cloud stages at once, or wait and run `loom up` again."),
    "internal_error": (Reason.SERVER, ""),
    "upstream_error": (Reason.SERVER, ""),
}
_HINT_FOR_422 = "Check that Cursor's app on the repository's host has access to the repository."

URL_VARIABLE = "LOOM_CURSOR_URL"
POLL_VARIABLE = "LOOM_CURSOR_POLL"
TRIES = 5
_POLL_SECONDS = 15  # Cursor allows about 20 requests a minute
_LONGEST_WAIT = 300
_TIMEOUT = httpx.Timeout(90, connect=15)


class ApiError(StageError):
    """A request to Cursor failed. `status` is 0 if there was no answer, or none that could be read."""

    def __init__(self, message: str, code: str = "", status: int = 0, wait: float | None = None) -> None:
        reason, hint = classify(code, message, status or 503)
        super().__init__(reason, message, _HINT_FOR_422 if status == 422 and code not in _CODES else hint)
        self.code = code
        self.status = status
        self.wait = wait  # as Retry-After asks
        self.refused = 400 <= status < 500 and status != 408  # so the request had no effect

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, 408, 429) or self.status >= 500


def classify(code: str, message: str, status: int | None = None) -> tuple[Reason, str]:
    """Returns the failure reason and the hint for an error code."""
    reason, hint = _CODES.get(code) or (stream.classify(f"{code} {message}", status), "")
    return reason, hint or stream.failure_hint(reason, _LOGIN)


def from_response(status: int, body: bytes, wait: float | None) -> ApiError:
    """Returns the error in a response. The documents show three shapes of body, and a gateway may answer in HTML."""
    top = Fields(parse(body))
    inner = top["error"] if top["error"].raw else top
    code = inner.text("code")
    words = MASK(inner.text("message") or top.text("error")) or one_line(MASK(body.decode(errors="replace")))
    message = f"Cursor answered {status} {code}".rstrip() + (f": {words[:1000]}" if words else "")
    message += f" (it asks for a wait of {wait:.0f} s)" if wait else ""
    error = ApiError(message, code, status, wait)
    if link := inner.text("helpUrl") or top.text("helpUrl"):
        error.hint += f" See {link}"
    return error


def is_loopback(url: httpx.URL) -> bool:
    return url.host in ("localhost", "127.0.0.1", "::1")


def private_url(text: str) -> httpx.URL | None:
    """Returns the URL, or None unless what is sent there stays unread on the way."""
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        if url.host and (url.scheme == "https" or (url.scheme == "http" and is_loopback(url))):
            return url
    return None


class Api:
    def __init__(self, env: Mapping[str, str]) -> None:
        key = env.get(KEY_VARIABLE, "").strip()
        if not key or not (key.isascii() and key.isprintable()):
            state = "holds characters that no key has" if key else "is not set"
            raise StageError(Reason.AUTH, f"{KEY_VARIABLE} {state}", "Set it to a key from Cursor's dashboard.")
        base = private_url(env.get(URL_VARIABLE) or "https://api.cursor.com")
        if base is None:
            raise StageError(Reason.AUTH, f"{URL_VARIABLE} must be https, or http on loopback", "Correct or unset it.")
        self.local = is_loopback(base)
        self.poll = _seconds(env.get(POLL_VARIABLE, "")) or _POLL_SECONDS
        # It follows no redirect, and no proxy sees plain http, so the key reaches this host alone.
        self._client = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {key}", "User-Agent": f"loom/{__version__}"},
            timeout=_TIMEOUT,
            trust_env=not self.local,
        )

    def shorten_timeout(self) -> None:
        """Makes requests give up quickly, since there are five seconds between SIGTERM and SIGKILL."""
        self._client.timeout = httpx.Timeout(2)

    def once(self, method: str, path: str, body: Mapping[str, Any] | None = None, /, **query: str) -> Fields:
        """Makes one request, with no retry, and returns its JSON."""
        with self._translated():
            response = self._client.request(method, f"/v1/{path}", json=body, params=query)
        _check(response)
        if (answer := parse(response.content)) is None:
            raise ApiError(f"Cursor answered {response.status_code} with something that is not JSON")
        return Fields(answer)

    def get(self, path: str, /, **query: str) -> Fields:
        """Makes a GET request, with retries, and returns its JSON."""
        for attempt in count(1):
            try:
                return self.once("GET", path, None, **query)
            except ApiError as error:
                self.wait_to_retry(error, attempt)
        raise AssertionError

    def wait_to_retry(self, error: ApiError, attempt: int) -> None:
        """Sleeps until the request may be made again, or raises `error`."""
        wait = max(error.wait or 0, self.backoff(attempt))
        if not error.transient or attempt >= TRIES or (error.wait or 0) > _LONGEST_WAIT:
            raise error
        say(f"trying again in {wait:.3g} s: {error.message}")
        time.sleep(wait)

    def backoff(self, attempt: int) -> float:
        return math.ldexp(self.poll / 15, attempt)

    def events(self, path: str, after: str) -> Iterator[ServerSentEvent]:
        """Yields a stream's events, from the one that follows the id `after`."""
        headers = {"Last-Event-ID": after.encode()} if after else {}
        with self._translated(), connect_sse(self._client, "GET", f"/v1/{path}", headers=headers) as source:
            _check(source.response)
            yield from source.iter_sse()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise ApiError(f"no answer from {self._client.base_url.host}: {error or type(error).__name__}") from error


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        raise from_response(response.status_code, response.read(), _retry_after(response.headers))


def _retry_after(headers: httpx.Headers) -> float | None:
    value = headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return _seconds(value)


def _seconds(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if 0 <= float(text) < math.inf else None
    return None
