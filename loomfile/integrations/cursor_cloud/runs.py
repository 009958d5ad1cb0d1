"""Starting one cloud run for a call, and never a second, however often a request or the call is repeated.

A new agent's id is made from the ticket, so the service itself refuses a second. A follow-up has no such id: whether
it arrived is told by the agent's `latestRunId`.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

from loomfile.agents.stream import Fields
from loomfile.integrations.cursor_cloud.api import Api
from loomfile.integrations.cursor_cloud.errors import ApiError
from loomfile.integrations.cursor_cloud.request import CloudRequest, Session, say

FAILED = ("ERROR", "CANCELLED", "EXPIRED")
ENDED = ("FINISHED", *FAILED)


class CloudRun:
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
        """Look for the run of an earlier call with this ticket."""
        if not self._repeated and not self.session:
            return False
        try:
            self._look()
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
                    self.api.wait_out(error, attempt)
                elif not self._arrived():
                    raise
                if self.id or (unanswered and self.session and self._arrived()):
                    return None
        raise AssertionError

    def cancel(self, *, keep_result: bool) -> None:
        """One quick try. With `keep_result`, a run that had finished stays in doubt, so that it is still fetched."""
        self.api.hurry()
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
            self._look()
        except ApiError as error:
            if error.status != 404:
                raise
        return bool(self.id)

    def _look(self) -> None:
        self._note(self.api.get(self.agent_path))

    def _note(self, agent: Fields) -> None:
        self.agent, latest = agent, agent.text("latestRunId")
        self.id = "" if latest == self._before else latest
