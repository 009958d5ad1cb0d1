"""Which pipeline, and which of its lines of runs, a command is about."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from loomfile.model.errors import UsageError
from loomfile.spec.find import find_pipeline
from loomfile.state.line import Line

if TYPE_CHECKING:
    from loomfile.spec.load import Objections
    from loomfile.spec.models import CliDef
    from loomfile.spec.pipeline import Pipeline


class Target:
    def __init__(self, files: tuple[str, ...] = (), project: str | None = None, rehearsal: bool = False) -> None:
        self.files = files
        self.project = project
        self.rehearsal = rehearsal

    @cached_property
    def path(self) -> Path:
        if not self.files:
            path = find_pipeline(Path.cwd())
        elif not (path := Path(os.path.abspath(self.files[0]))).is_file():
            raise UsageError(f"{self.files[0]} is {'a folder' if path.is_dir() else 'not there'}", "-f takes a file.")
        return path.parent.resolve() / path.name

    def line(self, *, rehearsal: bool = False) -> Line:
        return Line(self.path, self.project, rehearsal)

    def line_to_read(self) -> Line:
        """Rehearsals are read when asked for, or when there is nothing else."""
        real, rehearsed = self.line(), self.line(rehearsal=True)
        return rehearsed if self.rehearsal or (real.current() is None and rehearsed.current()) else real

    def load(self) -> Pipeline:
        from loomfile.agents.registry import BUILTIN
        from loomfile.spec.load import load

        return load([self.path, *map(Path, self.files[1:])], _objections, BUILTIN)


def _objections(name: str, definition: CliDef | None) -> Objections | None:
    from loomfile.agents.custom import Custom
    from loomfile.agents.registry import builtin

    if definition is None or definition.like:
        return builtin(definition.like if definition and definition.like else name).objections
    return Custom(lambda call, prompt_file: (), definition.uses, name).objections
