"""Runs again, on files that were edited at an approval, the scripts that had passed on them."""

from loomfile.engine import rechecks
from loomfile.engine.context import Helper, StageRun
from loomfile.engine.stages import revisions
from loomfile.engine.stages.shell import run_shell
from loomfile.model.errors import StageError
from loomfile.model.graphs import reachable
from loomfile.model.names import containers_of, path_of
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Reason


async def retest(approval: StageRun, edited: Snapshot) -> None:
    """Raises the first failure that the pipeline would not have let pass."""
    invocation = approval.invocation
    approval.progress.lease.release()
    for script in _scripts_before(approval):
        helper = Helper(script.settings, notice=f"running {script.name} again, on the edited files")
        again = rechecks.as_helper(approval, script, edited, f"{approval.instance_id}/{script.instance_id}", helper)
        again.reset_budget()
        try:
            result = await run_shell(again)
        finally:
            again.progress.lease.release()
            invocation.strategy.helper_ended(approval, again)
        if result.ok:
            continue
        failure = f"after the edit, {script.name} fails: {result.error}"
        if not _is_advice(script):
            raise StageError(result.reason or Reason.EXIT, failure, revisions.how_to_mend(approval))
        approval.say_once(failure)


def _scripts_before(approval: StageRun) -> list[StageRun]:
    """Returns those that it waits for, and that come after the last stages to write its files."""
    invocation = approval.invocation
    waits = invocation.journal.state.waits
    earlier = reachable([approval.name, *containers_of(approval.name)], lambda name: waits.get(name, ()))
    writers = invocation.walk.lineage.last_writers(approval.inputs.snapshot)
    scripts = {name: script for writer in writers for name, script in writer.passed_by.items()}
    return [script for name, script in scripts.items() if not earlier.keys().isdisjoint([name, *containers_of(name)])]


def _is_advice(script: StageRun) -> bool:
    """Whether its failure would have stopped nothing. In a loop it might have kept the loop going."""
    nodes = script.config.pipeline.nodes
    return script.tolerated and all(nodes[path_of(name)].stage.until is None for name in containers_of(script.name))
