"""`loom up`, `loom run` and `loom plan`: one preparation, then the engine, with or without effects."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import trio

from loomfile.engine.clis import Cli
from loomfile.engine.jobs import Jobs
from loomfile.engine.rehearsal import Rehearsal
from loomfile.engine.run import Asker, Forecast, People, Run
from loomfile.engine.sitting import foresee_all, sit
from loomfile.engine.turns import Turns
from loomfile.model.digest import digest
from loomfile.model.errors import LoomError, TemplateError, UsageError
from loomfile.model.status import Status
from loomfile.ops.decide import refuse_inside_stage
from loomfile.ops.inspect import EXIT_CODES
from loomfile.ops.opening import Options, choose_variables, decide
from loomfile.ops.target import Target
from loomfile.process.runner import Keeper
from loomfile.reuse.recall import Memory
from loomfile.reuse.selection import Mode, Selection, path_of, unknown_stage
from loomfile.spec.pipeline import Node, Pipeline
from loomfile.spec.settings import file_env, workspace_settings
from loomfile.spec.variables import load_env_files
from loomfile.state.journal import Journal, Listener, RunState, last_run, read_run
from loomfile.state.line import Line
from loomfile.state.lockfile import refuse_newer_lock, write_lock
from loomfile.state.store import Store
from loomfile.workspace.base import Workspace
from loomfile.workspace.git import inherited_environment
from loomfile.workspace.in_place import InPlace
from loomfile.workspace.repo import Repo
from loomfile.workspace.worktrees import Worktrees

KEPT_RUNS = 50


class Finished(NamedTuple):
    line: Line
    state: RunState
    finals: list[str]
    exit_code: int


class Preparation:
    """Everything that is settled before a stage starts. It changes nothing that a run could be harmed by."""

    def __init__(self, pipeline: Pipeline, line: Line, options: Options, *, dry: bool) -> None:
        self.pipeline, self.line, self.options = pipeline, line, options
        self.selection = Selection(pipeline, options.stages, fresh=options.fresh, downstream=options.downstream)
        self.env = inherited_environment() | load_env_files(pipeline)
        self.keeper = Keeper(self.env)
        if not dry:
            self.keeper.warm()
        self.rehearsal = self._rehearsal()
        self.last = last_run(line)
        self.variables = choose_variables(pipeline, self.last, options, self.env)
        names = {
            "vars": self.variables.values,
            "env": self.env,
            "__file__": lambda text: str(line.blobs.path(text)),
        }
        try:
            self.file_env = file_env(pipeline.graph.source, names)
            self.provisions = workspace_settings(pipeline, {**names, "env": self.env | self.file_env})
        except TemplateError as error:
            raise UsageError(error.message, error.hint) from error
        self.notes: list[str] = []
        self.workspace = self._workspace(writer=not dry)
        self.opening = decide(line, self.workspace, self.last, self.variables, options)
        if isinstance(self.workspace, Worktrees):
            self.workspace.base_tree = self.opening.base.tree
            if self.provisions.copy and not self.workspace.copied:
                self.notes.append("workspace.copy matches no ignored file")

    def _rehearsal(self) -> Rehearsal | None:
        if self.options.rehearse is None:
            return None
        from loomfile.spec.rehearsal import load_rehearsal

        return Rehearsal(load_rehearsal(self.options.rehearse, self.pipeline))

    def _workspace(self, *, writer: bool) -> Workspace:
        repo, wanted = Repo.open(self.line.pipeline.parent), self.provisions
        own = [*self.pipeline.own_files, *filter(None, [self.options.rehearse])]
        if wanted.mode == "worktree" and not repo.git_dir:
            raise UsageError("`workspace.mode` is worktree, and this is not a git repository", "Run `git init`.")
        if wanted.mode == "in-place" or not repo.git_dir:
            if not (self.rehearsal and self.rehearsal.writes_files):
                self.notes += [
                    f"workspace.{key} does not apply in place" for key in ("copy", "resolve") if getattr(wanted, key)
                ]
                if any(
                    getattr(node.stage, "merge", None) is False
                    for node in self.pipeline.nodes.values()
                    if "merge" in node.written
                ):
                    self.notes.append("`merge: false` does not apply in place: nothing is rolled back")
                return InPlace(repo, self.line.folder, own, writer=writer)
            self.notes.append("rehearsed replies write files, so stages run in worktrees rather than in place")
        repo.require_merge_tree()
        return Worktrees(repo, self.line.folder, own, wanted.copy, digest([script[:2] for script in wanted.setup]))

    def run(self, journal: Journal, store: Store, people: People, *, dry: bool) -> Run:
        options, state, opening = self.options, journal.state, self.opening
        force = options.force or self.rehearsal is not None or state.opening.get("force", False)
        memory = Memory(store, self.workspace, state.id, force, opening.keep or state.opening.get("keep", False))
        memory.adopted.update(state.open_jobs)
        memory.made.update(state.open_jobs)
        if self.workspace.mode == "in-place":
            memory.trusted.update(state.used if opening.continues else state.open_jobs)
            memory.unsettled.update(memory.trusted if opening.disturbed else ())
        return Run(
            self.pipeline,
            Jobs(self.line, journal, store, self.workspace, self.keeper, Turns(options.jobs)),
            memory,
            base=opening.base,
            variables=self.variables.values,
            env=self.env,
            file_env=self.file_env,
            provisions=self.provisions,
            selection=self.selection,
            people=people,
            rehearsal=self.rehearsal,
            fail_fast=options.fail_fast,
            dry=dry,
        )

    def forecasts(self) -> dict[str, Forecast]:
        last = self.last and read_run(self.line, self.last.id)
        state = last if last and self.opening.continues else RunState("plan", _inherited_jobs(last))
        run = self.run(Journal(state, None), Store(self.line.results), People(carried=_open_asks(state)), dry=True)
        trio.run(foresee_all, run)
        forecasts = {name: run.forecasts[name] for name in state.names() if name in run.forecasts} | run.forecasts
        return _mind_shared_folder(self.selection, forecasts) if run.in_place else forecasts


def _mind_shared_folder(selection: Selection, forecasts: dict[str, Forecast]) -> dict[str, Forecast]:
    """In place, a stage that runs may change what any stage reads that has not ended by then."""
    leaves = [name for name in forecasts if selection.is_leaf(name)]
    running = [name for name in leaves if forecasts[name].action != "reuse"]
    safe = set(map(path_of, leaves))
    for name in running:  # grows as stages turn out not to be safe
        safe &= selection.before([path_of(name)])
        for other in leaves:
            if forecasts[other].action == "reuse" and path_of(other) not in safe:
                forecasts[other] = Forecast("maybe", f"{name} may change its files")
                running.append(other)
        if not safe:
            break
    for name in running:
        for group in forecasts:
            if name.startswith((f"{group}.", f"{group}[")) and forecasts[group].action == "reuse":
                forecasts[group] = Forecast("maybe", "stages inside it may run")
    return forecasts


def _inherited_jobs(last: RunState | None) -> list[dict[str, object]]:
    jobs = [last.jobs[work] for work in sorted(last.open_jobs)] if last else []
    return [{"event": "job", "time": 0, "work": job} for job in jobs]


def _open_asks(state: RunState) -> dict[str, dict[str, object]]:
    return {ask["ask"]: ask for ask in state.open_asks.values()}


def plan(target: Target, options: Options) -> tuple[dict[str, Forecast], list[str]]:
    line = target.line()
    line.create()
    prepared = Preparation(target.load(), line, options, dry=True)
    return prepared.forecasts(), prepared.notes + prepared.opening.notes


def up(target: Target, options: Options, listeners: Sequence[Listener], asker: Asker | None = None) -> Finished:
    pipeline, line = target.load(), target.line(rehearsal=options.rehearse is not None)
    in_advance = _answers_in_advance(pipeline, options.approve)
    writes_lock = not (line.project or line.rehearsal)
    if writes_lock:
        refuse_newer_lock(line.lock_file)
    with line.locked(), ExitStack() as stack:
        prepared = Preparation(pipeline, line, options, dry=False)
        stack.callback(prepared.keeper.close)
        if options.apply and (line.rehearsal or prepared.workspace.mode == "in-place"):
            raise UsageError(f"--apply has nothing to apply {'in a rehearsal' if line.rehearsal else 'in place'}")
        _require_clis(prepared)
        journal = stack.enter_context(closing(_open_run(prepared, listeners)))
        store = stack.enter_context(closing(Store(line.results, writable=True)))
        state = journal.state
        people = People(asker, options.wait, in_advance, _open_asks(state))
        if prepared.rehearsal:
            prepared.rehearsal.resume(state)
        run = prepared.run(journal, store, people, dry=False)
        _begin(prepared, journal)
        finals = trio.run(lambda: sit(run, continued=prepared.opening.continues is not None))
        for stage, _ in people.in_advance:
            journal.tell({"event": "notice", "message": f"--approve {stage} was not used: it did not ask"})
        if writes_lock:
            digests = {"pipeline": pipeline.digest, "base": prepared.opening.base_digest}
            write_lock(line, state, {**digests, "result": state.ending.get("digest")})
        finished = Finished(line, state, finals, _exit_code(state, prepared.selection))
        if len(line.run_ids()) > KEPT_RUNS * 1.2:
            from loomfile.ops.clean import prune

            prune(line, prepared.workspace.repo, store, keep=KEPT_RUNS)
        return finished


def _answers_in_advance(pipeline: Pipeline, given: Sequence[str]) -> list[tuple[str, str | None]]:
    if given:
        refuse_inside_stage()
    answers = [(stage, choice or None) for stage, _, choice in (one.partition("=") for one in given)]
    gates = [path for path, node in pipeline.nodes.items() if node.kind == "approval"]
    for stage, _ in answers:
        if path_of(stage) not in gates:
            raise UsageError(f"--approve {stage}: no approval has that name", unknown_stage(stage, gates).hint)
    return answers


def _require_clis(prepared: Preparation) -> None:
    """Before anything is paid for. One that only reused stages name need not be there."""
    pipeline, rehearsal, env = prepared.pipeline, prepared.rehearsal, prepared.env | prepared.file_env
    names = {"vars": prepared.variables.values, "env": env}
    missing: dict[str, LoomError] = {}
    found: set[tuple[object, ...]] = set()
    for path, node in pipeline.nodes.items():
        if node.kind != "agent" or (rehearsal and rehearsal.script_for(path)) or "PATH" in node.written.get("env", ()):
            continue
        for name in _cli_names(node, names) if prepared.selection.mode(path) not in (Mode.OFF, Mode.PASSIVE) else ():
            if (node.source, name) not in found:
                try:
                    cli = Cli(pipeline, node.source, name, names)
                except TemplateError:
                    continue
                if cli.locate(env):
                    found.add((node.source, name))
                elif os.sep not in cli.adapter.executable or not node.waits:  # else an earlier stage may make it
                    missing[path] = cli.missing()
    for name, forecast in prepared.forecasts().items() if missing else ():
        if forecast.action != "reuse" and (error := missing.get(path_of(name))):
            raise UsageError(f"{name} cannot run: {error.message}", error.hint)


def _cli_names(node: Node, names: Mapping[str, object]) -> list[str]:
    """As far as they can be known before any stage has run."""
    templates = node.source.templates
    try:
        items = [None] if node.stage.for_each is None else templates.items(node.stage.for_each, names)
    except TemplateError:
        items = [None]
    try:
        return list({templates.text(node.written["cli"], {**names, "item": item}): None for item in items})
    except TemplateError:
        return []


def _open_run(prepared: Preparation, listeners: Sequence[Listener]) -> Journal:
    line, last, opening = prepared.line, prepared.last, prepared.opening
    if opening.continues:
        return Journal(opening.continues, line.journal(opening.continues.id), listeners)
    if last and last.open_jobs and last.sitting["mode"] != prepared.workspace.mode:
        raise UsageError("stages of the last run are still open in another kind of workspace", "Run `loom down` first.")
    run = line.new_run()
    journal = Journal(RunState(run), line.journal(run), listeners)
    declared = list(prepared.variables.values)
    flags = {"force": prepared.options.force, "keep": opening.keep, "rehearsal": line.rehearsal}
    journal.record("run", run=run, declared=declared, **flags)
    for job in _inherited_jobs(last):
        journal.record("job", work=job["work"])
    return journal


def _begin(prepared: Preparation, journal: Journal) -> None:
    line, last, opening, workspace = prepared.line, prepared.last, prepared.opening, prepared.workspace
    workspace.pins.add([opening.base, opening.origin])
    was = last.status if last and opening.continues else None
    journal.record(
        "up",
        run=journal.state.id,
        continues=was,
        again=prepared.options.again,
        rehearsal=line.rehearsal,
        mode=workspace.mode,
        prefix=workspace.repo.prefix,
        base=opening.base.to_json(),
        base_digest=opening.base_digest,
        origin=opening.origin.to_json(),
        origin_digest=workspace.content_digest(opening.origin.tree),
        vars=prepared.variables.given,
        vars_digest=digest(prepared.variables.values),
        name=prepared.pipeline.graph.source.file.name,
    )
    if not opening.continues:
        line.make_current(journal.state.id)
        if last and last.status in (Status.WAITING, Status.RUNNING):
            with closing(Journal(last, line.journal(last.id))) as old:
                old.record("end", status=Status.CANCELLED, error=f"run {journal.state.id} took its place", late=True)
    for note in (*opening.notes, *prepared.notes):
        journal.notice(note)
    if rehearsal := prepared.rehearsal:
        for path, node in prepared.pipeline.nodes.items():
            if node.kind == "agent" and not rehearsal.script_for(path):
                journal.notice("the rehearsal says `real`, so this agent is really called", path)
    for work in sorted(journal.state.open_jobs):
        journal.notice("taking over its process from an earlier `loom up`", journal.state.jobs[work]["stage"])


def _exit_code(state: RunState, selection: Selection) -> int:
    if not selection.fresh or state.status is Status.CANCELLED or "reason" in state.ending:
        return EXIT_CODES.get(state.status, 0)
    # The stages that `loom run` was not about may stand as they will.
    asked = [stage for name, stage in state.stages.items() if selection.mode(name) is not Mode.PASSIVE]
    if state.status is Status.FAILED and any(stage.get("blocks") for stage in asked):
        return 1
    return 3 if any("ask" in stage for stage in asked) else 0
