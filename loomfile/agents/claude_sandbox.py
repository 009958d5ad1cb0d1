"""Claude Code's own sandbox, in which it may run any command under `edit`."""

import os
import re
from typing import Any

from loomfile.agents import sandboxes
from loomfile.agents.adapter import Call, Sandbox
from loomfile.agents.base import allowed_commands, command_patterns
from loomfile.agents.claude_settings import UserSettings

WITHOUT = "Or set `sandbox: false` on the stage: Claude then runs only `verify` and what `allow` lists."
# While a command runs, an empty file stands in for each of these that is missing, so that it cannot be made.
_PLACEHOLDERS = """
    .bashrc .bash_profile .profile .zshrc .zprofile .gitconfig .gitmodules .mcp.json .ripgreprc .idea .vscode
    .claude/agents .claude/commands .claude/hooks .claude/launch.json .claude/loop.md .claude/output-styles
    .claude/routines .claude/scheduled_tasks.json .claude/settings.json .claude/settings.local.json .claude/skills
    .claude/workflows
"""
PLACEHOLDERS = tuple(_PLACEHOLDERS.split())
# A line leaves the sandbox only if each command in it may. These change no file, and models add them out of habit.
_COMPANIONS = ("cd *", "head *", "tail *", "grep *", "wc *")


def sandbox_for(call: Call, user: UserSettings) -> Sandbox | None:
    """Returns the sandbox, unless the call needs none or the user has chosen to do without."""
    own = user.effective["sandbox"].raw
    if call.permissions != "edit" or not call.sandbox or user.from_flag is None or own.get("enabled") is False:
        return None
    if "*" in user.allowed_commands and not own.get("enabled"):
        return None
    return Sandbox(sandboxes.probe("bwrap", "socat", mounts_proc=not own.get("enableWeakerNestedSandbox")), WITHOUT)


def sandbox_settings(call: Call, user: UserSettings) -> dict[str, Any]:
    """Returns the settings that confine every command but those which the stage or the user has allowed by name."""
    outside = command_patterns(allowed_commands(call.commands), call.allow)
    if not user.effective["sandbox"].raw.get("enabled"):  # if it is, the user means them to run inside
        outside += user.allowed_commands
    network = {"allowedDomains": [f"127.0.0.1:{port}" for port in call.ports], "allowLocalBinding": True}
    return {
        "enabled": True,
        "failIfUnavailable": True,
        # The whole shell tool is allowed, since `autoAllowBashIfSandboxed` refuses loops and `NAME=value command`.
        # So a model's request to leave the sandbox would be granted too, if it could make one.
        "allowUnsandboxedCommands": False,
        "excludedCommands": [*outside, *_COMPANIONS] if outside else [],
        "filesystem": {"allowWrite": list(map(str, call.own_folders)), "denyWrite": _users_git_folders(call)},
        "network": network if call.ports else {},
    }


def git_excludes(call: Call) -> tuple[str, ...]:
    """Returns the placeholders as lines for info/exclude, since `git add -A` fails on them."""
    below = re.sub(r"[\\*?\[]", r"\\\g<0>", call.cwd.relative_to(call.root or call.cwd).as_posix())
    folders = [""] if below == "." else ["", f"/{below}"]
    return tuple(f"{folder}/{name}" for folder in folders for name in PLACEHOLDERS)


def _users_git_folders(call: Call) -> list[str]:
    """Returns the folders that hold the user's refs and stash, if the call works in place."""
    dot_git = (call.root or call.cwd) / ".git"
    if call.git_dir or not call.disk.has(dot_git):
        return []
    folders = [dot_git]
    if link := call.disk.read(dot_git).removeprefix("gitdir:").strip():
        git_dir = dot_git.parent / link
        folders += [git_dir, git_dir / call.disk.read(git_dir / "commondir").strip()]
    return list(dict.fromkeys(os.path.normpath(folder) for folder in folders))
