"""Reads a CLI's output: one JSON event a line, and the cause of a failure.

Vendors change their events without notice, so nothing in a stream is trusted to have its usual shape: a line that is
no event is skipped, and a field of the wrong type counts as absent.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from loomfile.agents import sandboxes
from loomfile.agents.adapter import Circumstances, Reply
from loomfile.agents.resets import reset_time
from loomfile.model.secrets import MASK
from loomfile.model.status import Reason
from loomfile.model.text import ESCAPES
from loomfile.model.usage import Usage

_LINE_WIDTH = 160
# How many failed requests in a row loom waits out. One refused login may be a token due for renewal.
# A rate limit gets longer once the agent has begun, since a stop cuts off whatever it has running.
_MAX_FAILURES = {Reason.AUTH: 2, Reason.QUOTA: 3}
_MAX_FAILURES_ONCE_STARTED = {Reason.AUTH: 2, Reason.QUOTA: 6}
# The arguments that say most about a tool call, by every CLI's name for them.
_SUBJECTS = ("command", "file_path", "filePath", "notebook_path", "pattern", "path", "url", "query", "description")

# A bare number proves nothing: it may be a port, a line or a count of tokens.
_STATUS = re.compile(r"(?:\b(?:status(?: code)?|API Error|HTTP)\"?:? ?|^(?=\d+[: ]))([45]\d\d)\b", re.I)
_QUOTA = re.compile(
    r"\bquota\b|insufficient_quota|usage.limit|rate.?limit|too many requests|hit your [\w '-]*limit"
    r"|credit balance|out of (?:credits|(?:extra )?usage)|billing.error|spend(?:ing)?.(?:cap|limit)"
    r"|(?:credits?|session|daily|weekly|monthly|\d-hour|free|\bgo) limit reached|reached your [\w ]*(?:limit|allowance)"
    r"|insufficient (?:balance|credits?|funds)|exhausted your|resource.exhausted|usage (?:exceeded|allocation)"
    r"|(?:include|requires) (?:extra usage|usage credits)",
    re.I,
)
_AUTH = re.compile(
    r"unauthori[sz]ed|auth(?:entication)?.(?:failed|error|required)|failed to authenticate|not (?:logged|signed) in"
    r"|/login\b|no auth(?:entication)? (?:type|information)|set an auth method|no api key|no model configured"
    r"|(?:log|sign) ?in again|(?:invalid|incorrect|missing).api.key|api key (?:is )?(?:not valid|expired)"
    r"|re-?authenticate|(?:token|login|credentials) (?:has |was |is )?(?:been )?(?:expired|revoked)"
    r"|token could not be refreshed|organization has been disabled|disabled for your org|ChatGPT plan, upgrade"
    r"|missing environment variable\W+\w*(?:KEY|TOKEN)",
    re.I,
)
_SERVER = re.compile(
    r"overloaded|high demand|at capacity|server.error|service unavailable|bad gateway|request timed out"
    r"|stream disconnected|error sending request|unable to connect|connection (?:error|failed|refused|reset)",
    re.I,
)
_PROGRAM = re.compile(r"(?:cd \S+ *(?:&&|;) *)?((?:\w+=\S* +)*(?:gh(?: +[a-z-]+){1,2}|git +[a-z][a-z-]*|[^\s;|&]+))")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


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
    """Returns the text parsed as a JSON object, or None if it is not one."""
    try:
        value = json.loads(text.decode(errors="replace") if isinstance(text, bytes) else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def flag_in(text: str, name: str) -> bool | None:
    """Returns a boolean field of the JSON object in `text`, or None if there is no such field."""
    value = Fields(parse(text)).raw.get(name)
    return value if isinstance(value, bool) else None


def one_line(text: str) -> str:
    """Returns the text as one short, masked line without control characters, which a terminal would act on."""
    start = ESCAPES.sub("", MASK(text).strip()[: _LINE_WIDTH * 4])
    line = " ".join("".join(char if char.isprintable() else " " for char in MASK(start)).split())
    return line if len(line) <= _LINE_WIDTH else line[: _LINE_WIDTH - 1] + "…"


def since(earlier: Usage, totals: Usage) -> Usage:
    """Returns one call's share of a conversation's totals. A count that fell has started again from zero."""
    spent = totals.minus(earlier)
    return Usage._make(
        total if total is None or share is None or share < 0 else share
        for total, share in zip(totals, spent, strict=True)
    )


def with_cache(fresh: int | None, output: int | None, read: int | None, written: int | None) -> Usage:
    """Returns the usage for a CLI whose count of input tokens leaves out those read from or written to the cache."""
    return Usage(fresh, output, read).plus(Usage(read)).plus(Usage(written))


class EventReader(ABC):
    """Base class of the readers of JSON events. A subclass implements `read`, which sets the fields below."""

    name: str
    login: str  # how to log in, as the start of a sentence
    unknown_session: str | None = None  # a pattern of the CLI's words for a conversation that it cannot find
    explains_on_stderr = False  # a failure in mid-conversation may have no event
    side_file: str | None = None
    seconds_to_exit = 20.0  # time for its hooks, or for a background command that is about to end
    circumstances = Circumstances()
    takes_allow = True  # the CLI honours a stage's `allow`
    reports_totals = False  # its final usage is that of the whole conversation
    without_sandbox = ""  # how to go on without the CLI's sandbox

    def __init__(self, earlier: Usage | None = None) -> None:
        self.retries_in_vain = False
        self.has_verdict = False
        self.succeeded = False  # the stream came to a good end
        self.error = ""  # why it came to a bad one
        self.status: int | None = None  # the HTTP status behind `error`
        self.folder = ""  # where the CLI works
        self.session = ""
        self.model = ""
        self.text = ""
        self.answers: list[str] = []  # of the turns that have ended; a background task can start another
        self.resets_at: float | None = None  # if the CLI gives that apart from its message
        self.denied: list[str] = []
        self.edits_denied = False
        self.cures: dict[str, str] = {}
        self._earlier = earlier or Usage()
        self._spent = Usage()  # by this call's requests
        self._totals = Usage()  # of the conversation, as last reported
        self._spent_by_then = Usage()
        self._calls: dict[str, tuple[str, Fields]] = {}  # id: the tool and its arguments
        self._sandbox_failure = ""
        self._sandbox_works = False
        self._failed_requests: list[tuple[Reason, str]] = []  # failed requests in a row, of one kind
        self._has_started = False

    @abstractmethod
    def read(self, event: Fields) -> list[str]:
        """Reads one event, and returns the agent's activity in it."""

    def spend(self, usage: Usage) -> None:
        """Records what one or more of this call's requests used."""
        self._spent = self._spent.plus(usage)

    def report_totals(self, totals: Usage) -> None:
        """Records what the whole conversation has used. A CLI that fails as it starts reports zeros."""
        if any(totals) or not any(self._earlier):
            self._totals, self._spent_by_then = totals, self._spent

    @property
    def totals(self) -> Usage:
        """What has been counted for the conversation, so that the next call in it does not count that again."""
        if not self.reports_totals:
            return self._earlier
        known = self._earlier if self._totals == Usage() else self._totals
        return known.plus(self._spent.minus(self._spent_by_then)) if self._spent != self._spent_by_then else known

    @property
    def usage(self) -> Usage:
        return self._spent if self._totals == Usage() else since(self._earlier, self.totals)

    def reply(self, stderr: str) -> Reply:
        """Returns all that the CLI has reported; `finish` adds whether the call failed."""
        return Reply(
            text="\n\n".join(filter(None, [*self.answers, self.text])),
            session=self.session or self.circumstances.session,
            usage=self.usage,
            totals=self.totals,
            model=self.model or None,
            denied=tuple(self.denied),
            edits_denied=self.edits_denied,
            cures=self.cures,
        )

    def said(self, text: str) -> list[str]:
        """Records a message from the model, and returns it as activity. The last one with any words is the reply."""
        self.answered()
        self.text = text if text.strip() else self.text
        return [text]

    def end_turn(self) -> None:
        """Records that the last message was an answer, which a later turn adds to and does not replace."""
        self.answers.append(self.text)
        self.text = ""

    def describe(self, tool: str, arguments: Fields) -> str:
        """Returns a tool call as one line: the tool and its main argument."""
        subject = next(filter(None, map(arguments.text, _SUBJECTS)), "")
        return one_line(f"{tool} {subject.removeprefix(self.folder + '/') if self.folder else subject}")

    def called(self, call_id: str, tool: str, arguments: Fields) -> list[str]:
        """Records a tool call, for a CLI that reports its refusal by id alone, and returns it as activity."""
        self.answered()
        self._calls[call_id] = tool, arguments
        return [self.describe(tool, arguments)]

    def refused(self, call_id: str, editing_tools: Collection[str]) -> list[str]:
        """Records that the tool call with this id was refused, and returns that as activity."""
        tool, arguments = self._calls.get(call_id, ("a tool call", Fields()))
        return self.deny(self.describe(tool, arguments), edit=tool in editing_tools, command=arguments.text("command"))

    def deny(self, call: str, *, edit: bool, command: str = "") -> list[str]:
        """Records a tool call that was refused, and returns that as activity. `command` is what a shell was given."""
        self.denied.append(call)
        self.edits_denied |= edit
        if command and not edit:
            rule = json.dumps(one_line(rule_for(command)), ensure_ascii=False)
            self.cures[call] = f"`allow: [{rule}]` under `edit`" if self.takes_allow else "`permissions: full`"
        return [f"denied: {call}"]

    def command_ended(self, command: str, output: str, *, succeeded: bool) -> None:
        """Records how a shell command ended. If the CLI's sandbox could not start for it, the call is to be stopped."""
        self._sandbox_works |= succeeded
        if self.circumstances.sandboxed and not self._sandbox_works and "bwrap" not in command:
            self._sandbox_failure = self._sandbox_failure or sandboxes.start_failure(output.lstrip().partition("\n")[0])
            self.retries_in_vain |= bool(self._sandbox_failure)

    def sandbox_failed(self, words: str) -> None:
        """Records that the CLI's sandbox cannot start."""
        self._sandbox_failure = words

    def retrying(self, message: str, status: int | None = None, *, give_up: bool = False) -> list[str]:
        """Records a failed request that the CLI will repeat, and returns it as activity.

        Sets `retries_in_vain` after too many failures of one kind in a row, and at once with `give_up` or for a limit
        that says when it resets.
        """
        reason = classify(message, status)
        if self._failed_requests and self._failed_requests[-1][0] is not reason:
            self._failed_requests = []
        self._failed_requests.append((reason, message))
        limits = _MAX_FAILURES_ONCE_STARTED if self._has_started else _MAX_FAILURES
        give_up |= bool(self._sandbox_failure) or (reason is Reason.QUOTA and reset_time(message, 0) is not None)
        self.retries_in_vain = give_up or (reason in limits and len(self._failed_requests) >= limits[reason])
        return [f"retrying: {message}"]

    def answered(self) -> None:
        """Records that a request succeeded, which ends a run of failed ones."""
        self.retries_in_vain = bool(self._sandbox_failure)
        self.resets_at = None
        self._failed_requests = []
        self._has_started = True

    def feed(self, line: bytes) -> list[str]:
        event = parse(line)
        return [] if event is None else self.one_line_each(self.read(Fields(event)))

    def feed_side_file(self, line: bytes) -> list[str]:
        return []

    def one_line_each(self, activity: list[str]) -> list[str]:
        """Returns each entry as one short line, without the empty ones."""
        return [line for line in map(one_line, activity) if line]

    @property
    def was_stopped_after_answer(self) -> bool:
        return self.circumstances.was_stopped and self.has_verdict and not self.error

    def finish(self, exit_code: int, stderr: str) -> Reply:
        reply = self.reply(stderr)
        if words := one_line(self._sandbox_failure):
            error, hint = f"{self.name}'s sandbox cannot start: {words}", sandboxes.cure(words, self.without_sandbox)
            return reply._replace(failure=Reason.MISSING, error=error, hint=hint)
        # Some CLIs exit 0 when they are stopped in mid-work.
        if self.was_stopped_after_answer if self.circumstances.was_stopped else self.succeeded and exit_code == 0:
            return reply
        if self.retries_in_vain:
            reason, words = self._failed_requests[-1]
            error = f"{self.name} {'could not log in' if reason is Reason.AUTH else 'is rate-limited'}: {words}"
        elif self.error:
            reason, error = classify(self.error, self.status), self.error
        else:
            words = last_words(stderr)
            when = "after" if self.succeeded else "before it finished"
            error = f"{self.name} exited with code {exit_code} {when} its reply\n{words}".strip()
            # Once a conversation is under way, most CLIs' stderr holds warnings and noise, not the cause.
            reason = Reason.EXIT if reply.session and not self.explains_on_stderr else classify(words)
        resets_at = self.resets_at or reset_time(error, self.circumstances.last_output())
        lost = bool(self.unknown_session and re.search(self.unknown_session, error))
        return reply._replace(
            session=None if lost else reply.session,
            session_lost=lost,
            failure=reason,
            error=error,
            resets_at=resets_at if reason is Reason.QUOTA else None,
            hint=failure_hint(reason, self.login),
        )


def rule_for(command: str) -> str:
    """Returns an entry of `allow` that would permit a shell command: its program and subcommands, then `*`."""
    found = _PROGRAM.match(command.strip())
    return f"{' '.join(found[1].split())} *" if found else command


def classify(message: str, status: int | None = None) -> Reason:
    """Returns the reason for a failure, by what the user can do about it.

    `message` must be the CLI's own words, not the model's; `status` is the HTTP status, if it gave one.
    """
    if status is None and (found := _STATUS.search(message)):
        status = int(found[1])
    # Words first: vendors report an empty account as 400 or 403.
    if status in (402, 429) or _QUOTA.search(message):
        return Reason.QUOTA
    if status in (401, 403) or _AUTH.search(message):
        return Reason.AUTH
    if status is not None:
        return Reason.SERVER if status >= 500 or status == 408 else Reason.EXIT
    return Reason.SERVER if _SERVER.search(message) else Reason.EXIT


def failure_hint(reason: Reason, login: str) -> str:
    """Returns what the user should do about a failure. `login` says how to log in to this CLI."""
    return {
        Reason.AUTH: f"{login}, then run `loom up` again.",
        Reason.QUOTA: "Wait for the limit to reset or add credit, then run `loom up` again.",
        Reason.SERVER: "Check the network and the vendor's status page, then run `loom up` again.",
    }.get(reason, "Check the stage's model and flags; `loom logs` has the CLI's whole output.")


def last_words(stderr: str) -> str:
    """Returns the end of stderr, masked and without colours, where a CLI that died says why."""
    lines = _COLOUR.sub("", MASK(stderr)[-2000:]).splitlines()
    return "\n".join(line for line in lines if line.strip()).strip()
