"""HTTP for every channel: bounded in time, paced, and patient with a rate limit."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import httpx
import trio

from loomfile.integrations.channels.base import Json

REQUEST_SECONDS = 10
TRIES = 3
LONGEST_PAUSE = 900


class Trouble(Exception):
    """Raised when a call fails. `kind` is the same whenever the cause is; `unsure` means that it may have worked."""

    def __init__(self, kind: str, detail: str = "", *, unsure: bool = False, code: object = None) -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind
        self.unsure = unsure
        self.code = code


class Rate(NamedTuple):
    """A rate limit, shared by calls of one name: `burst` at once, then one each `gap` seconds."""

    name: str
    gap: float
    burst: int = 1


class Pace:
    def __init__(self, rate: Rate) -> None:
        self._gap = rate.gap
        self._credit = rate.gap * (rate.burst - 1)
        self._next = trio.current_time() - self._credit
        self._queue = trio.StrictFIFOLock()

    async def turn(self) -> None:
        async with self._queue:
            while trio.current_time() < self._next:
                await trio.sleep_until(self._next)
            self._next = max(self._next, trio.current_time() - self._credit) + self._gap

    def pause(self, seconds: float) -> None:
        self._next = max(self._next, trio.current_time() + seconds)


def encoded(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def reply_of(response: httpx.Response) -> Json:
    """Returns the body if it is a JSON object, or else an empty one."""
    with suppress(ValueError):
        if isinstance(reply := response.json(), dict):
            return reply
    return {}


def unexpected(response: httpx.Response) -> Trouble:
    return Trouble(f"HTTP {response.status_code}", response.text, unsure=not response.is_client_error)


class Transport:
    def __init__(self) -> None:
        self._paces: dict[Rate, Pace] = {}

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=None, headers={"Content-Type": "application/json; charset=utf-8"})

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    async def request(
        self, rate: Rate, method: str, url: str, limited: Callable[[Json], bool] | None = None, **options: Any
    ) -> httpx.Response:
        """Sends a paced request, again if it meets a rate limit. `limited` spots one that is not HTTP 429."""
        pace = self._paces.setdefault(rate, Pace(rate))
        for _ in range(TRIES):
            await pace.turn()
            response = await self._once(method, url, options)
            if response.status_code != 429 and not (limited and limited(reply_of(response))):
                return response
            pace.pause(pause := _pause(response))
            if pause > REQUEST_SECONDS:
                break
        raise Trouble("the service's rate limit was reached")

    async def _once(self, method: str, url: str, options: Json) -> httpx.Response:
        try:
            with trio.fail_after(REQUEST_SECONDS):
                return await self._client.request(method, url, **options)
        except trio.TooSlowError as error:
            raise Trouble(f"no reply within {REQUEST_SECONDS}s", unsure=True) from error
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise Trouble("its address is not an http or https URL") from error
        except (httpx.ConnectError, httpx.ProxyError) as error:
            raise Trouble("cannot connect", str(error)) from error
        except httpx.HTTPError as error:  # its text may quote a header
            raise Trouble("the request failed", type(error).__name__, unsure=True) from error


def _pause(response: httpx.Response) -> float:
    told = response.headers.get("retry-after") or response.headers.get("x-ogw-ratelimit-reset") or ""
    return min(int(told), LONGEST_PAUSE) if told.isdecimal() else 1
