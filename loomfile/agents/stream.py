"""Reads a CLI that prints one JSON event a line.

Vendors change their events without notice, so nothing in a stream is trusted to have its usual
shape: a line that is no event is skipped, and a field of the wrong type counts as absent.
"""

import json
from abc import ABC, abstractmethod
from typing import Any

from loomfile.agents import failures
from loomfile.agents.adapter import Reply
from loomfile.model.status import Reason
from loomfile.model.usage import Usage

_LINE_WIDTH = 160
_STOPPED = (-15, -9, 143, 137)  # by SIGTERM or SIGKILL
# The arguments that say most about a tool call, by every CLI's name for them.
_SUBJECTS = ("command", "file_path", "filePath", "notebook_path", "pattern", "path", "url", "query", "description")


class Fields:
    """A JSON object, read by name and expected type."""

    def __init__(self, value: Any = None) -> None:
        self.raw: dict[str, Any] = value if isinstance(value, dict) else {}

    def __getitem__(self, name: str) -> "Fields":
        return Fields(self.raw.get(name))

    def text(self, name: str) -> str:
        value = self.raw.get(name)
        return value if isinstance(value, str) else ""

    def number(self, name: str) -> float | None:
        value = self.raw.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        return value if 0 <= value < 2**63 else None  # also keeps out NaN, which Python's parser accepts

    def count(self, name: str) -> int | None:
        value = self.number(name)
        return None if value is None else int(value)

    def values(self, name: str) -> list[Any]:
        value = self.raw.get(name)
        return value if isinstance(value, list) else []

    def each(self, name: str) -> list["Fields"]:
        return [Fields(value) for value in self.values(name)]


def parse(text: bytes | str) -> dict[str, Any] | None:
    """The JSON object that `text` is, if it is one."""
    try:
        value = json.loads(text.decode(errors="replace") if isinstance(text, bytes) else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def flag_in(text: str, name: str) -> bool | None:
    """A boolean field of the JSON object that `text` is."""
    value = Fields(parse(text)).raw.get(name)
    return value if isinstance(value, bool) else None


def one_line(text: str) -> str:
    """Short, and free of control characters, which a terminal would act on."""
    start = text.strip()[: _LINE_WIDTH * 4]
    line = " ".join("".join(char if char.isprintable() else " " for char in start).split())
    return line if len(line) <= _LINE_WIDTH else line[: _LINE_WIDTH - 1] + "…"


def since(earlier: Usage, totals: Usage) -> Usage:
    """One call's share of a conversation's totals. A count that fell has started again from zero."""
    spent = totals.minus(earlier)
    return Usage._make(
        total if total is None or share is None or share < 0 else share
        for total, share in zip(totals, spent, strict=True)
    )


def with_cache(fresh: int | None, output: int | None, read: int | None, written: int | None) -> Usage:
    """For a CLI whose count of input tokens leaves out those read from or written to the cache."""
    return Usage(fresh, output, read).plus(Usage(read)).plus(Usage(written))


class EventReader(ABC):
    """Gives the verdict on a stream. A subclass reads the events and sets the fields below."""

    name: str
    login: str  # how to log in, as the start of a sentence
    unknown_session: str | None = None  # the CLI's words for a conversation that it cannot find

    def __init__(self) -> None:
        self.hopeless = False
        self.over = False
        self.succeeded = False  # the stream came to a good end
        self.error = ""  # why it came to a bad one
        self.status: int | None = None  # the HTTP status behind `error`
        self.folder = ""  # where the CLI works
        self.session = ""
        self.model = ""
        self.text = ""
        self.usage = Usage()
        self.denied: list[str] = []
        self.edits_denied = False
        self._refused_login = ""

    @abstractmethod
    def read(self, event: Fields) -> list[str]:
        """Take one event; return what the agent was seen doing."""

    def reply(self, stderr: str) -> Reply:
        """All that the CLI has said, without the verdict."""
        return Reply(
            text=self.text,
            session=self.session or None,
            usage=self.usage,
            model=self.model or None,
            denied=tuple(self.denied),
            edits_denied=self.edits_denied,
        )

    def said(self, text: str) -> list[str]:
        """Note a message from the model. The last one with any words is the reply."""
        self.answered()
        self.text = text if text.strip() else self.text
        return [text]

    def describe(self, tool: str, arguments: Fields) -> str:
        subject = next(filter(None, map(arguments.text, _SUBJECTS)), "")
        return one_line(f"{tool} {subject.removeprefix(self.folder + '/') if self.folder else subject}")

    def deny(self, call: str, *, edit: bool) -> list[str]:
        """Note a tool call that was refused."""
        self.denied.append(call)
        self.edits_denied |= edit
        return [f"denied: {call}"]

    def retrying(self, message: str, status: int | None = None) -> list[str]:
        """Note a request that the CLI will repeat. One refused login may be a token due for renewal."""
        refused = failures.classify(message, status) is Reason.AUTH
        self.hopeless = refused and bool(self._refused_login)
        self._refused_login = message if refused else ""
        return [f"retrying: {message}"]

    def answered(self) -> None:
        """Note that a request got through."""
        self.hopeless, self._refused_login = False, ""

    def feed(self, line: bytes) -> list[str]:
        event = parse(line)
        return [] if event is None else [shown for seen in self.read(Fields(event)) if (shown := one_line(seen))]

    def finish(self, exit_code: int, stderr: str) -> Reply:
        reply = self.reply(stderr)
        if self.succeeded and (exit_code == 0 or (self.over and exit_code in _STOPPED)):
            return reply
        if self.hopeless:
            reason, error = Reason.AUTH, f"{self.name} could not log in: {self._refused_login}"
        elif self.error:
            reason, error = failures.classify(self.error, self.status), self.error
        else:
            words = failures.last_words(stderr)
            when = "after" if self.succeeded else "before it finished"
            error = f"{self.name} exited with code {exit_code} {when} its reply\n{words}".strip()
            # Once a conversation is under way, stderr holds warnings and tools' noise, not the cause.
            reason = Reason.EXIT if reply.session else failures.classify(words)
        lost = bool(self.unknown_session and self.unknown_session in error)
        return reply._replace(
            session=None if lost else reply.session,
            session_lost=lost,
            failure=reason,
            error=error,
            hint=failures.hint(reason, self.login),
        )
