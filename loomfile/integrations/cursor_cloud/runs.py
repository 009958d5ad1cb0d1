"""Starts, follows and cancels cloud runs.

A call starts one run and never a second, however often a request or the call is repeated.

A new agent's id is made from the ticket, so the service itself refuses a second. A follow-up has no such id: whether
it arrived is told by the agent's `latestRunId`.
"""

import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from loomfile.agents.stream import Fields, parse
from loomfile.integrations.cursor_cloud.api import Api, ApiError
from loomfile.integrations.cursor_cloud.request import CloudRequest, Session, say

FAILED = ("ERROR", "CANCELLED", "EXPIRED")
ENDED = ("FINISHED", *FAILED)

_FRUITLESS_CONNECTIONS = 3
_POLLS_BETWEEN_REFRESHES = 4  # while the stream is up, in case it misses the end
_SUBJECTS = ("command", "path", "file_path", "pattern", "query", "url")


class CloudRun:
    """The cloud run of one call."""

    def __init__(self, api: Api, request: CloudRequest) -> None:
        self.api = api
        self.session = Session.parse(request.session) if request.session else None
        self.agent_id = self.session.agent if self.session else f"bc-{request.ticket}"
        self.agent = Fields()
        self.id = ""
        self.in_doubt = request.repeated  # a run may exist whose outcome loom has not taken in
        self._repeated = request.repeated
        self._before = self.session.run if self.session else ""  # the agent's last run that is not this call's

    @property
    def path(self) -> str:
        return f"{self.agent_path}/runs/{self.id}"

    @property
    def agent_path(self) -> str:
        return f"agents/{self.agent_id}"

    def adopt(self) -> bool:
        """Looks for the run of an earlier call with this ticket. Returns whether there is one to take over."""
        if not self._repeated and not self.session:
            return False
        try:
            self._refresh()
        except ApiError as error:
            if error.status != 404:
                raise
            self.in_doubt = False
            if self.session:
                raise
            return False
        # A later run that failed may be one that this call is the retry of.
        if self.session and self.id and (not self._repeated or self.api.get(self.path).text("status") in FAILED):
            say(f"the agent has had another run since its last reply, {self.id}; this one follows it")
            self._before, self.id = self.id, ""
        self.in_doubt = bool(self.id)
        return bool(self.id)

    def send(self, body: Mapping[str, Any]) -> None:
        """Starts the run. After a request with no answer, it first checks whether that one arrived."""
        unanswered = False
        for attempt in count(1):
            self.in_doubt = True
            try:
                return self._post(body)
            except ApiError as error:
                exists = error.code == "agent_id_conflict"
                unanswered |= not error.refused
                self.in_doubt = unanswered or exists
                if not exists and not (unanswered and error.code == "agent_busy"):
                    self.api.wait_to_retry(error, attempt)
                elif not self._arrived():
                    raise
                if self.id or (unanswered and self.session and self._arrived()):
                    return None
        raise AssertionError

    def cancel(self, *, keep_result: bool) -> None:
        """Makes one quick try to cancel the run.

        With `keep_result`, a run that had finished stays in doubt, so that it is still fetched.
        """
        self.api.shorten_timeout()
        try:
            if not self.id:
                self._note(self.api.once("GET", self.agent_path))
            if self.id:
                self.api.once("POST", f"{self.path}/cancel")
                self.in_doubt = False
                say(f"cancelled {self.id}")
        except ApiError as error:
            if error.code == "run_not_cancellable":
                self.in_doubt = keep_result
            else:
                say(f"the run may be going on, since it could not be cancelled: {error.message}")

    def _post(self, body: Mapping[str, Any]) -> None:
        if self.session:
            answer = self.api.once("POST", f"{self.agent_path}/runs", body)
        else:
            answer = self.api.once("POST", "agents", {**body, "agentId": self.agent_id})
            self.agent = answer["agent"]
            self.agent_id = self.agent.text("id") or self.agent_id
        self.id = answer["run"].text("id")
        if not self.id:
            raise ApiError("Cursor's answer names no run")

    def _arrived(self) -> bool:
        try:
            self._refresh()
        except ApiError as error:
            if error.status != 404:
                raise
        return bool(self.id)

    def _refresh(self) -> None:
        self._note(self.api.get(self.agent_path))

    def _note(self, agent: Fields) -> None:
        self.agent, latest = agent, agent.text("latestRunId")
        self.id = "" if latest == self._before else latest


class RunWatcher:
    """Waits for a run to end. The stream is for display alone; only the run object gives the verdict."""

    def __init__(self, run: CloudRun) -> None:
        self.text = ""  # the stream's copy of the final answer
        self._run = run
        self._api = run.api
        self._last_event = ""
        self._status = ""
        self._partial_line = ""  # of a line that is still arriving
        self._calls: set[str] = set()
        self._refreshed_at = time.monotonic()

    def until_ended(self) -> Fields:
        """Returns the run object once the run has ended."""
        if ended := self._stream():
            return ended
        while True:
            time.sleep(self._api.poll)
            if ended := self._refresh():
                return ended

    def _stream(self) -> Fields | None:
        """Follows the stream. Returns the run once it has ended, or None if the stream is no more use."""
        fruitless = 0
        while True:
            before = self._last_event
            try:
                self._listen()
                trouble = ApiError("it closed before the run ended")
            except ApiError as error:
                trouble = error
            self._flush()
            if ended := self._refresh():
                return ended
            fruitless = 0 if self._last_event != before else fruitless + 1
            if trouble.code == "invalid_last_event_id" and self._last_event:
                self._last_event = ""
            elif not trouble.transient and trouble.code != "stream_unavailable":
                break
            if fruitless >= _FRUITLESS_CONNECTIONS:
                break
            say(f"reconnecting to the stream: {trouble.message}")
            time.sleep(min(max(trouble.wait or 0, self._api.backoff(fruitless + 1)), 300))
        say(f"no live activity from here on; polling every {self._api.poll:g} s: {trouble.message}")
        return None

    def _listen(self) -> None:
        for event in self._api.events(f"{self._run.path}/stream", self._last_event):
            self._last_event = event.id or self._last_event
            data = Fields(parse(event.data))
            match event.event:
                case "assistant":
                    *lines, self._partial_line = (self._partial_line + data.text("text")).split("\n")
                    for line in filter(str.strip, lines):
                        say(line)
                case "tool_call":
                    self._tool_call(data)
                case "status":
                    self._note(data.text("status"))
                case "result":
                    self.text = data.text("text")
                    return
                case "done":
                    return
                case "error":
                    raise ApiError(data.text("message") or data.text("code"), data.text("code"))
            if time.monotonic() - self._refreshed_at > _POLLS_BETWEEN_REFRESHES * self._api.poll and self._refresh():
                return

    def _tool_call(self, call: Fields) -> None:
        self._flush()
        name = call.text("callId")
        if not name or name not in self._calls:  # each is reported as running, then as completed
            self._calls.add(name)
            say(f"{call.text('name')} {next(filter(None, map(call['args'].text, _SUBJECTS)), '')}")

    def _flush(self) -> None:
        if self._partial_line.strip():
            say(self._partial_line)
        self._partial_line = ""

    def _refresh(self) -> Fields | None:
        """Fetches the run object, and returns it if the run has ended."""
        run = self._api.get(self._run.path)
        self._refreshed_at = time.monotonic()
        self._note(run.text("status"))
        return run if run.text("status") in ENDED else None

    def _note(self, status: str) -> None:
        if status and status != self._status:
            self._status = status
            say(f"status: {status.lower()}")


def cancel_abandoned(api: Api, request: CloudRequest) -> None:
    """Cancels the runs of calls in doubt that no call will take over, since the stage has changed.

    Raises if the service is out of reach, so that no second agent starts beside the first.
    """
    for ticket, session in request.abandoned:
        # The call began an agent of its own, or followed up a reply.
        agents = {f"bc-{ticket}": ""}
        if session and not (request.repeated and session == request.session):  # that run is being taken over
            earlier = Session.parse(session)
            agents[earlier.agent] = earlier.run
        for agent, finished in agents.items():
            try:
                _cancel_latest(api, agent, finished)
            except ApiError as error:
                if error.transient:
                    error.message = f"no new run starts, since {agent} could not be cancelled: {error.message}"
                    error.hint = f"Run `loom up` again, or first cancel {agent} in Cursor."
                    raise
                if error.status != 404 and error.code != "run_not_cancellable":
                    say(f"warning: cancel {agent} in Cursor, since loom could not: {error.message}")


def _cancel_latest(api: Api, agent: str, finished: str) -> None:
    run = api.get(f"agents/{agent}").text("latestRunId")
    path = f"agents/{agent}/runs/{run}"
    if run in ("", finished) or api.get(path).text("status") in ENDED:
        return
    for attempt in count(1):
        try:
            api.once("POST", f"{path}/cancel")
            break
        except ApiError as error:
            api.wait_to_retry(error, attempt)
    say(f"cancelled {run} of {agent}, which an earlier call started")
