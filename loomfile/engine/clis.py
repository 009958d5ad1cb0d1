"""From a CLI's name in a pipeline to its adapter."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trio

from loomfile.agents.adapter import Adapter, Call
from loomfile.agents.custom import Custom
from loomfile.agents.registry import BUILTIN, Renamed, builtin
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.status import Reason
from loomfile.spec.pipeline import Pipeline, Source
from loomfile.spec.settings import cli_command

PLACEHOLDERS = {name: f"<{name}>" for name in ("prompt", "prompt_file", "model", "permissions")}


class Cli:
    def __init__(self, pipeline: Pipeline, source: Source, name: str, context: Mapping[str, Any]) -> None:
        self.name = name
        self._folder = pipeline.path.parent
        owner = source if name in source.file.clis else pipeline.graph.source
        definition = owner.file.clis.get(name)
        if definition is None and name not in BUILTIN:
            known = ", ".join(sorted({*BUILTIN, *source.file.clis, *owner.file.clis}))
            raise TemplateError(f"there is no CLI `{name}`", f"Use one of {known}, or define it under `clis`.")
        self.reads_like = definition.like if definition else name  # None: its stdout is the reply
        self.command: tuple[str, ...] = ()
        names = {"vars": context["vars"], "env": context["env"]}
        if definition and definition.command:
            self.command, uses = cli_command(owner, definition, names | PLACEHOLDERS)

        def render(call: Call, prompt_file: Path) -> tuple[str, ...]:
            assert definition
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
        """A relative path is looked for from the pipeline's folder."""
        executable = self.adapter.executable
        return shutil.which(self._folder / executable if os.sep in executable else executable, path=env.get("PATH"))

    def missing(self) -> StageError:
        return StageError(
            Reason.MISSING,
            f"`{self.adapter.executable}` is not installed, or not on PATH",
            "Install it, or choose another `cli` (for yourself alone, in loom.override.yaml).",
        )

    async def version(self, env: Mapping[str, str]) -> str | None:
        """Only a built-in CLI is asked: the user's own might take `--version` for a prompt."""
        if self.command:
            return None
        with trio.move_on_after(10):
            done = await trio.run_process(
                [self.adapter.executable, "--version"],
                capture_stdout=True,
                stderr=subprocess.DEVNULL,
                check=False,
                env=env,
            )
            words = done.stdout.decode(errors="replace").split()
            return next((word.rstrip(".") for word in words if word[0].isdigit() and "." in word), None)
        return None
