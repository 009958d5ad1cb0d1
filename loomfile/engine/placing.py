"""Whether a stage that asks for a cluster goes there, and which variables go with it."""

import re
from collections.abc import Mapping

from loomfile.engine.run import Run
from loomfile.executors.base import OWN_CLUSTER, Executor
from loomfile.model.errors import LoomError, StageError
from loomfile.model.status import Reason
from loomfile.spec.pipeline import Node
from loomfile.spec.settings import Settings

# Every machine has its own of these, and a script that names one means that machine's.
OF_THE_MACHINE = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|HOSTNAME|TERM|XDG_\w+")
IN_PLACE = LoomError(
    "a stage cannot run both in place and on a cluster", "Use a git repository and worktrees, or set `runs_on: local`."
)


def may_leave(run: Run, node: Node, own: Settings) -> bool:
    if run.rehearsal:
        run.say_once("a rehearsal runs every stage on this machine, whatever its `runs_on`")
        return False
    if run.in_place:
        raise StageError(Reason.CLUSTER, IN_PLACE.message, IN_PLACE.hint)
    definitions = {**run.pipeline.graph.source.file.clis, **node.source.file.clis}
    names = [choice.cli for choice in own.choices_of_cli]
    if "cursor-cloud" in (definitions[name].like if name in definitions else name for name in names):
        run.say_once("cursor-cloud works in Cursor's cloud, so `runs_on` does not apply to it", node.path)
        return False
    return True


def address(run: Run) -> str:
    return run.file_env.get("RAY_ADDRESS", run.env.get("RAY_ADDRESS", "")).strip() or OWN_CLUSTER


def _travelling(run: Run) -> Mapping[str, str]:
    if address(run) == OWN_CLUSTER:
        return run.env
    return {**run.env_files, **{name: run.env[name] for name in run.secret_names if name in run.env}}


def variables(run: Run, executor: Executor, own: Mapping[str, str]) -> Mapping[str, str]:
    """What a process gets on top of its machine's environment."""
    return {**_travelling(run), **own} if executor.where else own


def less_those_left_behind(run: Run, whose: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Of the variables that a script names. Its key must not claim a value that it never saw."""
    travelling = _travelling(run)
    behind = [name for name in sorted(inherited) if name not in travelling and not OF_THE_MACHINE.fullmatch(name)]
    for name in behind:
        cure = f'add `env: {{{name}: "{{{{ env.{name} }}}}"}}` or list it under `secrets`'
        run.say_once(f"{whose} names {name}, whose value here stays here; to send it, {cure}")
    return {name: value for name, value in inherited.items() if name not in behind}
