"""Checks the files of a script or an approval that a person has edited."""

from loomfile.engine import rechecks
from loomfile.engine.context import StageRun
from loomfile.engine.lineage import checking_stages
from loomfile.engine.stages import checks, revisions
from loomfile.model.errors import StageError
from loomfile.model.snapshot import Change


async def check(stage: StageRun, change: Change) -> None:
    """Raises unless they pass its `writes`, and the `verify` of the last agents before it."""
    writers = stage.invocation.walk.lineage.last_writers(stage.inputs.snapshot)
    try:
        checks.check_writes(stage, change)
        await rechecks.recheck(stage, checking_stages(writers), change.after)
    except StageError as error:
        raise StageError(error.reason, f"after the edit, {error.message}", revisions.how_to_mend(stage)) from None
