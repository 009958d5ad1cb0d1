"""`loom doctor`: what this machine has, and what the pipeline needs and lacks. It calls no model."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import trio

from loomfile import __version__
from loomfile.agents.registry import BUILTIN
from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.executors.base import missing_ray_error
from loomfile.executors.machine import ask
from loomfile.model.diagnostics import FileError
from loomfile.model.errors import LoomError, UsageError
from loomfile.ops.needed_clis import needed_clis
from loomfile.ops.target import Target
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.variables import bind_vars, is_required
from loomfile.workspace.git import OLDEST_GIT, git_version, inherited_environment

Report = dict[str, Any]


def examine(target: Target) -> Report:
    problems: list[str] = []
    git = _git(problems)
    pipeline = _pipeline(target, problems)
    names = _names(target, pipeline, problems)
    root = pipeline.graph.source if pipeline else None
    needs = list(needed_clis(pipeline, names)) if pipeline else []
    clis = {name: Cli(None, None, name, names) for name in BUILTIN}
    for name in root.file.clis if root else ():
        with suppress(LoomError):  # its command needs a var that has no value yet
            clis[name] = Cli(pipeline, root, name, names)
    clis |= {cli.name: cli for _, choices in needs for cli in choices}
    found = trio.run(_examine_all, clis, names["env"])

    if pipeline and any(map(pipeline.runs_on_cluster, pipeline.nodes)) and (lack := missing_ray_error()):
        problems.append(str(lack).replace("\n", ". "))
    lacking: dict[str, list[str]] = defaultdict(list)
    for node, choices in needs:
        for cli in choices:
            found[cli.name]["needed_by"].append(node.path)
        if not any(found[cli.name]["path"] and found[cli.name]["logged_in"] is not False for cli in choices):
            lacking[choices[0].name].append(node.path)
    for name, stages in lacking.items():
        cure = "it is not logged in" if found[name]["path"] else str(clis[name].missing()).replace("\n", ". ")
        problems.append(f"{name} is needed by {', '.join(stages)}, but {cure}")
    return {
        "ok": not problems,
        "git": git,
        "pipeline": pipeline and str(pipeline.path),
        "clis": found,
        "problems": problems,
    }


def _git(problems: list[str]) -> Report:
    try:
        version = git_version()
    except UsageError as error:
        problems.append(f"{error.message}. {error.hint}")
        return {"version": None, "ok": False}
    if version < OLDEST_GIT:
        problems.append("git is too old: loom needs 2.38 or later")
    return {"version": ".".join(map(str, version)), "ok": version >= OLDEST_GIT}


def _pipeline(target: Target, problems: list[str]) -> Pipeline | None:
    try:
        return target.load()
    except FileError:
        problems.append("the pipeline file has mistakes; `loom validate` lists them")
    except UsageError:
        if target.files:
            raise
    return None


def _names(target: Target, pipeline: Pipeline | None, problems: list[str]) -> dict[str, Any]:
    """Returns what a run's templates would see, less the vars that have no default."""
    if pipeline is None:
        return {"vars": {}, "env": inherited_environment()}
    source = pipeline.graph.source
    required = {name: None for name in source.file.vars if is_required(source, name)}

    def bind(env: Mapping[str, str]) -> dict[str, Any]:
        with suppress(LoomError):
            return {name: value for name, value in bind_vars(source, required, env).items() if name not in required}
        return {}

    try:
        config = RunConfig.load(pipeline, target.open_project())
    except UsageError as error:
        problems.append(error.message)
        return {"vars": bind(inherited_environment()), "env": inherited_environment()}
    config = config.with_vars(bind(config.env))
    with suppress(LoomError):  # its `env` needs a var that has no value yet
        return config.names
    return {"vars": config.variables, "env": config.env}


async def _examine_all(clis: Mapping[str, Cli], env: Mapping[str, str]) -> dict[str, Report]:
    found: dict[str, Report] = {}
    at_once = trio.CapacityLimiter(4)  # each is a Node start-up, and a slow answer counts as none

    async def examine_one(cli: Cli, report: Report) -> None:
        async def ask_it(argv: Sequence[str]) -> tuple[int, str] | None:
            return await ask([report["path"], *argv[1:]], env)

        async with at_once:
            report["version"] = version = await cli.version(ask_it)
            report["tested"] = None if version is None else version == cli.adapter.tested
            report["logged_in"] = await cli.logged_in(ask_it)

    async with trio.open_nursery() as nursery:
        for name, cli in clis.items():
            found[name] = {"path": cli.locate(env), "version": None, "tested": None, "logged_in": None}
            found[name] |= {"tested_version": cli.adapter.tested, "needed_by": []}
            if cli.adapter.executable == sys.executable and not cli.command:  # it calls a service itself
                found[name] |= {"path": "built into loom", "version": __version__}
            elif found[name]["path"]:
                nursery.start_soon(examine_one, cli, found[name])
    return found
