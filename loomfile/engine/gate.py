"""An approval stage. It fails closed, and an answer counts only for exactly what was shown."""

import time
from dataclasses import replace

import trio

from loomfile.engine import handoffs
from loomfile.engine.keying import make_key, untimed_id, version_1_key
from loomfile.engine.people import await_answer, close_ask
from loomfile.engine.run import Forecast, Run
from loomfile.engine.visit import Unsettled, Visit
from loomfile.engine.works import arrange
from loomfile.model.digest import digest
from loomfile.model.errors import StageError
from loomfile.model.files import Change
from loomfile.model.result import Result
from loomfile.model.status import Reason, Status
from loomfile.model.work import Work
from loomfile.reuse import keys, version_1
from loomfile.reuse.selection import Mode, path_of
from loomfile.sites.local import LocalSite
from loomfile.state.answers import Answer, leave_answer, read_answer, this_user


async def run_gate(visit: Visit) -> Result:
    run, committed = visit.run, _committed_work(visit)
    key, old_key = _shown(visit, committed)
    if old_key:
        version_1.convert(run.store, version_1.unconverted(run.store, run.store.in_slot(visit.slot)), old_key, key)
    answered = next((work for work in run.store.in_slot(visit.slot) if run.store.key_of(work) == key), None)
    answered = answered and answered._replace(key=key)
    if answered and not run.memory.disallowed(answered, visit.mode):
        if answered.id in run.memory.made or (answered.approved and answered.run == run.id):
            return _verdict(visit, answered)
        asked = any(ask["slot"] == visit.slot for ask in run.journal.state.asks.values())
        if answered.approved and not asked and visit.slot not in run.people.must_ask:
            return replace(_verdict(visit, answered), borrowed=visit.inputs.borrowed | {visit.slot})
    forecast = run.people.must_ask.get(visit.slot) or Forecast("run", _why_ask(visit, key))
    ask_id = _ask_id(visit, key)
    if old_key and (old_id := _ask_id(visit, old_key)) in run.people.carried:
        ask_id = old_id
    if ask_id not in run.people.carried:
        visit.require_go_ahead(forecast.why, paid=_has_other_needs(visit, key))
    visit.forecast = forecast
    if run.dry:
        if answered and answered.approved:
            return _verdict(visit, answered)
        run.people.would_ask = True
        raise Unsettled(forecast.why)
    answer = await _ask(visit, ask_id, forecast.why, committed)
    if answer is None:
        return visit.result(Status.WAITING)
    return _verdict(visit, _record(visit, key, ask_id, answer))


def _shown(visit: Visit, committed: list[str]) -> tuple[dict[str, str], keys.Key | None]:
    """Returns the key of what the gate shows, and version 1's key if an answer under that may stand for this."""
    run, workspace, files = visit.run, visit.run.workspace, visit.inputs.files
    needs = {keys.NEED + path_of(need.stage): need for need in visit.inputs.needs}
    question = {
        "question": visit.settings.question,
        "choices": visit.settings.choices,
        "revision": [result.slot.rpartition(".")[2] for result in _revisable(visit)],
    }
    changed = {} if run.in_place else workspace.repo.differences(run.base.tree, files.tree)
    further = {
        "pipeline files": {path: entry for path, entry in changed.items() if not workspace.counts(path)},
        "committed files": committed,
    }
    # In place the folder also holds what later stages and other branches have done.
    shown = {"shown files": files.history if run.in_place else workspace.read_digest(files, None)}
    # A yes covers the exact text. The untimed ids only tell whether the agents after the gate are current.
    untimed = {part: untimed_id(run, need) for part, need in needs.items()}
    exact = {"shown text": [need.id for part, need in needs.items() if need.id != untimed[part]]}
    key = make_key(visit, question | shown | further | untimed | exact)
    has_old = run.people.carried or version_1.unconverted(run.store, run.store.in_slot(visit.slot))
    if any(further.values()) or not has_old:
        return key, None
    if not run.in_place:
        shown = {"shown files": workspace.with_artifacts(workspace.version_1_digest(files.tree), files)}
    return key, version_1_key(run, question | shown | {part: need.id for part, need in needs.items()})


def _committed_work(visit: Visit) -> list[str]:
    """The user's uncommitted files that stages have committed: the diff hides them, and a push would publish them."""
    run, repo = visit.run, visit.run.workspace.repo
    if not run.in_place:
        return repo.committed_work(run.base, visit.inputs.files.head)
    opening = run.journal.state.opening
    return (
        repo.committed_work(run.base._replace(head=opening["head"] or None), repo.head()) if "head" in opening else []
    )


def _has_other_needs(visit: Visit, key: keys.Key) -> bool:
    """Whether a need's result differs from that at its last answer, so that the agents after it are not current."""
    last = visit.run.store.latest(visit.slot)
    then = visit.run.store.key_of(last) if last else {}
    return any(part.startswith(keys.NEED) and then.get(part, now) != now for part, now in key.items())


def _revisable(visit: Visit) -> list[Result]:
    if not visit.node.revise:
        return []
    target = visit.scope.results[visit.node.revise]
    return [result for result in (target.each or (target,)) if result.ok]


def _why_ask(visit: Visit, key: dict[str, str]) -> str:
    last = visit.run.store.latest(visit.slot)
    if last is None:
        return "it has not been answered"
    changed = ", ".join(keys.differences(visit.run.store.key_of(last), key))
    return changed or visit.run.memory.disallowed(last, visit.mode) or "it has no yes in this run"


def _ask_id(visit: Visit, key: keys.Key) -> str:
    asks, attempt = visit.run.journal.state.asks, 0
    edits = visit.run.journal.state.disturbances if visit.run.in_place else 0  # the user's, while it waited
    while asks.get(ask_id := digest(visit.slot, key, attempt, edits), {}).get("closed"):
        attempt += 1
    return ask_id


async def _ask(visit: Visit, ask_id: str, why: str, committed: list[str]) -> Answer | None:
    run, own = visit.run, visit.settings
    carried = run.people.carried.get(ask_id)
    asks = run.journal.state.asks
    if not carried and any(asks[old]["slot"] == visit.slot and "closed" not in asks[old] for old in run.people.carried):
        visit.say("what it shows has changed since it asked, so it asks again; no earlier answer counts")
    if not read_answer(run.line, run.id, ask_id) and (in_advance := _answer_in_advance(visit)):
        leave_answer(run.line, run.id, ask_id, in_advance)
    answer = read_answer(run.line, run.id, ask_id)
    folder = carried.get("folder") if carried else None if answer else await _folder_to_try(visit, ask_id)
    shown = run.workspace.current(visit.inputs.files)
    run.snapshots.append(shown)
    ask = run.journal.record(
        "ask",
        ask=ask_id,
        stage=visit.name,
        slot=visit.slot,
        why=why,
        question=own.question,
        choices=own.choices,
        via=own.via,
        revise=visit.node.revise if _revisable(visit) else None,
        handoffs=[{"stage": need.stage, "text": need.handoff} for need in visit.inputs.needs if need.handoff],
        base=run.base.tree,
        files=shown.to_json(),
        committed=[run.workspace.from_folder(path) for path in committed] or None,
        folder=folder,
        deadline=carried.get("deadline") if carried else own.timeout and time.time() + own.timeout,
        answered=answer is not None,
    )
    if answer is None:
        give_up = trio.sleep_forever if run.people.wait else run.jobs.turns.idle
        await await_answer(run, ask, at_terminal=visit.mode is not Mode.PASSIVE, give_up=give_up)
    return read_answer(run.line, run.id, ask_id)


def _answer_in_advance(visit: Visit) -> Answer | None:
    run, choices = visit.run, visit.settings.choices
    if run.rehearsal and run.rehearsal.script_for(visit.name):
        return run.rehearsal.answer(visit.name, choices)
    for given in run.people.in_advance:
        stage, choice = given
        if stage in (visit.name, visit.node.path):
            if choice in choices or not (choices or choice):
                run.people.in_advance.remove(given)
                return Answer(True, "", choice, f"{this_user()} (--approve)")
            form = f"{stage}=CHOICE, with one of: {', '.join(choices)}" if choices else stage
            visit.say(f"--approve does not answer it: write --approve {form}")
    return None


async def _folder_to_try(visit: Visit, ask_id: str) -> str:
    run, files = visit.run, visit.inputs.files
    if run.in_place or (files.tree == run.journal.state.origin.tree and not files.artifacts):
        return str(run.workspace.repo.folder)
    try:
        site = await visit.site()
        assert isinstance(site, LocalSite)
        try:
            await arrange(run, site, files)
        except StageError as error:
            visit.say(f"the folder to try it in is not fully set up: {error.message}")
        holder = run.line.ask_marker(run.id, ask_id)
        holder.touch()
        site.place.claim(holder)
        site.place.disturb()
        return str(site.root / run.workspace.repo.prefix)
    finally:
        visit.seat.leave()


def _record(visit: Visit, key: dict[str, str], ask_id: str, answer: Answer) -> Work:
    run = visit.run
    sends_back = not answer.approved and answer.message.strip()
    work = Work(
        run.jobs.new_id(),
        "approval",
        visit.name,
        visit.node.path,
        visit.slot,
        key,
        Change.none(visit.inputs.files),
        key_version=keys.VERSION,
        text=answer.message,
        structured={"choice": answer.choice} if answer.choice else None,
        reason=Reason.TIMEOUT if answer.timed_out else None,
        by=answer.by or None,
        approved=answer.approved,
        revises=[name for result in _revisable(visit) for name in _rejection_keys(run, result)] if sends_back else (),
    )
    run.store.add(work)
    run.memory.made.add(work.id)
    close_ask(run, ask_id, visit.name, answer, work.id)
    run.line.ask_marker(run.id, ask_id).unlink(missing_ok=True)
    return work


def _rejection_keys(run: Run, result: Result) -> list[str]:
    """A group whose scripts print other times when they run again is still the one that was rejected."""
    return list(dict.fromkeys(f"{result.slot} {one}" for one in (result.id, untimed_id(run, result))))


def rejection_of(run: Run, result: Result) -> Work | None:
    rejections = run.store.rejections
    return next(filter(None, map(rejections.get, _rejection_keys(run, result))), None) if rejections else None


def _verdict(visit: Visit, work: Work) -> Result:
    visit.use(work)
    work = work._replace(change=Change.none(visit.inputs.files))
    if work.reason:
        return visit.failure(StageError(work.reason, "nobody answered in time"), work)
    if work.revises:
        return visit.result(
            Status.PENDING, work, sends_back=visit.node.revise, error=f"sent back to {visit.node.revise}"
        )
    if not work.approved:
        return visit.result(Status.REJECTED, work, error=f"{work.by} said no" + (f": {work.text}" if work.text else ""))
    result = visit.result(Status.SUCCEEDED, work, outputs=work.structured or {})
    said = replace(result, handoff=handoffs.default_handoff(visit.run.line.blobs, result))
    return replace(result, relays=(*visit.inputs.needs, said))
