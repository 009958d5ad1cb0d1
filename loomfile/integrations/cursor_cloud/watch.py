"""Waiting for a run to end. The stream is for display alone; only the run object gives the verdict."""

import time

from loomfile.agents.stream import Fields, parse
from loomfile.integrations.cursor_cloud.errors import ApiError
from loomfile.integrations.cursor_cloud.request import say
from loomfile.integrations.cursor_cloud.runs import ENDED, CloudRun

_FRUITLESS_CONNECTIONS = 3
_POLLS_BETWEEN_LOOKS = 4  # while the stream is up, in case it misses the end
_SUBJECTS = ("command", "path", "file_path", "pattern", "query", "url")


class Watch:
    def __init__(self, run: CloudRun) -> None:
        self.text = ""  # the stream's copy of the final answer
        self._run = run
        self._api = run.api
        self._last_event = ""
        self._status = ""
        self._words = ""  # of a line that is still arriving
        self._calls: set[str] = set()
        self._looked = time.monotonic()

    def until_ended(self) -> Fields:
        if ended := self._stream():
            return ended
        while True:
            time.sleep(self._api.poll)
            if ended := self._look():
                return ended

    def _stream(self) -> Fields | None:
        """The run once it has ended, or None if the stream is no more use."""
        fruitless = 0
        while True:
            before = self._last_event
            try:
                self._listen()
                trouble = ApiError("it closed before the run ended")
            except ApiError as error:
                trouble = error
            self._flush()
            if ended := self._look():
                return ended
            fruitless = 0 if self._last_event != before else fruitless + 1
            if trouble.code == "invalid_last_event_id" and self._last_event:
                self._last_event = ""
            elif not trouble.passing and trouble.code != "stream_unavailable":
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
                    *lines, self._words = (self._words + data.text("text")).split("\n")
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
            if time.monotonic() - self._looked > _POLLS_BETWEEN_LOOKS * self._api.poll and self._look():
                return

    def _tool_call(self, call: Fields) -> None:
        self._flush()
        name = call.text("callId")
        if not name or name not in self._calls:  # each is reported as running, then as completed
            self._calls.add(name)
            say(f"{call.text('name')} {next(filter(None, map(call['args'].text, _SUBJECTS)), '')}")

    def _flush(self) -> None:
        if self._words.strip():
            say(self._words)
        self._words = ""

    def _look(self) -> Fields | None:
        run = self._api.get(self._run.path)
        self._looked = time.monotonic()
        self._note(run.text("status"))
        return run if run.text("status") in ENDED else None

    def _note(self, status: str) -> None:
        if status and status != self._status:
            self._status = status
            say(f"status: {status.lower()}")
