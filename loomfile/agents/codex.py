"""OpenAI's Codex CLI, as of 0.177.4."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loomfile.agents import sandboxes, transcripts
from loomfile.agents.adapter import Billing, Call, Disk, Launch, Reader, Reply, Sandbox, Schema, Terminal, Transcript
from loomfile.agents.base import (
    BREAKS_STREAM,
    MAX_ARGUMENT_BYTES,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    allow_ignored,
    flags_of,
    instructed,
    option,
    prompt_in_fork,
    take_option,
    toml,
    use_key,
    valid_unicode,
)
from loomfile.agents.codex_settings import codex_home, has_network, overrides, trust_level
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
_WITHOUT_SANDBOX = "Or set `permissions: full` on the stage, which runs Codex with no sandbox; `writes` still holds."
_NO_ALLOW = "codex runs every command in its sandbox, with no network; only a rule in ~/.codex/rules lets one out"
# Its proxy takes no port in a rule. The relay, where it runs, makes the services answer clients that use no proxy.
_SERVICES = (
    "--config=sandbox_workspace_write.network_access=true",
    "--config=features.network_proxy.enabled=true",
    '--config=features.network_proxy.domains={"127.0.0.1"="allow","localhost"="allow"}',
)
_ALL_PORTS = "codex cannot open the services' ports alone, so its commands can reach every port of 127.0.0.1"
# Only `codex exec` takes these flags, and these options with a value.
_HEADLESS = ("--ignore-rules", "--ignore-user-config", "--trust")
_HEADLESS_OPTIONS = ("--color", "-o", "--output-last-message", "--thread-source")
_SCHEMA_FILE = "codex-schema.json"
_REJECTED_PATCH = re.compile(r"\berror=(patch rejected: .*)")


class Codex(Builtin):
    name = executable = "codex"
    tested = "0.177.4"
    install = "npm install -g @openai/codex"
    login_probe = ("login", "status")
    resumes_elsewhere = True
    forks = True
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
    refused = _REFUSED

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        return [*super().objections(settings), *_refused_config(flags_of(settings))]

    def sandbox(self, call: Call) -> Sandbox | None:
        if call.permissions == "full":
            return None
        # Codex brings a bubblewrap of its own, so only it can tell for sure.
        return Sandbox(sandboxes.probe("bwrap"), _WITHOUT_SANDBOX, ("sandbox", "--", "true"))

    def billing(self, call: Call) -> Billing:
        return Billing(("CODEX_API_KEY",), call.disk.has(codex_home(call) / "auth.json"))

    def launch(self, call: Call) -> Launch:
        # The only file that Codex takes instructions from replaces its own, so long ones join the prompt.
        prompt = instructed(call) if call.system and not _instructions(call) else prompt_in_fork(call)
        schema, settings = strict(call.schema) if call.schema else None, _settings(call)
        # A command that a rule allows runs outside the sandbox.
        ignores_rules = call.permissions == "read-only" and "--ignore-rules" not in call.flags
        argv = [
            self.executable,
            "exec",
            *call.flags,
            "--json",  # ends a variadic flag of the user's, which would swallow `resume` and `-`
            "--skip-git-repo-check",
            *option("--output-schema", schema and call.scratch / _SCHEMA_FILE),
            *(["--ignore-rules"] if ignores_rules else []),
            *settings.argv,
            *(["resume", call.session] if call.session else []),
            *(["fork", call.fork_of] if call.fork_of else []),
            "-",
        ]
        files = {_SCHEMA_FILE: json.dumps(schema)} if schema else {}
        return settings._replace(argv=tuple(argv), stdin=valid_unicode(prompt), files={**files, **settings.files})

    @property
    def terminal(self) -> Terminal:
        return self

    def chat(self, call: Call) -> Launch:
        flags = list(call.flags)
        for name in _HEADLESS_OPTIONS:
            flags = take_option(flags, name)[1]
        settings = _settings(call)
        notices = [
            f"codex does not take {flag} at a terminal, so it is left out" for flag in flags if flag in _HEADLESS
        ]
        if call.permissions == "read-only" and call.disk.find(codex_home(call) / "rules", "*.rules"):
            notices.append("at a terminal codex heeds your .rules, so a command that they allow leaves its sandbox")
        argv = [
            self.executable,
            "resume",
            *(flag for flag in flags if flag not in _HEADLESS),
            "--no-daemon",  # a daemon would stay on, and keep the conversation from the next call
            *settings.argv,
            call.session or "",
        ]
        return settings._replace(argv=tuple(argv), notices=(*settings.notices, *notices))

    def home(self, call: Call) -> Path:
        return codex_home(call)

    def transcript(self, disk: Disk, home: Path, session: str) -> Transcript | None:
        return transcripts.of_codex(disk, home, session)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader(earlier, schema if schema and strict(schema) else None)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        # "Not logged in" proves nothing: the probe does not look at keys in the environment.
        return True if exit_code == 0 else None


def _settings(call: Call) -> Launch:
    """Returns the part of a launch that is the same headless and at a terminal."""
    opens_services = call.permissions == "edit" and bool(call.ports) and not has_network(call)
    argv = (
        *option("--model", call.model),
        *_config("model_reasoning_effort", call.effort),
        "--config=allow_login_shell=false",  # Debian's /etc/profile would replace the stage's PATH
        *_instructions(call),
        *_permissions(call),
        *(_SERVICES if opens_services else ()),
        *_trust(call),
        *option("--cd", (call.session or call.fork_of) and call.cwd),  # or it goes on where the conversation began
    )
    env, files, notices = {}, {}, allow_ignored(call, _NO_ALLOW)
    if opens_services:
        files[sandboxes.RELAY_FILE] = sandboxes.relay_script(call.ports, call.env.get("BASH_ENV"))
        env["BASH_ENV"] = str(call.scratch / sandboxes.RELAY_FILE)
        notices += (_ALL_PORTS,)
    elif call.ports and call.permissions == "read-only":
        notices += ("read-only, codex cannot reach the services; add `permissions: edit`, and `writes` still holds",)
    return Launch(argv, "", env, files, own_sandbox=call.permissions != "full", notices=notices)


def _instructions(call: Call) -> list[str]:
    """Returns the flag that gives the system prompt, unless that is too long for an argument."""
    flag = _config("developer_instructions", call.system)
    return flag if len("".join(flag).encode()) <= MAX_ARGUMENT_BYTES else []


def _refused_config(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Returns an objection to each `-c name=value` that one of the stage's keys already covers."""
    names = [override.partition("=")[0].strip() for override in overrides(flags)]
    return [
        ("flags", f"codex cannot be given -c {name}: {use_key(_KEY_FOR_CONFIG[name])}")
        for name in names
        if name in _KEY_FOR_CONFIG
    ]


def _config(name: str, value: str | None) -> list[str]:
    return [f"--config={name}={toml(value)}"] if value else []


def _trust(call: Call) -> list[str]:
    """Returns the flag that gives a worktree the checkout's trust, on which the project's .codex folder depends."""
    if not (call.checkout and (level := trust_level(call))):
        return []
    return [f"--config=projects={{{toml(str(call.root))}={{trust_level={toml(level)}}}}}"]


def _permissions(call: Call) -> list[str]:
    """Returns the flags for the call's permission level.

    The sandbox lets any command run and any file be read, so `commands` and `readable` need nothing.
    """
    # With "never", no automatic reviewer in the user's settings can let a command out of the sandbox.
    flags = [f"--sandbox={_SANDBOXES[call.permissions]}", *_config("approval_policy", "never")]
    if call.permissions == "edit":
        flags += option("--add-dir", call.mailbox)
        flags += [f"--add-dir={folder}" for folder in (*call.above, *call.own_folders)]
    return flags


class _Reader(EventReader):
    name = "codex"
    login = "Run `codex login` or set CODEX_API_KEY"
    unknown_session = "no rollout found|missing source rollout"
    reports_totals = True
    takes_allow = False
    without_sandbox = _WITHOUT_SANDBOX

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
                self.succeeded = self.has_verdict = False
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
                self.succeeded = self.has_verdict = not self.error
                counts = map(event["usage"].count, ("input_tokens", "output_tokens", "cached_input_tokens"))
                self.report_totals(Usage(*counts))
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
        if kind == "command_execution":
            self.command_ended(item.text("command"), item.text("aggregated_output"), succeeded=status == "completed")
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
