"""Fitting a template to the project. It is edited as text, which keeps its comments and layout."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from loomfile.agents.registry import BUILTIN, builtin
from loomfile.model.errors import UsageError
from loomfile.ops.init.survey import Survey, Toolchain
from loomfile.ops.init.templates import read_template
from loomfile.ops.init.toolchains import detect
from loomfile.spec.schema import json_schema
from loomfile.state.log import write_whole
from loomfile.state.project import Project

SCHEMA = ".loom/schema.json"
CLI_NAMES = re.compile(r"(?<=\bcli: )[\w-]+|(?<=for_each: \[)[\w, -]+(?=\]\n +cli: \"\{\{ item)")
REQUIRED_VAR = re.compile(r"(?m)^  (\w+): \{description: (?!.*default:)")
TEST_VAR = re.compile(r"(?m)^  test: .*")


class Made(NamedTuple):
    files: list[str]
    clis: list[str]
    setup: Sequence[str]
    test: str | None
    notes: list[str]
    next: str


def write_pipeline(path: Path, template: str | None) -> Made:
    text, companions = read_template(template)
    path = path.parent.resolve() / path.name
    if not path.parent.is_dir():
        raise UsageError(f"{path.parent} is not a folder")
    for taken in (path, path.with_suffix(".yaml"), path.with_suffix(".yml")):
        if os.path.lexists(taken):
            raise UsageError(f"{os.path.relpath(taken)} exists already", "To write another pipeline, name it with -f.")

    project, installed = Survey(path.parent), installed_clis()
    toolchain = detect(project)
    casting = _cast(text, installed)
    tested = bool(TEST_VAR.search(text))
    text = _with_workspace(_with_test(_with_clis(text, casting), toolchain.test), toolchain, project)
    write_whole(path, f"# yaml-language-server: $schema={SCHEMA}\n{text}".encode(), exclusive=True)
    state = Project(path)
    state.create()
    write_whole(path.parent / SCHEMA, json.dumps(json_schema(), indent=2).encode())

    files, notes = [path], list(toolchain.notes)
    for sample in companions:
        with suppress(FileExistsError):
            write_whole(path.with_name(sample.name), sample.read_bytes(), exclusive=True)
            files.append(path.with_name(sample.name))
        mine = "is a sample: put your own in it" if files[-1].name == sample.name else "was there, and is used as it is"
        notes.append(f"{sample.name} {mine}.")
    if not installed:
        notes.append("No agent CLI was found on PATH. Install one; `loom doctor` shows what is missing.")
    if tested and not toolchain.test:
        notes.append("No test command was found. Put yours in the var `test`.")
    if not project.in_git:
        notes.append("This is not a git repository, so stages will change the files in this folder directly.")
    return Made(
        files=[os.path.relpath(file) for file in files],
        clis=list(dict.fromkeys(casting.values())),
        setup=toolchain.setup,
        test=toolchain.test if tested else None,
        notes=notes,
        next=state.command("up") + "".join(f" --var {name}='…'" for name in REQUIRED_VAR.findall(text)),
    )


def installed_clis() -> list[str]:
    # A cloud agent has no executable to look for, and needs a key and a remote.
    return [name for name in BUILTIN if name != "cursor-cloud" and shutil.which(builtin(name).executable)]


def _cast(text: str, installed: Sequence[str]) -> dict[str, str]:
    """Maps each CLI to an installed one. A missing one gets the least used, so that a second opinion stays one."""
    wanted = dict.fromkeys(name for names in CLI_NAMES.findall(text) for name in names.split(", "))
    casting = {name: name for name in wanted if name in installed or not installed}
    for name in wanted:
        casting[name] = casting.get(name) or min(installed, key=list(casting.values()).count)
    return casting


def _with_clis(text: str, casting: Mapping[str, str]) -> str:
    text = CLI_NAMES.sub(lambda found: ", ".join(casting[name] for name in found[0].split(", ")), text)
    if all(name == stand_in for name, stand_in in casting.items()):
        return text
    titles = {name.title(): stand_in.title() for name, stand_in in casting.items()}
    text = re.sub(rf"\b({'|'.join(titles)})\b", lambda found: titles[found[0]], text)
    return re.sub(r"(?m)^ +model: .*\n", "", text)  # one CLI's model means nothing to another


def _scalar(command: str) -> str:
    return yaml.safe_dump(command, width=10**6, allow_unicode=True).removesuffix("...\n").strip()


def _with_test(text: str, test: str | None) -> str:
    """Sets the `test` var. With no command known it is required, since any default would pass untested work."""
    value = _scalar(test) if test else "{description: The shell command that runs the tests}"
    return TEST_VAR.sub(lambda _: f"  test: {value}", text, count=1)


def _with_workspace(text: str, toolchain: Toolchain, project: Survey) -> str:
    if not toolchain.setup:
        return text
    lines = ["# Stages run in git worktrees, which have none of your ignored files.", "workspace:"]
    if project.text(".env") and project.ignores(".env"):
        lines.append("  # copy: [.env] # if the tests need it; agents could read it too")
    lines.append("  setup: # in each worktree, and again when a manifest or lock file changes")
    lines += [f"    - {_scalar(command)}" for command in toolchain.setup]
    return text.replace("\nstages:\n", "\n".join(["", *lines, "", "stages:\n"]), 1)
