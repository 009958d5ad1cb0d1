"""`loom dispatch`: one task with no file. loom writes the pipeline itself, in a project of its own."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loomfile.model.diagnostics import FileError
from loomfile.model.digest import decode
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.ops.target import Target, user_config_file
from loomfile.spec.sources import read_user_config
from loomfile.state import carried as turns
from loomfile.state.envelope import dump_yaml
from loomfile.state.journal import RunState, find_run, last_run
from loomfile.state.project import DISPATCHED, Project
from loomfile.state.store import JobStore
from loomfile.templates.syntax import has_markup
from loomfile.workspace.base import Say
from loomfile.workspace.repo import Repo

KEPT_TASKS = 50
STAGE, RELAY = "task", "earlier"
HANDOFF, PATCH = "earlier.md", "earlier.patch"


@dataclass(frozen=True)
class Task:
    """A dispatched task. Whatever is unset comes from the run being replayed, or from the user's config."""

    prompt: str | None = None
    cli: str | None = None
    model: str | None = None
    permissions: str | None = None
    flags: list[str] = field(default_factory=list)
    cwd: str | None = None
    verify: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    timeout: str | None = None


def prepare(task: Task, say: Say, *, relay: str | None = None, replay: str | None = None) -> Target:
    """Writes the pipeline and checks it. `discard` undoes this."""
    carried: dict[str, bytes] = {}
    if replay:
        task, carried = _replayed(task, replay, say)
    if relay:
        task, carried = _relayed(task, relay, say)
    task = _completed(task)
    cwd = Path(task.cwd or "")
    top = next((folder for folder in (cwd, *cwd.parents) if (folder / ".git").exists()), cwd)
    project = Project(top / DISPATCHED, os.urandom(4).hex())
    project.create()
    _drop_old_tasks(project)
    files = {"task.json": json.dumps(asdict(task)).encode(), **carried}
    files[project.written_pipeline.name] = dump_yaml(
        _pipeline(task, project, str(cwd.relative_to(top)), carried)
    ).encode()
    for name, content in files.items():
        (project.folder / name).write_bytes(content)
    target = Target.of(project)
    try:
        target.load()
    except FileError as error:
        discard(project)
        if any(DISPATCHED not in diagnostic.file for diagnostic in error.diagnostics):
            raise  # in the user's config
        raise UsageError("\n".join(f"{m.message}. {m.hint}".strip() for m in error.diagnostics)) from None
    return target


def discard(project: Project) -> None:
    if project.current() is None:
        project.remove()


def _drop_old_tasks(new: Project) -> None:
    folders = list(new.home.glob(f"{DISPATCHED}@*"))
    if len(folders) <= KEPT_TASKS * 1.2:
        return
    from loomfile.ops.clean import clean

    projects = [Project(new.pipeline, folder.name.partition("@")[2]) for folder in folders]
    for project in sorted(
        (project for project in projects if project.current()), key=lambda project: project.current() or ""
    )[:-KEPT_TASKS]:
        with suppress(LoomError, OSError):  # it is live, or another dispatch is dropping it
            if (last := last_run(project)) and last.status in (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED):
                clean(project, keep=0, may_lose=lambda runs: False)
                if not project.run_ids():
                    project.remove()


def _completed(task: Task) -> Task:
    if not (task.prompt or "").strip():
        raise UsageError("there is no prompt", "Give one, or `-` to read it from stdin.")
    if not (cwd := Path(task.cwd or ".").resolve()).is_dir():
        raise UsageError(f"{task.cwd} is not a folder")
    config = read_user_config(user_config_file())
    if not (cli := task.cli or config.cli):
        raise UsageError("no agent CLI is named", f"Add --cli, or put `cli: NAME` in {user_config_file()}.")
    return replace(task, cli=cli, model=task.model or config.models.get(cli), cwd=str(cwd))


def _replayed(given: Task, run: str, say: Say) -> tuple[Task, dict[str, bytes]]:
    project = Target(run=run).project_to_read()
    if not project.dispatched:
        raise UsageError(
            f"run {run} was not dispatched", f"Run its pipeline again with `{project.command('up --force')}`."
        )
    earlier = json.loads((project.folder / "task.json").read_bytes())
    if given.cli and given.cli != earlier["cli"]:
        if earlier["model"] or earlier["flags"]:
            say(f"loom: the model and flags given for {earlier['cli']} are left out")
        earlier |= {"model": None, "flags": []}  # they mean nothing to another CLI
    task = Task(**(earlier | {name: value for name, value in asdict(given).items() if value}))
    if not given.cwd and task.cwd != os.getcwd():
        say(f"loom: it works in {task.cwd}, as before")
    names = (HANDOFF, PATCH, turns.TURN_FILE)
    return task, {name: path.read_bytes() for name in names if (path := project.folder / name).exists()}


def _relayed(task: Task, run: str, say: Say) -> tuple[Task, dict[str, bytes]]:
    """Returns the task with that run's `setup`, and the files that hold its handoff, changes and conversation."""
    target = Target(run=run)
    project = target.project_to_read()
    state = find_run(project, run)
    if state.status is not Status.SUCCEEDED or project.rehearsal:
        what = "a rehearsal" if project.rehearsal else f"{state.status}"
        raise UsageError(
            f"run {state.id} is {what}, so it has no result to pass on", f"See `{project.command('status')}`."
        )
    handoffs = [state.handoff_of(name) for name in state.finals]
    carried = {HANDOFF: b"\n\n".join(b"".join(project.blobs.chunks(text)) for text in handoffs if text)}
    if not state.invocation.in_place and state.result and state.result.tree != state.base.tree:
        carried[PATCH] = Repo.open(project.pipeline.parent).diff(state.base.tree, state.result.tree)
    if turn := _last_turn(project, state, say):
        carried |= turns.turn_file(turn)
    return task if task.setup else replace(task, setup=_setup_of(target, state, say)), carried


def _last_turn(project: Project, state: RunState, say: Say) -> JobRecord | None:
    """Returns the turn on which the run's conversation ended, if it ended in one agent stage that has one."""
    store = JobStore(project.results)
    job_ids = state.stages[state.finals[0]].result.job_ids if len(state.finals) == 1 else ()
    if not ((turn := turns.last_turn(store, job_ids)) and turn.outcome.conversation):
        return None
    if turns.has_gone_on(store, turn):
        say(f"loom: the conversation of run {state.id} has gone on since, so the task starts from the handoff")
        return None
    return turn


def _setup_of(target: Target, state: RunState, say: Say) -> list[str]:
    """Returns the commands of the run's `setup`. A pipeline's are read from its file as it is today."""
    project = target.project_to_read()
    if project.dispatched:
        return Task(**json.loads((project.folder / "task.json").read_bytes())).setup
    try:
        commands = _pipelines_setup(target, state)
    except LoomError as error:
        say(f"loom: the setup of run {state.id} is left out ({error.message.splitlines()[0]}); give it with --setup")
        return []
    # A task's setup runs at the top of the repository, and a pipeline's in its own folder.
    folder = state.invocation.prefix
    return [f"cd {shlex.quote(folder)}\n{command}" if folder else command for command in commands]


def _pipelines_setup(target: Target, state: RunState) -> list[str]:
    from loomfile.engine.config import RunConfig
    from loomfile.engine.selection import Selection
    from loomfile.ops.resume import Options, choose_variables

    pipeline = target.load()
    config = RunConfig.load(pipeline, target.project_to_read(), Selection(pipeline, ()), fail_fast=False)
    variables = choose_variables(pipeline, state, Options(fresh=True), config.env)
    commands = [script.shown for script in config.with_vars(variables.values).workspace.setup]
    if any(MASK(command) != command for command in commands):
        raise UsageError("it holds a secret, which a task would store")
    return commands


def _literal(text: str, *filters: str) -> str:
    """Returns a template that gives exactly this text, since every value in a pipeline is one."""
    return f"{{{{ {' | '.join([ascii(text), *filters])} }}}}" if has_markup(text) or not text.isprintable() else text


def _pipeline(task: Task, project: Project, cwd: str, carried: dict[str, bytes]) -> dict[str, Any]:
    flags: dict[str, list[object]] = {}
    for name, equals, value in (flag.partition("=") for flag in task.flags):
        flags.setdefault(name, []).append(_literal(value) if equals else True)
    words = {name: getattr(task, name) for name in ("prompt", "cli", "model", "permissions", "timeout")}
    stage = {
        **{name: _literal(value) for name, value in {**words, "cwd": None if cwd == "." else cwd}.items() if value},
        "flags": flags,
        "verify": [_literal(command, "shell") for command in task.verify],
        "needs": [RELAY] if carried else [],
    }
    stages: dict[str, Any] = {STAGE: {key: value for key, value in stage.items() if value}}
    if carried:
        patch, handoff = (shlex.quote(str(project.folder / name)) for name in (PATCH, HANDOFF))
        # The checkout may hold those changes already.
        apply = f"git apply --reverse --check {patch} 2>/dev/null || git apply --whitespace=nowarn {patch}\n"
        stages = {RELAY: {"run": _literal(f"{apply if PATCH in carried else ''}cat {handoff}", "shell")}, **stages}
    title = "".join(filter(str.isprintable, " ".join(MASK(task.prompt or "").split())))[:60]
    setup = {"workspace": {"setup": [_literal(command, "shell") for command in task.setup]}} if task.setup else {}
    return {"name": title, **setup, "stages": stages}


def preview(target: Target) -> dict[str, Any]:
    """Returns what would be sent. The engine builds the command as for a real call."""
    from loomfile.engine.plan import DryRun
    from loomfile.ops.plan import plan
    from loomfile.ops.resume import Options

    project = target.open_project()
    dry_run = DryRun(project.blobs.take(project.folder / HANDOFF))
    plan(target, Options(dry_run=True), dry_run)
    if dry_run.call is None:
        raise UsageError(dry_run.error)
    settings, cwd, command = dry_run.call
    return {
        "cli": settings.cli,
        "model": settings.model,
        "command": command.argv,
        "cwd": str(cwd),
        "verify": tuple(script.shown for script in settings.verify),
        "timeout": settings.timeout,
        "relays_files": (project.folder / PATCH).exists(),
        "prompt": decode(command.files["prompt.md"]),
    }
