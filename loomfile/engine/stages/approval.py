"""An approval stage. It fails closed, and an answer counts only for exactly what was shown."""

import time
from dataclasses import replace

import trio

from loomfile.cache import keys, version_1
from loomfile.engine import handoffs
from loomfile.engine.approvals import await_answer, close_ask
from loomfile.engine.keying import make_key, untimed_id, version_1_key
from loomfile.engine.run import PlanEntry, Run
from loomfile.engine.stage_run import Deferred, StageRun
from loomfile.engine.works import materialize
from loomfile.executors.local import LocalExecutor
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.job import Decision, JobRecord, Outcome
from loomfile.model.names import path_of
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Change
from loomfile.model.status import Mode, Reason, Status
from loomfile.state.answers import Answer, leave_answer, read_answer, this_user
from loomfile.state.events import Asked, Handoff


async def run_approval(visit: StageRun) -> StageResult:
    run, committed = visit.run, _committed_work(visit)
    key, old_key = _shown(visit, committed)
    if old_key:
        version_1.convert(
            run.store, version_1.unconverted(run.store, run.store.of_instance(visit.instance_id)), old_key, key
        )
    answered = next((job for job in run.store.of_instance(visit.instance_id) if run.store.key_of(job) == key), None)
    answered = answered and answered._replace(key=key)
    if answered and not run.cache.disallowed(answered, visit.mode):
        if answered.id in run.cache.made or (answered.decision.approved and answered.run == run.id):
            return _verdict(visit, answered)
        asked = any(ask.instance_id == visit.instance_id for ask in run.journal.state.asks.values())
        if answered.decision.approved and not asked and visit.instance_id not in run.approvals.must_ask:
            return replace(
                _verdict(visit, answered), cached_approvals=visit.inputs.cached_approvals | {visit.instance_id}
            )
    forecast = run.approvals.must_ask.get(visit.instance_id) or PlanEntry("run", _why_ask(visit, key))
    ask_id = _ask_id(visit, key)
    if old_key and (old_id := _ask_id(visit, old_key)) in run.approvals.carried:
        ask_id = old_id
    if ask_id not in run.approvals.carried:
        visit.require_go_ahead(forecast.why, paid=_has_other_needs(visit, key))
    visit.forecast = forecast
    if run.dry:
        if answered and answered.decision.approved:
            return _verdict(visit, answered)
        run.approvals.would_ask = True
        raise Deferred(forecast.why)
    answer = await _ask(visit, ask_id, forecast.why, committed)
    if answer is None:
        return visit.result(Status.WAITING)
    return _verdict(visit, _record(visit, key, ask_id, answer))


def _shown(visit: StageRun, committed: list[str]) -> tuple[dict[str, str], keys.Key | None]:
    """Returns the key of what the gate shows, and version 1's key if an answer under that may stand for this."""
    run, workspace, snapshot = visit.run, visit.run.workspace, visit.inputs.snapshot
    needs = {keys.NEED + path_of(need.stage): need for need in visit.inputs.needs}
    question = {
        "question": visit.settings.question,
        "choices": visit.settings.choices,
        "revision": [result.instance_id.rpartition(".")[2] for result in _revisable(visit)],
    }
    changed = {} if run.in_place else workspace.repo.differences(run.base.tree, snapshot.tree)
    further = {
        "pipeline files": {path: entry for path, entry in changed.items() if not workspace.counts(path)},
        "committed files": committed,
    }
    # In place the folder also holds what later stages and other branches have done.
    shown = {"shown files": snapshot.history if run.in_place else workspace.read_digest(snapshot, None)}
    # A yes covers the exact text. The untimed ids only tell whether the agents after the gate are current.
    untimed = {part: untimed_id(run, need) for part, need in needs.items()}
    exact = {"shown text": [need.id for part, need in needs.items() if need.id != untimed[part]]}
    key = make_key(visit, question | shown | further | untimed | exact)
    has_old = run.approvals.carried or version_1.unconverted(run.store, run.store.of_instance(visit.instance_id))
    if any(further.values()) or not has_old:
        return key, None
    if not run.in_place:
        shown = {"shown files": workspace.with_artifacts(workspace.version_1_digest(snapshot.tree), snapshot)}
    return key, version_1_key(run, question | shown | {part: need.id for part, need in needs.items()})


def _committed_work(visit: StageRun) -> list[str]:
    """The user's uncommitted files that stages have committed: the diff hides them, and a push would publish them."""
    run, repo = visit.run, visit.run.workspace.repo
    if not run.in_place:
        return repo.committed_work(run.base, visit.inputs.snapshot.head)
    head = run.journal.state.created.head
    return repo.committed_work(run.base._replace(head=head or None), repo.head()) if head is not None else []


def _has_other_needs(visit: StageRun, key: keys.Key) -> bool:
    """Whether a need's result differs from that at its last answer, so that the agents after it are not current."""
    last = visit.run.store.latest(visit.instance_id)
    then = visit.run.store.key_of(last) if last else {}
    return any(part.startswith(keys.NEED) and then.get(part, now) != now for part, now in key.items())


def _revisable(visit: StageRun) -> list[StageResult]:
    if not visit.node.revise:
        return []
    target = visit.scope.results[visit.node.revise]
    return [result for result in (target.each or (target,)) if result.ok]


def _why_ask(visit: StageRun, key: dict[str, str]) -> str:
    last = visit.run.store.latest(visit.instance_id)
    if last is None:
        return "it has not been answered"
    changed = ", ".join(keys.differences(visit.run.store.key_of(last), key))
    return changed or visit.run.cache.disallowed(last, visit.mode) or "it has no yes in this run"


def _ask_id(visit: StageRun, key: keys.Key) -> str:
    closed, attempt = visit.run.journal.state.closed_asks, 0
    edits = visit.run.journal.state.checkout_change_count if visit.run.in_place else 0  # the user's, while it waited
    while (ask_id := digest(visit.instance_id, key, attempt, edits)) in closed:
        attempt += 1
    return ask_id


async def _ask(visit: StageRun, ask_id: str, why: str, committed: list[str]) -> Answer | None:
    run, own = visit.run, visit.settings
    carried = run.approvals.carried.get(ask_id)
    asks = run.journal.state.asks
    if not carried and any(
        asks[old].instance_id == visit.instance_id and old not in run.journal.state.closed_asks
        for old in run.approvals.carried
    ):
        visit.say("what it shows has changed since it asked, so it asks again; no earlier answer counts")
    if not read_answer(run.project, run.id, ask_id) and (in_advance := _answer_in_advance(visit)):
        leave_answer(run.project, run.id, ask_id, in_advance)
    answer = read_answer(run.project, run.id, ask_id)
    folder = carried.folder if carried else None if answer else await _folder_to_try(visit, ask_id)
    shown = run.workspace.current(visit.inputs.snapshot)
    run.snapshots.append(shown)
    ask = Asked(
        id=ask_id,
        stage=visit.name,
        instance_id=visit.instance_id,
        why=why,
        question=own.question,
        choices=own.choices,
        via=own.via,
        revise=visit.node.revise if _revisable(visit) else None,
        handoffs=[Handoff(need.stage, need.handoff) for need in visit.inputs.needs if need.handoff],
        base_tree=run.base.tree,
        snapshot=shown,
        committed=[run.workspace.from_folder(path) for path in committed],
        folder=folder,
        deadline=carried.deadline if carried else own.timeout and time.time() + own.timeout,
        answered=answer is not None,
    )
    run.journal.record(ask)
    if answer is None:
        give_up = trio.sleep_forever if run.approvals.wait else run.jobs.limiter.idle
        await await_answer(run, ask, at_terminal=visit.mode is not Mode.PASSIVE, give_up=give_up)
    return read_answer(run.project, run.id, ask_id)


def _answer_in_advance(visit: StageRun) -> Answer | None:
    run, choices = visit.run, visit.settings.choices
    if run.rehearsal and run.rehearsal.script_for(visit.name):
        return run.rehearsal.answer(visit.name, choices)
    for given in run.approvals.in_advance:
        stage, choice = given
        if stage in (visit.name, visit.node.path):
            if choice in choices or not (choices or choice):
                run.approvals.in_advance.remove(given)
                return Answer(True, "", choice, f"{this_user()} (--approve)")
            form = f"{stage}=CHOICE, with one of: {', '.join(choices)}" if choices else stage
            visit.say(f"--approve does not answer it: write --approve {form}")
    return None


async def _folder_to_try(visit: StageRun, ask_id: str) -> str:
    run, snapshot = visit.run, visit.inputs.snapshot
    if run.in_place or (snapshot.tree == run.journal.state.origin.tree and not snapshot.artifacts):
        return str(run.workspace.repo.folder)
    try:
        executor = await visit.executor()
        assert isinstance(executor, LocalExecutor)
        try:
            await materialize(run, executor, snapshot)
        except StageError as error:
            visit.say(f"the folder to try it in is not fully set up: {error.message}")
        holder = run.project.ask_marker(run.id, ask_id)
        holder.touch()
        executor.workdir.claim(holder)
        executor.workdir.mark_dirty()
        return str(executor.root / run.workspace.repo.prefix)
    finally:
        visit.lease.leave()


def _record(visit: StageRun, key: dict[str, str], ask_id: str, answer: Answer) -> JobRecord:
    run = visit.run
    sends_back = not answer.approved and answer.message.strip()
    job = JobRecord(
        run.jobs.new_id(),
        "approval",
        visit.name,
        visit.node.path,
        visit.instance_id,
        key,
        Change.none(visit.inputs.snapshot),
        key_version=keys.VERSION,
        outcome=Outcome(
            text=answer.message,
            structured={"choice": answer.choice} if answer.choice else None,
            reason=Reason.TIMEOUT if answer.timed_out else None,
        ),
        decision=Decision(
            answer.by or None,
            answer.approved,
            [name for result in _revisable(visit) for name in _rejection_keys(run, result)] if sends_back else (),
        ),
    )
    run.store.add(job)
    run.cache.made.add(job.id)
    close_ask(run, ask_id, visit.name, answer, job.id)
    run.project.ask_marker(run.id, ask_id).unlink(missing_ok=True)
    return job


def _rejection_keys(run: Run, result: StageResult) -> list[str]:
    """A group whose scripts print other times when they run again is still the one that was rejected."""
    return list(dict.fromkeys(f"{result.instance_id} {one}" for one in (result.id, untimed_id(run, result))))


def rejection_of(run: Run, result: StageResult) -> JobRecord | None:
    rejections = run.store.rejections
    return next(filter(None, map(rejections.get, _rejection_keys(run, result))), None) if rejections else None


def _verdict(visit: StageRun, job: JobRecord) -> StageResult:
    visit.use(job)
    job = job._replace(change=Change.none(visit.inputs.snapshot))
    if job.outcome.reason:
        return visit.failure(StageError(job.outcome.reason, "nobody answered in time"), job)
    if job.decision.revises:
        return visit.result(
            Status.PENDING, job, sends_back=visit.node.revise, error=f"sent back to {visit.node.revise}"
        )
    if not job.decision.approved:
        return visit.result(
            Status.REJECTED,
            job,
            error=f"{job.decision.by} said no" + (f": {job.outcome.text}" if job.outcome.text else ""),
        )
    result = visit.result(Status.SUCCEEDED, job, outputs=job.outcome.structured or {})
    said = replace(result, handoff=handoffs.default_handoff(visit.run.project.blobs, result))
    return replace(result, relays=(*visit.inputs.needs, said))
