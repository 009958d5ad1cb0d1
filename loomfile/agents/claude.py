"""Claude Code, as of 2.1.358."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from loomfile.agents import claude_sandbox, sandboxes, transcripts
from loomfile.agents.adapter import Billing, Call, Disk, Launch, Reader, Sandbox, Schema, Terminal, Transcript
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
    prompt_in_fork,
    take_option,
    use_key,
    valid_unicode,
)
from loomfile.agents.claude_settings import UserSettings, mcp_config, merged
from loomfile.agents.claude_stream import EDITING_TOOLS, READING_TOOLS, ClaudeReader
from loomfile.agents.instructions import with_instructions
from loomfile.agents.schemas import for_tool
from loomfile.agents.stream import flag_in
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
_SYSTEM_FILE = "claude-system.md"
_SETTINGS_FILE = "claude-settings.json"
_MCP_FILE = "claude-mcp.json"


class Claude(Builtin):
    name = executable = "claude"
    tested = "2.1.358"
    install = "npm install -g @anthropic-ai/claude-code"
    login_probe = ("auth", "status", "--json")
    resumes_elsewhere = True
    forks = True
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
        usable = for_tool(call.schema) if call.schema else None
        schema = json.dumps(usable) if usable else ""
        headless = [
            "--print",
            "--verbose",
            "--input-format=stream-json",
            "--output-format=stream-json",
            *option("--json-schema", schema if len(schema) <= MAX_ARGUMENT_BYTES else None),
        ]
        # `client_composed` delivers the text as written: no `/command` is run, no `@file` inlined.
        # Claude knows it since 2.1.248.
        message = {
            "type": "user",
            "message": {"role": "user", "content": valid_unicode(prompt_in_fork(call))},
            "client_composed": True,
        }
        return self._start(call, headless)._replace(stdin=json.dumps(message) + "\n")

    @property
    def terminal(self) -> Terminal:
        return self

    def chat(self, call: Call) -> Launch:
        return self._start(call, [])

    def home(self, call: Call) -> Path:
        return UserSettings(call).folder

    def transcript(self, disk: Disk, home: Path, session: str) -> Transcript | None:
        return transcripts.of_claude(disk, home, session)

    def _start(self, call: Call, mode: list[str]) -> Launch:
        """Returns all of a launch but the prompt. `mode` holds the flags that make it headless, if it is."""
        user = UserSettings(call)
        call = with_instructions(call, user.instruction_files())
        settings = _settings(call, user)
        argv = [
            self.executable,
            *mode,
            *option("--model", call.model),
            *option("--effort", call.effort),
            *option("--resume", call.session or call.fork_of),
            *(["--fork-session"] if call.fork_of else []),
            *option("--append-system-prompt-file", call.system and call.scratch / _SYSTEM_FILE),
            *(f"--add-dir={folder}" for folder in call.above),
            *_permission_flags(call, sandboxed=settings.own_sandbox),
            *settings.argv,
        ]
        files = {_SYSTEM_FILE: valid_unicode(call.system)} if call.system else {}
        return settings._replace(argv=tuple(argv), files={**files, **settings.files})

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return ClaudeReader(earlier)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return flag_in(stdout, "loggedIn")


def _settings(call: Call, user: UserSettings) -> Launch:
    """Returns the part of a launch that holds the sandbox, what is carried over from the checkout, and `flags`."""
    flags, settings = _with_cap(call), user.for_worktree()
    env, files, notices = dict[str, str](), dict[str, str](), list[str]()
    is_sandboxed = claude_sandbox.sandbox_for(call, user) is not None
    if is_sandboxed and call.cwd.is_relative_to("/dev"):  # the sandbox has a /dev of its own, where writes would vanish
        is_sandboxed = False
        notices.append("claude's sandbox cannot hold a folder under /dev, so it runs only `verify` and `allow`")
    if is_sandboxed:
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


def _with_cap(call: Call) -> list[str]:
    """Returns `flags`, with what is left of the budget as Claude's cap for this call, unless their own is lower."""
    own, others = take_option(call.flags, "--max-budget-usd")
    with suppress(ValueError):  # Claude will say what is wrong with their own
        if call.usd_left is not None and (not own or float(own[-1]) > call.usd_left):
            return [f"--max-budget-usd={max(call.usd_left, 1e-6):.6f}", *others]
    return list(call.flags)


def _permission_flags(call: Call, *, sandboxed: bool) -> list[str]:
    """Returns the flags that express the call's permission level as Claude Code's modes and rules."""
    # Not --add-dir, which would make these folders writable.
    allowed = [f"Read({folder_pattern(folder)})" for folder in call.readable]
    denied = ["EnterWorktree"]  # work done in another worktree would be lost to the stage
    if call.permissions == "read-only":
        # Tools that are absent stay absent, whatever the user's or the project's settings allow.
        flags = ["--permission-mode=dontAsk", f"--tools={','.join(READING_TOOLS)}", "--strict-mcp-config"]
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
        allowed = ["Bash", *READING_TOOLS, *EDITING_TOOLS]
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


ADAPTER = Claude()
