"""HTTP to Cursor: where the key may go, and which requests are tried again."""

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
from loomfile.agents.stream import Fields, parse
from loomfile.integrations.cursor_cloud.errors import ApiError, from_response
from loomfile.integrations.cursor_cloud.request import KEY_VARIABLE, say
from loomfile.model.errors import StageError
from loomfile.model.status import Reason

URL_VARIABLE = "LOOM_CURSOR_URL"
POLL_VARIABLE = "LOOM_CURSOR_POLL"
TRIES = 5
_POLL_SECONDS = 15  # Cursor allows about 20 requests a minute
_LONGEST_WAIT = 300
_TIMEOUT = httpx.Timeout(90, connect=15)


def is_loopback(url: httpx.URL) -> bool:
    return url.host in ("localhost", "127.0.0.1", "::1")


def private_url(text: str) -> httpx.URL | None:
    """None unless what is sent there stays unread on the way."""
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

    def hurry(self) -> None:
        """There are five seconds between SIGTERM and SIGKILL."""
        self._client.timeout = httpx.Timeout(2)

    def once(self, method: str, path: str, body: Mapping[str, Any] | None = None, /, **query: str) -> Fields:
        with self._translated():
            response = self._client.request(method, f"/v1/{path}", json=body, params=query)
        _check(response)
        if (answer := parse(response.content)) is None:
            raise ApiError(f"Cursor answered {response.status_code} with something that is not JSON")
        return Fields(answer)

    def get(self, path: str, /, **query: str) -> Fields:
        for attempt in count(1):
            try:
                return self.once("GET", path, None, **query)
            except ApiError as error:
                self.wait_out(error, attempt)
        raise AssertionError

    def wait_out(self, error: ApiError, attempt: int) -> None:
        """Returns when the request may be made again, or raises `error`."""
        wait = max(error.wait or 0, self.backoff(attempt))
        if not error.passing or attempt >= TRIES or (error.wait or 0) > _LONGEST_WAIT:
            raise error
        say(f"trying again in {wait:.3g} s: {error.message}")
        time.sleep(wait)

    def backoff(self, attempt: int) -> float:
        return math.ldexp(self.poll / 15, attempt)

    def events(self, path: str, after: str) -> Iterator[ServerSentEvent]:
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
