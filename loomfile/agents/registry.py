"""The agent CLIs that loom knows by name."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.agents.adapter import Adapter, Billing, Call, Disk, Launch, Reader, Sandbox, Schema, Terminal, Transcript
from loomfile.agents.custom import TextReader
from loomfile.model.usage import Usage

# Each module has an ADAPTER, and is imported only when a stage uses it.
BUILTIN = {
    "claude": "loomfile.agents.claude",
    "codex": "loomfile.agents.codex",
    "cursor": "loomfile.agents.cursor",
    "cursor-cloud": "loomfile.integrations.cursor_cloud",
    "gemini": "loomfile.agents.gemini",
    "copilot": "loomfile.agents.copilot",
    "kimi": "loomfile.agents.kimi",
    "opencode": "loomfile.agents.opencode",
    "pi": "loomfile.agents.pi",
    "qwen": "loomfile.agents.qwen",
}


def builtin(name: str) -> Adapter:
    """Returns the adapter of a built-in CLI, importing its module on first use."""
    adapter: Adapter = import_module(BUILTIN[name]).ADAPTER
    return adapter


def reader_for(adapter: str | None, cli: str, earlier: Usage, schema: Schema | None) -> Reader:
    """Returns a reader for a call, given the name of its built-in adapter or None for a custom CLI.

    It needs no pipeline, so that a call can be read by another engine than the one that made it.
    """
    return builtin(adapter).reader(earlier, schema) if adapter else TextReader(cli)


class Renamed:
    """The adapter for a built-in CLI that is started by another command, such as a wrapper script or `npx`."""

    def __init__(self, adapter: Adapter, command: tuple[str, ...]) -> None:
        self.adapter = adapter
        self.command = command
        self.executable = command[0]
        self.tested = adapter.tested
        self.resumes_elsewhere = adapter.resumes_elsewhere
        self.forks = adapter.forks
        self.terminal = adapter.terminal and _RenamedTerminal(adapter.terminal, command)
        self.install = f"put `{self.executable}` on PATH, or correct its `command` under `clis`"
        self.login_probe = adapter.login_probe and (*command[1:], *adapter.login_probe)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return self.adapter.logged_in(exit_code, stdout)

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        return self.adapter.objections(settings)

    def sandbox(self, call: Call) -> Sandbox | None:
        return self.adapter.sandbox(call)

    def billing(self, call: Call) -> Billing:
        return self.adapter.billing(call)

    def launch(self, call: Call) -> Launch:
        return _started_by(self.command, self.adapter.launch(call))

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return self.adapter.reader(earlier, schema)


class _RenamedTerminal(NamedTuple):
    terminal: Terminal
    command: tuple[str, ...]

    def chat(self, call: Call) -> Launch:
        return _started_by(self.command, self.terminal.chat(call))

    def home(self, call: Call) -> Path:
        return self.terminal.home(call)

    def transcript(self, disk: Disk, home: Path, session: str) -> Transcript | None:
        return self.terminal.transcript(disk, home, session)


def _started_by(command: tuple[str, ...], launch: Launch) -> Launch:
    return launch._replace(argv=(*command, *launch.argv[1:]))
