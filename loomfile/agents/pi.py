"""The Pi coding agent, as of 1.11.0."""

from pathlib import Path
from typing import ClassVar

from loomfile.agents import trust
from loomfile.agents.adapter import Call, Launch, Reader, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    FIXED_TOOLS,
    NO_SHELL,
    OWN_SESSION,
    Builtin,
    allow_ignored,
    escape_command,
    use_key,
    valid_unicode,
)
from loomfile.agents.instructions import missed_folders, with_instructions
from loomfile.agents.stream import EventReader, Fields, with_cache
from loomfile.model.usage import Usage

_EDITING_TOOLS = ("edit", "write")
# Pi asks nothing: a tool is either allowed or absent. `--tools` does not cover those of MCP servers.
_TOOLS = {
    "read-only": ["--tools", "read,grep,find,ls", "--no-mcp"],
    "edit": ["--tools", "read,grep,find,ls,edit,write"],
    "full": [],
}
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")  # the first in a folder
_SYSTEM_FILE = "pi-system.md"


class Pi(Builtin):
    name = executable = "pi"
    tested = "1.11.0"
    install = "npm install -g @earendil-works/pi-coding-agent"
    forks = True
    efforts = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
    refused: ClassVar = {
        "-- -p --print --mode --export --list-models -h --help -v --version": BREAKS_STREAM,
        "-c --continue -r --resume --session --session-id --fork --no-session": OWN_SESSION,
        "--model": use_key("model"),
        "--thinking": use_key("effort"),
    }
    refused_if_read_only: ClassVar = {"-t --tools": FIXED_TOOLS}

    def launch(self, call: Call) -> Launch:
        call = with_instructions(call, _instruction_files(call))
        # Pi does not take `--flag=value`.
        options = {
            "--model": call.model,
            "--thinking": call.effort,
            "--session": call.session,
            "--fork": call.fork_of,
            "--append-system-prompt": call.system and str(call.scratch / _SYSTEM_FILE),
        }
        argv = [
            self.executable,
            "--print",
            "--mode",
            "json",
            *_TOOLS[call.permissions],
            *(word for flag, value in options.items() if value for word in (flag, value)),
            *_trust(call),
            *call.flags,
        ]
        files = {_SYSTEM_FILE: valid_unicode(call.system)} if call.system else {}
        prompt = escape_command(valid_unicode(call.prompt))
        return Launch(tuple(argv), prompt, files=files, notices=allow_ignored(call, f"pi {NO_SHELL}"))

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()


def _instruction_files(call: Call) -> list[Path]:
    if {"--no-context-files", "-nc"} & set(call.flags):
        return []
    found = (
        [folder / name for name in _INSTRUCTIONS if call.disk.has(folder / name)] for folder in missed_folders(call)
    )
    return [files[0] for files in found if files]


def _trust(call: Call) -> list[str]:
    decisions = Path(call.env.get("PI_CODING_AGENT_DIR") or call.home / ".pi/agent", "trust.json")
    is_trusted = trust.nearest(call, trust.read_json(call, decisions).raw)
    return [] if is_trusted is None else ["--approve" if is_trusted else "--no-approve"]


class _Reader(EventReader):
    takes_allow = False
    name = "pi"
    login = "Run `pi auth login PROVIDER` or set the provider's API key"
    unknown_session = "No session found"
    explains_on_stderr = True

    def __init__(self) -> None:
        super().__init__()
        self._concluded = False  # the last message was a final answer

    def read(self, event: Fields) -> list[str]:
        match event.text("type"):
            case "session":
                self.session, self.folder = event.text("id"), event.text("cwd")
            case "message_end" if event["message"].text("role") == "assistant":
                return self._message(event["message"])
            case "tool_execution_start":
                return self.called(event.text("toolCallId"), event.text("toolName"), event["args"])
            case "tool_execution_end" if _text(event["result"]) == f"Tool {event.text('toolName')} not found":
                return self.refused(event.text("toolCallId"), _EDITING_TOOLS)
            case "auto_retry_start":
                return self.retrying(event.text("errorMessage"))
            case "agent_settled":
                self.succeeded = self.has_verdict = self._concluded and event.raw.get("aborted") is not True
            case "agent_start":
                self.succeeded = self.has_verdict = False
        return []

    def _message(self, message: Fields) -> list[str]:
        used, ending = message["usage"], message.text("stopReason")
        spent = with_cache(*map(used.count, ("input", "output", "cacheRead", "cacheWrite")))
        # A model with no known price costs 0.
        self.spend(spent._replace(usd=used["cost"].number("total") or None))
        self.model = message.text("model") or self.model
        self._concluded = ending == "stop"
        # Pi exits 0 after an API error, which shows only here.
        self.error = "" if ending in ("stop", "toolUse") else message.text("errorMessage") or f"pi stopped: {ending}"
        return [] if self.error else self.said(_text(message))


def _text(message: Fields) -> str:
    return "".join(part.text("text") for part in message.each("content"))


ADAPTER = Pi()
