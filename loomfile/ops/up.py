"""`loom up` and `loom run`: open a run, hand it to the engine, and write the lock file."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import NamedTuple

import trio

from loomfile.cache import keys
from loomfile.engine import edits
from loomfile.engine.approvals import Asker, Askers
from loomfile.engine.context import Invocation
from loomfile.engine.execution import Live
from loomfile.engine.invocation import invoke
from loomfile.engine.selection import Selection
from loomfile.executors.base import missing_ray_error
from loomfile.model.digest import digest
from loomfile.model.errors import LoomError, StageError, UsageError
from loomfile.model.names import parse_name, path_of, path_of_parts, unknown_stage
from loomfile.model.secrets import MASK
from loomfile.model.status import Mode, Status
from loomfile.ops.approvals import refuse_inside_stage, split_choice
from loomfile.ops.inspect import EXIT_CODES
from loomfile.ops.needed_clis import needed_clis
from loomfile.ops.plan import plan_entries
from loomfile.ops.preparation import Prepared, jobs_of_same_command, make_invocation, prepare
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
from loomfile.state.requests import read_requests, remove_request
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
        prepared = prepare(pipeline, project, options, writer=True)
        stack.callback(prepared.keeper.close)
        if options.apply and (project.rehearsal or prepared.workspace.mode == "in-place"):
            raise UsageError(f"--apply has nothing to apply {'in a rehearsal' if project.rehearsal else 'in place'}")
        _require_tools(prepared)
        store = stack.enter_context(closing(JobStore(project.results, writable=True)))
        listeners = list(listeners)
        journal = stack.enter_context(closing(_open_run(prepared, listeners)))
        state, decision = journal.state, prepared.decision
        if prepared.rehearsal:
            prepared.rehearsal.resume(state)
        askers = Askers(asker, options.wait, in_advance, answering_channels(pipeline.graph.source))
        invocation = make_invocation(prepared, journal, store, prepared.rehearsal or Live(), askers)
        _begin(prepared, journal, target)
        _leave_other_runs(prepared, invocation)
        channels = _connect_channels(invocation, listeners)
        if options.opened:
            options.opened(state.id, project.runs / state.id / "engine.log")
        trio.run(lambda: invoke(invocation, decision.origin, continued=decision.continues is not None, beside=channels))
        for stage, _ in invocation.approvals.unused_answers:
            journal.tell(Notice(f"--approve {stage} was not used: it did not ask"))
        if writes_lock:
            digests = {"pipeline": pipeline.digest, "base": state.invocation.base_digest, "result": state.end.digest}
            secret_files = secret_in_side_files(prepared.workspace.repo, state)
            write_lock(project, state, digests, invocation.memos.private_parts, secret_files=secret_files)
        prepared.config.selection.require_named_items()
        exit_code = _exit_code(state, prepared.config.selection)
        finished = Finished(project, state, list(state.finals), exit_code)
        if len(project.run_ids()) > KEPT_RUNS * 1.2:
            from loomfile.ops.clean import prune

            prune(project, prepared.workspace.repo, store, keep=KEPT_RUNS)
        elif prepared.workspace.repo.store.holds_deleted_packs():
            prepared.workspace.repo.store.compact()
        return finished


def _connect_channels(invocation: Invocation, listeners: list[Listener]) -> Callable[[], Awaitable[None]] | None:
    """Adds a listener for the channels under `notify`, and returns the task that serves them."""
    config, journal = invocation.config, invocation.journal
    if not config.pipeline.graph.source.file.notify:
        return None
    if config.project.rehearsal:
        journal.notice("a rehearsal sends nothing to the channels under `notify`")
        return None
    from loomfile.integrations.channels.notifier import Notifier

    notifier = Notifier(config.pipeline, config.names, config.project, journal, MASK, invocation.runner.limiter.busy)
    listeners.append(notifier)
    return notifier.serve


def _answers_in_advance(pipeline: Pipeline, given: Sequence[str]) -> list[tuple[str, str | None]]:
    if given:
        refuse_inside_stage()
    answers = [split_choice(one, pipeline.nodes) for one in given]
    approvals = [path for path, node in pipeline.nodes.items() if node.kind == "approval"]
    for stage, _ in answers:
        if path_of_parts(parse_name(stage, pipeline.nodes) or ()) not in approvals:
            raise UsageError(f"--approve {stage}: no approval has that name", unknown_stage(stage, approvals).hint)
    return answers


def _require_tools(prepared: Prepared) -> None:
    """Raises, before anything is paid for, if a stage that has to run lacks its CLI or its cluster."""
    env, rehearsal = prepared.config.names["env"], prepared.rehearsal
    is_installed = cache(lambda cli: bool(cli.locate(env)))
    missing: dict[str, LoomError] = {}
    for node, clis in needed_clis(prepared.config.pipeline, prepared.config.names):
        if any(map(is_installed, clis)) or prepared.config.selection.mode(node.path) in (Mode.OFF, Mode.PASSIVE):
            continue
        own_path = "PATH" in node.written.get("env", ())
        may_be_made = os.sep in clis[0].adapter.executable and (node.waits or prepared.config.workspace.setup)
        if not (own_path or may_be_made or (rehearsal and rehearsal.scripted(node.path))):
            missing[node.path] = clis[0].missing()
    for path, node in prepared.config.pipeline.nodes.items():
        asked = isinstance(getattr(node.stage, "runs_on", None), Demands) and not rehearsal
        try:
            if asked:
                prepared.workspace.require_portable()
        except StageError as refusal:
            raise UsageError(f"{path} cannot run: {refusal.message}", refusal.hint) from None
        if (
            asked
            and prepared.config.selection.mode(path) not in (Mode.OFF, Mode.PASSIVE)
            and (lack := missing_ray_error())
        ):
            missing[path] = lack
    for name, expected in plan_entries(prepared).items() if missing else ():
        if expected.action != "reuse" and (error := missing.get(path_of(name))):
            raise UsageError(f"{name} cannot run: {error.message}", error.hint)


def _open_run(prepared: Prepared, listeners: Sequence[Listener]) -> Journal:
    project, last, decision = prepared.config.project, prepared.last, prepared.decision
    if decision.continues:
        return Journal(decision.continues, project.journal(decision.continues.id), listeners)
    if last and last.open_jobs and last.invocation.mode != prepared.workspace.mode:
        raise UsageError("stages of the last run are still open in another kind of workspace", "Run `loom down` first.")
    run = project.new_run()
    journal = Journal(RunState(run), project.journal(run), listeners)
    declared = list(prepared.variables.values)
    repo = prepared.workspace.repo
    head = repo.head() or "" if repo.git_dir and prepared.workspace.mode == "in-place" else None  # else in the base
    journal.record(
        RunCreated(run, declared, head, force=prepared.options.force, keep=decision.keep, rehearsal=project.rehearsal)
    )
    for job in prepared.inherited_jobs():
        journal.record(JobStarted(job))
    return journal


def _begin(prepared: Prepared, journal: Journal, target: Target) -> None:
    """Journals the start of the invocation, and makes its run the project's last."""
    project, last, decision, workspace = prepared.config.project, prepared.last, prepared.decision, prepared.workspace
    workspace.pins.add([decision.base, decision.origin])
    was = last.status if last and decision.continues else None
    started = InvocationStarted(
        run=journal.state.id,
        previous_status=was,
        notifies=bool(prepared.config.pipeline.graph.source.file.notify),
        resumes_command=bool(jobs_of_same_command(prepared, journal.state)),
        checkout_changed=decision.edited,
        command=prepared.options.again,
        key_version=keys.VERSION,
        rehearsal=project.rehearsal,
        mode=workspace.mode,
        prefix=workspace.repo.prefix,
        base=decision.base,
        base_digest=decision.base_digest,
        applied=decision.start.applied,
        expected=decision.start.expected,
        replaces=decision.start.replaces,
        revised=decision.revised,
        origin=decision.origin,
        origin_digest=workspace.content_digest(decision.origin.tree),
        vars=prepared.variables.given,
        vars_digest=digest(prepared.variables.values),
        name=prepared.config.pipeline.graph.source.file.name,
    )
    journal.record(started)
    if not decision.continues:
        project.make_current(journal.state.id)
        if last and last.status in (Status.WAITING, Status.RUNNING):
            with closing(Journal(last, project.journal(last.id))) as old:
                old.record(RunEnded(Status.CANCELLED, error=f"run {journal.state.id} took its place", late=True))
    try:
        register(project, target.files)
    except OSError as error:
        journal.notice(f"`loom ps` will not list this run: {error.filename}: {error.strerror}")
    for note in (*prepared.collected, *decision.notes, *prepared.notes):
        journal.notice(note)
    if rehearsal := prepared.rehearsal:
        for path, node in prepared.config.pipeline.nodes.items():
            if node.kind == "agent" and not rehearsal.scripted(path):
                journal.notice("the rehearsal says `real`, so this agent is really called", path)
    for job_id in sorted(journal.state.open_jobs):
        journal.notice("taking over its process from an earlier `loom up`", journal.state.jobs[job_id].stage)


def _leave_other_runs(prepared: Prepared, invocation: Invocation) -> None:
    """Keeps the edits that people made to an earlier run, and names the messages that it was never given."""
    project, last, runner = prepared.config.project, prepared.last, invocation.runner
    if last and not prepared.decision.continues and last.invocation.mode == prepared.workspace.mode:
        edits.keep_edits_of(runner, last.id, last.asks.values())
    for request in read_requests(project):
        if request.run != invocation.journal.state.id:
            edits.give_up(runner, [request], "this is a new run")
            remove_request(project, request)


def _exit_code(state: RunState, selection: Selection) -> int:
    if not selection.targets or state.status is Status.CANCELLED or state.end.reason is not None:
        return EXIT_CODES.get(state.status, 0)
    # The stages that the command was not about may stand as they will.
    asked = [stage for name, stage in state.stages.items() if selection.mode(name) is not selection.others]
    if state.status is Status.FAILED and any(stage.result.blocks for stage in asked):
        return 1
    return 3 if any(stage.ask for stage in asked) else 0
