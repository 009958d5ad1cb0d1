"""Moonshot's Kimi Code, as of 2.11.1."""

import json
import re
from pathlib import Path
from typing import ClassVar

from loomfile.agents import trust
from loomfile.agents.adapter import Call, Disk, Launch, Reader, Reply, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    NO_SHELL,
    OWN_SESSION,
    Builtin,
    allow_ignored,
    escape_command,
    instructed,
    option,
    use_key,
)
from loomfile.agents.stream import EventReader, Fields, parse
from loomfile.model.usage import Usage

_EDITING_TOOLS = ("Write", "Edit")
_AGENT_FILE = "kimi-agent.md"
_READ_ONLY_AGENT = """---
name: loom-reader
description: Reads, and changes nothing
tools: [Read, ReadMediaFile, Grep, Glob, WebSearch, FetchURL]
---
${base_prompt}
"""
_KNOWN_FILE = "kimi-sessions.json"
_LONGEST_DELAY_MS = 120_000  # of its own retries; a longer one is the server's word on when the limit resets
_TRUST = "KIMI_CODE_TRUST_WORKSPACE"
_WITHHELD = re.compile(r'Tool "[^"]+" (?:is disabled|not found)')
_FAILURE = re.compile(r"^error: failed to run prompt: (.+)", re.M)


class Kimi(Builtin):
    name = executable = "kimi"
    tested = "2.11.1"
    install = "npm install -g @moonshot-ai/kimi-code"
    refused: ClassVar = {
        "-- -p --prompt --stdin --file --output-format -h --help -V --version": BREAKS_STREAM,
        "-S --session -r --resume -c --continue": OWN_SESSION,
        "-y --yolo --auto --plan": use_key("permissions"),
        "-m --model": use_key("model"),
        "--agent --agent-file": f"it could not continue the conversation; {use_key('system')}",
    }

    def launch(self, call: Call) -> Launch:
        # Run headless, Kimi asks nothing: a tool is either allowed or absent. A conversation keeps its agent.
        restrict = call.permissions == "read-only" and not call.session
        argv = [
            self.executable,
            *call.flags,
            "--prompt",
            "--stdin",
            "--output-format=stream-json",
            *option("--agent-file", restrict and call.scratch / _AGENT_FILE),
            *(f"--add-dir={folder}" for folder in call.above),
            *option("--model", call.model),
            *option("--session", call.session),
        ]
        env = {"KIMI_MODEL_THINKING_EFFORT": call.effort} if call.effort else {}
        if call.permissions == "edit":
            env["KIMI_CODE_TOOLS_DISABLED"] = "Bash"
        if _TRUST not in call.env and _is_trusted(call):
            env[_TRUST] = "1"
        prompt, files = escape_command(instructed(call)), {_AGENT_FILE: _READ_ONLY_AGENT} if restrict else {}
        if not call.session:
            index = _folder(call) / "session_index.jsonl"
            known = {"index": str(index), "cwd": str(call.cwd), "sessions": _sessions(call.disk, index, str(call.cwd))}
            files[_KNOWN_FILE] = json.dumps(known)
        return Launch(tuple(argv), prompt, env, files, notices=allow_ignored(call, f"kimi {NO_SHELL}"))

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()


def _folder(call: Call) -> Path:
    return Path(call.env.get("KIMI_CODE_HOME") or call.home / ".kimi-code")


def _sessions(disk: Disk, index: Path, cwd: str) -> list[str]:
    """Returns the ids of the conversations that began in a folder."""
    entries = (Fields(parse(line)) for line in disk.read(index).splitlines())
    return [entry.text("sessionId") for entry in entries if entry.text("workDir") == cwd]


def _is_trusted(call: Call) -> bool:
    """Whether the user has trusted the checkout, on which the project's MCP servers depend."""
    records = call.disk.find(_folder(call) / "workspace-trust", "*") if call.checkout else []
    return any(trust.read_json(call, record).text("root") == str(call.checkout) for record in records)


class _Reader(EventReader):
    takes_allow = False
    name = "kimi"
    login = "Run `kimi login`"
    unknown_session = r'Session "[^"]+" not found'

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[str, str] = {}  # the tool of each call that has no result yet
        self._is_closed = False

    def read(self, event: Fields) -> list[str]:
        # A stop ends its commands with these words, and the model may still be asked what it makes of that.
        self._is_closed |= (event.text("role"), event.text("content")) == ("tool", "Session closed")
        if self._is_closed:
            return []
        self.has_verdict = False
        match event.text("role"), event.text("type"):
            case "assistant", _:
                self.status = None
                seen = self.said(event.text("content"))
                for call in event.each("tool_calls"):
                    arguments = Fields(parse(call["function"].text("arguments")))
                    seen += self.called(call.text("id"), call["function"].text("name"), arguments)
                    self._running[call.text("id")] = call["function"].text("name")
                if self._running and not event.values("tool_calls"):  # it will wait for what runs in the background
                    self.end_turn()
                    self.has_verdict = set(self._running.values()) == {"Bash"}
                return seen
            case "tool", _:
                self._running.pop(event.text("tool_call_id"), None)
                if _WITHHELD.match(event.text("content")):
                    return self.refused(event.text("tool_call_id"), _EDITING_TOOLS)
            case "meta", "turn.step.retrying":
                self.status = event.count("status_code")  # the error on stderr names none
                delay = event.number("delay_ms") or 0
                if is_used_up := self.status == 429 and delay > _LONGEST_DELAY_MS:
                    self.resets_at = self.circumstances.last_output() + delay / 1000
                return self.retrying(event.text("error_message"), self.status, give_up=is_used_up)
            case "meta", "session.resume_hint":
                self.session, self.succeeded = event.text("session_id"), True
                self.has_verdict = True
        return []

    def finish(self, exit_code: int, stderr: str) -> Reply:
        # The stream has no event for a failure, and the output of commands is copied to stderr too.
        errors = _FAILURE.findall(stderr)
        self.error = errors[-1] if errors and not self.was_stopped_after_answer else ""
        self.session = self.session or self._new_session()
        return super().finish(exit_code, stderr)

    def _new_session(self) -> str:
        """Returns the one conversation that has begun in the call's folder. Kimi names it only after a success."""
        disk = self.circumstances.disk
        known = Fields(parse(disk.read(self.circumstances.scratch / _KNOWN_FILE)))
        new = set(_sessions(disk, Path(known.text("index")), known.text("cwd"))).difference(known.values("sessions"))
        return new.pop() if len(new) == 1 else ""


ADAPTER = Kimi()
