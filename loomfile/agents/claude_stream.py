"""Reads Claude Code's event stream."""

import re
from pathlib import Path

from loomfile.agents import claude_sandbox
from loomfile.agents.adapter import Reply
from loomfile.agents.stream import EventReader, Fields, failure_hint, with_cache
from loomfile.model.status import Reason
from loomfile.model.usage import Usage

READING_TOOLS = ("Read", "Grep", "Glob", "WebFetch", "WebSearch")
EDITING_TOOLS = ("Edit", "Write", "NotebookEdit")

_ANSWER_TOOL = "StructuredOutput"
_ABSENT_TOOL = re.compile(r"<tool_use_error>Error: No such tool available: ([\w-]+)")
_NO_SANDBOX = re.compile(r"Sandbox required but unavailable: ([^·\n]+)")
_BLOCKED = re.compile(r"<sandbox_violations>|: Read-only file system$", re.M)
_EXIT_CODE = re.compile(r"\AExit code \d+\n")
# What a message that Claude makes up itself says of the request that failed.
_REASONS = {"rate_limit": Reason.QUOTA, "billing_error": Reason.QUOTA, "authentication_failed": Reason.AUTH}


class ClaudeReader(EventReader):
    """A call can have several turns, each with a result: Claude starts another when a background task ends."""

    name = "claude"
    login = "Run `claude auth login` or set ANTHROPIC_API_KEY"
    unknown_session = "No conversation found"
    reports_totals = True
    without_sandbox = claude_sandbox.WITHOUT

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self._init = Fields()
        self._result = Fields()
        self._structured: object = None
        self._prose: list[str] = []  # this turn's latest texts with no work between them
        self._worked_since = False
        self._model_replied = self._synthetic_reply = False
        self._refusal: Reason | None = None
        self._counted: dict[str, Usage] = {}  # by message id
        self._commands: dict[str, str] = {}  # by tool call id
        self._denials: set[str] = set()  # their ids
        self._is_between_turns = self._has_subagents = False

    @property
    def usage(self) -> Usage:
        # After SIGKILL Claude's totals lack what `earlier` has counted of the killed call, and so fall short.
        shares = zip(super().usage, self._spent, strict=True)
        return Usage._make(share if spent is None else max(share or 0, spent) for share, spent in shares)

    def read(self, event: Fields) -> list[str]:
        seen = self._read(event)
        # A subagent in the background is paid work that is still going on, however silent.
        self.has_verdict = self._is_between_turns and not self._has_subagents
        return seen

    def _read(self, event: Fields) -> list[str]:
        match event.text("type"), event.text("subtype"):
            case "system", "init":
                self._init, self.folder, self.model = event, event.text("cwd"), event.text("model")
                self.session, self._is_between_turns, self.succeeded = event.text("session_id"), False, False
            case "system", "api_retry":
                status = event.count("error_status")
                return self.retrying(f"{status or ''} {event.text('error')}".strip(), status)
            case "system", "permission_denied":
                return [f"denied: {event.text('tool_name')}"]
            case "system", "background_tasks_changed":
                kinds = [task.text("task_type") for task in event.each("tasks")]
                self._has_subagents = any("agent" in kind or "workflow" in kind for kind in kinds)
            case "rate_limit_event", _:
                limit = event["rate_limit_info"]
                self.resets_at = limit.number("resetsAt") if limit.text("status") == "rejected" else None
            case "assistant", _ if event["message"].text("model") != "<synthetic>":
                return self._message(event)
            case "assistant", _:
                self._synthetic_reply, self._refusal = True, _REASONS.get(event.text("error"))
            case "user", _:
                return [seen for block in event["message"].each("content") for seen in self._tool_result(block)]
            case "result", _:
                self._end(event)
        return []

    def _message(self, event: Fields) -> list[str]:
        self.answered()
        self._count(event["message"])
        self._model_replied, self._refusal = True, None
        if not (from_subagent := bool(event.text("parent_tool_use_id"))):
            self._is_between_turns = self.succeeded = False
        seen = []
        for block in event["message"].each("content"):
            if block.text("type") == "tool_use" and block.text("name") != _ANSWER_TOOL:
                seen.append(self.describe(block.text("name"), block["input"]))
                self._worked_since |= not from_subagent
                if block.text("name") == "Bash":
                    self._commands[block.text("id")] = block["input"].text("command")
            elif (text := block.text("text")) and not from_subagent:
                seen.append(text)
                self._prose = [text] if self._worked_since else [*self._prose, text]
                self._worked_since = False
        return seen

    def _count(self, message: Fields) -> None:
        """Counts a message once, though each of its blocks is an event. Its output tokens are only those so far."""
        if message["usage"].raw:
            usage, name = _usage(message["usage"]), message.text("id")
            counted = self._counted.get(name, Usage()) if name else Usage()
            if usage.tokens > counted.tokens:
                self.spend(Usage._make(more and max(more, 0) for more in usage.minus(counted)))
                self._counted[name] = usage

    def _tool_result(self, block: Fields) -> list[str]:
        output, failed = block.text("content"), bool(block.raw.get("is_error"))
        if failed and (absent := _ABSENT_TOOL.match(output)) and absent[1] not in READING_TOOLS:
            return self.deny(absent[1], edit=absent[1] in EDITING_TOOLS)
        if command := self._commands.pop(block.text("tool_use_id"), ""):
            self.command_ended(command, _EXIT_CODE.sub("", output), succeeded=not failed)
            if self.circumstances.sandboxed and _BLOCKED.search(output) and (failed or "<sandbox_" in output):
                call = self.describe("Bash", Fields({"command": command}))
                return self.deny(f"{call} (blocked by its sandbox)", edit=False, command=command)
        return []

    def _end(self, result: Fields) -> None:
        self._result, self._is_between_turns = result, True
        self.session = self.session or result.text("session_id")
        self.report_totals(self._totals_in(result))
        self._note_denials(result)
        # An API failure has subtype "success" too.
        good = result.text("subtype") == "success" and not result.raw.get("is_error")
        # A slash command, or a hook that blocks the prompt, also ends in "success".
        idle = self._synthetic_reply or 0 in (result.count("num_turns"), result["usage"].count("output_tokens"))
        self.succeeded = good and (self._model_replied or not idle)
        self.status = result.count("api_error_status")
        errors = [error for error in result.values("errors") if isinstance(error, str)]
        if self.succeeded:
            self.error = ""
            self._keep_answer(result)
        elif good:
            self.error = f"claude ended without asking the model\n{result.text('result')}".strip()
        else:
            self.error = "\n".join(errors) or result.text("result") or result.text("subtype")
        if missing := _NO_SANDBOX.match(self.error):
            self.sandbox_failed(missing[1])
            self.session = ""  # it never began

    def _keep_answer(self, result: Fields) -> None:
        # With a schema, `result` is the JSON or the answer to a reminder; the prose came earlier.
        typed = _ANSWER_TOOL in self._init.values("tools") or "structured_output" in result.raw
        prose, final = "\n\n".join(self._prose), result.text("result")
        self.answers.append((prose or final) if typed else (final or prose))
        self._prose = []
        if result.raw.get("structured_output") is not None:
            self._structured = result.raw["structured_output"]

    def _note_denials(self, result: Fields) -> None:
        for denial in result.each("permission_denials"):
            tool, arguments, name = denial.text("tool_name"), denial["tool_input"], denial.text("tool_use_id")
            if not name or name not in self._denials:
                self._denials.add(name)
                # In the sandbox only a rule of the user's denies a command, and `allow` would not lift that.
                command = "" if self.circumstances.sandboxed else arguments.text("command")
                self.deny(self.describe(tool, arguments), edit=tool in EDITING_TOOLS, command=command)

    def _totals_in(self, result: Fields) -> Usage:
        """Returns the usage of the whole conversation. Unlike `usage`, `modelUsage` includes subagents."""
        totals = model_totals(result, "total_cost_usd")
        if totals.input_tokens is None and result["usage"].raw:  # a wrapper may pass on only this turn's
            before = self._earlier if self._totals == Usage() else self._totals
            return before.plus(_usage(result["usage"]))._replace(usd=totals.usd or self._earlier.usd)
        return totals

    def reply(self, stderr: str) -> Reply:
        folders = [Path(self.folder)] if self.folder and self.circumstances.sandboxed else []
        return (
            super()
            .reply(stderr)
            ._replace(
                text="\n\n".join(filter(None, [*self.answers, *self._prose])),
                structured=self._structured,
                version=self._init.text("claude_code_version") or None,
                leftovers=tuple(
                    top / name
                    for folder in folders
                    for top in (folder, *folder.parents)
                    for name in claude_sandbox.PLACEHOLDERS
                ),
            )
        )

    def finish(self, exit_code: int, stderr: str) -> Reply:
        reply = super().finish(exit_code, stderr)
        if reply.failure and self.circumstances.capped and self._result.text("subtype") == "error_max_budget_usd":
            hint = "Raise `budget`, or the cap in `flags` if that is lower, and continue the run; its work is kept."
            return reply._replace(failure=Reason.BUDGET, error=f"claude stopped at its cap: {reply.error}", hint=hint)
        reason = self._refusal or (Reason.QUOTA if self.resets_at and self.error else None)
        if reply.failure is Reason.EXIT and reason and self._result.text("subtype") == "success":
            resets_at = self.resets_at if reason is Reason.QUOTA else None
            return reply._replace(failure=reason, hint=failure_hint(reason, self.login), resets_at=resets_at)
        return reply


def model_totals(record: Fields, cost: str) -> Usage:
    """Returns the sum of a record's `modelUsage`, with the dollars in its field named `cost`."""
    totals = Usage(usd=record.number(cost))
    for model in map(Fields, record["modelUsage"].raw.values()):
        cached = model.count("cacheReadInputTokens") or 0
        fresh = (model.count("inputTokens") or 0) + (model.count("cacheCreationInputTokens") or 0)
        totals = totals.plus(Usage(fresh + cached, model.count("outputTokens"), cached))
    return totals


def _usage(counts: Fields) -> Usage:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return with_cache(*(counts.count(name) or 0 for name in names))
