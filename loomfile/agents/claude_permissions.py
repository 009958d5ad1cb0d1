"""loom's permission levels as Claude Code's modes and rules, as of 2.1.358."""

import os
import re

from loomfile.agents.adapter import Call
from loomfile.agents.rules import allowed_commands, below

READING_TOOLS = ("Read", "Grep", "Glob", "WebFetch", "WebSearch")
EDITING_TOOLS = ("Edit", "Write", "NotebookEdit")


def permission_flags(call: Call) -> list[str]:
    # Not --add-dir, which would make these folders writable.
    allowed = [f"Read({below(folder)})" for folder in call.readable]
    denied = ["EnterWorktree"]  # work done in another worktree would be lost to the stage
    if call.permissions == "read-only":
        # Tools that are absent stay absent, whatever the user's or the project's settings allow.
        flags = ["--permission-mode=dontAsk", f"--tools={','.join(READING_TOOLS)}", "--strict-mcp-config"]
    elif call.permissions == "edit":
        flags = ["--permission-mode=acceptEdits"]
        allowed += [f"Bash({_escaped(command)})" for command in allowed_commands(call.commands)]
        denied += [f"Edit({below(folder)})" for folder in call.outside]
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
    # After a `)`, escaped or not, a space or a comma would start another rule. No wildcard matches a
    # command that holds `$(…)`, so one that goes on after it is denied; loom still runs it as a check.
    head, bracket, tail = re.sub(r"[\\()]", r"\\\g<0>", command).partition(")")
    return head + bracket + re.sub(r"[ ,]+", "*", tail)
