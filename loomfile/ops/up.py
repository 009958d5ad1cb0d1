"""`loom up` and `loom run`: open a run, hand it to the engine, and write the lock file."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import NamedTuple

import trio

from loomfile.cache import keys
from loomfile.engine.invocation import sit
from loomfile.engine.placing import IN_PLACE
from loomfile.engine.run import Approvals, Asker, Run
from loomfile.engine.selection import Selection
from loomfile.executors.base import lack_of_ray
from loomfile.model.digest import digest
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.names import path_of, unknown_stage
from loomfile.model.secrets import MASK
from loomfile.model.status import Mode, Status
from loomfile.ops.approvals import refuse_inside_stage
from loomfile.ops.inspect import EXIT_CODES
from loomfile.ops.needed_clis import needed_clis
from loomfile.ops.plan import forecast
from loomfile.ops.preparation import Preparation
from loomfile.ops.resume import Options
from loomfile.ops.side_files import secret_in_side_files
from loomfile.ops.target import Target
from loomfile.spec.notify import answering_channels
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.runs_on import Demands
from loomfile.state.events import InvocationStarted, JobStarted, Listener, Notice, RunCreated, RunEnded
from loomfile.state.journal import Journal, RunState
from loomfile.state.lockfile import refuse_newer_lock, write_lock
from loomfile.state.project import Project
from loomfile.state.registry import register
from loomfile.state.store import JobStore

KEPT_RUNS = 50


class Finished(NamedTuple):
    project: Project
    state: RunState
    finals: list[str]
    exit_code: int


def up(target: Target, options: Options, listeners: Sequence[Listener], asker: Asker | None = None) -> Finished:
    if target.run:
        target.live_project()
    pipeline, project = target.load(), target.open_project(rehearsal=options.rehearse is not None)
    in_advance = _answers_in_advance(pipeline, options.approve)
    writes_lock = not (project.name or project.rehearsal)
    if writes_lock:
        refuse_newer_lock(project.lock_file)
    with project.locked(), ExitStack() as stack:
        prepared = Preparation(pipeline, project, options, dry=False)
        stack.callback(prepared.keeper.close)
        if options.apply and (project.rehearsal or prepared.workspace.mode == "in-place"):
            raise UsageError(f"--apply has nothing to apply {'in a rehearsal' if project.rehearsal else 'in place'}")
        _require_tools(prepared)
        store = stack.enter_context(closing(JobStore(project.results, writable=True)))
        listeners = list(listeners)
        journal = stack.enter_context(closing(_open_run(prepared, listeners)))
        state = journal.state
        approvals = Approvals(asker, options.wait, in_advance, answering_channels(pipeline.graph.source))
        if prepared.rehearsal:
            prepared.rehearsal.resume(state)
        run = prepared.run(journal, store, approvals, dry=False)
        _begin(prepared, run, target)
        channels = _connect_channels(prepared, run, listeners)
        if options.opened:
            options.opened(state.id, project.runs / state.id / "engine.log")
        trio.run(lambda: sit(run, continued=prepared.opening.continues is not None, beside=channels))
        for stage, _ in approvals.in_advance:
            journal.tell(Notice(f"--approve {stage} was not used: it did not ask"))
        if writes_lock:
            digests: dict[str, str | None] = {"pipeline": pipeline.digest, "base": state.invocation.base_digest}
            secret_files = secret_in_side_files(prepared.workspace.repo, state)
            digests |= {"result": state.end.digest}
            write_lock(project, state, digests, run.private_parts, secret_files=secret_files)
        finished = Finished(project, state, list(state.finals), _exit_code(state, prepared.selection))
        if len(project.run_ids()) > KEPT_RUNS * 1.2:
            from loomfile.ops.clean import prune

            prune(project, prepared.workspace.repo, store, keep=KEPT_RUNS)
        return finished


def _connect_channels(
    prepared: Preparation, run: Run, listeners: list[Listener]
) -> Callable[[], Awaitable[None]] | None:
    if not prepared.pipeline.graph.source.file.notify:
        return None
    if prepared.rehearsal:
        run.journal.notice("a rehearsal sends nothing to the channels under `notify`")
        return None
    from loomfile.integrations.channels.notifier import Notifier

    names = {"vars": prepared.variables.values, "env": prepared.env | prepared.file_env}
    switchboard = Notifier(prepared.pipeline, names, run.project, run.journal, MASK, run.jobs.limiter.busy)
    listeners.append(switchboard)
    return switchboard.serve


def _answers_in_advance(pipeline: Pipeline, given: Sequence[str]) -> list[tuple[str, str | None]]:
    if given:
        refuse_inside_stage()
    answers = [(stage, choice or None) for stage, _, choice in (one.partition("=") for one in given)]
    gates = [path for path, node in pipeline.nodes.items() if node.kind == "approval"]
    for stage, _ in answers:
        if path_of(stage) not in gates:
            raise UsageError(f"--approve {stage}: no approval has that name", unknown_stage(stage, gates).hint)
    return answers


def _require_tools(prepared: Preparation) -> None:
    """Before anything is paid for. One that only reused stages name need not be there."""
    env, rehearsal = prepared.env | prepared.file_env, prepared.rehearsal
    is_installed = cache(lambda cli: bool(cli.locate(env)))
    missing: dict[str, LoomError] = {}
    for node, clis in needed_clis(prepared.pipeline, {"vars": prepared.variables.values, "env": env}):
        if any(map(is_installed, clis)) or prepared.selection.mode(node.path) in (Mode.OFF, Mode.PASSIVE):
            continue
        own_path = "PATH" in node.written.get("env", ())
        may_be_made = os.sep in clis[0].adapter.executable and (node.waits or prepared.provisions.setup)
        if not (own_path or may_be_made or (rehearsal and rehearsal.script_for(node.path))):
            missing[node.path] = clis[0].missing()
    for path, node in prepared.pipeline.nodes.items():
        asked = isinstance(getattr(node.stage, "runs_on", None), Demands) and not rehearsal
        if asked and prepared.workspace.mode == "in-place":
            raise UsageError(f"{path} cannot run: {IN_PLACE.message}", IN_PLACE.hint)
        if asked and prepared.selection.mode(path) not in (Mode.OFF, Mode.PASSIVE) and (lack := lack_of_ray()):
            missing[path] = lack
    for name, expected in forecast(prepared).items() if missing else ():
        if expected.action != "reuse" and (error := missing.get(path_of(name))):
            raise UsageError(f"{name} cannot run: {error.message}", error.hint)


def _open_run(prepared: Preparation, listeners: Sequence[Listener]) -> Journal:
    project, last, opening = prepared.project, prepared.last, prepared.opening
    if opening.continues:
        return Journal(opening.continues, project.journal(opening.continues.id), listeners)
    if last and last.open_jobs and last.invocation.mode != prepared.workspace.mode:
        raise UsageError("stages of the last run are still open in another kind of workspace", "Run `loom down` first.")
    run = project.new_run()
    journal = Journal(RunState(run), project.journal(run), listeners)
    declared = list(prepared.variables.values)
    repo = prepared.workspace.repo
    head = repo.head() or "" if repo.git_dir and prepared.workspace.mode == "in-place" else None  # else in the base
    journal.record(
        RunCreated(run, declared, head, force=prepared.options.force, keep=opening.keep, rehearsal=project.rehearsal)
    )
    for job in prepared.inherited_jobs():
        journal.record(JobStarted(job))
    return journal


def _begin(prepared: Preparation, run: Run, target: Target) -> None:
    journal = run.journal
    project, last, opening, workspace = prepared.project, prepared.last, prepared.opening, prepared.workspace
    workspace.pins.add([opening.base, opening.origin])
    was = last.status if last and opening.continues else None
    started = InvocationStarted(
        run=journal.state.id,
        previous_status=was,
        notifies=bool(prepared.pipeline.graph.source.file.notify),
        resumes_command=bool(run.cache.fresh),
        checkout_changed=opening.disturbed,
        command=prepared.options.again,
        key_version=keys.VERSION,
        rehearsal=project.rehearsal,
        mode=workspace.mode,
        prefix=workspace.repo.prefix,
        base=opening.base,
        base_digest=opening.base_digest,
        applied=opening.start.applied,
        expected=opening.start.expected,
        replaces=opening.start.replaces,
        origin=opening.origin,
        origin_digest=workspace.content_digest(opening.origin.tree),
        vars=prepared.variables.given,
        vars_digest=digest(prepared.variables.values),
        name=prepared.pipeline.graph.source.file.name,
    )
    journal.record(started)
    if not opening.continues:
        project.make_current(journal.state.id)
        if last and last.status in (Status.WAITING, Status.RUNNING):
            with closing(Journal(last, project.journal(last.id))) as old:
                old.record(RunEnded(Status.CANCELLED, error=f"run {journal.state.id} took its place", late=True))
    try:
        register(project, target.files)
    except OSError as error:
        journal.notice(f"`loom ps` will not list this run: {error.filename}: {error.strerror}")
    for note in (*opening.notes, *prepared.notes):
        journal.notice(note)
    if rehearsal := prepared.rehearsal:
        for path, node in prepared.pipeline.nodes.items():
            if node.kind == "agent" and not rehearsal.script_for(path):
                journal.notice("the rehearsal says `real`, so this agent is really called", path)
    for job_id in sorted(journal.state.open_jobs):
        journal.notice("taking over its process from an earlier `loom up`", journal.state.jobs[job_id].stage)


def _exit_code(state: RunState, selection: Selection) -> int:
    if not selection.targets or state.status is Status.CANCELLED or state.end.reason is not None:
        return EXIT_CODES.get(state.status, 0)
    # The stages that the command was not about may stand as they will.
    asked = [stage for name, stage in state.stages.items() if selection.mode(name) is not selection.others]
    if state.status is Status.FAILED and any(stage.result.blocks for stage in asked):
        return 1
    return 3 if any(stage.ask for stage in asked) else 0
