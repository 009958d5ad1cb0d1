"""GitHub Copilot CLI, as of 1.0.102."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

from loomfile.agents import trust
from loomfile.agents.adapter import Call, Launch, Reader, Reply, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    allowed_commands,
    escape_command,
    instructed,
    option,
    use_key,
)
from loomfile.agents.stream import EventReader, Fields, parse
from loomfile.model.usage import Usage

_EDITING_TOOLS = ("create", "edit", "apply_patch", "str_replace_editor")
_PROGRAM = re.compile(r"(?:\w+=\S* +)*((?:git |gh )?\.?[\w/][\w./-]*)(?:\s|$)")
_SUBCOMMAND = re.compile(r"[A-Za-z][\w-]*")
_FROM_TRUST = [f"GITHUB_COPILOT_PROMPT_MODE_{what}" for what in ("WORKSPACE_MCP", "REPO_HOOKS")]
_USAGE_FILE = "copilot-usage.json"


class Copilot(Builtin):
    name = executable = "copilot"
    tested = "1.0.102"
    install = "npm install -g @github/copilot"
    resumes_elsewhere = True
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    refused: ClassVar = {
        "-- -p --prompt -i --interactive -s --silent --output-format --usage-output-file": BREAKS_STREAM,
        "--acp -h --help -v --version": BREAKS_STREAM,
        "-r --resume --continue --session-id --connect": OWN_SESSION,
        "-C -w --worktree": OWN_FOLDER,
        "--allow-all --allow-all-tools --yolo --plan --mode": use_key("permissions"),
        "--model": use_key("model"),
        "--reasoning-effort --effort": use_key("effort"),
    }

    def launch(self, call: Call) -> Launch:
        argv = [
            self.executable,
            *call.flags,
            "--output-format=json",
            "--no-ask-user",
            f"--usage-output-file={call.scratch / _USAGE_FILE}",
            *option("--model", call.model),
            *option("--reasoning-effort", call.effort),
            # It prints the id only at the end, which a call that is stopped never reaches.
            *(option("--resume", call.session) or option("--session-id", call.ticket)),
            *(["-C", str(call.cwd)] if call.session else []),  # or it goes on where the conversation began
            *_permissions(call),
        ]
        env = {} if call.permissions == "full" else {"COPILOT_ALLOW_ALL": "false"}
        if _is_trusted(call):  # not --trust-folder, which it refuses with --session-id and --resume
            env |= {name: "true" for name in _FROM_TRUST if name not in call.env}
        notices = tuple(
            f"copilot cannot match arguments, so `allow: {rule}` permits `{_stem(rule)}` with any"
            for rule in call.allow
            if call.permissions == "edit" and rule != f"{_stem(rule)} *"
        )
        return Launch(tuple(argv), escape_command(instructed(call)), env, notices=notices)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader(earlier)


def _permissions(call: Call) -> list[str]:
    if call.permissions == "full":
        return ["--allow-all"]
    folders = [f"--add-dir={folder}" for folder in call.extra_folders]
    if call.permissions == "read-only":
        return [*folders, "--deny-tool=write", "--deny-tool=shell"]  # a denial beats any permission
    return [
        *folders,
        "--allow-tool=write",
        *(f"--deny-tool=write({folder}/**)" for folder in call.outside),
        *(f"--allow-tool=shell({program})" for program in _programs(call.commands)),
        *(f"--allow-tool=shell({_stem(rule)}:*)" for rule in call.allow),
        *(f"--allow-tool={rule}" for rule in _approved(call)),
    ]


def _stem(rule: str) -> str:
    """Returns the program and subcommands at the start of an entry of `allow`, which is all that Copilot compares."""
    program, *words = rule.split()
    subcommands = list(takewhile(_SUBCOMMAND.fullmatch, words))[: {"git": 1, "gh": 2}.get(program, 0)]
    return " ".join([program.partition("*")[0], *subcommands])


def _folder(call: Call) -> Path:
    return Path(call.env.get("COPILOT_HOME") or call.home / ".copilot")


def _approved(call: Call) -> Iterator[str]:
    """Yields a rule for each command and MCP tool that the user has approved for good in the checkout."""
    saved = trust.read_json(call, _folder(call) / "permissions-config.json") if call.checkout else Fields()
    for approval in saved["locations"][str(call.checkout)].each("tool_approvals"):
        yield from (f"shell({command})" for command in approval.values("commandIdentifiers"))
        if approval.text("kind") == "mcp" and (server := approval.text("serverName")):
            yield f"{server}({approval.text('toolName')})" if approval.text("toolName") else server


def _is_trusted(call: Call) -> bool:
    """Whether the user has trusted the checkout, on which the project's hooks and MCP servers depend."""
    config = trust.read_json(call, _folder(call) / "config.json")
    return bool(trust.nearest(call, dict.fromkeys(map(str, config.values("trustedFolders")), True)))


def _programs(scripts: tuple[str, ...]) -> list[str]:
    """Returns the programs that the scripts run.

    Copilot's rules name a program, or a subcommand of git or gh, and cannot name its arguments.
    """
    found = (_PROGRAM.match(command) for command in allowed_commands(scripts))
    return list(dict.fromkeys(each[1] for each in found if each))


class _Reader(EventReader):
    name = "copilot"
    login = "Run `copilot login` or set COPILOT_GITHUB_TOKEN"
    unknown_session = "No session, task, or name matched"
    reports_totals = True
    side_file = _USAGE_FILE  # the stream has no token counts

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self._report = bytearray()
        self._has_concluded = False  # the last message called no tool
        self._subagents: set[str] = set()  # those at work

    def read(self, event: Fields) -> list[str]:
        data = event["data"]
        match event.text("type"):
            case "assistant.message" if not (data.text("parentToolCallId") or event.text("agentId")):
                self.model = data.text("model") or self.model
                self._has_concluded = not data.values("toolRequests")
                return self.said(data.text("content"))
            case "user.message":
                self.session = self.circumstances.session or self.circumstances.ticket
            case "tool.execution_start":
                return self.called(data.text("toolCallId"), data.text("toolName"), data["arguments"])
            case "tool.execution_complete" if data["error"].text("code") == "denied":
                return self.refused(data.text("toolCallId"), _EDITING_TOOLS)
            case "model.call_failure":
                status, words = data.count("statusCode"), data.text("errorMessage")
                return self.retrying(f"{status or ''} {Fields(parse(words)).text('message') or words}".strip(), status)
            case "session.error":
                self.error, self.status = data.text("message"), data.count("statusCode")
            case "result":
                self.session, self.succeeded = event.text("sessionId"), event.count("exitCode") == 0
                # SIGTERM in a tool call can also end in a result with code 0.
                self.has_verdict = (self.succeeded and self._has_concluded) or bool(self.error)
            case "assistant.idle" if self._has_concluded:  # the result waits for all that runs in the background
                self.end_turn()
                self.has_verdict = not self._subagents
            case "assistant.turn_start" | "system.notification" if not event.text("agentId"):
                self.has_verdict = self._has_concluded = False
            case "subagent.started":
                self._subagents.add(data.text("toolCallId"))
                self.has_verdict = False
            case "subagent.completed" | "subagent.failed":
                self._subagents.discard(data.text("toolCallId"))
        return []

    def feed_side_file(self, line: bytes) -> list[str]:
        self._report += line
        return []

    def reply(self, stderr: str) -> Reply:
        totals = Usage()
        for model in map(Fields, Fields(parse(bytes(self._report)))["modelMetrics"].raw.values()):
            totals = totals.plus(Usage(*map(model["usage"].count, ("inputTokens", "outputTokens", "cacheReadTokens"))))
        self.report_totals(totals)
        return super().reply(stderr)


ADAPTER = Copilot()
