"""What an approval has shown before the checkout moved, and whether it would show the same today."""

from collections.abc import Sequence

from loomfile.cache.keys import Key
from loomfile.engine.context import StageRun
from loomfile.model.diffs import without_positions
from loomfile.model.digest import decode
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.state.events import Asked, Handoff


def handoffs_shown(stage: StageRun) -> list[Handoff]:
    return [Handoff(need.stage, need.handoff) for need in stage.inputs.needs if need.handoff]


def carry_over(stage: StageRun, key: Key, committed: Sequence[str]) -> str | None:
    """Gives today's key to this run's yes to the same question, handoffs and diff.

    If that question is still open, it returns its id, so that an answer to it counts.
    """
    state, store = stage.invocation.journal.state, stage.cache.store
    moved, last, base = stage.cache.policy.moved, store.latest(stage.instance_id), stage.invocation.walk.base
    is_outdated = last is not None and store.key_of(last) != key
    if not (stage.workspace.needs_apply and (moved or is_outdated)):
        return None
    asks = (ask for ask in reversed(state.asks.values()) if ask.instance_id == stage.instance_id)
    asks = (ask for ask in asks if moved or ask.base_tree != base.tree)  # clutter changes the base, and is no move
    if (ask := next((ask for ask in asks if _shows_the_same(stage, ask, committed)), None)) is None:
        return None
    if (answer := store.jobs.get(state.answers.get(ask.id, ""))) and answer.decision.approved:
        store.mark("key", [answer], key)
    return ask.id if ask.id in stage.invocation.approvals.carried and ask.id not in state.closed_asks else None


def edited_since(stage: StageRun, answer: JobRecord) -> list[str]:
    """Returns the files of the approved changes that have been edited in place since the yes."""
    if not (edited := stage.cache.rules.edited_since(answer)):
        return []
    writers = stage.invocation.walk.lineage.all_writers(stage.inputs.snapshot)
    approved = {path for writer in writers for path in writer.result.change.paths}
    return [path for path in edited if path in approved]


def _shows_the_same(stage: StageRun, ask: Asked, committed: Sequence[str]) -> bool:
    settings, workspace = stage.settings, stage.workspace
    then = (ask.question, list(ask.choices), list(ask.handoffs or ()), list(ask.committed))
    now = (
        settings.question,
        list(settings.choices),
        handoffs_shown(stage),
        list(map(workspace.from_folder, committed)),
    )
    if then != now or not (ask.base_tree and ask.snapshot and workspace.pins.holds(ask.snapshot)):
        return False
    today = _diff(stage, stage.invocation.walk.base.tree, stage.inputs.snapshot)
    return _diff(stage, ask.base_tree, ask.snapshot) == today


def _diff(stage: StageRun, base_tree: str, snapshot: Snapshot) -> object:
    artifacts = {path: entry[:2] for path, entry in snapshot.artifacts.items()}
    return without_positions(decode(stage.workspace.repo.diff(base_tree, snapshot.tree))), artifacts
