"""The user's own CLI: a command that takes a prompt and prints the reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loomfile.agents.adapter import Billing, Call, Circumstances, Launch, Reader, Reply, Sandbox, Schema
from loomfile.agents.base import allow_ignored, cannot_fork, with_system
from loomfile.agents.stream import classify, failure_hint, last_words, one_line
from loomfile.model.status import Reason
from loomfile.model.usage import Usage

MAX_REPLY_BYTES = 16 * 1024 * 1024
_PROMPT_FILE = "custom-prompt.md"


@dataclass(frozen=True)
class Custom:
    """The adapter for a CLI that is defined under `clis` by its command."""

    render: Callable[[Call, Path], tuple[str, ...]]  # the argv, given the call and the prompt's file
    uses: frozenset[str]  # which of prompt, prompt_file, model and permissions the command names
    executable: str
    tested = None
    login_probe = None
    resumes_elsewhere = False
    forks = False
    terminal = None

    @property
    def install(self) -> str:
        return f"put `{self.executable}` on PATH, or correct its `command` under `clis`"

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return None

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        found = cannot_fork(self.executable, settings)
        if settings.get("model") and "model" not in self.uses:
            found.append(("model", self._unused("model")))
        if settings.get("effort"):
            found.append(("effort", f"loom cannot set the effort of {self.executable}; pass it in `flags`"))
        # loom's own check of the files holds a stage to read-only; only the CLI can grant more.
        if settings.get("permissions") == "full" and "permissions" not in self.uses:
            found.append(("permissions", self._unused("permissions")))
        return found

    def _unused(self, name: str) -> str:
        return f"{self.executable} would ignore it: its `command` does not use {{{{ {name} }}}}"

    def sandbox(self, call: Call) -> Sandbox | None:
        return None

    def billing(self, call: Call) -> Billing:
        return Billing()

    def launch(self, call: Call) -> Launch:
        prompt = with_system(call.system, call.prompt)
        argv = self.render(call._replace(prompt=prompt), call.scratch / _PROMPT_FILE)
        return Launch(
            argv=(*argv, *call.flags),
            stdin="" if self.uses & {"prompt", "prompt_file"} else prompt,
            files={_PROMPT_FILE: prompt} if "prompt_file" in self.uses else {},
            notices=allow_ignored(call, f"loom cannot pass it to {self.executable}; use that CLI's own `flags`"),
        )

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return TextReader(self.executable)


class TextReader:
    """Reads a CLI whose whole stdout is the reply."""

    seconds_to_exit = 0.0
    circumstances = Circumstances()
    usage = Usage()

    def __init__(self, name: str) -> None:
        self.retries_in_vain = False  # set once the reply is too long to keep
        self.has_verdict = False
        self.side_file: str | None = None
        self._name = name
        self._stdout = bytearray()

    def feed(self, line: bytes) -> list[str]:
        self.retries_in_vain = self.retries_in_vain or len(self._stdout) + len(line) > MAX_REPLY_BYTES
        if self.retries_in_vain:
            return []
        self._stdout += line
        shown = one_line(line.decode(errors="replace"))
        return [shown] if shown else []

    def feed_side_file(self, line: bytes) -> list[str]:
        return []

    def finish(self, exit_code: int, stderr: str) -> Reply:
        if self.retries_in_vain:
            return Reply(
                failure=Reason.EXIT,
                error=f"{self._name} printed more than {MAX_REPLY_BYTES >> 20} MiB",
                hint="Its stdout is the reply: send logs to stderr, and large results to a file.",
            )
        text = self._stdout.decode(errors="surrogateescape").rstrip("\n")
        if exit_code == 0:
            return Reply(text=text)
        words = last_words(stderr)
        # Only stderr's last line is classified: the rest may be the model's words or a tool's.
        reason = classify(words.rpartition("\n")[2])
        return Reply(
            text=text,
            failure=reason,
            error=f"{self._name} exited with code {exit_code}\n{words or last_words(text)}".strip(),
            hint=failure_hint(reason, f"Log in to {self._name}"),
        )
