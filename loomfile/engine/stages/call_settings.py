"""Puts a stage's settings in the terms of an adapter, for a headless call and for a chat alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loomfile.agents.adapter import Call, Disk, Launch
from loomfile.engine import handoffs
from loomfile.engine.context import JobPaths, StageRun
from loomfile.executors.base import Command
from loomfile.model.digest import encode
from loomfile.spec.settings import Choice


def asked_of(stage: StageRun, choice: Choice) -> dict[str, Any]:
    """Returns the settings that the CLI has to honour, less those that are not set."""
    settings = stage.settings
    asked = {"model": choice.model, "effort": choice.effort, "system": settings.system}
    asked_too = {"permissions": settings.permissions, "allow": settings.allow, "flags": choice.flags}
    return {name: value for name, value in {**asked, **asked_too}.items() if value}


def outline(stage: StageRun, choice: Choice, inherited: Mapping[str, str], disk: Disk, root: Path) -> Call:
    """Returns a call with all that is known before its job has a folder and a prompt."""
    env = {**inherited, **stage.backend.variables(stage.env)}
    cwd = root / stage.workspace.repo.prefix / (stage.cwd or "")
    return Call(
        "",
        cwd,
        cwd,
        root=root,
        env={name: value for name, value in env.items() if name not in stage.withheld},
        disk=disk,
        sandbox=stage.settings.sandbox is not False,
        **asked_of(stage, choice),
    )


def placed(stage: StageRun, call: Call, paths: JobPaths) -> Call:
    """Returns an outline with the folders, ports and commands that its job may use."""
    stage.blobs.folder.mkdir(exist_ok=True)
    inputs = handoffs.inputs_folder(stage)  # some CLIs refuse a folder that is not there yet
    return call._replace(
        cwd=paths.cwd,
        root=paths.executor.root,
        scratch=paths.folder,
        commands=tuple(script.shown.strip() for script in stage.settings.verify),
        readable=tuple(dict.fromkeys([stage.blobs.folder, stage.blobs.shown_folder, inputs.parent])),
        checkout=paths.site.checkout,
        git_dir=paths.site.git_dir,
        writable=paths.site.writable,
        ports=tuple(paths.site.ports.values()),
        artifacts=tuple(stage.workspace.globs(stage.settings.artifacts).patterns),
        own_files=tuple(sorted(stage.workspace.own)),
    )


def as_command(launch: Launch) -> Command:
    """Returns the launch for an executor, with nothing on stdin."""
    files = {name: encode(text) for name, text in launch.files.items()}
    return Command(
        launch.argv,
        files,
        None,
        launch.env,
        is_cli=True,
        is_driver=launch.is_driver,
        own_sandbox=launch.own_sandbox,
        git_excludes=launch.git_excludes,
    )
