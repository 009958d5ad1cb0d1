"""Cursor's agent CLI, as its documentation for 2026.11.19 describes it. It has not been run."""

from typing import ClassVar

from loomfile.agents.adapter import Call, Launch, Reader, Schema
from loomfile.agents.base import (
    BREAKS_STREAM,
    MAX_ARGUMENT_BYTES,
    OWN_FOLDER,
    OWN_SESSION,
    PREAMBLE,
    Builtin,
    allow_ignored,
    instructed,
    option,
    use_key,
)
from loomfile.agents.stream import EventReader, Fields, flag_in, parse, with_cache
from loomfile.model.usage import Usage

# Leaving out --force still allows edits, and `plan` may write Markdown; only `ask` is read-only.
_MODES = {"read-only": ["--mode=ask"], "edit": [], "full": ["--force"]}
_EDITING_TOOLS = ("write", "edit", "delete")
_PROMPT_FILE = "cursor-prompt.md"


class Cursor(Builtin):
    name = "cursor"
    executable = "cursor-agent"
    tested = None
    install = "curl https://cursor.com/install -fsS | bash"
    login_probe = ("status", "--format", "json")
    no_effort = "cursor has the effort in the model's name; choose one from `cursor-agent models`"
    refused: ClassVar = {
        "-- -p --print --output-format --stream-partial-output --list-models -h --help -v --version": BREAKS_STREAM,
        "--resume --continue": OWN_SESSION,
        "--workspace -w --worktree -c --cloud": OWN_FOLDER,
        "-f --force --yolo --mode --plan": use_key("permissions"),
        "--model": use_key("model"),
        "--api-key": "set CURSOR_API_KEY, which keeps the key out of the list of processes",
    }

    def launch(self, call: Call) -> Launch:
        # Whether a prompt on stdin is read has changed from build to build, so it is an argument.
        prompt, files = instructed(call), {}
        if len(prompt.encode()) > MAX_ARGUMENT_BYTES or "\0" in prompt:
            files = {_PROMPT_FILE: prompt}
            prompt = f"Read all of the file {call.scratch / _PROMPT_FILE}, and do what it says."
        argv = [
            self.executable,
            *call.flags,
            "--print",
            "--output-format=stream-json",
            "--trust",
            *_MODES[call.permissions],
            *option("--model", call.model),
            *option("--resume", call.session),
            PREAMBLE + prompt,  # so that it is neither a flag nor a subcommand
        ]
        notices = allow_ignored(call, "cursor takes such rules only from its own cli-config.json")
        return Launch(tuple(argv), files=files, notices=notices)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return flag_in(stdout, "isAuthenticated")


class _Reader(EventReader):
    name = "cursor"
    login = "Run `cursor-agent login` or set CURSOR_API_KEY"
    explains_on_stderr = True
    takes_allow = False
    seconds_to_exit = 3.0

    def read(self, event: Fields) -> list[str]:
        self.session = event.text("session_id") or self.session
        match event.text("type"), event.text("subtype"):
            case "system", "init":
                self.folder, self.model = event.text("cwd"), event.text("model")
            case "assistant", _:
                # The result's own text is every message run together.
                return self.said("".join(part.text("text") for part in event["message"].each("content")))
            case "tool_call", step:
                return self._tool_call(event["tool_call"], step)
            case "result", outcome:
                self.has_verdict = True  # the process is known to stay alive at times
                self.succeeded = outcome == "success" and event.raw.get("is_error") is False
                self.error = "" if self.succeeded else event.text("result") or "cursor reported a failure"
                names = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
                self.spend(with_cache(*map(event["usage"].count, names)))
        return []

    def _tool_call(self, call: Fields, step: str) -> list[str]:
        key = next((key for key in call.raw if key.endswith("ToolCall")), "function")
        tool = call[key].text("name") or key.removesuffix("ToolCall")
        arguments = Fields(parse(call[key].text("arguments")) or call[key]["args"].raw)
        described = self.describe(tool, arguments)
        if step == "started":
            return [described]
        refused = any(outcome == "rejected" or outcome.endswith("Denied") for outcome in call[key]["result"].raw)
        return self.deny(described, edit=tool in _EDITING_TOOLS, command=arguments.text("command")) if refused else []


ADAPTER = Cursor()
