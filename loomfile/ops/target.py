"""Which pipeline, and which of its projects, a command is about."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from loomfile.model.errors import UsageError
from loomfile.spec.find import find_pipeline
from loomfile.state.masks import load_masks
from loomfile.state.project import Project
from loomfile.state.registry import Entry, entries, user_folder

if TYPE_CHECKING:
    from loomfile.spec.load import Objections
    from loomfile.spec.models import CliDef
    from loomfile.spec.pipeline import Pipeline


def user_config_file() -> Path:
    return user_folder("XDG_CONFIG_HOME", ".config") / "config.yaml"


class Target:
    def __init__(
        self, files: tuple[str, ...] = (), project: str | None = None, rehearsal: bool = False, run: str | None = None
    ) -> None:
        self.files = files
        self.project_name = project
        self.rehearsal = rehearsal
        self.run = run
        if run and not ((files or project) and self._has(run)) and (entry := self._elsewhere(run)):
            self._become(entry)

    @classmethod
    def of(cls, project: Project) -> Target:
        target = cls()
        target._become(Entry(project, ()))
        return target

    def _become(self, entry: Entry) -> None:
        self.files, self.project_name, self.rehearsal = entry.files, entry.project.name, entry.project.rehearsal
        self.path = entry.project.pipeline

    def _has(self, run: str) -> bool:
        try:
            return bool(self.project_to_read().runs_matching(run))
        except UsageError:
            return False

    def _elsewhere(self, run: str) -> Entry | None:
        """Finds a run's project in the registry. Part of an id is first looked for among this pipeline's runs."""
        found = [entry for entry in entries() if entry.project.runs_matching(run)]
        if self._has(run):
            return next((entry for entry in found if entry.project.folder == self.project_to_read().folder), None)
        if len(found) != 1:
            problem = f"several runs match `{run}`" if found else f"there is no run `{run}`"
            folders = sorted({str(entry.project.pipeline.parent) for entry in found})
            where = f" They are in {', '.join(folders)}; from one of those, its own is meant." if folders[1:] else ""
            raise UsageError(problem, f"`loom ps --all` lists them.{where}")
        return found[0]

    @cached_property
    def path(self) -> Path:
        if not self.files:
            path = _nearest_pipeline()
        elif not (path := Path(os.path.abspath(self.files[0]))).is_file():
            raise UsageError(f"{self.files[0]} is {'a folder' if path.is_dir() else 'not there'}", "-f takes a file.")
        return path.parent.resolve() / path.name

    def open_project(self, *, rehearsal: bool = False) -> Project:
        load_masks(project := Project(self.path, self.project_name, rehearsal))
        return project

    def project_to_read(self) -> Project:
        """Returns the real project, or the rehearsal if that was asked for or there is nothing else."""
        real, rehearsed = self.open_project(), self.open_project(rehearsal=True)
        return rehearsed if self.rehearsal or (real.current() is None and rehearsed.current()) else real

    def live_project(self) -> Project:
        """Returns the project for a command that acts on a run, and refuses any run but the last."""
        project = self.project_to_read()
        if self.run and project.runs_matching(self.run) != [project.current()]:
            raise UsageError(
                f"run {self.run} is over: a newer run has taken its place", f"See `{project.command('status')}`."
            )
        return project

    def load(self) -> Pipeline:
        from loomfile.agents.registry import BUILTIN
        from loomfile.spec.load import load

        first = self.open_project().written_pipeline if self.open_project().dispatched else self.path
        return load([first, *map(Path, self.files[1:])], _objections, BUILTIN, user_config_file())


def _nearest_pipeline() -> Path:
    try:
        return find_pipeline(Path.cwd())
    except UsageError as error:
        projects = (
            project
            for project, _ in entries()
            if project.dispatched and Path.cwd().is_relative_to(project.pipeline.parent)
        )
        if newest := max((project.current() or "" for project in projects), default=""):
            error.hint = f"For the task last dispatched here, add `--run {newest}`; `loom ps --all` lists the others."
        raise


def _objections(name: str, definition: CliDef | None) -> Objections | None:
    from loomfile.agents.custom import Custom
    from loomfile.agents.registry import builtin

    if definition is None or definition.like:
        return builtin(definition.like if definition and definition.like else name).objections
    return Custom(lambda call, prompt_file: (), definition.uses, name).objections
