"""From a CLI's name in a pipeline to its adapter."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from loomfile.agents import sandboxes
from loomfile.agents.adapter import Adapter, Call, Sandbox
from loomfile.agents.custom import Custom
from loomfile.agents.registry import BUILTIN, Renamed, builtin
from loomfile.agents.stream import last_words
from loomfile.executors.machine import locate
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.status import Reason
from loomfile.spec.pipeline import Pipeline, Source
from loomfile.spec.settings import cli_command

Ask = Callable[[Sequence[str]], Awaitable[tuple[int, str] | None]]

PLACEHOLDERS = {name: f"<{name}>" for name in ("prompt", "prompt_file", "model", "permissions")}


class Cli:
    def __init__(self, pipeline: Pipeline | None, source: Source | None, name: str, context: Mapping[str, Any]) -> None:
        self.name = name
        self._folder = pipeline.path.parent if pipeline else Path()
        sources = [one for one in (source, pipeline and pipeline.graph.source) if one]
        owner = next((one for one in sources if name in one.file.clis), None)
        definition = owner.file.clis[name] if owner else None
        if definition is None and name not in BUILTIN:
            known = ", ".join(sorted({*BUILTIN, *(own for one in sources for own in one.file.clis)}))
            raise TemplateError(f"there is no CLI `{name}`", f"Use one of {known}, or define it under `clis`.")
        self.reads_like = definition.like if definition else name  # None: its stdout is the reply
        self.command: tuple[str, ...] = ()
        names = {"vars": context["vars"], "env": context["env"]}
        if owner and definition and definition.command:
            self.command, uses = cli_command(owner, definition, names | PLACEHOLDERS)

        def render(call: Call, prompt_file: Path) -> tuple[str, ...]:
            assert owner and definition
            values = (call.prompt, str(prompt_file), call.model, call.permissions)
            return cli_command(owner, definition, names | dict(zip(PLACEHOLDERS, values, strict=True)))[0]

        self.adapter: Adapter
        if self.reads_like is None:
            self.adapter = Custom(render, uses, self.command[0])
        else:
            self.adapter = builtin(self.reads_like)
            if self.command:
                self.adapter = Renamed(self.adapter, self.command)

    def locate(self, env: Mapping[str, str]) -> str | None:
        return locate(self.adapter.executable, self._folder, env)

    def missing(self, host: str = "") -> StageError:
        install = "" if self.command else f" ({self.adapter.install})"
        return StageError(
            Reason.MISSING,
            f"`{self.adapter.executable}` is not installed, or not on PATH{host and f', on the node {host}'}",
            f"Install it{install}, or choose another `cli` (for yourself alone, in loom.override.yaml).",
        )

    async def version(self, ask: Ask) -> str | None:
        """Returns the version of a built-in CLI. The user's own might take `--version` for a prompt."""
        if self.command or os.path.isabs(self.adapter.executable):
            return None
        answer = await ask([self.adapter.executable, "--version"])
        found = answer and re.search(r"\d+\.\d+[\w.+-]*\w|\d+\.\d+", answer[1])
        return found.group() if found else None

    async def sandbox_error(self, sandbox: Sandbox, ask: Ask, host: str = "") -> StageError | None:
        """Returns the error to fail with if its sandbox cannot start. A probe that gives no answer proves nothing."""
        answer = await ask(sandbox.probe)
        if not answer or answer[0] == 0:
            return None
        words = last_words(answer[1])
        if sandbox.own_probe:
            answer = await ask([self.adapter.executable, *self.command[1:], *sandbox.own_probe])
            if not (words := sandboxes.start_failure(answer[1]) if answer and answer[0] else ""):
                return None
        message = f"{self.name}'s sandbox cannot start{host and f' on the node {host}'}: {words}"
        return StageError(Reason.MISSING, message, sandboxes.cure(words, sandbox.without))

    async def logged_in(self, ask: Ask) -> bool | None:
        """Whether it is logged in, or None where the CLI has no free way to tell."""
        probe = self.adapter.login_probe
        answer = await ask([self.adapter.executable, *self.command[1:], *probe]) if probe else None
        return self.adapter.logged_in(*answer) if answer else None
