"""Carries out people's edits and undos for a stage.

An agent's edit is one more job in its conversation, so it is reused, checked and revised like any reply. A script or an
approval has no conversation, so its edits are laid over its files each time.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from loomfile.agents.stream import since
from loomfile.cache import keys
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.states import JobState, Move
from loomfile.engine import edits
from loomfile.engine.context import StageRun
from loomfile.engine.stages import checks
from loomfile.model.job import JobRecord, Outcome
from loomfile.model.snapshot import Change, some_of
from loomfile.spec.replies import read_last_value
from loomfile.state.events import JobEnded
from loomfile.state.requests import Action, RevisionRequest

INPUTS_CHANGED = "the stage's inputs have changed"
CONFLICTS = "it no longer applies"


def requests_of(stage: StageRun, *actions: Action) -> list[RevisionRequest]:
    requests = stage.invocation.requests
    return requests.take(stage.name, stage.instance_id, *actions) if requests.pending and not stage.helper else []


def undo_and_save(stage: StageRun) -> None:
    """Retires the revisions that are to be undone, with all that followed them, and records edits that are not kept."""
    cache, runner = stage.cache, stage.invocation.runner
    for request in requests_of(stage, "undo", "save"):
        if request.action == "save":
            edits.give_up(runner, [request], "nobody said to keep it")
        else:
            for job in (*cache.store.of_instance(stage.instance_id), *edits.edits_of(cache.store, stage.instance_id)):
                if any(one.revision and one.revision.id == request.undoes for one in cache.store.conversation(job)):
                    cache.move(job, Move.RETIRE)
            undone = [one for one in requests_of(stage, "revise", "edit", "chat") if one.id == request.undoes]
            stage.invocation.requests.done(undone)
            stage.say(f"{request.by} has undone its last revision")
        stage.invocation.requests.done([request])


def pending_messages(stage: StageRun) -> list[RevisionRequest]:
    """Returns the messages that no reply has answered. An engine may have died between a reply and noting that."""
    if not (messages := requests_of(stage, "revise")):
        return []
    replies = (job for job in stage.cache.store.of_instance(stage.instance_id) if not job.outcome.reason)
    last = max((job.revision.id for job in replies if job.revision and not job.revision.is_by_hand), default="")
    stage.invocation.requests.done(one for one in messages if one.id <= last)
    return [one for one in messages if one.id > last]


def with_edits(stage: StageRun, spec: JobSpec, reply: JobRecord | None) -> JobRecord | None:
    """Returns an agent's reply with the edits that have been asked for, each as a job that follows it."""
    runner, store = stage.invocation.runner, stage.cache.store
    for request in requests_of(stage, "edit", "chat"):
        edit = edits.record_edit(runner, request, {})
        if not any(job.revision == request.revision for job in store.of_instance(stage.instance_id)):
            edited = _edited_job(stage, spec, reply, request)
            if change := edited and _followed_by(stage, edited.change, edit.change):
                reply = _record_turn(stage, spec, edited._replace(change=change), request)
                _announce(stage, edit)
            else:
                edits.leave_behind(runner, edit, CONFLICTS if edited else INPUTS_CHANGED)
        stage.invocation.requests.done([request])
    return reply


def _edited_job(stage: StageRun, spec: JobSpec, reply: JobRecord | None, request: RevisionRequest) -> JobRecord | None:
    """Returns the job whose files were edited, or the reply that has followed it, if that is current."""
    cache, parent = stage.cache, stage.cache.store.jobs.get(request.parent or "")
    if parent is None:
        return None
    if reply and (parent.logs or parent.id) in {job.logs or job.id for job in cache.store.conversation(reply)}:
        return reply
    return None if cache.stale_reason(parent, spec, lenient=cache.policy.keep) else cache.rebased(parent, spec)


def _followed_by(stage: StageRun, change: Change, edit: Change) -> Change | None:
    rebased = stage.workspace.rebase(edit, change.after, stage.name)
    return rebased and stage.workspace.chain(change, rebased, stage.name)


def _record_turn(stage: StageRun, spec: JobSpec, edited: JobRecord, request: RevisionRequest) -> JobRecord:
    said, call = edited.outcome, edited.call._replace(parent=edited.id, ticket=None)
    outcome = Outcome(said.text, structured=said.structured, conversation=said.conversation)
    if request.text is not None:
        kept = _outputs_to_keep(stage, edited, request.text)
        outcome = outcome._replace(text=stage.blobs.put(request.text), structured=kept)
    if any(request.totals):
        outcome = outcome._replace(usage=since(call.totals, request.totals))
        call = call._replace(totals=request.totals)
    job = edited._replace(
        key=stage.cache.rules.with_files(spec.key, spec.files),
        key_version=keys.VERSION,
        logs=None,
        call=call,
        outcome=outcome,
        revision=request.revision,
    )
    job = stage.invocation.runner.record_without_process(job)
    if any(outcome.usage):  # so that the run's totals and its budget count a chat
        stage.invocation.journal.record(JobEnded(job.id, job.stage, job.kind, 0.0, outcome.usage))
    for one in stage.cache.store.conversation(job):
        stage.use(one)
    return job


def _outputs_to_keep(stage: StageRun, edited: JobRecord, text: str) -> Any:
    """Returns the outputs that stood before a chat, if its last reply gives none."""
    wanted = stage.settings.outputs
    if wanted is None or edited.outcome.reason or not read_last_value(text, wanted).fault:
        return None
    try:
        outputs, _ = checks.typed_outputs(stage, edited)
    except checks.CheckFailure:
        return None
    stage.say("the last reply of the chat holds no JSON, so its outputs stay as they were")
    return outputs


def _announce(stage: StageRun, edit: JobRecord) -> None:
    assert edit.revision
    files = some_of([stage.workspace.from_folder(path) for path in edit.change.paths], 10)
    stage.start(f"{edit.revision.by}'s {edit.revision.action}{f' of {files}' if files else ''} becomes its result")


def note_left_behind(stage: StageRun, used: Sequence[JobRecord]) -> str:
    """Gives notice of the instance's revisions that these jobs do not hold, unless they were undone or applied.

    Returns a few words on them, for the reason that the stage runs.
    """
    store, runner = stage.cache.store, stage.invocation.runner
    by_hand = _live_edits(stage) if stage.workspace.needs_apply else []  # in place they stay in the folder
    if not (made := [*by_hand, *_answered_messages(stage)]):
        return ""
    held = {job.revision for job in used}
    store.mark(edits.LEFT_BEHIND, (job for job in made if job.revision in held), None)
    state = stage.invocation.journal.state
    if not (state.has_started and state.invocation.replaces):  # or else the next apply takes them out of the checkout
        held.update(job.revision for job in store.of_instance(stage.instance_id) if store.marked("applied", job))
    left = [job for job in made if job.revision not in held and not store.marked(edits.LEFT_BEHIND, job)]
    for job in left:
        why = stage.cache.why_disallowed(job, stage.mode)
        edits.leave_behind(runner, job, f"it runs afresh ({why})" if why else INPUTS_CHANGED)
    what = dict.fromkeys(edits.whose(job.revision) for job in left if job.revision)
    return f"this leaves {' and '.join(what)} behind" if what else ""


def _answered_messages(stage: StageRun) -> list[JobRecord]:
    cache = stage.cache
    replies = (job for job in cache.store.of_instance(stage.instance_id) if job.revision and job.revision.message)
    return [job for job in replies if not (job.logs or job.outcome.reason or cache.is_undone(job))]


def _live_edits(stage: StageRun) -> list[JobRecord]:
    made = edits.edits_of(stage.cache.store, stage.instance_id)
    return [edit for edit in made if stage.cache.state(edit) is not JobState.RETIRED]


def edit_key(stage: StageRun, result_id: str) -> dict[str, str]:
    """Returns what an edit of a script's result, or of an approval's files, is made on."""
    return {"result": result_id, "files": stage.workspace.read_digest(stage.inputs.snapshot, None)}


def laid_over(stage: StageRun, change: Change, result_id: str) -> Change:
    """Returns a script's change, or an approval's empty one, followed by the edits that were made on it.

    Within their run they are merged onto files that have changed. In a later one the files have to be the same.
    """
    runner, cache = stage.invocation.runner, stage.cache
    for request in requests_of(stage, "edit"):
        _announce(stage, edits.record_edit(runner, request, edit_key(stage, result_id)))
        stage.invocation.requests.done([request])
    if not (made := _live_edits(stage)):
        return change
    key, used = edit_key(stage, result_id), []
    for edit in made:
        then = cache.store.key_of(edit)
        is_this_runs = edit.run == cache.policy.run or edit.id in cache.policy.of_this_run
        is_current = then == key or (is_this_runs and then.get("result") == result_id)
        if is_current and not cache.why_disallowed(edit, stage.mode):
            if edited := _followed_by(stage, change, edit.change):
                change = edited
                used.append(edit)
                stage.use(edit)
                cache.store.mark("key", [edit] * (then != key), key)
            else:
                edits.leave_behind(runner, edit, CONFLICTS)
    note_left_behind(stage, used)
    return change


def how_to_mend(stage: StageRun) -> str:
    """Returns the hint for an edit that fails a check."""
    name, command = shlex.quote(stage.name), stage.config.project.command
    edit, undo = command(f"edit {name}"), command(f"revise {name} --undo")
    drop = f", or drop it with `{undo}`" * stage.workspace.needs_apply
    return f"The edit is kept, and no agent was called. Mend it with `{edit}`{drop}."
