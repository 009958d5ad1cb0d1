"""Runs a person's process in a stage's files, with the stage's environment, setup and services."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import trio

from loomfile.engine.context import JobPaths
from loomfile.engine.execution import exec_request, materialize, private_branch
from loomfile.executors.base import Command
from loomfile.executors.local import LocalExecutor
from loomfile.model.errors import StageError
from loomfile.model.snapshot import Change, some_of
from loomfile.ops.collecting import changes_of, has_changes
from loomfile.ops.places import Place
from loomfile.state.requests import Action, RevisionRequest, leave_request
from loomfile.state.visits import ChatStart, Visit, begin_visit, end_visit


def shell_command(argv: Sequence[str]) -> Callable[[JobPaths], Command]:
    """Returns the user's shell, or their command in one that writes down its exit code even if loom is killed."""

    def command(paths: JobPaths) -> Command:
        if not argv:
            return Command([os.environ.get("SHELL") or "sh"])
        return Command(
            ["bash", "-c", '"$@"; code=$?; echo $code > "$0"; exit $code', str(paths.folder / "exit"), *argv]
        )

    return command


Decide = Callable[[RevisionRequest, int], RevisionRequest | None]  # given the changes and the exit code


def visit(
    place: Place,
    action: Action,
    command: Callable[[JobPaths], Command],
    decide: Decide,
    *,
    guarded: bool = False,
    chat: ChatStart | None = None,
) -> tuple[RevisionRequest | None, int]:
    """Runs the command at the terminal. Returns the request that `decide` has left, and the exit code.

    If loom is killed, the next command leaves the changes as a request with `action`.
    """
    keeper = place.stage.invocation.runner.backends.machine.keeper

    async def serving() -> tuple[RevisionRequest | None, int] | StageError:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keeper.serve)
            with closing(keeper):
                try:
                    return await _visit(place, action, command, decide, guarded, chat)
                except StageError as error:
                    return error
                finally:
                    nursery.cancel_scope.cancel()

    outcome = trio.run(serving)
    if isinstance(outcome, StageError):
        raise outcome
    return outcome


async def _visit(
    place: Place,
    action: Action,
    command: Callable[[JobPaths], Command],
    decide: Decide,
    guarded: bool,
    chat: ChatStart | None,
) -> tuple[RevisionRequest | None, int]:
    project, stage, job = place.project, place.stage, place.job
    runner, workspace = stage.invocation.runner, stage.workspace
    workdir = workspace.take(place.files, job.placement.workdir if job else "")
    executor = LocalExecutor(runner.backends.machine, stage.name, workdir)
    try:
        files = await materialize(stage, executor, place.files)
    except StageError as error:
        place.say(f"its files are not fully set up: {error.message}")
        files = await executor.materialize(place.files, private_branch(stage), None)
    job_id, cwd = runner.new_id(), await executor.working_folder(stage.cwd)
    paths = JobPaths(executor, cwd, project.job(job_id), await executor.site(stage.settings.services))
    instance_id, parent = (job.instance_id, job.id) if job else (stage.instance_id, None)
    request = RevisionRequest.new(
        action, place.state.id, stage.name, instance_id, parent=parent, change=Change.none(files)
    )
    record = Visit(request, job_id, str(workdir.root), stage.settings.artifacts, stage.writes, chat)
    with begin_visit(project, record) as lock:
        try:
            await executor.prepare(exec_request(stage, job_id, command(paths), cwd)._replace(guarded=guarded), math.inf)
            place.say(f"You are in {cwd}.")
            code = await executor.run_at_terminal(lock)
        finally:
            await executor.stop_services()
        collect = partial(changes_of, project, record, workspace, workdir, place.say)
        changed = await runner.backends.machine.offload(collect)
        if kept := decide(changed, code):
            leave_request(project, kept)
        end_visit(project, record)
    workdir.claim(None)
    return kept, code


def changed_files(place: Place, request: RevisionRequest) -> str:
    """Names what a visit has changed, or returns nothing."""
    assert request.change
    paths = (*request.change.paths, *request.change.artifacts)
    names = some_of([place.stage.workspace.from_folder(path) for path in paths], 10)
    return names or ("its commits or folders" if has_changes(request) else "")
