"""OpenCode, as of 1.19.5."""

import json
import re
from typing import Any, ClassVar

from loomfile.agents.adapter import Call, Launch, Reader, Reply, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    allowed_commands,
    option,
    use_key,
    valid_unicode,
)
from loomfile.agents.stream import EventReader, Fields, with_cache
from loomfile.model.usage import Usage

_EDITING_TOOLS = ("edit", "write", "apply_patch")
_AGENT = "loom"
_SYSTEM_FILE = "opencode-system.md"
_REFUSAL = re.compile(r"The user (?:rejected permission|has specified a rule)|Model tried to call unavailable tool")
# Processes that start together race to create or migrate their database.
_LOST_RACE = re.compile(r"Failed query:|database is locked|SQLITE_(?:BUSY|LOCKED)|table \S+ already exists")
_FAILED_REQUEST = re.compile(rb'message="stream error".*? error\.error="((?:\\.|[^"\\])*)"')


class OpenCode(Builtin):
    name = executable = "opencode"
    tested = "1.19.5"
    install = "npm install -g opencode-ai"
    refused: ClassVar = {
        "-- --format --command -i --interactive --print-logs --log-level -h --help -v --version": BREAKS_STREAM,
        "-c --continue -s --session --fork --title": OWN_SESSION,
        "--dir --attach": OWN_FOLDER,
        "--auto --agent --dangerously-skip-permissions": use_key("permissions"),
        "-m --model": use_key("model"),
        "--variant": use_key("effort"),
    }

    def launch(self, call: Call) -> Launch:
        argv = [
            self.executable,
            "run",
            *call.flags,
            "--format=json",
            "--print-logs",
            "--log-level=ERROR",
            "--title=loom",  # or it pays a model to make one up
            f"--dir={call.cwd}",  # or it works in $PWD
            f"--agent={_AGENT}",
            *(["--auto"] if call.permissions == "full" else []),
            *option("--model", call.model),
            *option("--variant", call.effort),
            *option("--session", call.session),
        ]
        config = {
            # An agent's rules come after all others, and the last rule that matches wins.
            "agent": {_AGENT: {"mode": "primary", "permission": _permissions(call)}},
            "experimental": {"continue_loop_on_deny": True},  # or a refusal ends the run with no reply
            "instructions": [str(call.scratch / _SYSTEM_FILE)] if call.system else [],
        }
        files = {_SYSTEM_FILE: valid_unicode(call.system)} if call.system else {}
        return Launch(tuple(argv), valid_unicode(call.prompt), {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, files)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()


def _permissions(call: Call) -> dict[str, Any]:
    if call.permissions == "full":
        return {}
    # A subagent would have a shell of its own.
    rules = {"task": "deny", "external_directory": {f"{folder}/*": "allow" for folder in (*call.above, *call.outside)}}
    if call.permissions == "read-only":
        return {"*_*": "deny", **rules, "edit": "deny", "bash": "deny"}  # MCP tools are named server_tool
    commands = {f"{command} *": "allow" for command in allowed_commands(call.commands)}
    commands |= dict.fromkeys(call.allow, "allow")
    # Edits are matched by their path from the top of the repository.
    return {**rules, "edit": {"../*": "deny"}, "bash": {"*": "deny", **commands}}


class _Reader(EventReader):
    name = "opencode"
    login = "Run `opencode auth login` or set the provider's API key"
    unknown_session = "Session not found"
    side_file = "stderr"  # stdout is silent while it retries

    def read(self, event: Fields) -> list[str]:
        self.session, part = event.text("sessionID") or self.session, event["part"]
        match event.text("type"):
            case "step_start":
                self.succeeded = self.has_verdict = False
            case "text":
                return self.said(part.text("text"))
            case "tool_use":
                return self._tool(part.text("tool"), part["state"])
            case "step_finish":
                self.spend(_step_usage(part))
                self.succeeded = self.has_verdict = part.text("reason") == "stop"  # there is no closing event
            case "error":
                details = event["error"]["data"]
                self.error = details.text("message") or event["error"].text("name") or "opencode reported a failure"
                self.succeeded, self.status = False, details.count("statusCode")
        return []

    def _tool(self, tool: str, state: Fields) -> list[str]:
        self.answered()
        if tool == "invalid":  # stands in for a tool that the model was not given
            tool, state = state["input"].text("tool"), state["input"]
        call = self.describe(tool, state["input"])
        if _REFUSAL.match(state.text("error")):
            return self.deny(call, edit=tool in _EDITING_TOOLS, command=state["input"].text("command"))
        return [call]

    def feed_side_file(self, line: bytes) -> list[str]:
        found = _FAILED_REQUEST.search(line)
        return self.one_line_each(self.retrying(found[1].decode(errors="replace"))) if found else []

    def finish(self, exit_code: int, stderr: str) -> Reply:
        reply = super().finish(exit_code, stderr)
        return reply._replace(false_start=exit_code == 1 and not self._has_started and bool(_LOST_RACE.search(stderr)))


def _step_usage(step: Fields) -> Usage:
    tokens, cache = step["tokens"], step["tokens"]["cache"]
    spent = with_cache(tokens.count("input"), tokens.count("output"), cache.count("read"), cache.count("write"))
    # A model with no known price costs 0.
    return spent.plus(Usage(output_tokens=tokens.count("reasoning"), usd=step.number("cost") or None))


ADAPTER = OpenCode()
