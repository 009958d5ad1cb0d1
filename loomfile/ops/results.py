"""A run's file changes: seeing them, applying them, and checking a checkout against the lock file."""

from contextlib import closing
from pathlib import Path

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.files import Change, Files
from loomfile.model.status import Status
from loomfile.ops.inspect import find_stage, relative
from loomfile.state.journal import RunState, find_run
from loomfile.state.line import Line
from loomfile.state.log import Log
from loomfile.state.store import Store
from loomfile.workspace.base import Say
from loomfile.workspace.landing import apply_to_checkout, commit_to_branch
from loomfile.workspace.repo import Repo
from loomfile.workspace.undo import Undo


def trees_to_compare(line: Line, state: RunState, stage: str | None) -> tuple[str, str]:
    if stage is None:
        return state.base.tree, _result(line, state).tree
    name = find_stage(state, stage)
    record = state.stages[name]
    if "ask" in record and "files" in record:  # what the person is asked about
        return record["base"], record["files"]["tree"]
    change = Change.from_json(record["change"]) if record.get("works") else _last_change(line, state, name)
    return change.before.tree, change.after.tree


def _last_change(line: Line, state: RunState, name: str) -> Change:
    """Of a stage that has no result, such as one that was cancelled."""
    works = Store(line.results).works
    made = [works[work] for work, job in state.jobs.items() if job["stage"] == name and work in works]
    return next((work.change for work in reversed(made) if work.kind != "verify"), Change.none(state.base))


def _result(line: Line, state: RunState) -> Files:
    if result := state.result:
        return result
    why = state.ending.get("error") or f"it is {state.status}"
    raise LoomError(
        f"run {state.id} has no result: {why}", f"`{line.command('diff STAGE')}` shows one stage's changes."
    )


def apply(
    line: Line, run: str | None, *, branch: str | None = None, unfinished: bool = False, say: Say = lambda said: None
) -> list[str]:
    """Returns the paths that changed, from the pipeline's folder."""
    find_run(line, run)
    with line.locked():
        state = find_run(line, run)
        if state.sitting["mode"] == "in-place":
            raise UsageError("this run worked in place, so its changes are in the folder already")
        if state.status is not Status.SUCCEEDED and not unfinished:
            raise LoomError(
                f"run {state.id} has not succeeded: it is {state.status}",
                f"Finish it with `{line.command('up')}`, or take what its successful stages did with --unfinished.",
            )
        result = _result(line, state)
        repo = Repo.holding(line.pipeline.parent, state.origin.tree, result.tree)
        record: dict[str, object] = {"run": state.id, "tree": result.tree}
        if branch is not None:
            message = f"{state.sitting.get('name') or line.pipeline.name}: {', '.join(_writers(state))}\n"
            paths = commit_to_branch(repo, state.base, result, branch, message, say)
        else:
            _mind_earlier_result(line, state, say)
            words = "apply" + f" --run {state.id}" * bool(run) + " --unfinished" * (state.status != Status.SUCCEEDED)
            (link := line.folder / "applying").unlink(missing_ok=True)
            link.symlink_to(Undo(repo).plan)  # for `loom status`, which does not open the repository
            paths = apply_to_checkout(repo, state.base, state.origin, result, line.command(words), say)
        if left := [name for name in state.children("") if state.stages[name]["status"] == Status.PENDING]:
            say(f"This is without the stages that have not run: {', '.join(left[:10])}")
        if result.tree != state.base.tree:
            record |= {"base": state.base.to_json(), "result": result.to_json()}
            record |= {"digest": state.ending["digest"], "vars": state.sitting["vars_digest"]}
        with closing(Log(line.applied)) as log:
            log.append(record)
        return relative(state, paths)


def _mind_earlier_result(line: Line, state: RunState, say: Say) -> None:
    """A run that began on an applied result starts from before it, so its own result replaces that one."""
    if state.sitting["origin_digest"] in (state.sitting["base_digest"], state.ending["digest"]):
        return
    if state.status is not Status.SUCCEEDED or any(
        stage["status"] == Status.PENDING for stage in state.stages.values()
    ):
        raise LoomError(
            "the checkout holds an earlier run's whole result, and this unfinished run would take part of it back",
            f"Finish it with `{line.command('up')}`, or put it on a branch with --branch.",
        )
    say("This replaces the result that was applied before.")


def _writers(state: RunState) -> list[str]:
    stages = [(name, state.stages[name]) for name in state.children("")]
    return [name for name, stage in stages if stage["status"] == Status.SUCCEEDED and stage["change"].get("paths")]


def fetch_artifacts(line: Line, state: RunState, stage: str, folder: Path) -> list[str]:
    record = state.stages[find_stage(state, stage)]
    change = Change.from_json(record["change"]) if "change" in record else Change.none(state.base)
    made = {path: entry for path, entry in change.after.artifacts.items() if path in change.artifacts}
    if not made:
        raise LoomError(f"{stage} made no artifacts")
    if taken := [path for path in made if (folder / path).exists()]:
        raise UsageError(f"{folder / taken[0]} exists already", "Name another folder.")
    Repo.open(line.pipeline.parent).write_artifacts(made, folder.absolute())
    return list(made)
