"""An approval stage. It fails closed, and an answer counts only for exactly what was shown."""

import time
from dataclasses import replace
from functools import partial

from loomfile.cache import keys, version_1
from loomfile.cache.job_cache import Origin
from loomfile.engine import edits, handoffs
from loomfile.engine.approvals import PlanEntry
from loomfile.engine.context import StageRun
from loomfile.engine.execution import materialize
from loomfile.engine.keying import declared_parts, make_key, untimed_id, version_1_key
from loomfile.engine.stages import edited, retests, revisions, shown
from loomfile.executors.local import LocalExecutor
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.job import Decision, JobRecord, Outcome
from loomfile.model.names import path_of
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change, some_of
from loomfile.model.status import Mode, Reason, Status
from loomfile.state.answers import Answer, this_user
from loomfile.state.events import Asked


async def run_approval(stage: StageRun) -> StageResult:
    """Asks about its files, with the edits that people have made to them, which are its own change."""
    store, unedited = stage.cache.store, Change.none(stage.inputs.snapshot)
    revisions.undo_and_save(stage)
    while True:
        change = revisions.laid_over(stage, unedited, "")
        edit_count = len(edits.edits_of(store, stage.instance_id))
        if change != unedited:
            try:
                await edited.check(stage, change)
                await retests.retest(stage, change.after)
            except StageError as error:
                return replace(stage.failure(error), change=change)
        result = await _decide(stage.on(change.after), stage)
        # An answer that came with new edits counts once they are checked. An agent that it sends back goes first.
        has_new_edits = len(edits.edits_of(store, stage.instance_id)) > edit_count
        if not (has_new_edits and result.status in (Status.SUCCEEDED, Status.WAITING)):
            return result if change == unedited else replace(result, change=change)


async def _decide(stage: StageRun, unedited: StageRun) -> StageResult:
    invocation, cache, store = stage.invocation, stage.cache, stage.cache.store
    approvals, state = invocation.approvals, invocation.journal.state
    # The diff hides these files, and a push would publish them.
    committed = stage.workspace.committed_work(invocation.walk.base, stage.inputs.snapshot, state.created.head)
    key, old_key = _keys(stage, committed)
    if old_key:
        version_1.convert(store, version_1.unconverted(store, store.of_instance(stage.instance_id)), old_key, key)
    open_ask = shown.carry_over(stage, key, committed)
    earlier = next((job for job in store.of_instance(stage.instance_id) if store.key_of(job) == key), None)
    earlier = earlier and earlier._replace(key=key)
    lapsed = shown.why_lapsed(stage, earlier) if earlier and earlier.run == state.id else ""
    if earlier and not lapsed and not cache.why_disallowed(earlier, stage.mode):
        approved = earlier.decision.approved
        if cache.is_from(earlier.id, Origin.MADE) or (approved and earlier.run == state.id):
            return _verdict(stage, earlier)
        has_asked = any(ask.instance_id == stage.instance_id for ask in state.asks.values())
        if approved and not has_asked and stage.instance_id not in approvals.must_ask:
            cached_approvals = stage.inputs.cached_approvals | {stage.instance_id}
            return _verdict(stage, earlier).with_control(cached_approvals=cached_approvals)

    why = lapsed or _why_ask(stage, key)
    entry = approvals.must_ask.get(stage.instance_id) or PlanEntry("run", why)
    ask_id = open_ask or _ask_id(stage, key)
    if old_key and (old_id := _ask_id(stage, old_key)) in approvals.carried:
        ask_id = old_id
    if ask_id not in approvals.carried:
        stage.require_go_ahead(entry.why, paid=_has_other_needs(stage, key))
    stage.progress.will_run = entry
    ask = partial(_ask, stage, unedited, key, ask_id, entry.why, committed)
    answered = await invocation.strategy.decide(stage, entry.why, earlier, ask)
    return _verdict(stage, answered) if answered else stage.result(Status.WAITING)


def rejection_of(stage: StageRun, result: StageResult) -> JobRecord | None:
    """Returns the answer that sent this result back, if one did."""
    rejections = stage.cache.store.rejections
    return next(filter(None, map(rejections.get, _rejection_keys(stage, result))), None) if rejections else None


def _keys(stage: StageRun, committed: list[str]) -> tuple[dict[str, str], keys.Key | None]:
    """Returns the key of what the approval shows, and version 1's key if an answer under that may stand for this."""
    workspace, snapshot, store = stage.workspace, stage.inputs.snapshot, stage.cache.store
    needs = {keys.NEED + path_of(need.stage): need for need in stage.inputs.needs}
    instances = [result.instance_id.rpartition(".")[2] for result in _revisable(stage)]
    question = {**declared_parts(stage), "revision": instances}
    further = {
        "pipeline files": workspace.uncounted_changes(stage.invocation.walk.base, snapshot),
        "committed files": committed,
    }
    # A yes covers the exact text. The untimed ids only tell whether the agents after the approval are current.
    untimed = {part: untimed_id(stage, need) for part, need in needs.items()}
    exact = {"shown text": [need.id for part, need in needs.items() if need.id != untimed[part]]}
    key = make_key(stage, {**question, "shown files": workspace.shown_digest(snapshot), **further, **untimed, **exact})
    has_old = stage.invocation.approvals.carried or version_1.unconverted(store, store.of_instance(stage.instance_id))
    if any(further.values()) or not has_old:
        return key, None
    files = {"shown files": workspace.shown_digest(snapshot, version_1=True)}
    return key, version_1_key(stage, question | files | {part: need.id for part, need in needs.items()})


def _has_other_needs(stage: StageRun, key: keys.Key) -> bool:
    """Whether a need's result differs from that at its last answer, so that the agents after it are not current."""
    store = stage.cache.store
    then = store.key_of(last) if (last := store.latest(stage.instance_id)) else {}
    return any(part.startswith(keys.NEED) and then.get(part, now) != now for part, now in key.items())


def _revisable(stage: StageRun) -> list[StageResult]:
    """Returns the results that a rejection would send back."""
    if not stage.node.revise:
        return []
    target = stage.scope.results[stage.node.revise]
    return [result for result in (target.parts.each or (target,)) if result.ok]


def _why_ask(stage: StageRun, key: keys.Key) -> str:
    store = stage.cache.store
    if (last := store.latest(stage.instance_id)) is None:
        return "it has not been answered"
    changed = ", ".join(keys.differences(store.key_of(last), key))
    return changed or stage.cache.why_disallowed(last, stage.mode) or "it has no yes in this run"


def _ask_id(stage: StageRun, key: keys.Key) -> str:
    state, attempt = stage.invocation.journal.state, 0
    edits = stage.workspace.edits_seen(state.checkout_change_count)
    while (ask_id := digest(stage.instance_id, key, attempt, edits)) in state.closed_asks:
        attempt += 1
    return ask_id


async def _ask(
    stage: StageRun, unedited: StageRun, key: keys.Key, ask_id: str, why: str, committed: list[str]
) -> JobRecord | None:
    """Journals the question, and returns the recorded answer if one comes."""
    invocation, approvals, settings = stage.invocation, stage.invocation.approvals, stage.settings
    carried, closed = approvals.carried.get(ask_id), invocation.journal.state.closed_asks
    was_waiting = any(
        old.instance_id == stage.instance_id and old.id not in closed for old in approvals.carried.values()
    )
    if was_waiting and not carried:
        stage.say("what it shows has changed since it asked, so it asks again; no earlier answer counts")
    if _keep_edits_of_earlier_questions(unedited, ask_id):
        return None
    if not approvals.answer_to(ask_id) and (in_advance := _answer_in_advance(stage)):
        approvals.give_answer(ask_id, in_advance)
    is_answered = approvals.answer_to(ask_id) is not None
    folder = carried.folder if carried else None if is_answered else await _folder_to_try(stage, ask_id)
    snapshot = stage.workspace.current(stage.inputs.snapshot)
    invocation.memos.snapshots.append(snapshot)
    asked = Asked(
        id=ask_id,
        stage=stage.name,
        instance_id=stage.instance_id,
        why=why,
        question=settings.question,
        choices=settings.choices,
        via=settings.via,
        revise=stage.node.revise if _revisable(stage) else None,
        handoffs=shown.handoffs_shown(stage),
        base_tree=invocation.walk.base.tree,
        snapshot=snapshot,
        committed=[stage.workspace.from_folder(path) for path in committed],
        folder=folder,
        deadline=carried.deadline if carried else settings.timeout and time.time() + settings.timeout,
        answered=is_answered,
    )
    ask = invocation.journal.record(asked)
    if not is_answered:
        await approvals.wait_for_answer(ask, at_terminal=stage.mode is not Mode.PASSIVE, until_idle=True)
    if not (answer := approvals.answer_to(ask_id)):
        return None
    run = invocation.journal.state.id
    if edit := _keep_edits(unedited, ask, answer.by):
        if answer.approved and edits.was_edited_after_answer(invocation.runner, run, ask, edit.change.paths):
            stage.say("some were made after the yes, so it asks again")
        else:
            stage = stage.on(revisions.laid_over(unedited, Change.none(unedited.inputs.snapshot), "").after)
            key, _ = _keys(stage, committed)
    return _record(stage, key, ask_id, answer)


def _keep_edits(unedited: StageRun, ask: Asked, by: str | None = None) -> JobRecord | None:
    """Records what was changed in the folder of a question as the approval's own change."""
    runner = unedited.invocation.runner
    if not (request := edits.edits_in_folder(runner, runner.journal.state.id, ask, by)):
        return None
    edit = edits.record_edit(runner, request, revisions.edit_key(unedited, ""))
    files = some_of([unedited.workspace.from_folder(path) for path in edit.change.paths], 10)
    unedited.say(f"the changes to {files} in the folder to try it in are kept as its own")
    unedited.use(edit)
    return edit


def _keep_edits_of_earlier_questions(unedited: StageRun, ask_id: str) -> bool:
    """Keeps the edits in the folders of the questions that this one replaces, and returns whether there were any."""
    state, were_any = unedited.invocation.journal.state, False
    for old in [ask for ask in state.asks.values() if ask.instance_id == unedited.instance_id and ask.id != ask_id]:
        were_any |= _keep_edits(unedited, old) is not None
        unedited.config.project.ask_marker(state.id, old.id).unlink(missing_ok=True)
    return were_any


def _answer_in_advance(stage: StageRun) -> Answer | None:
    unused, choices = stage.invocation.approvals.unused_answers, stage.settings.choices
    if answer := stage.invocation.strategy.answer_in_advance(stage):
        return answer
    for name, choice in unused:
        if stage.config.selection.is_named_by(name, stage.name):
            if choice in choices or not (choices or choice):
                unused.remove((name, choice))
                return Answer(True, "", choice, f"{this_user()} (--approve)")
            form = f"{name}=CHOICE, with one of: {', '.join(choices)}" if choices else name
            stage.say(f"--approve does not answer it: write --approve {form}")
    return None


async def _folder_to_try(stage: StageRun, ask_id: str) -> str:
    """Returns a folder that holds the shown files, and keeps them there until the answer."""
    state, repo, snapshot = stage.invocation.journal.state, stage.workspace.repo, stage.inputs.snapshot
    if stage.workspace.is_in_checkout(snapshot, state.origin):
        return str(repo.folder)
    try:
        executor = await stage.executor()
        assert isinstance(executor, LocalExecutor)
        try:
            await materialize(stage, executor, snapshot)
        except StageError as error:
            stage.say(f"the folder to try it in is not fully set up: {error.message}")
        owner = stage.config.project.ask_marker(state.id, ask_id)
        owner.touch()
        executor.workdir.claim(owner)
        executor.workdir.mark_dirty()
        return str(executor.root / repo.prefix)
    finally:
        stage.progress.lease.release()


def _record(stage: StageRun, key: keys.Key, ask_id: str, answer: Answer) -> JobRecord:
    sent_back = _revisable(stage) if not answer.approved and answer.message.strip() else []
    revises = tuple(name for result in sent_back for name in _rejection_keys(stage, result))
    job = JobRecord(
        stage.invocation.runner.new_id(),
        "approval",
        stage.name,
        stage.node.path,
        stage.instance_id,
        key,
        Change.none(stage.inputs.snapshot),
        key_version=keys.VERSION,
        outcome=Outcome(
            text=answer.message,
            structured={"choice": answer.choice} if answer.choice else None,
            reason=Reason.TIMEOUT if answer.timed_out else None,
        ),
        decision=Decision(answer.by or None, answer.approved, revises),
    )
    stage.cache.record(job)
    stage.invocation.approvals.close_ask(ask_id, stage.name, answer, job.id)
    stage.config.project.ask_marker(job.run, ask_id).unlink(missing_ok=True)
    return job


def _rejection_keys(stage: StageRun, result: StageResult) -> list[str]:
    """Returns the names of a rejected result. A group is known by its replies too, since its scripts may vary."""
    replies = result.provenance.reply if result.parts.stages else None
    names = filter(None, (result.id, untimed_id(stage, result), replies))
    return list(dict.fromkeys(f"{result.instance_id} {one}" for one in names))


def _verdict(stage: StageRun, job: JobRecord) -> StageResult:
    stage.use(job)
    job = job._replace(change=Change.none(stage.inputs.snapshot))
    outcome, decision, revise = job.outcome, job.decision, stage.node.revise
    if outcome.reason:
        return stage.failure(StageError(outcome.reason, "nobody answered in time"), job)
    if decision.revises:
        return stage.result(Status.PENDING, job, error=f"sent back to {revise}").with_control(sends_back=revise)
    if not decision.approved:
        message = f": {outcome.text}" if outcome.text else ""
        return stage.result(Status.REJECTED, job, error=f"{decision.by} said no{message}")
    result = stage.result(Status.SUCCEEDED, job, outputs=outcome.structured or {})
    said = replace(result, handoff=handoffs.default_handoff(stage.blobs, result))
    return result.with_parts(relays=(*stage.inputs.needs, said))
