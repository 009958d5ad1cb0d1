"""Qwen Code, as of 0.24.4."""

import json
import re
from pathlib import Path
from typing import ClassVar

from loomfile.agents import trust
from loomfile.agents.adapter import Call, Launch, Reader, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    MAX_ARGUMENT_BYTES,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    command_patterns,
    command_prefixes,
    escape_command,
    escape_mentions,
    folder_pattern,
    instructed,
    option,
    use_key,
    valid_unicode,
)
from loomfile.agents.instructions import with_instructions
from loomfile.agents.stream import EventReader, Fields
from loomfile.model.usage import Usage

_EDITING_TOOLS = ("edit", "write_file", "notebook_edit")
_REFUSAL = re.compile(r"requires permission|permission was declined|denied by permission", re.I)
_SETTINGS_FILE = "qwen-settings.json"
_TRUST = "QWEN_CODE_TRUSTED_FOLDERS_PATH"
_TRUST_FILE = "qwen-trust.json"


class Qwen(Builtin):
    name = executable = "qwen"
    tested = "0.24.4"
    install = "npm install -g @qwen-code/qwen-code"
    efforts = ("low", "medium", "high", "xhigh", "max")
    refused: ClassVar = {
        "-- -p --prompt -i --prompt-interactive -o --output-format --input-format --input-file": BREAKS_STREAM,
        "--acp -l --list-extensions -h --help -v --version": BREAKS_STREAM,
        "-r --resume -c --continue --session-id --fork-session --chat-recording": OWN_SESSION,
        "--worktree": OWN_FOLDER,
        "-y --yolo --approval-mode": use_key("permissions"),
        "-m --model": use_key("model"),
        "--append-system-prompt": use_key("system"),
        "--json-schema": use_key("outputs"),
    }

    def launch(self, call: Call) -> Launch:
        folder = Path(call.env.get("QWEN_HOME") or call.home / ".qwen")
        is_trusted = trust.in_trusted_folders(call, Path(call.env.get(_TRUST) or folder / "trustedFolders.json"))
        if is_trusted is not False:
            call = with_instructions(call, _instruction_files(call, folder))
        prompt, system = valid_unicode(call.prompt), valid_unicode(call.system or "")
        if len(system.encode()) > MAX_ARGUMENT_BYTES:
            prompt, system = instructed(call), ""
        # Its --json-schema is not used: a reply without the value would be an error, and not sent back.
        argv = [
            self.executable,
            *call.flags,
            "--output-format=stream-json",
            f"--approval-mode={'yolo' if call.permissions == 'full' else 'default'}",
            *(f"--include-directories={folder}" for folder in call.above),
            *option("--model", call.model),
            *option("--append-system-prompt", system),
            *option("--resume", call.session),
        ]
        effort = {"reasoningEffort": call.effort} if call.effort else {}
        settings = {
            "permissions": _permissions(call),
            # Its own retries of a rate limit would go on for over half an hour.
            "model": {"generationConfig": {"maxRetries": 0}, **effort},
            "memory": {"enableManagedAutoMemory": False},  # a paid request after every reply
        }
        # Defaults lie under the user's and the administrator's settings, and lists of rules are joined.
        env = {"QWEN_CODE_SYSTEM_DEFAULTS_PATH": str(call.scratch / _SETTINGS_FILE)}
        files = {_SETTINGS_FILE: json.dumps(settings)}
        if is_trusted is not None:
            env[_TRUST] = str(call.scratch / _TRUST_FILE)
            files[_TRUST_FILE] = json.dumps({str(call.root): "TRUST_FOLDER" if is_trusted else "DO_NOT_TRUST"})
        return Launch(tuple(argv), escape_mentions(escape_command(prompt)), env, files)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader(earlier)


def _instruction_files(call: Call, own_folder: Path) -> list[Path]:
    """Returns those in the checkout's parent, since Qwen looks one folder above a repository."""
    if not call.checkout:
        return []
    context = trust.read_json(call, own_folder / "settings.json")["context"]
    names = context.values("fileName") or [*filter(None, [context.text("fileName")])] or ["QWEN.md", "AGENTS.md"]
    return [call.checkout.parent / str(name) for name in names]


def _permissions(call: Call) -> dict[str, list[str]]:
    allowed = [f"Read({folder_pattern(folder)})" for folder in call.readable]
    denied = ["enter_worktree"]  # work done in another worktree would be lost to the stage
    if call.permissions == "read-only":
        denied += [*_EDITING_TOOLS, "run_shell_command", "monitor", "agent"]  # whatever the user's settings allow
    elif call.permissions == "edit":
        # Not the auto-edit mode, which lets any file on the machine be written.
        # Run headless, Qwen withholds a tool unless some rule allows it by its own name, not by an alias.
        allowed += [f"{tool}({folder_pattern(call.root or call.cwd)})" for tool in _EDITING_TOOLS]
        patterns = command_patterns(command_prefixes(call.commands), call.allow)
        allowed += [f"run_shell_command({pattern})" for pattern in patterns]
        denied += [f"Edit({folder_pattern(folder)})" for folder in call.outside]
    return {"allow": allowed, "deny": denied}


class _Reader(EventReader):
    name = "qwen"
    login = "Run `qwen` and use /auth, or set OPENAI_API_KEY"
    unknown_session = "No saved session found"
    reports_totals = True

    def read(self, event: Fields) -> list[str]:
        match event.text("type"), event.text("subtype"):
            case "system", "init":
                self.session, self.model, self.folder = map(event.text, ("session_id", "model", "cwd"))
            case "assistant" | "user", _:
                self.has_verdict = False
                self.spend(_usage(event["message"]["usage"]))
                blocks = [] if event.text("parent_tool_use_id") else event["message"].each("content")
                return [seen for block in blocks for seen in self._block(block)]
            case "system", "retry" if event["data"].count("delayMs"):
                # It comes after a minute of silent retries, where the user's settings allow further rounds.
                return self.retrying("too many requests", give_up=True)
            case "result", outcome:
                self.succeeded = outcome == "success" and event.raw.get("is_error") is False
                self.error = "" if self.succeeded else event["error"].text("message") or "qwen reported a failure"
                self.has_verdict = True
                self.report_totals(_usage(event["usage"]))
        return []

    def _block(self, block: Fields) -> list[str]:
        if block.text("type") == "tool_use":
            return self.called(block.text("id"), block.text("name"), block["input"])
        if block.text("type") == "tool_result":
            refused = block.raw.get("is_error") and _REFUSAL.search(block.text("content"))
            return self.refused(block.text("tool_use_id"), _EDITING_TOOLS) if refused else []
        return [] if block.text("text").startswith("[API Error") else self.said(block.text("text"))


def _usage(counts: Fields) -> Usage:
    return Usage(*map(counts.count, ("input_tokens", "output_tokens", "cache_read_input_tokens")))


ADAPTER = Qwen()
