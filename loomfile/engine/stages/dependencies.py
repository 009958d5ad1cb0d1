"""Stops a stage before its first call if its `verify` may be failing for want of the checkout's ignored files.

A check that is meant to fail at first looks the same. So loom stops only once for the same missing files, and not at
all for those that the pipeline's `workspace` has dealt with.
"""

import json
import posixpath
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loomfile.engine.context import Deferred, Helper, Progress, StageRun
from loomfile.engine.jobs import Lease
from loomfile.engine.stages import checks
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.snapshot import Snapshot, some_of
from loomfile.model.status import Mode, Reason
from loomfile.workspace.dependencies import install_command


async def require(stage: StageRun, why: str) -> None:
    """Raises if worktrees lack dependencies or env files, and `verify` fails before any change.

    `why` is the reason for the call that is about to be made.
    """
    is_first_call = not (stage.rejections or stage.helper or stage.invocation.strategy.scripted(stage.name))
    if not (is_first_call and stage.settings.verify):
        return
    if not (missing := _missing(stage)) or stage.cache.was_reported_earlier(_verdict(missing)):
        return
    stage.require_go_ahead(why, paid=True)
    failure = await _failure_before_any_change(stage, missing)
    if failure is None or not (missing := [path for path in missing if not _was_made(stage, path)]):
        return
    if stage.cache.report_now(_verdict(missing)):
        message = f"its worktree lacks {_named(stage, missing)}, and before any change {failure.message}"
        hint = _hint(stage, missing)
        stage.cache.note_missing_files()
        if stage.tolerated:  # the run's summary leaves out such a failure, and with it the hint
            stage.invocation.journal.notice_once(f"it lacks {_named(stage, missing)}: {hint}", stage.node.path)
        raise StageError(Reason.WORKSPACE, f"no agent was called: {message}", hint)


def _verdict(missing: Sequence[str]) -> str:
    return digest("missing", missing)


def _named(stage: StageRun, paths: Sequence[str]) -> str:
    return some_of([stage.workspace.from_folder(path.rstrip("/")) for path in paths], 6)


def _missing(stage: StageRun) -> list[str]:
    """Returns the ignored dependency folders and env files for which the pipeline does not provide."""
    wanted, source = stage.config.workspace, stage.config.pipeline.graph.source
    if (
        "copy" in (source.written.get("workspace") or {}) and not wanted.copy
    ):  # `copy: []` says that stages need none of them
        return []
    folder, root = source.path.parent, stage.workspace.repo.root
    loaded = {(folder / name).resolve() for name in source.file.env_file or ()}
    # A check may use the checkout's own, as in `$LOOM_CHECKOUT/.venv/bin/python`.
    checks_text = "\n".join(script.code for script in stage.settings.verify if "LOOM_CHECKOUT" in script.code)
    setup_text = "\n".join(script.code for script in wanted.setup)

    def is_provided(path: str) -> bool:
        name = posixpath.basename(path.rstrip("/"))
        if path.endswith("/"):  # `setup` may install them anywhere
            return bool(wanted.setup) or name in checks_text
        return name in setup_text or name in checks_text or (root / path).resolve() in loaded

    return [path for path in stage.workspace.uncopied_dependencies() if not is_provided(path)]


def _instance_id(stage: StageRun) -> str:
    """Returns the id under which the check is recorded. Items and rounds share it, so it seldom runs twice."""
    return f"{stage.node.path}/unchanged"


def _was_made(stage: StageRun, path: str) -> bool:
    """Whether `setup` has made the file in the worktree in which the check ran."""
    job = stage.cache.store.latest(f"{_instance_id(stage)}/verify")
    return bool(stage.config.workspace.setup and job and Path(job.placement.workdir, path).exists())


async def _failure_before_any_change(stage: StageRun, missing: Sequence[str]) -> StageError | None:
    """Returns how `verify` fails on the stage's files, if it also fails on those that the run began with."""
    base, given = stage.invocation.walk.base, stage.inputs.snapshot
    async with stage.invocation.locks[_instance_id(stage)]:
        try:
            if base.tree != given.tree and not await _failure_on(stage, base, missing):
                return None
            failure = await _failure_on(stage, given, missing)
        except Deferred:  # in a plan, where the call is what there is to report
            return None
    return failure if failure and failure.reason is Reason.VERIFY else None


async def _failure_on(stage: StageRun, snapshot: Snapshot, missing: Sequence[str]) -> StageError | None:
    notice = f"trying `verify` before any change, since its worktree lacks {_named(stage, missing)}"
    check = replace(
        stage,
        inputs=stage.inputs._replace(snapshot=snapshot),
        instance_id=_instance_id(stage),
        mode=Mode.NORMAL,
        progress=Progress(Lease(stage.invocation.runner, stage.name)),
        helper=Helper(stage.settings, notice),
    )
    check.reset_budget()
    try:
        await checks.verify_files(check, snapshot, "it has not been tried before any change")
    except StageError as error:
        if error.reason is Reason.SETUP:
            raise
        return error
    finally:
        check.progress.lease.release()
    return None


def _hint(stage: StageRun, missing: Sequence[str]) -> str:
    project, workspace = stage.config.project, stage.workspace
    copy, setup = list(stage.config.workspace.copy), list[str]()
    for path in missing:
        here = workspace.from_folder(path.rstrip("/"))
        if not (command := install_command(workspace.repo, path)):
            copy.append(here)
        else:
            setup.append(f"cd {shlex.quote(parent)} && {command}" if (parent := posixpath.dirname(here)) else command)
    go_on = f"If the check is meant to fail at first, `{project.command('up')}` now goes on without them"
    if project.dispatched:
        example = f", as in --setup {shlex.quote(setup[0])}" if setup else ""
        return f"git ignores them. If the check needs them, make them with --setup{example}.\n{go_on}."
    lines = [f"  {key}: {json.dumps(values)}" for key, values in (("copy", copy), ("setup", setup)) if values]
    opening = f"git ignores them. If the check needs them, put this in {project.pipeline.name}:"
    return "\n".join([opening, "workspace:", *lines, f"{go_on}."])
