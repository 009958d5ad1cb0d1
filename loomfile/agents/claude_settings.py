"""The user's own settings for Claude Code, and those among them that it keeps under the checkout's path."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from loomfile.agents.adapter import Call
from loomfile.agents.base import take_option
from loomfile.agents.instructions import missed_folders
from loomfile.agents.stream import Fields, parse

_MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
_INSTRUCTIONS = ("CLAUDE.md", ".claude/CLAUDE.md", ".claude/rules/**/*.md", "CLAUDE.local.md")
_IMPORT = re.compile(r"(?:^|\s)@([\w~./][^\s`]*)")
_DEEPEST_IMPORT = 5
_RULE = re.compile(r"[\w*-]+(?:\(.*?\)(?=[\s,]|$))?", re.S)
_FROM_SETTINGS_FOLDER = re.compile(r"^(Read|Edit|Write|NotebookEdit)\(/(?!/)")
_LONGEST_FOLDER_NAME = 200  # Claude ends a longer one with a hash of its own


def merged(first: Any, second: Any) -> Any:
    """Returns two settings merged as Claude does it: maps by key, lists joined, and otherwise the second."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: merged(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, list) and isinstance(second, list) else second


class UserSettings:
    """What Claude would find if the user ran it in the checkout, with the stage's `flags`."""

    def __init__(self, call: Call) -> None:
        self._call = call
        own_folder = call.env.get("CLAUDE_CONFIG_DIR")
        self.folder = Path(own_folder or call.home / ".claude")
        self.state = self._read(Path(own_folder or call.home, ".claude.json"))
        self._project = self.state["projects"][str(call.users_root)]
        sources = take_option(call.flags, "--setting-sources")[0]
        self._sources = sources[-1].split(",") if sources else ["user", "project", "local"]

    def _read(self, path: Path) -> Fields:
        return Fields(parse(self._call.disk.read(path)))

    @cached_property
    def from_flag(self) -> dict[str, Any] | None:
        """The settings that `flags` gives with --settings, or None if loom cannot read them."""
        call, given = self._call, take_option(self._call.flags, "--settings")[0]
        if not given:
            return {}
        is_inline = given[-1].lstrip().startswith("{")
        settings = parse(given[-1] if is_inline else call.disk.read(call.cwd / given[-1]))
        return settings and _anchored(settings, call.cwd if is_inline else (call.cwd / given[-1]).parent)

    @cached_property
    def _shared(self) -> dict[str, Any]:
        """The project's committed settings."""
        return self._read(self._call.users_cwd / ".claude/settings.json").raw if "project" in self._sources else {}

    @cached_property
    def _is_trusted(self) -> bool:
        projects = (self._project, self.state["projects"][str(self._call.users_cwd)])
        return any(project.raw.get("hasTrustDialogAccepted") is True for project in projects)

    @cached_property
    def effective(self) -> Fields:
        """All the settings that apply, merged."""
        call = self._call
        layers = [self._read(self.folder / "settings.json").raw] if "user" in self._sources else []
        # Until a project is trusted, Claude ignores what its committed settings allow.
        layers.append(self._shared if self._is_trusted else {**self._shared, "permissions": {}})
        if "local" in self._sources:
            folders = dict.fromkeys([call.users_root, call.users_cwd])
            layers += [self._read(folder / ".claude/settings.local.json").raw for folder in folders]
        layers.append(self.from_flag or {})
        layers += [self._read(Path(folder, "managed-settings.json")).raw for folder in _MANAGED]
        return Fields(reduce(merged, layers, {}))

    @cached_property
    def allowed_commands(self) -> list[str]:
        """The patterns of the commands that the user's rules allow. `*` stands for all."""
        rules = [*self.effective["permissions"].values("allow"), *self._project.values("allowedTools")]
        rules += [rule for value in _allowed_by_flags(self._call.flags) for rule in _RULE.findall(value)]
        found = (re.fullmatch(r"Bash(?:\((.*)\))?", rule, re.S) for rule in rules if isinstance(rule, str))
        return [re.sub(r"\\([()\\])", r"\1", rule[1] or "*") for rule in found if rule]

    def for_worktree(self) -> dict[str, Any]:
        """Returns the settings that give a worktree what the user has granted, or switched off, in the checkout."""
        call, project = self._call, self._project
        if not call.checkout:
            return {}
        granted = Fields(_anchored(self._shared, call.cwd) if self._is_trusted else {})["permissions"]
        permissions = {
            "allow": [*granted.values("allow"), *project.values("allowedTools")],
            "additionalDirectories": [
                str(call.users_cwd / folder) if str(folder).startswith("..") else folder
                for folder in granted.values("additionalDirectories")
            ],
        }
        memory = self.folder / "projects" / re.sub(r"[^a-zA-Z0-9]", "-", str(call.checkout)) / "memory"
        has_memory = len(memory.parent.name) <= _LONGEST_FOLDER_NAME and call.disk.has(memory / "MEMORY.md")
        settings = {
            "permissions": {key: value for key, value in permissions.items() if value},
            "enabledMcpjsonServers": project.values("enabledMcpjsonServers"),
            "disabledMcpjsonServers": project.values("disabledMcpjsonServers"),
            "deniedMcpServers": [{"serverName": name} for name in project.values("disabledMcpServers")],
            "autoMemoryDirectory": has_memory and not self.effective.text("autoMemoryDirectory") and str(memory),
        }
        return {key: value for key, value in settings.items() if value}

    def mcp_servers(self) -> dict[str, Any]:
        """Returns the MCP servers that the checkout has and a worktree lacks: its local scope's, and its parents'."""
        call, servers = self._call, dict[str, Any]()
        if not call.checkout or "--strict-mcp-config" in call.flags:
            return {}
        if "project" in self._sources:
            for folder in missed_folders(call):
                servers |= self._read(folder / ".mcp.json")["mcpServers"].raw
            overruled = [
                *self._read(call.checkout / ".mcp.json")["mcpServers"].raw,
                *self._project.values("disabledMcpjsonServers"),
                *self.effective.values("disabledMcpjsonServers"),
            ]
            servers = {name: server for name, server in servers.items() if name not in overruled}
        return servers | (self._project["mcpServers"].raw if "local" in self._sources else {})

    def instruction_files(self) -> Iterator[Path]:
        """Yields the instruction files above the checkout, each followed by those that it imports."""
        for folder in missed_folders(self._call):
            for pattern in _INSTRUCTIONS:
                is_wanted = ("local" if "local" in pattern else "project") in self._sources
                # Claude finds those in its own folder from anywhere.
                for path in self._call.disk.find(folder, pattern) if is_wanted else ():
                    if not path.is_relative_to(self.folder):
                        yield from self._with_imports(path, _DEEPEST_IMPORT)

    def _with_imports(self, path: Path, depth: int) -> Iterator[Path]:
        yield path
        if depth and self._project.raw.get("hasClaudeMdExternalIncludesApproved") is True:
            for name in _IMPORT.findall(self._call.disk.read(path)):
                imported = self._call.home / name[2:] if name.startswith("~/") else path.parent / name
                yield from self._with_imports(imported, depth - 1)


def mcp_config(servers: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Returns the text for --mcp-config, and the variables that it refers to.

    A server's settings often hold a token, which must be neither in a job's folder nor on a command line.
    """
    env: dict[str, str] = {}

    def by_reference(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: by_reference(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [by_reference(inner) for inner in value]
        if not (isinstance(value, str) and value) or "${" in value:  # Claude expands only once
            return value
        name = f"LOOM_MCP_{len(env)}"
        env[name] = value
        return f"${{{name}}}"

    private = ("args", "env", "url", "headers")
    config = {
        name: {key: by_reference(value) if key in private else value for key, value in Fields(server).raw.items()}
        for name, server in servers.items()
    }
    return json.dumps({"mcpServers": config}), env


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns settings that can move to another file. In a rule, `/path` starts at the folder that they belong to."""

    def absolute(rule: Any) -> Any:
        return (
            _FROM_SETTINGS_FOLDER.sub(lambda found: f"{found[1]}(/{folder}/", rule) if isinstance(rule, str) else rule
        )

    rules = Fields(settings)["permissions"]
    moved = {key: list(map(absolute, rules.values(key))) for key in ("allow", "ask", "deny") if rules.values(key)}
    return {**settings, "permissions": rules.raw | moved} if moved else settings


def _allowed_by_flags(flags: Sequence[str]) -> Iterator[str]:
    """Yields the values of --allowedTools, which takes every word up to the next flag."""
    is_value = False
    for word in flags:
        if word.startswith("-"):
            name, _, word = word.partition("=")
            is_value = name in ("--allowedTools", "--allowed-tools")
        if is_value and word:
            yield word
