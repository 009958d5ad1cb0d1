"""What `loom up` and `loom plan` both settle before the engine starts."""

from loomfile.cache import version_1
from loomfile.cache.environment import Environment
from loomfile.cache.job_cache import JobCache
from loomfile.engine.jobs import Jobs
from loomfile.engine.limits import JobLimiter
from loomfile.engine.rehearsal import Rehearsal
from loomfile.engine.run import Approvals, Run
from loomfile.engine.selection import Selection
from loomfile.model.errors import TemplateError, UsageError
from loomfile.model.job import JobRecord
from loomfile.model.secrets import secrets_in
from loomfile.model.status import Mode, Status
from loomfile.ops.own_files import own_files
from loomfile.ops.resume import Options, choose_variables, decide
from loomfile.process.runner import Keeper
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.settings import file_env, run_limits, workspace_settings
from loomfile.spec.variables import load_env_files
from loomfile.state.journal import Journal, last_run
from loomfile.state.masks import hide_secrets
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.workspace.base import Workspace
from loomfile.workspace.copies import secrets_in_files
from loomfile.workspace.git import inherited_environment
from loomfile.workspace.in_place import InPlace
from loomfile.workspace.repo import Repo
from loomfile.workspace.worktrees import Worktrees


class Preparation:
    """Everything that is settled before a stage starts. It changes nothing that a run could be harmed by."""

    def __init__(self, pipeline: Pipeline, project: Project, options: Options, *, dry: bool) -> None:
        self.pipeline, self.project, self.options = pipeline, project, options
        self.selection = Selection(pipeline, options.stages, fresh=options.fresh, downstream=options.downstream)
        self.env_files = load_env_files(pipeline)
        self.env = inherited_environment() | self.env_files
        hide_secrets(secrets_in(self.env, pipeline.secret_names))
        self.keeper = Keeper(self.env)
        if not dry:
            self.keeper.warm()
        self.rehearsal = self._rehearsal()
        self.last = last_run(project)
        self.variables = choose_variables(pipeline, self.last, options, self.env)
        names = {
            "vars": self.variables.values,
            "env": self.env,
            "__file__": lambda text: str(project.blobs.path(text)),
        }
        try:
            self.file_env = file_env(pipeline.graph.source, names)
            self.provisions = workspace_settings(pipeline, {**names, "env": self.env | self.file_env})
            self.limits = run_limits(pipeline, names)
        except TemplateError as error:
            raise UsageError(error.message, error.hint) from error
        self.notes: list[str] = []
        self.workspace = self._workspace(writer=not dry)
        self.opening = decide(project, self.workspace, self.last, self.variables, options)
        if self.opening.continues:  # the results and open approvals of the run's other stages stand
            self.selection.others = Mode.PASSIVE
        self.workspace.start_from(self.opening.base)
        if isinstance(self.workspace, Worktrees):
            self.notes += self.workspace.unseen(self.opening.origin)
            if self.provisions.copy and not self.workspace.copied:
                self.notes.append("workspace.copy matches no ignored file")

    def _rehearsal(self) -> Rehearsal | None:
        if self.options.rehearse is None:
            return None
        from loomfile.spec.rehearsal import load_rehearsal

        return Rehearsal(load_rehearsal(self.options.rehearse, self.pipeline))

    def _workspace(self, *, writer: bool) -> Workspace:
        repo, wanted = Repo.open(self.project.pipeline.parent), self.provisions
        own = own_files(self.pipeline, self.options.rehearse)
        if wanted.mode == "worktree" and not repo.git_dir:
            raise UsageError("`workspace.mode` is worktree, and this is not a git repository", "Run `git init`.")
        if wanted.mode == "in-place" or not repo.git_dir:
            if not (self.rehearsal and self.rehearsal.writes_files):
                self._note_idle_keys()
                return InPlace(repo, self.project.folder, own, writer=writer)
            self.notes.append("rehearsed replies write files, so stages run in worktrees rather than in place")
        repo.require_merge_tree()
        return Worktrees(repo, self.project.folder, own, wanted.copy, wanted.setup_digest, writer=writer)

    def _note_idle_keys(self) -> None:
        keys = [f"workspace.{key}" for key in ("copy", "resolve") if getattr(self.provisions, key)]
        if any(getattr(node.stage, "merge", None) is False for node in self.pipeline.nodes.values()):
            keys.append("merge: false")
        self.notes += [f"`{key}` does not apply in place" for key in keys]

    def inherited_jobs(self) -> list[JobRecord]:
        """The intents that a new run takes over from the last."""
        return [self.last.jobs[job_id] for job_id in sorted(self.last.open_jobs)] if self.last else []

    def run(self, journal: Journal, store: JobStore, approvals: Approvals, *, dry: bool) -> Run:
        options, state, opening = self.options, journal.state, self.opening
        force = options.force or self.rehearsal is not None or state.created.force
        keep = opening.keep or state.created.keep
        environment = Environment(self.project.environments, self.env, self.pipeline.secret_names, record=not dry)
        cache = JobCache(store, self.workspace, environment, state.id, state.used, force, keep)
        if self.last:
            version_1.keep_replies_current(store, self.project, self.last)
        cache.adopted.update(state.open_jobs)
        cache.made.update(state.open_jobs)
        if self.workspace.mode == "in-place":
            used = state.used if opening.continues else state.open_jobs
            if opening.disturbed:  # as with --keep
                used = {job_id for job_id in used if job_id in store.jobs and store.jobs[job_id].kind == "agent"}
                cache.unsettled.update(used)
            cache.trusted.update(used)
        if (
            opening.continues
            and opening.continues.invocation.command == opening.continues.resume_command == options.again
        ):
            cache.fresh.update(state.command_jobs if state.status in (Status.WAITING, Status.RUNNING) else ())
        approvals.carried = {ask.id: ask for ask in state.open_asks.values()}
        run = Run(
            self.pipeline,
            Jobs(self.project, journal, store, self.workspace, self.keeper, JobLimiter(options.jobs)),
            cache,
            base=opening.base,
            origin=opening.origin,
            expected=opening.start.expected,
            variables=self.variables.values,
            env=self.env,
            env_files=self.env_files,
            file_env=self.file_env,
            provisions=self.provisions,
            limits=self.limits,
            selection=self.selection,
            approvals=approvals,
            rehearsal=self.rehearsal,
            fail_fast=options.fail_fast,
            dry=dry,
        )
        if isinstance(workspace := self.workspace, Worktrees):
            run.mask_values(secrets_in_files(workspace.repo.root, workspace.copied, self.pipeline.secret_names))
            workspace.ignored_digest(None)  # fixes the copies before any stage starts
        return run
