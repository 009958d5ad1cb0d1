"""Whether `loom up` continues the last run or starts a new one, and on which files and vars."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.cache.keys import files_changed
from loomfile.model.digest import digest
from loomfile.model.errors import UsageError
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Status
from loomfile.ops.apply import ignored_applied
from loomfile.ops.hand_edits import left_by_dead_run
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.variables import bind_vars
from loomfile.state.applied import Applied, read_applied
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.workspace.base import Workspace
from loomfile.workspace.scan import is_looms_own
from loomfile.workspace.steps import Step, steps_of


@dataclass
class Options:
    stages: tuple[str, ...] = ()
    fresh: bool = False  # as `loom run --stage`
    downstream: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    force: bool = False
    restart: bool = False
    keep: bool = False
    replace: bool = False
    jobs: int = 8
    fail_fast: bool = False
    wait: bool = False
    approve: tuple[str, ...] = ()
    apply: bool = False
    revising: bool = False  # the last run goes on even if it has succeeded, as a request for a revision has it
    dry_run: bool = False  # as `loom dispatch --dry-run`
    rehearse: Path | None = None
    opened: Callable[[str, Path], None] | None = None  # told the run's id, and a file for what is printed from now

    @property
    def again(self) -> str:
        """The command that goes on with the same stages."""
        stages = [word for stage in self.stages for word in ("--stage", stage)]
        words = ["run", *stages, *["--downstream"] * self.downstream] if self.fresh else ["up", *self.stages]
        return shlex.join([*words, *(["--rehearse", str(self.rehearse)] if self.rehearse else [])])


class Variables(NamedTuple):
    given: dict[str, str]
    values: dict[str, Any]
    as_before: bool  # the last run's


class Start(NamedTuple):
    """The files that stages start from. After an apply they may be those that the applied run began with."""

    base: Snapshot
    applied: Sequence[Step] = ()  # the changes that the checkout has beyond the base
    expected: Sequence[Step] = ()  # the base serves only if these are made again with no agent call
    replaces: bool = False  # the result is to take the place of the applied one


class ResumeDecision(NamedTuple):
    continues: RunState | None
    start: Start
    origin: Snapshot
    base_digest: str
    notes: list[str]
    keep: bool
    edited: bool = False  # the checkout has changed under a run that goes on
    left: Snapshot | None = None  # in place: the files before that change, unless the run was waiting
    revised: bool = False  # it has been revised since its result was applied

    @property
    def base(self) -> Snapshot:
        return self.start.base


def _may_go_on(last: RunState, options: Options) -> bool:
    return last.status is not Status.SUCCEEDED or options.revising


def choose_variables(pipeline: Pipeline, last: RunState | None, options: Options, env: Mapping[str, str]) -> Variables:
    source, given = pipeline.graph.source, dict(options.variables)
    unfinished = last is not None and _may_go_on(last, options) and not (options.restart or options.force)
    if last and (unfinished or options.fresh):
        earlier = {name: value for name, value in last.invocation.vars.items() if name in source.file.vars}
        try:
            values = bind_vars(source, earlier | given, env)
            # A var that the pipeline has gained since is no change to the run's own.
            old = bind_vars(
                source, {n: v for n, v in given.items() if n not in last.created.declared_vars} | earlier, env
            )
        except UsageError:
            if not given:
                raise
        else:
            if values == old or options.fresh:
                return Variables(earlier | given, values, values == old)
    try:
        return Variables(given, bind_vars(source, given, env), False)
    except UsageError as error:
        if last and not given and (earlier := dict(last.invocation.vars)):
            flags = shlex.join(word for name, value in earlier.items() for word in ("--var", f"{name}={value}"))
            error.hint += f"\nThe last run had: {flags}" if len(flags) < 2000 else ""
        raise


def decide(
    project: Project, workspace: Workspace, last: RunState | None, variables: Variables, options: Options
) -> ResumeDecision:
    now, notes = workspace.checkout(ignored_applied(project, workspace.repo)), list[str]()
    in_place = workspace.mode == "in-place"
    if in_place and options.replace:
        raise UsageError("--replace redoes an applied result, and in place nothing is applied")
    then = _files_left(project, workspace, last, now) if last else None
    changed = _changed_since(workspace, last, then, now) if last else []
    if last and _may_go_on(last, options):
        if why := _why_not_continued(workspace, last, variables, options, changed):
            notes.append(why)
        elif in_place:
            return _continued_in_place(last, then, changed, options)
        else:
            return _continued_in_worktrees(project, workspace, last, now, changed, variables, options)
    if in_place:  # what the last run left stands for its base, so that the lock file stays as it is
        same = last and not changed and last.invocation.mode == workspace.mode
        base_digest = last.invocation.base_digest if last and same else workspace.content_digest(now.tree)
        return ResumeDecision(None, Start(now), now, base_digest, notes, options.keep)
    start = _start_for(project, workspace, now, last, variables, options, continuing=False, notes=notes)
    return ResumeDecision(None, start, now, workspace.content_digest(start.base.tree), notes, options.keep)


def _why_not_continued(
    workspace: Workspace, last: RunState, variables: Variables, options: Options, changed: Sequence[str]
) -> str:
    """Says why an unfinished run gives way to a new one, if it does."""
    paused = last.status in (Status.WAITING, Status.RUNNING)
    anew = options.restart or options.force or (options.replace and not last.invocation.replaces)
    if anew or (options.rehearse and not paused):
        return f"run {last.id} is left unfinished"
    if not variables.as_before:
        return f"the vars differ from those of run {last.id}, which is left unfinished"
    if last.invocation.mode != workspace.mode or not workspace.pins.holds(last.base):
        return f"the workspace of run {last.id} is gone, so it is left unfinished"
    is_revised = options.revising or last.invocation.revised
    if changed and last.invocation.replaces and last.status is not Status.WAITING and not is_revised:
        # Its replies were to take the place of an applied result, and would be merged on top of it.
        return f"{files_changed(changed)} since run {last.id}, so this is a new run, with its vars"
    return ""


def _continued_in_worktrees(
    project: Project,
    workspace: Workspace,
    last: RunState,
    now: Snapshot,
    changed: Sequence[str],
    variables: Variables,
    options: Options,
) -> ResumeDecision:
    if (options.revising or last.invocation.revised) and (decision := _after_apply(project, workspace, last, options)):
        return decision
    if last.status in (Status.WAITING, Status.SUCCEEDED) or (last.status is Status.RUNNING and not changed):
        stays = "it goes on with the files it began with (--restart takes up the change)"
        notes = [f"{files_changed(changed)} in the checkout; {stays}"] if changed else []
        return ResumeDecision(last, _start_of(last), last.origin, last.invocation.base_digest, notes, options.keep)
    applied: list[str] = []
    start = _start_for(project, workspace, now, last, variables, options, continuing=not changed, notes=applied)
    notes = (applied or [_note_of_move(last, changed)]) if changed else []
    moved = bool(changed) or start.base.head != last.base.head
    return ResumeDecision(last, start, now, workspace.content_digest(start.base.tree), notes, options.keep, moved)


def _after_apply(project: Project, workspace: Workspace, last: RunState, options: Options) -> ResumeDecision | None:
    """Returns how a run is revised once the checkout has its result: on its own files, to replace that result."""
    applies = [one for one in read_applied(project) if one.run == last.id and not (one.started or one.branch)]
    origin = next((one.result for one in reversed(applies) if one.result), None) or last.origin
    if origin.tree == last.base.tree:
        return None
    note = "its result was applied, so the run goes on with its own files, and the next apply brings the difference"
    start = Start(last.base, replaces=True)
    return ResumeDecision(last, start, origin, last.invocation.base_digest, [note], options.keep, revised=True)


def _continued_in_place(
    last: RunState, then: Snapshot | None, changed: Sequence[str], options: Options
) -> ResumeDecision:
    decision = ResumeDecision(last, Start(last.base), last.origin, last.invocation.base_digest, [], options.keep)
    if not changed:
        return decision
    failed = (stage.result.revisions for stage in last.stages.values() if stage.failed)
    if options.revising or any(made and made[-1].is_by_hand for made in failed):
        # The change is the person's edit, or mends it, and is to outdate no reply before it.
        return decision._replace(keep=True, edited=True, left=then)
    if last.status is Status.WAITING:
        stand = "replies stand, but checks run again and open approvals ask again (--restart takes up the change)"
        return decision._replace(notes=[f"{files_changed(changed)} in the checkout; {stand}"], edited=True)
    return decision._replace(notes=[_note_of_move(last, changed)], edited=True, left=then)


def _note_of_move(last: RunState, changed: Sequence[str]) -> str:
    note = f"{files_changed(changed)} in the checkout, so checks and scripts run again on today's files"
    kept = "; replies are kept unless the change concerns them (--restart redoes the work)"
    return note + kept * _has_replies(last)


def _files_left(project: Project, workspace: Workspace, last: RunState, now: Snapshot) -> Snapshot | None:
    """Returns the checkout as the run last knew it, if that is known."""
    if not last.invocation.in_place:
        return last.origin
    has_died = last.status is Status.RUNNING and workspace.mode == "in-place"
    return left_by_dead_run(project, workspace, last, now) if has_died else last.result


def _changed_since(workspace: Workspace, last: RunState, then: Snapshot | None, now: Snapshot) -> list[str]:
    content = last.end.digest if last.invocation.in_place else last.invocation.origin_digest
    if then is None or then.tree == now.tree or content == workspace.content_digest(now.tree):
        return []
    return workspace.changed(then.tree, now.tree) if workspace.pins.holds(then) else ["files"]


def _has_replies(state: RunState) -> bool:
    return any(stage.result.cli for stage in state.stages.values()) or any(j.call.cli for j in state.jobs.values())


def _start_of(state: RunState) -> Start:
    applied, expected = (
        [Step(*step) for step in steps or ()] for steps in (state.invocation.applied, state.invocation.expected)
    )
    return Start(state.base, applied, expected, state.invocation.replaces)


def _start_for(
    project: Project,
    workspace: Workspace,
    now: Snapshot,
    last: RunState | None,
    variables: Variables,
    options: Options,
    *,
    continuing: bool,
    notes: list[str],
) -> Start:
    """Returns today's checkout, unless that is an applied result whose stages may all be current."""
    if (options.restart or options.force) and not options.replace:
        return Start(now)
    if (found := _applied_base(project, workspace, now, last, variables)) is None:
        if options.replace:
            notes.append("--replace has nothing to replace: the checkout is not an applied result of these vars")
        return Start(now)
    run, base, applied = found
    start = Start(base, applied, () if options.replace else applied, options.replace)
    if last and not options.replace and (continuing or _is_unchanged_since(workspace, last, now, variables)):
        # Agents were paid on the files that the last run chose, so that choice holds.
        if last.base.tree == last.origin.tree:
            if _has_replies(last) or (continuing and last.created.force):
                return Start(now)
        elif continuing and last.invocation.replaces:
            pass  # its inputs may be the next ticket's, so --replace has to be given again
        elif last.invocation.replaces or last.invocation.expected != (last.invocation.applied or []):
            made = sorted(steps_of(workspace.repo, last.result)) if last.result and not continuing else ()
            start = start._replace(expected=made, replaces=last.invocation.replaces)
    then = "and the result will replace it" if options.replace else "while their results are current"
    notes.append(f"the checkout holds the result of run {run}, so stages start from where that run did, {then}")
    return start


def _is_unchanged_since(workspace: Workspace, last: RunState, now: Snapshot, variables: Variables) -> bool:
    """Whether the vars and every file, the pipeline's too, are as the last run found them."""
    if last.invocation.vars_digest != digest(variables.values) or last.invocation.mode != workspace.mode:
        return False
    held = all(map(workspace.pins.holds, filter(None, (last.origin, last.result))))
    return held and all(map(is_looms_own, workspace.repo.differences(last.origin.tree, now.tree)))


def _applied_base(
    project: Project, workspace: Workspace, now: Snapshot, last: RunState | None, variables: Variables
) -> tuple[str, Snapshot, list[Step]] | None:
    """If the checkout equals a run's result: that run, its base with today's pipeline files, and its changes."""
    repo = workspace.repo
    for applied, steps in _known_results(project, last):
        base, result = applied.base, applied.result
        if not (base and result) or applied.started or applied.vars != digest(variables.values):
            continue
        if not (workspace.pins.holds(base) and workspace.pins.holds(result)):
            continue
        since = repo.differences(result.tree, now.tree)
        only_own = all(path in workspace.own for path in workspace.changed(result.tree, now.tree))
        if only_own or applied.digest == workspace.content_digest(now.tree):  # a prompt file may have been dropped
            own = {path: entry.split() for path, entry in since.items()}
            tree = repo.edit_tree(base.tree, own) if own else base.tree
            base = base._replace(tree=tree, commit=repo.commit(tree, "checkout"))
            return applied.run, base, list(steps) or sorted(steps_of(repo, result))
    return None


def _known_results(project: Project, last: RunState | None) -> Iterator[tuple[Applied, Sequence[Step]]]:
    """Yields the results that the checkout may hold, each with its changes if its ancestry lacks them.

    Those of the last run count too, since a result may arrive by a patch or a pull, as in a clone that imported it.
    """
    for applied in reversed(read_applied(project)):
        yield applied, ()
    if last is None or last.invocation.in_place:
        return
    of_last = Applied(last.id, "", last.base, vars=last.invocation.vars_digest)
    if last.status is Status.SUCCEEDED and last.result and last.end.digest != last.invocation.base_digest:
        yield of_last._replace(result=last.result, digest=last.end.digest or ""), ()
    if steps := _start_of(last).applied:
        yield of_last._replace(result=last.origin, digest=last.invocation.origin_digest), steps
