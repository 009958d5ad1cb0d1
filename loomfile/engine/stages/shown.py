"""What an approval has shown before the checkout moved, and whether it would show the same today."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from loomfile.cache.file_rules import FileInputs
from loomfile.cache.job_cache import Origin
from loomfile.cache.keys import Key, files_changed
from loomfile.engine.context import StageRun
from loomfile.model.diffs import without_positions
from loomfile.model.digest import decode
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.state.events import Asked, Handoff
from loomfile.templates.syntax import is_template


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


def why_lapsed(stage: StageRun, answer: JobRecord) -> str:
    """Says why an answer of this run no longer counts although the approval shows the same, if it does not."""
    if edited := _edited_since(stage, answer):
        return files_changed(edited)
    scripts = _scripts_after(stage, answer) if stage.cache.policy.moved and answer.decision.approved else ()
    if repeated := next((script for script in scripts if _would_run_again(stage, script)), None):
        return f"{repeated.stage} has run under its yes, and would run again on the changed checkout"
    return ""


def _scripts_after(stage: StageRun, answer: JobRecord) -> Iterator[JobRecord]:
    """Yields the scripts that have succeeded under the answer, or may have while no engine ran."""
    cache, state, config = stage.cache, stage.invocation.journal.state, stage.config
    later = set(takewhile(answer.id.__ne__, reversed(cache.store.jobs)))
    is_behind = lru_cache(lambda path: stage.node.path in config.selection.before([path]))
    for intent in state.jobs.values():
        job = cache.store.jobs.get(intent.id, intent)
        has_run = cache.is_from(job.id, Origin.ADOPTED) or (job.id in later and not job.outcome.reason)
        is_cleanup = "after" in job.key  # an `always` stage runs each time, whatever the answer
        is_ours = job.kind == "shell" and has_run and not is_cleanup and not _runs_apart(job, answer)
        if is_ours and job.node in config.pipeline.nodes and is_behind(job.node):
            yield job


def _runs_apart(job: JobRecord, other: JobRecord) -> bool:
    """Whether the two belong to different items, rounds or revisions of one group."""
    for ours, theirs in zip(job.instance_id.split("."), other.instance_id.split("."), strict=False):
        if ours != theirs:
            return re.split(r"[\[#~]", ours)[0] == re.split(r"[\[#~]", theirs)[0]
    return False


def _would_run_again(stage: StageRun, script: JobRecord) -> bool:
    """Whether the checkout has changed for the script. It is not rendered yet, so a template counts as any file."""
    cache, reads = stage.cache, stage.config.pipeline.nodes[script.node].written.get("reads")
    if script.id in cache.policy.since_move:
        return False
    globs = [reads] if isinstance(reads, str) else reads
    is_known = isinstance(globs, list) and not any(map(is_template, globs))
    files = FileInputs(stage.workspace.current(stage.inputs.snapshot), tuple(globs or ()) if is_known else None)
    if cache.rules.is_built_on(script, files):
        return False
    return "head" in script.key or bool(cache.rules.files_changed(script, files))


def _edited_since(stage: StageRun, answer: JobRecord) -> list[str]:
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
    if not workspace.repo.differences(ask.snapshot.tree, stage.inputs.snapshot.tree).keys().isdisjoint(committed):
        return False  # the diff hides them
    today = _diff(stage, stage.invocation.walk.base.tree, stage.inputs.snapshot)
    return _diff(stage, ask.base_tree, ask.snapshot) == today


def _diff(stage: StageRun, base_tree: str, snapshot: Snapshot) -> object:
    artifacts = {path: entry[:2] for path, entry in snapshot.artifacts.items()}
    return without_positions(decode(stage.workspace.repo.diff(base_tree, snapshot.tree))), artifacts
