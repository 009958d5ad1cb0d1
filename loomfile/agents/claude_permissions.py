"""loom's permission levels as Claude Code's modes and rules, as of 2.1.358."""

import os
import re
from pathlib import Path

from loomfile.agents.adapter import Call

READING_TOOLS = ("Read", "Grep", "Glob", "WebFetch", "WebSearch")
EDITING_TOOLS = ("Edit", "Write", "NotebookEdit")

# All up to the next `;`, `|`, `&&` or newline that is not quoted.
_SIMPLE_COMMAND = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!&)&(?!&)|[^;|&\n])+""", re.S)


def permission_flags(call: Call) -> list[str]:
    # Not --add-dir, which would make these folders writable.
    allowed = [f"Read({_below(folder)})" for folder in call.readable]
    denied = ["EnterWorktree"]  # work done in another worktree would be lost to the stage
    if call.permissions == "read-only":
        # Tools that are absent stay absent, whatever the user's or the project's settings allow.
        flags = ["--permission-mode=dontAsk", f"--tools={','.join(READING_TOOLS)}", "--strict-mcp-config"]
    elif call.permissions == "edit":
        flags = ["--permission-mode=acceptEdits"]
        allowed += [rule for script in call.commands for rule in _shell_rules(script)]
        denied += [f"Edit({_below(folder)})" for folder in call.readable if not call.cwd.is_relative_to(folder)]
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


def _below(folder: Path) -> str:
    """`//` starts an absolute pattern; `?` stands in for characters that a rule would take for syntax."""
    return "/" + re.sub(r"[\\*\[\]()]", "?", str(folder)) + "/**"


def _shell_rules(script: str) -> list[str]:
    """Claude judges some scripts whole and others command by command, so both get a rule."""
    commands = dict.fromkeys(command.strip() for command in (script, *_SIMPLE_COMMAND.findall(script)))
    # `*` is a wildcard with no escape: a line that starts with one would allow any program.
    return [f"Bash({_escaped(command)})" for command in commands if re.match(r"[^\s*#][^\s*]*(\s|$)", command)]


def _escaped(command: str) -> str:
    # After a `)`, escaped or not, a space or a comma would start another rule. No wildcard matches a
    # command that holds `$(…)`, so one that goes on after it is denied; loom still runs it as a check.
    head, bracket, tail = re.sub(r"[\\()]", r"\\\g<0>", command).partition(")")
    return head + bracket + re.sub(r"[ ,]+", "*", tail)
