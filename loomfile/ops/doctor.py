"""`loom doctor`: what this machine has, and what the pipeline needs and lacks. It calls no model."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import trio

from loomfile import __version__
from loomfile.agents.adapter import Call, Sandbox
from loomfile.agents.registry import BUILTIN
from loomfile.engine.api_keys import key_notices
from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.executors import guard
from loomfile.executors.base import missing_ray_error
from loomfile.executors.machine import ask
from loomfile.model.diagnostics import FileError
from loomfile.model.errors import LoomError, StageError, UsageError
from loomfile.ops.needed_clis import needed_clis, outline
from loomfile.ops.target import Target
from loomfile.spec.pipeline import Node, Pipeline
from loomfile.spec.variables import bind_vars, is_required
from loomfile.workspace.git import OLDEST_GIT, git_version, inherited_environment
from loomfile.workspace.repo import Repo

Report = dict[str, Any]
Needs = Sequence[tuple[Node, list[Cli]]]


def examine(target: Target) -> Report:
    problems: list[str] = []
    git = _git(problems)
    pipeline = _pipeline(target, problems)
    config, names = _settle(target, pipeline, problems)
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
    notes: list[str] = []
    if config and git["ok"]:
        trio.run(_examine_calls, config, names, needs, problems, notes)
    if no_guard := trio.run(guard.why_unavailable, names["env"]):
        notes.append(f"stages will run without the guard that keeps your checkout read-only: {no_guard}")
    return {
        "ok": not problems,
        "git": git,
        "pipeline": pipeline and str(pipeline.path),
        "clis": found,
        "guard": not no_guard,
        "problems": problems,
        "notes": list(dict.fromkeys(notes)),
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


def _settle(target: Target, pipeline: Pipeline | None, problems: list[str]) -> tuple[RunConfig | None, dict[str, Any]]:
    """Returns a run's config if it loads, and what its templates would see, less the vars that have no default."""
    if pipeline is None:
        return None, {"vars": {}, "env": inherited_environment()}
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
        return None, {"vars": bind(inherited_environment()), "env": inherited_environment()}
    config = config.with_vars(bind(config.env))
    with suppress(LoomError):  # its `env` needs a var that has no value yet
        return config, config.names
    return config, {"vars": config.variables, "env": config.env}


async def _examine_calls(
    config: RunConfig, names: Mapping[str, Any], needs: Needs, problems: list[str], notes: list[str]
) -> None:
    """Adds a problem for each sandbox that cannot start, and a note for each API key that displaces a login."""
    root = Repo.open(config.pipeline.path.parent).root
    errors: dict[tuple[str, Sandbox, str], StageError | None] = {}
    stages: dict[tuple[str, bool], list[str]] = defaultdict(list)  # by the error, and whether a fallback is left

    async def error_of(cli: Cli, path: str, call: Call) -> StageError | None:
        async def ask_it(argv: Sequence[str]) -> tuple[int, str] | None:
            return await ask([path if argv[0] == cli.adapter.executable else argv[0], *argv[1:]], call.env)

        if not (sandbox := cli.adapter.sandbox(call)):
            return None
        if (key := (cli.name, sandbox, call.env.get("PATH", ""))) not in errors:
            errors[key] = await cli.sandbox_error(sandbox, ask_it)
        return errors[key]

    for node, choices in needs:
        found = []
        for index, cli in enumerate(choices):
            call, set_by_env = outline(config, root, node, names, index)
            if path := cli.locate(call.env):
                notes += key_notices(cli, call, config, set_by_env)
                found.append(await error_of(cli, path, call))
        for error in filter(None, found):
            stages[f"{error.message}. {error.hint}", None in found].append(node.path)
    for (said, has_another), paths in stages.items():
        (notes if has_another else problems).append(f"for {', '.join(dict.fromkeys(paths))}, {said}")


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
