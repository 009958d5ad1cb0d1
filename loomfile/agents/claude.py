"""Claude Code, as of 2.1.358."""

import json
import os
import re
import sys
from typing import ClassVar

from loomfile.agents import claude_sandbox, sandboxes
from loomfile.agents.adapter import Billing, Call, Launch, Reader, Reply, Sandbox, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    FIXED_TOOLS,
    MAX_ARGUMENT_BYTES,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    allowed_commands,
    command_patterns,
    folder_pattern,
    option,
    take_option,
    use_key,
    valid_unicode,
)
from loomfile.agents.claude_settings import UserSettings, mcp_config, merged
from loomfile.agents.instructions import with_instructions
from loomfile.agents.schemas import for_tool
from loomfile.agents.stream import EventReader, Fields, flag_in
from loomfile.model.usage import Usage

_REFUSED = {
    "-- -p --print --output-format --input-format --bg --background -h --help -v --version": BREAKS_STREAM,
    "-r --resume -c --continue --session-id --fork-session --from-pr --teleport": OWN_SESSION,
    "--no-session-persistence": OWN_SESSION,
    "-w --worktree --tmux --cloud --environment --desktop --remote-control": OWN_FOLDER,
    "--permission-mode --dangerously-skip-permissions": use_key("permissions"),
    "--model": use_key("model"),
    "--effort": use_key("effort"),
    "--append-system-prompt --append-system-prompt-file": use_key("system"),
    "--json-schema": use_key("outputs"),
}
_ANSWER_TOOL = "StructuredOutput"
_SYSTEM_FILE = "claude-system.md"
_SETTINGS_FILE = "claude-settings.json"
_MCP_FILE = "claude-mcp.json"
_ABSENT_TOOL = re.compile(r"<tool_use_error>Error: No such tool available: ([\w-]+)")

_READING_TOOLS = ("Read", "Grep", "Glob", "WebFetch", "WebSearch")
_EDITING_TOOLS = ("Edit", "Write", "NotebookEdit")


class Claude(Builtin):
    name = executable = "claude"
    tested = "2.1.358"
    install = "npm install -g @anthropic-ai/claude-code"
    login_probe = ("auth", "status", "--json")
    efforts = ("low", "medium", "high", "xhigh", "max")
    refused = _REFUSED
    refused_if_read_only: ClassVar = {"--tools": FIXED_TOOLS}

    def sandbox(self, call: Call) -> Sandbox | None:
        return claude_sandbox.sandbox_for(call, UserSettings(call))

    def billing(self, call: Call) -> Billing:
        user = UserSettings(call)
        has_login = bool(call.env.get("CLAUDE_CODE_OAUTH_TOKEN") or user.state["oauthAccount"].raw)
        keys = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
        return Billing(keys, has_login or call.disk.has(user.folder / ".credentials.json"))

    def launch(self, call: Call) -> Launch:
        user = UserSettings(call)
        call = with_instructions(call, user.instruction_files())
        settings = _settings(call, user)
        usable = for_tool(call.schema) if call.schema else None
        schema = json.dumps(usable) if usable else ""
        argv = [
            self.executable,
            "--print",
            "--verbose",
            "--input-format=stream-json",
            "--output-format=stream-json",
            *option("--model", call.model),
            *option("--effort", call.effort),
            *option("--resume", call.session),
            *option("--append-system-prompt-file", call.system and call.scratch / _SYSTEM_FILE),
            *option("--json-schema", schema if len(schema) <= MAX_ARGUMENT_BYTES else None),
            *(f"--add-dir={folder}" for folder in call.above),
            *_permission_flags(call, sandboxed=settings.own_sandbox),
            *settings.argv,
        ]
        # `client_composed` delivers the text as written: no `/command` is run, no `@file` inlined.
        # Claude knows it since 2.1.248.
        message = {
            "type": "user",
            "message": {"role": "user", "content": valid_unicode(call.prompt)},
            "client_composed": True,
        }
        files = {_SYSTEM_FILE: valid_unicode(call.system)} if call.system else {}
        return settings._replace(argv=tuple(argv), stdin=json.dumps(message) + "\n", files={**files, **settings.files})

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader(earlier)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return flag_in(stdout, "loggedIn")


def _settings(call: Call, user: UserSettings) -> Launch:
    """Returns the part of a launch that holds the sandbox, what is carried over from the checkout, and `flags`."""
    flags, settings = list(call.flags), user.for_worktree()
    env, files, notices = dict[str, str](), dict[str, str](), list[str]()
    if is_sandboxed := claude_sandbox.sandbox_for(call, user) is not None:
        settings["sandbox"] = claude_sandbox.sandbox_settings(call, user)
    if is_sandboxed and call.ports:
        files[sandboxes.RELAY_FILE] = sandboxes.relay_script(call.ports, call.env.get("CLAUDE_ENV_FILE"))
        env["CLAUDE_ENV_FILE"] = str(call.scratch / sandboxes.RELAY_FILE)
        if sys.platform == "darwin":
            notices.append("on macOS claude cannot open the services' ports alone, so commands reach all of localhost")
    if user.from_flag is None:
        notices.append("loom cannot read the --settings in `flags`, so it adds none: claude runs without its sandbox")
    elif settings:  # Claude reads only the last --settings
        files[_SETTINGS_FILE] = json.dumps(merged(user.from_flag, settings))
        flags = [f"--settings={call.scratch / _SETTINGS_FILE}", *take_option(flags, "--settings")[1]]
    if call.permissions != "read-only" and (servers := user.mcp_servers()):
        files[_MCP_FILE], variables = mcp_config(servers)
        env |= variables
        flags.insert(0, f"--mcp-config={call.scratch / _MCP_FILE}")
    excludes = claude_sandbox.git_excludes(call) if is_sandboxed else ()
    return Launch(tuple(flags), "", env, files, is_sandboxed, excludes, tuple(notices))


def _permission_flags(call: Call, *, sandboxed: bool) -> list[str]:
    """Returns the flags that express the call's permission level as Claude Code's modes and rules."""
    # Not --add-dir, which would make these folders writable.
    allowed = [f"Read({folder_pattern(folder)})" for folder in call.readable]
    denied = ["EnterWorktree"]  # work done in another worktree would be lost to the stage
    if call.permissions == "read-only":
        # Tools that are absent stay absent, whatever the user's or the project's settings allow.
        flags = ["--permission-mode=dontAsk", f"--tools={','.join(_READING_TOOLS)}", "--strict-mcp-config"]
    elif call.permissions == "edit":
        flags = ["--permission-mode=acceptEdits"]
        patterns = command_patterns(allowed_commands(call.commands), call.allow)
        allowed += ["Bash"] if sandboxed else [f"Bash({_escaped(pattern)})" for pattern in patterns]
        denied += [f"Edit({folder_pattern(folder)})" for folder in call.outside]
    elif os.geteuid() != 0:
        flags = ["--permission-mode=bypassPermissions"]
    else:
        # Claude refuses bypassPermissions to root, so the tools are allowed by name.
        flags = ["--permission-mode=acceptEdits"]
        allowed = ["Bash", *_READING_TOOLS, *_EDITING_TOOLS]
    return [
        *flags,
        *(f"--allowedTools={rule}" for rule in allowed),
        *(f"--disallowedTools={rule}" for rule in denied),
    ]


def _escaped(command: str) -> str:
    """Returns a command as it must be written inside a `Bash(…)` rule."""
    # After a `)`, escaped or not, a space or a comma would start another rule. No wildcard matches a
    # command that holds `$(…)`, so one that goes on after it is denied; loom still runs it as a check.
    head, bracket, tail = re.sub(r"[\\()]", r"\\\g<0>", command).partition(")")
    return head + bracket + re.sub(r"[ ,]+", "*", tail)


class _Reader(EventReader):
    name = "claude"
    login = "Run `claude auth login` or set ANTHROPIC_API_KEY"
    unknown_session = "No conversation found"

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self._init = Fields()
        self._result = Fields()
        self._prose: list[str] = []  # the latest texts with no work between them
        self._worked_since = False
        self._model_replied = self._synthetic_reply = False
        self._withheld: list[str] = []  # tools that the model called though it was not given them

    def read(self, event: Fields) -> list[str]:
        match event.text("type"), event.text("subtype"):
            case "system", "init":
                self._init, self.folder = event, event.text("cwd")
            case "system", "api_retry":
                status = event.count("error_status")
                return self.retrying(f"{status or ''} {event.text('error')}".strip(), status)
            case "system", "permission_denied":
                return [f"denied: {event.text('tool_name')}"]
            case "assistant", _ if event["message"].text("model") != "<synthetic>":
                return self._message(event)
            case "assistant", _:
                self._synthetic_reply = True
            case "user", _:
                return self._tool_results(event["message"].each("content"))
            case "result", _:
                self._end(event)
        return []

    def _message(self, event: Fields) -> list[str]:
        self.answered()
        self._model_replied, self.succeeded = True, False  # a background task can start another turn
        from_subagent = bool(event.text("parent_tool_use_id"))
        seen = []
        for block in event["message"].each("content"):
            if block.text("type") == "tool_use" and block.text("name") != _ANSWER_TOOL:
                seen.append(self.describe(block.text("name"), block["input"]))
                self._worked_since |= not from_subagent
            elif (text := block.text("text")) and not from_subagent:
                seen.append(text)
                self._prose = [text] if self._worked_since else [*self._prose, text]
                self._worked_since = False
        return seen

    def _tool_results(self, blocks: list[Fields]) -> list[str]:
        errors = (block.text("content") for block in blocks if block.raw.get("is_error"))
        absent = (found[1] for error in errors if (found := _ABSENT_TOOL.match(error)))
        tools = [tool for tool in absent if tool not in _READING_TOOLS]
        self._withheld += tools
        return [f"denied: {tool}" for tool in tools]

    def _end(self, result: Fields) -> None:
        self._result = result
        # An API failure has subtype "success" too.
        good = result.text("subtype") == "success" and not result.raw.get("is_error")
        # A slash command, or a hook that blocks the prompt, also ends in "success".
        idle = self._synthetic_reply or 0 in (result.count("num_turns"), result["usage"].count("output_tokens"))
        self.succeeded = good and (self._model_replied or not idle)
        self.status = result.count("api_error_status")
        errors = [error for error in result.values("errors") if isinstance(error, str)]
        if not good:
            self.error = "\n".join(errors) or result.text("result") or result.text("subtype")
        elif not self.succeeded:
            self.error = f"claude ended without asking the model\n{result.text('result')}".strip()

    def reply(self, stderr: str) -> Reply:
        result = self._result
        denials = [(each.text("tool_name"), each["tool_input"]) for each in result.each("permission_denials")]
        denials += [(tool, Fields()) for tool in self._withheld]
        # With a schema, `result` is the JSON or the answer to a reminder; the prose came earlier.
        typed = _ANSWER_TOOL in self._init.values("tools") or "structured_output" in result.raw
        prose, final = "\n\n".join(self._prose), result.text("result") if self.succeeded else ""
        self.totals = self._totals()
        return (
            super()
            .reply(stderr)
            ._replace(
                text=(prose or final) if typed else (final or prose),
                structured=result.raw.get("structured_output"),
                session=self._init.text("session_id") or result.text("session_id") or None,
                model=self._init.text("model") or None,
                version=self._init.text("claude_code_version") or None,
                denied=tuple(self.describe(tool, arguments) for tool, arguments in denials),
                edits_denied=any(tool in _EDITING_TOOLS for tool, _ in denials),
            )
        )

    def _totals(self) -> Usage:
        """Returns the usage of the whole conversation. Unlike `usage`, `modelUsage` includes subagents."""
        totals = Usage(usd=self._result.number("total_cost_usd"))
        for model in map(Fields, self._result["modelUsage"].raw.values()):
            cached = model.count("cacheReadInputTokens") or 0
            fresh = (model.count("inputTokens") or 0) + (model.count("cacheCreationInputTokens") or 0)
            totals = totals.plus(Usage(fresh + cached, model.count("outputTokens"), cached))
        if totals.input_tokens is None and (own := self._result["usage"]).raw:  # a wrapper may pass on only this
            cached = own.count("cache_read_input_tokens") or 0
            fresh = (own.count("input_tokens") or 0) + (own.count("cache_creation_input_tokens") or 0)
            call = Usage(fresh + cached, own.count("output_tokens"), cached)
            return self._earlier.plus(call)._replace(usd=totals.usd)
        return totals


ADAPTER = Claude()
