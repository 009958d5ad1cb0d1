"""What `loom up` and `loom plan` both settle before the engine starts: the config, the workspace, and the run."""

from dataclasses import replace
from typing import NamedTuple

from loomfile.cache import version_1
from loomfile.cache.environment import Environment
from loomfile.cache.file_rules import FileRules, InPlaceRules, WorktreeRules
from loomfile.cache.job_cache import JobCache, Origin, Policy
from loomfile.cache.later_work import LaterWork
from loomfile.engine.approvals import Approvals, Askers
from loomfile.engine.config import RunConfig
from loomfile.engine.context import Invocation, Strategy, Walk
from loomfile.engine.jobs import JobRunner
from loomfile.engine.limits import JobLimiter
from loomfile.engine.rehearsal import Rehearsal
from loomfile.engine.selection import Selection
from loomfile.model.errors import TemplateError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.secrets import secrets_in
from loomfile.model.status import Status
from loomfile.ops.collecting import collect_abandoned
from loomfile.ops.own_files import own_files
from loomfile.ops.resume import Options, ResumeDecision, Variables, choose_variables, decide
from loomfile.process.runner import Keeper
from loomfile.spec.pipeline import Pipeline
from loomfile.state.journal import Journal, RunState, last_run
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.state.visits import waiting_revisions
from loomfile.templates.syntax import is_template
from loomfile.workspace.base import Workspace
from loomfile.workspace.copies import secrets_in_files
from loomfile.workspace.in_place import InPlace, Unscanned
from loomfile.workspace.pool import remove_version_1_worktrees
from loomfile.workspace.repo import Repo
from loomfile.workspace.worktrees import Worktrees


class Prepared(NamedTuple):
    config: RunConfig
    options: Options
    variables: Variables
    keeper: Keeper
    workspace: Workspace
    last: RunState | None
    decision: ResumeDecision
    rehearsal: Rehearsal | None
    notes: list[str]
    collected: list[str]  # notices of edits that were cut off

    def inherited_jobs(self) -> list[JobRecord]:
        """Returns the intents that a new run takes over from the last."""
        return [self.last.jobs[job_id] for job_id in sorted(self.last.open_jobs)] if self.last else []


def prepare(pipeline: Pipeline, project: Project, options: Options, *, writer: bool) -> Prepared:
    """Settles all that can be before a stage starts. It changes nothing that a run could be harmed by."""
    selection = Selection(pipeline, options.stages, fresh=options.fresh, downstream=options.downstream)
    config = RunConfig.load(pipeline, project, selection, fail_fast=options.fail_fast)
    keeper = Keeper(config.env)
    if writer:
        keeper.prestart()
    rehearsal, last = _rehearsal(pipeline, options), last_run(project)
    if last and waiting_revisions(project, last.id, last.used):
        options = replace(options, revising=True)
    variables = choose_variables(pipeline, last, options, config.env)
    config = config.with_vars(variables.values)
    try:
        _ = config.workspace, config.limits  # so that a mistake in them stops the command now
    except TemplateError as error:
        raise UsageError(error.message, error.hint) from error
    workspace, notes = _workspace(config, options, rehearsal, writer=writer)
    collected: list[str] = []
    if (writer or options.revising) and last and last.invocation.mode == workspace.mode:
        collect_abandoned(project, workspace, collected.append)
    decision = decide(project, workspace, last, variables, options)
    if decision.continues:
        config = replace(config, selection=selection.continuing())
    workspace.start_from(decision.base)
    if isinstance(workspace, Worktrees):
        notes += workspace.unseen(decision.origin)
        if config.workspace.copy and not workspace.named_by_copy:
            notes.append("workspace.copy matches no ignored file")
    return Prepared(config, options, variables, keeper, workspace, last, decision, rehearsal, notes, collected)


def make_invocation(
    prepared: Prepared, journal: Journal, store: JobStore, strategy: Strategy, askers: Askers
) -> Invocation:
    config, workspace, start = prepared.config, prepared.workspace, prepared.decision.start
    cache = _cache(prepared, journal.state, store)
    runner = JobRunner(
        config.project, journal, cache, prepared.keeper, JobLimiter(prepared.options.jobs), config.limits
    )
    invocation = Invocation(
        config, runner, Approvals(runner, askers), strategy, Walk(config, start.base, start.expected)
    )
    invocation.mask(secrets_in(config.names["env"], config.pipeline.secret_names))
    if isinstance(workspace, Worktrees):
        invocation.mask(secrets_in_files(workspace.repo.root, workspace.copied, config.pipeline.secret_names))
        workspace.ignored_digest(None)  # fixes the copies before any stage starts
    return invocation


def _rehearsal(pipeline: Pipeline, options: Options) -> Rehearsal | None:
    if options.rehearse is None:
        return None
    from loomfile.spec.rehearsal import load_rehearsal

    return Rehearsal(load_rehearsal(options.rehearse, pipeline))


def _workspace(
    config: RunConfig, options: Options, rehearsal: Rehearsal | None, *, writer: bool
) -> tuple[Workspace, list[str]]:
    """Returns the workspace that the pipeline asks for, and notices about that choice."""
    project, wanted = config.project, config.workspace
    repo, own, notes = Repo.open(project.pipeline.parent), own_files(config.pipeline, options.rehearse), list[str]()
    if writer:
        remove_version_1_worktrees(repo)
    if options.dry_run:
        return Unscanned(repo, project.folder, own, writer=False), notes
    if wanted.mode == "worktree" and not repo.git_dir:
        raise UsageError("`workspace.mode` is worktree, and this is not a git repository", "Run `git init`.")
    if wanted.mode == "in-place" or not repo.git_dir:
        if not (rehearsal and rehearsal.writes_files):
            notes = [f"`{key}` does not apply in place" for key in _worktree_keys(config)]
            return InPlace(repo, project.folder, own, writer=writer), notes
        notes = ["rehearsed replies write files, so stages run in worktrees rather than in place"]
    repo.require_merge_tree()
    return Worktrees(repo, project.folder, own, wanted.copy, wanted.setup_digest, writer=writer), notes


def _worktree_keys(config: RunConfig) -> list[str]:
    """Returns the pipeline's keys that only worktrees honour."""
    keys = [f"workspace.{key}" for key in ("copy", "resolve") if getattr(config.workspace, key)]
    if any(getattr(node.stage, "merge", None) is False for node in config.pipeline.nodes.values()):
        keys.append("merge: false")
    return keys


def _cache(prepared: Prepared, state: RunState, store: JobStore) -> JobCache:
    config, options, decision, workspace = prepared.config, prepared.options, prepared.decision, prepared.workspace
    rules: FileRules = WorktreeRules(store, workspace)
    moved = decision.edited or state.checkout_change_count > 0
    if isinstance(workspace, InPlace):
        later_work = _later_work(config.pipeline, state, store, workspace) if moved else None
        rules = _in_place_rules(decision, state, store, workspace, later_work)
    force = options.force or prepared.rehearsal is not None or state.created.force
    since_move = frozenset(() if decision.edited else state.used_since_change)
    policy = Policy(state.id, state.used, force, decision.keep or state.created.keep, moved, since_move)
    environment = Environment(
        config.project.environments, config.env, config.pipeline.secret_names, record=store.writable
    )
    cache = JobCache(rules, environment, policy)
    if options.restart and not options.keep:
        cache.redo_kept()
    if prepared.last:
        version_1.keep_replies_current(store, config.project, prepared.last)
    cache.add_origin(state.open_jobs, Origin.ADOPTED | Origin.MADE)
    cache.add_origin(jobs_of_same_command(prepared, state), Origin.SAME_COMMAND)
    return cache


def _later_work(pipeline: Pipeline, state: RunState, store: JobStore, workspace: InPlace) -> LaterWork:
    fan_outs = [node for node in pipeline.nodes.values() if node.stage.for_each is not None]
    lists = {f"{node.path.removesuffix(node.name)}{name}" for node in fan_outs for name in node.item_sources}
    written = {path: node.written.get("run") for path, node in pipeline.nodes.items()}
    scripts = {path: run for path, run in written.items() if isinstance(run, str) and not is_template(run)}
    open_jobs = [state.jobs[one] for one in sorted(state.open_jobs)]
    return LaterWork(store, workspace, state.used, open_jobs, lists, scripts)


def _in_place_rules(
    decision: ResumeDecision, state: RunState, store: JobStore, workspace: InPlace, later_work: LaterWork | None
) -> InPlaceRules:
    if not decision.continues:
        return InPlaceRules(store, workspace, state.open_jobs)
    if decision.left is None:
        return InPlaceRules(store, workspace, state.used_since_change, decision.edited, later_work)
    rules = InPlaceRules(store, workspace, later_work=later_work)
    jobs = {**state.jobs, **store.jobs}
    rules.note_left([jobs[job_id] for job_id in state.used_since_change if job_id in jobs], decision.left)
    return rules


def jobs_of_same_command(prepared: Prepared, state: RunState) -> set[str]:
    """Returns the jobs that this same command made before it had to wait, or its engine died."""
    last = prepared.decision.continues
    is_same = last and last.invocation.command == last.resume_command == prepared.options.again
    return set(state.command_jobs) if is_same and state.status in (Status.WAITING, Status.RUNNING) else set()
