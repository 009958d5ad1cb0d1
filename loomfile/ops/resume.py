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
    dry_run: bool = False  # as `loom dispatch --dry-run`
    rehearse: Path | None = None
    opened: Callable[[str, Path], None] | None = None  # told the run's id, and a file for what is printed from now
    offer_keep: Callable[[str], bool] | None = None  # at a terminal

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

    @property
    def base(self) -> Snapshot:
        return self.start.base


def choose_variables(pipeline: Pipeline, last: RunState | None, options: Options, env: Mapping[str, str]) -> Variables:
    source, given = pipeline.graph.source, dict(options.variables)
    unfinished = last is not None and last.status is not Status.SUCCEEDED and not (options.restart or options.force)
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
    now, keep, notes = workspace.checkout(ignored_applied(project, workspace.repo)), options.keep, []
    in_place = workspace.mode == "in-place"
    if in_place and options.replace:
        raise UsageError("--replace redoes an applied result, and in place nothing is applied")
    changed = _changed_since(workspace, last, now) if last else []
    if last and last.status is not Status.SUCCEEDED:
        paused = last.status in (Status.WAITING, Status.RUNNING)
        anew = options.restart or options.force or (options.replace and not last.invocation.replaces)
        if anew or (options.rehearse and not paused):
            notes.append(f"run {last.id} is left unfinished")
        elif not variables.as_before:
            notes.append(f"the vars differ from those of run {last.id}, which is left unfinished")
        elif last.invocation.mode != workspace.mode or not workspace.pins.holds(last.base):
            notes.append(f"the workspace of run {last.id} is gone, so it is left unfinished")
        elif paused:
            if changed:
                where = (
                    "replies stand, but checks run again and open approvals ask again"
                    if in_place
                    else "it goes on with the files it began with"
                )
                notes.append(f"{files_changed(changed)} in the checkout; {where} (--restart takes up the change)")
            return ResumeDecision(
                last, _start_of(last), last.origin, last.invocation.base_digest, notes, keep, bool(changed)
            )
        elif not changed and in_place:
            return ResumeDecision(last, Start(last.base), last.base, last.invocation.base_digest, notes, keep)
        elif not changed:
            start = _start_for(project, workspace, now, last, variables, options, continuing=True, notes=[])
            return ResumeDecision(last, start, now, workspace.content_digest(start.base.tree), notes, keep)
        else:
            notes.append(f"{files_changed(changed)} since run {last.id}, so this is a new run, with its vars")
            keep = keep or bool(
                _has_replies(last) and options.offer_keep and options.offer_keep(files_changed(changed))
            )
    if in_place:  # what the last run left stands for its base, so that the lock file stays as it is
        same = last and not changed and last.invocation.mode == workspace.mode
        base_digest = last.invocation.base_digest if last and same else workspace.content_digest(now.tree)
        return ResumeDecision(None, Start(now), now, base_digest, notes, keep)
    start = _start_for(project, workspace, now, last, variables, options, continuing=False, notes=notes)
    return ResumeDecision(None, start, now, workspace.content_digest(start.base.tree), notes, keep)


def _changed_since(workspace: Workspace, last: RunState, now: Snapshot) -> list[str]:
    if last.invocation.in_place:
        then, content = last.result, last.end.digest
    else:
        then, content = last.origin, last.invocation.origin_digest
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
        only_own = all(path in workspace.own or is_looms_own(path) for path in since)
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
