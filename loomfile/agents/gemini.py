"""Google's Gemini CLI, as of 0.72.0."""

import json
import re
from pathlib import Path
from typing import ClassVar

from loomfile.agents import trust
from loomfile.agents.adapter import Call, Launch, Reader, Reply, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    OWN_FOLDER,
    OWN_SESSION,
    Builtin,
    command_prefixes,
    escape_command,
    escape_mentions,
    instructed,
    option,
    toml,
    use_key,
)
from loomfile.agents.stream import EventReader, Fields
from loomfile.model.usage import Usage

_MODES = {"read-only": "default", "edit": "auto_edit", "full": "yolo"}
_EDITING_TOOLS = ["write_file", "replace"]
_SHELL = "run_shell_command"
# Run headless, Gemini approves its own plan and then allows everything, from any mode.
_PLAN_TOOLS = ["enter_plan_mode", "exit_plan_mode"]
_POLICY_FILE = "gemini-policy.toml"
_TRUST = "GEMINI_CLI_TRUST_WORKSPACE"
_RETRY = re.compile(rb"Attempt \d+ failed(?: with status (\d+))?[^\n]*?(?=\. Retrying|$)")


class Gemini(Builtin):
    name = executable = "gemini"
    tested = "0.72.0"
    install = "npm install -g @google/gemini-cli"
    no_effort = "gemini takes it only from `modelConfigs` in its own settings; name such an alias as `model`"
    refused: ClassVar = {
        "-- -p --prompt -i --prompt-interactive -o --output-format --acp --experimental-acp": BREAKS_STREAM,
        "-l --list-extensions --list-models --list-sessions -h --help -v --version": BREAKS_STREAM,
        "-r --resume --session-id --session-file --delete-session": OWN_SESSION,
        "-w --worktree": OWN_FOLDER,
        "-y --yolo --approval-mode": use_key("permissions"),
        "-m --model": use_key("model"),
    }

    def launch(self, call: Call) -> Launch:
        folder = Path(call.env.get("GEMINI_CLI_HOME") or call.home, ".gemini")
        argv = [
            self.executable,
            *call.flags,
            "--output-format=stream-json",
            "--skip-trust",
            f"--approval-mode={_MODES[call.permissions]}",
            f"--policy={call.scratch / _POLICY_FILE}",
            f"--policy={folder / 'policies'}",  # which the flag would otherwise replace
            *(f"--include-directories={folder}" for folder in call.extra_folders),
            *option("--model", call.model),
            *option("--resume", call.session),
        ]
        # --skip-trust lets it run, but comes too late for the project's settings.
        decisions = Path(call.env.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or folder / "trustedFolders.json")
        is_trusted = _TRUST not in call.env and trust.in_trusted_folders(call, decisions)
        prompt = escape_mentions(escape_command(instructed(call)))
        env, files = {_TRUST: "true"} if is_trusted else {}, {_POLICY_FILE: _policy(call)}
        return Launch(tuple(argv), prompt, env, files, notices=_unreadable(call))

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()


def _unreadable(call: Call) -> tuple[str, ...]:
    """Returns a notice if the prompt names one of loom's files, and Gemini's tools refuse those for being in .git."""
    is_in_git = any(folder.is_relative_to((call.root or call.cwd) / ".git") for folder in call.readable)
    if is_in_git and any(str(folder) in call.prompt for folder in call.readable):
        return ("in place, gemini's file tools cannot read the file of loom's that its prompt names; use worktrees",)
    return ()


def _policy(call: Call) -> str:
    """Returns the TOML policy file for the call's permission level."""
    rules = [_rule("deny", _PLAN_TOOLS)]
    if call.permissions == "read-only":
        rules.append(_rule("deny", [*_EDITING_TOOLS, _SHELL, "mcp_*", "discovered_tool_*"]))
    elif call.permissions == "edit":
        for folder in call.outside:
            path = re.escape(json.dumps(f"{folder}/", ensure_ascii=False)[:-1])
            rules.append(_rule("deny", _EDITING_TOOLS, argsPattern=f'"file_path":{path}'))
        if commands := command_prefixes(call.commands):
            rules.append(
                _rule("allow", _SHELL, commandPrefix=commands, allowRedirection=True, allowCommandSubstitution=True)
            )
        rules += [_rule("allow", _SHELL, commandRegex=_regex(rule), allowRedirection=True) for rule in call.allow]
    return "\n".join(rules)


def _regex(pattern: str) -> str:
    """Returns the regular expression for an entry of `allow`. Gemini matches it against the command as JSON."""
    stem = pattern.removesuffix(" *")
    pieces = (json.dumps(piece, ensure_ascii=False)[1:-1] for piece in stem.split("*"))
    body = ".*".join(re.sub(r"[\\.+?()|\[\]{}^$]", r"\\\g<0>", piece) for piece in pieces)
    return body + ('"' if stem == pattern else '[ "]')


def _rule(decision: str, tools: str | list[str], **more: object) -> str:
    # The user's own rules yield to a denial, and may overrule a permission.
    fields = {"toolName": tools, "decision": decision, "priority": 999 if decision == "deny" else 0, **more}
    return "[[rule]]\n" + "".join(f"{name} = {toml(value)}\n" for name, value in fields.items())


class _Reader(EventReader):
    name = "gemini"
    login = "Run `gemini` and sign in, or set GEMINI_API_KEY"
    unknown_session = "Error resuming session"
    side_file = "stderr"  # the only place where it mentions a retry

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[str] = []  # of the message being written

    def read(self, event: Fields) -> list[str]:
        match event.text("type"):
            case "init":
                self.session, self.model = event.text("session_id"), event.text("model")
            case "message" if event.text("role") == "assistant":
                self.answered()
                self._pieces.append(event.text("content"))
            case "tool_use":
                call = self.called(event.text("tool_id"), event.text("tool_name"), event["parameters"])
                return self._message() + call
            case "tool_result" if event["error"].text("type") in ("tool_not_registered", "policy_violation"):
                return self.refused(event.text("tool_id"), _EDITING_TOOLS)
            case "error" if event.text("severity") == "error" or "stopping execution" in event.text("message"):
                self.error = event.text("message")  # it gave up, on a loop for one, yet its result may say success
            case "error":
                return [f"warning: {event.text('message')}"]
            case "result":
                if event.text("status") != "success":
                    self.error = event["error"].text("message") or self.error or "gemini reported a failure"
                self.succeeded = not self.error
                self.has_verdict = True
                self.spend(Usage(*map(event["stats"].count, ("input_tokens", "output_tokens", "cached"))))
                return self._message()
        return []

    def _message(self) -> list[str]:
        """Ends the message that was being streamed, and returns it as activity."""
        pieces, self._pieces = self._pieces, []
        return self.said("".join(pieces)) if pieces else []

    def feed_side_file(self, line: bytes) -> list[str]:
        found = _RETRY.match(line)
        return self.one_line_each(self.retrying(found[0].decode(errors="replace"))) if found else []

    def finish(self, exit_code: int, stderr: str) -> Reply:
        # It exits with the HTTP status modulo 256, and the message may name none.
        if "[API Error" in self.error and exit_code + 256 >= 400:
            self.status = exit_code + 256
        return super().finish(exit_code, stderr)


ADAPTER = Gemini()
