"""OpenAI's Codex CLI, as of 0.177.4."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loomfile.agents.adapter import Call, Launch, Reader, Reply, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    MAX_ARGUMENT_BYTES,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    flags_of,
    instructed,
    option,
    toml,
    use_key,
    valid_unicode,
)
from loomfile.agents.schemas import strict, without_null_optionals
from loomfile.agents.stream import EventReader, Fields, one_line, parse
from loomfile.model.usage import Usage

_SANDBOXES = {"read-only": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
_REFUSED = {
    "-- --json --experimental-json -h --help -V --version": BREAKS_STREAM,
    "--ephemeral --last": OWN_SESSION,
    "-C --cd --worktree --cloud --remote": OWN_FOLDER,
    "-s --sandbox --full-auto --approve-for-me": use_key("permissions"),
    "--yolo --dangerously-bypass-approvals-and-sandbox": use_key("permissions"),
    "-m --model": use_key("model"),
    "--output-schema": use_key("outputs"),
    "--skip-git-repo-check": "loom passes it already",
}
_KEY_FOR_CONFIG = {
    "model": "model",
    "model_reasoning_effort": "effort",
    "developer_instructions": "system",
    "sandbox_mode": "permissions",
    "approval_policy": "permissions",
    "default_permissions": "permissions",
}
_SCHEMA_FILE = "codex-schema.json"
_REJECTED_PATCH = re.compile(r"\berror=(patch rejected: .*)")


class Codex(Builtin):
    name = executable = "codex"
    tested = "0.177.4"
    install = "npm install -g @openai/codex"
    login_probe = ("login", "status")
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
    refused = _REFUSED

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        return [*super().objections(settings), *_refused_config(flags_of(settings))]

    def launch(self, call: Call) -> Launch:
        prompt, instructions = call.prompt, _config("developer_instructions", call.system)
        # The only file that Codex takes instructions from replaces its own, so long ones join the prompt.
        if len("".join(instructions).encode()) > MAX_ARGUMENT_BYTES:
            prompt, instructions = instructed(call), []
        schema = strict(call.schema) if call.schema else None
        argv = [
            self.executable,
            "exec",
            *call.flags,
            "--json",  # ends a variadic flag of the user's, which would swallow `resume` and `-`
            "--skip-git-repo-check",
            *option("--model", call.model),
            *_config("model_reasoning_effort", call.effort),
            "--config=allow_login_shell=false",  # Debian's /etc/profile would replace the stage's PATH
            *instructions,
            *option("--output-schema", schema and call.scratch / _SCHEMA_FILE),
            *_permissions(call),
            *(["resume", call.session] if call.session else []),
            "-",
        ]
        files = {_SCHEMA_FILE: json.dumps(schema)} if schema else {}
        return Launch(tuple(argv), stdin=valid_unicode(prompt), files=files)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader(earlier, schema if schema and strict(schema) else None)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        # "Not logged in" proves nothing: the probe does not look at keys in the environment.
        return True if exit_code == 0 else None


def _refused_config(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Returns an objection to each `-c name=value` that one of the stage's keys already covers."""
    names = re.findall(r"(?:^|\0)(?:-c|--config)[\0=]?\s*(\w+)\s*=", "\0".join(flags))
    return [
        ("flags", f"codex cannot be given -c {name}: {use_key(_KEY_FOR_CONFIG[name])}")
        for name in names
        if name in _KEY_FOR_CONFIG
    ]


def _config(name: str, value: str | None) -> list[str]:
    return [f"--config={name}={toml(value)}"] if value else []


def _permissions(call: Call) -> list[str]:
    """Returns the flags for the call's permission level.

    The sandbox lets any command run and any file be read, so `commands` and `readable` need nothing.
    """
    # With "never", no automatic reviewer in the user's settings can let a command out of the sandbox.
    flags = [f"--sandbox={_SANDBOXES[call.permissions]}", *_config("approval_policy", "never")]
    if call.permissions == "edit":
        flags += option("--add-dir", call.mailbox)
        flags += [f"--add-dir={folder}" for folder in call.above]
    if call.permissions == "read-only" and "--ignore-rules" not in call.flags:
        flags.append("--ignore-rules")  # a command that a rule allows runs outside the sandbox
    return flags


class _Reader(EventReader):
    name = "codex"
    login = "Run `codex login` or set CODEX_API_KEY"
    unknown_session = "no rollout found"

    def __init__(self, earlier: Usage, schema: Schema | None) -> None:
        super().__init__(earlier)
        self._schema = schema
        self._message = ""
        self._prose = ""  # the last message that was not JSON

    def read(self, event: Fields) -> list[str]:
        match event.text("type"):
            case "thread.started":
                self.session = event.text("thread_id")
            case "turn.started":
                self.succeeded = False
            case "item.started":
                self.answered()
                return [_describe(event["item"])]
            case "item.completed":
                return self._completed(event["item"])
            case "error":
                return self.retrying(event.text("message"))
            case "turn.failed":
                self.succeeded, self.error = False, event["error"].text("message") or "the turn failed"
            case "turn.completed":
                self.succeeded = not self.error
                counts = map(event["usage"].count, ("input_tokens", "output_tokens", "cached_input_tokens"))
                self.totals = Usage(*counts)
        return []

    def _completed(self, item: Fields) -> list[str]:
        kind, status = item.text("type"), item.text("status")
        if kind == "error":
            return [f"warning: {item.text('message')}"]
        if kind == "agent_message":
            self.answered()
            self._message = item.text("text")
            if parse(self._message) is None:
                self._prose = self._message
            return [self._message]
        unapproved = "requires approval" in item["error"].text("message")
        if unapproved or status == "declined" or (kind, status) == ("file_change", "failed"):
            return self.deny(_describe(item), edit=kind == "file_change")
        return []

    def reply(self, stderr: str) -> Reply:
        # A patch that the sandbox forbids leaves no event, only a log line. A command leaves neither.
        rejected = [one_line(words) for words in _REJECTED_PATCH.findall(stderr)]
        text, structured = self._message, None
        if self._schema and (answer := parse(text)) is not None:
            text, structured = self._prose or text, without_null_optionals(answer, self._schema)
        return (
            super()
            .reply(stderr)
            ._replace(
                text=text,
                structured=structured,
                denied=(*self.denied, *rejected),
                edits_denied=self.edits_denied or bool(rejected),
            )
        )


def _describe(item: Fields) -> str:
    match item.text("type"):
        case "command_execution":
            return one_line("Run " + re.sub(r"(?s)^\S+ -l?c (['\"]?)(.*)\1$", r"\2", item.text("command")))
        case "file_change":
            return one_line("Edit " + ", ".join(change.text("path") for change in item.each("changes")))
        case "mcp_tool_call":
            return one_line(f"{item.text('server')}.{item.text('tool')}")
        case "web_search":
            return one_line(f"Search {item.text('query')}")
    return ""


ADAPTER = Codex()
