"""Whether `loom up` continues the last run or starts a new one, and on which files and vars."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.model.digest import digest
from loomfile.model.errors import UsageError
from loomfile.model.files import Files
from loomfile.model.status import Status
from loomfile.reuse.keys import files_changed
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.variables import bind_vars
from loomfile.state.journal import RunState
from loomfile.state.line import Line
from loomfile.state.log import read_log
from loomfile.workspace.base import Workspace


@dataclass
class Options:
    stages: tuple[str, ...] = ()
    fresh: bool = False  # as `loom run --stage`
    downstream: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    force: bool = False
    restart: bool = False
    keep: bool = False
    jobs: int = 8
    fail_fast: bool = False
    wait: bool = False
    approve: tuple[str, ...] = ()
    apply: bool = False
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


class Opening(NamedTuple):
    continues: RunState | None
    base: Files
    origin: Files
    base_digest: str
    notes: list[str]
    keep: bool
    disturbed: bool = False  # the checkout has changed under a run that goes on


def choose_variables(pipeline: Pipeline, last: RunState | None, options: Options, env: Mapping[str, str]) -> Variables:
    source, given = pipeline.graph.source, dict(options.variables)
    unfinished = last is not None and last.status is not Status.SUCCEEDED and not (options.restart or options.force)
    if last and (unfinished or options.fresh):
        earlier = {name: value for name, value in last.sitting["vars"].items() if name in source.file.vars}
        try:
            values = bind_vars(source, earlier | given, env)
            # A var that the pipeline has gained since is no change to the run's own.
            old = bind_vars(
                source, {n: v for n, v in given.items() if n not in last.opening["declared"]} | earlier, env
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
        if last and not given and (earlier := last.sitting["vars"]):
            flags = shlex.join(word for name, value in earlier.items() for word in ("--var", f"{name}={value}"))
            error.hint += f"\nThe last run had: {flags}" if len(flags) < 2000 else ""
        raise


def decide(line: Line, workspace: Workspace, last: RunState | None, variables: Variables, options: Options) -> Opening:
    now, keep, notes = workspace.checkout(), options.keep, []
    in_place = workspace.mode == "in-place"
    changed = _changed_since(workspace, last, now) if last else []
    if last and last.status is not Status.SUCCEEDED:
        paused = last.status in (Status.WAITING, Status.RUNNING)
        if options.restart or options.force or (options.rehearse and not paused):
            notes.append(f"run {last.id} is left unfinished")
        elif not variables.as_before:
            notes.append(f"the vars differ from those of run {last.id}, which is left unfinished")
        elif last.sitting["mode"] != workspace.mode or not workspace.pins.holds(last.base):
            notes.append(f"the workspace of run {last.id} is gone, so it is left unfinished")
        elif paused:
            if changed:
                where = (
                    "replies stand, but checks run again and open approvals ask again"
                    if in_place
                    else "it goes on with the files it began with"
                )
                notes.append(f"{files_changed(changed)} in the checkout; {where} (--restart takes up the change)")
            return Opening(last, last.base, last.origin, last.sitting["base_digest"], notes, keep, bool(changed))
        elif not changed:
            as_it_was = last.sitting["base_digest"] == last.sitting["origin_digest"]
            base = last.base if in_place else now if as_it_was else _base_for(line, workspace, now, variables, [])
            return Opening(last, base, base if in_place else now, last.sitting["base_digest"], notes, keep)
        else:
            notes.append(f"{files_changed(changed)} since run {last.id}, so this is a new run, with its vars")
            paid = any(stage.get("cli") for stage in last.stages.values())
            keep = keep or bool(paid and options.offer_keep and options.offer_keep(files_changed(changed)))
    if in_place:  # what the last run left stands for its base, so that the lock file stays as it is
        same = last and not changed and last.sitting["mode"] == workspace.mode
        base_digest = last.sitting["base_digest"] if last and same else workspace.content_digest(now.tree)
        return Opening(None, now, now, base_digest, notes, keep)
    base = now if options.restart else _base_for(line, workspace, now, variables, notes)
    return Opening(None, base, now, workspace.content_digest(base.tree), notes, keep)


def _changed_since(workspace: Workspace, last: RunState, now: Files) -> list[str]:
    if last.sitting["mode"] == "in-place":
        then, content = last.result, last.ending.get("digest")
    else:
        then, content = last.origin, last.sitting["origin_digest"]
    if then is None or then.tree == now.tree or content == workspace.content_digest(now.tree):
        return []
    return workspace.changed(then.tree, now.tree) if workspace.pins.holds(then) else ["files"]


def _base_for(line: Line, workspace: Workspace, now: Files, variables: Variables, notes: list[str]) -> Files:
    """A checkout that equals an applied result stands for that run's base."""
    for applied in reversed(read_log(line.applied)):
        if "base" not in applied or applied["vars"] != digest(variables.values):
            continue
        base, result = Files.from_json(applied["base"]), Files.from_json(applied["result"])
        if not (workspace.pins.holds(base) and workspace.pins.holds(result)):
            continue
        if applied["digest"] == workspace.content_digest(now.tree) or not workspace.changed(result.tree, now.tree):
            break
    else:
        return now
    notes.append(
        f"the checkout holds the result of run {applied['run']}, so stages start from where that run did "
        "(--restart builds on it instead)"
    )
    repo = workspace.repo
    own = {path: entry.split() for path, entry in repo.differences(result.tree, now.tree).items()}
    tree = repo.edit_tree(base.tree, own) if own else base.tree
    return base._replace(tree=tree, commit=repo.commit(tree, "checkout"))
