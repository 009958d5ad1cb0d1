"""How a stage comes by its work: recall it if it stands, else perform it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import trio

from loomfile.engine import handoffs, support
from loomfile.engine.run import Forecast
from loomfile.engine.visit import Unsettled, Visit
from loomfile.model.errors import StageError
from loomfile.model.files import Change
from loomfile.model.status import Reason
from loomfile.model.work import Work, WorkKind
from loomfile.process.jobs import Job
from loomfile.reuse import keys
from loomfile.reuse.recall import Wanted
from loomfile.reuse.selection import Mode, path_of
from loomfile.state.mailbox import VARIABLE as MAILBOX
from loomfile.state.mailbox import Mailbox
from loomfile.workspace.base import Place


class Command(NamedTuple):
    argv: Sequence[str]
    files: Mapping[str, bytes] = {}  # for the job's folder
    stdin: str | None = None  # one of them
    env: Mapping[str, str] = {}
    real: bool = True  # a rehearsed reply needs no services


class Spot(NamedTuple):
    """Where a command is about to run."""

    root: Path
    cwd: Path
    folder: Path


def want(visit: Visit, kind: WorkKind, parts: Mapping[str, object], scripts: Sequence[str] = ()) -> Wanted:
    """What a work must match: `parts`, and all that any process of this stage depends on."""
    run, own = visit.run, visit.settings
    words = keys.words_in([*scripts, *(s.code for service in own.services.values() for s in service if s)])
    files = run.workspace.current(visit.inputs.files, with_head="git" in words)
    reads = None if kind == "verify" else own.reads
    cache = visit.scope.cache if own.cache is None else own.cache
    uncached = ""
    if visit.always and not cache:
        uncached = "it always runs"
    elif cache is False:
        uncached = "cache is off"
    elif kind == "shell" and not cache and not visit.inputs.waited and reads is None:
        uncached = "it has neither needs nor reads, so it runs in every new run"
    every = {
        **parts,
        "env": keys.by_name_only(visit.env, run.secret_names),
        "cwd": visit.cwd,
        "services": {name: [script and script.identity for script in both] for name, both in own.services.items()},
        "artifacts": own.artifacts,
        "inherited": keys.by_name_only(keys.named_variables(words - visit.env.keys(), run.env), run.secret_names),
        "head": "git" in words and [files.head, files.staged],
        "after": visit.always
        and not cache
        and [run.journal.state.setbacks, [result.works for result in visit.inputs.waited]],
        "reads": run.in_place and reads is not None and [reads],
        "named files": run.workspace.own_files_named(files, [*scripts, *(reads or ())]),
        **{keys.NEED + path_of(need.stage): need.id for need in visit.inputs.needs},
    }
    if kind != "agent":  # an agent's reply outlasts these; its checks do not
        every["setup"] = [script.identity for script in run.provisions.setup]
        every["env_file"] = keys.by_name_only(run.env_files, run.secret_names)
    if kind != "agent" or reads:
        every["ignored files"] = run.workspace.ignored_digest(reads)
    run.mask_secrets(visit.env)
    key = keys.make_key(every, run.stand_ins)
    return Wanted(kind, visit.name, visit.slot, key, files, reads, visit.mode, visit.tolerated, uncached)


async def recall(visit: Visit, wanted: Wanted) -> tuple[Work | None, str]:
    """A work, with the reason if it is stale; or the reason that there is none."""
    run = visit.run
    if wanted.slot in run.jobs.adopted:
        await _take_over(visit, wanted)
    elif run.dry and wanted.slot in run.open_slots:
        return None, "the process that an earlier `loom up` left is taken over"
    work, why, kept = run.memory.recall(wanted)
    if work is None:
        return None, why
    if kept:
        work = _keep(visit, work, wanted)
    if why:
        run.stale = True
        if run.memory.files_objection(run.store.works[work.id], wanted):
            run.memory.unsettled.add(work.id)
        run.say_once(f"its recorded result is used, though it is stale: {why}", visit.name)
    for earlier in (*run.store.conversation(work)[:-1], work):
        visit.use(earlier)
    return work, why


async def _take_over(visit: Visit, wanted: Wanted) -> None:
    run = visit.run
    intent, _ = run.jobs.adopted[wanted.slot]
    why = "" if wanted.mode is Mode.PASSIVE else run.memory.objection(intent, wanted, lenient=run.memory.keep)
    if why:
        visit.say(f"stopping the process that an earlier `loom up` left: {why}")
    else:
        visit.start("taken over from an earlier `loom up`")
    with run.people.heard_from(run.line.job(intent.id), visit.name, visit.slot):
        await run.jobs.settle(wanted.slot, stop=bool(why))


def _keep(visit: Visit, work: Work, wanted: Wanted) -> Work:
    """Record it again on today's files, so that it stays current without `--keep`."""
    run = visit.run
    run.say_once("its reply is kept although files that it reads changed (--keep)", visit.name)
    if run.dry or run.in_place:
        return work
    kept = work._replace(id=run.jobs.new_id(), key=run.memory.whole_key(wanted), logs=work.logs or work.id)
    run.workspace.pins.add([kept.change.before, kept.change.after])
    run.store.add(kept)
    if closed := run.store.marked("closed", work):
        run.store.mark("closed", [kept], closed)
    return kept


async def perform(
    visit: Visit,
    wanted: Wanted,
    why: str,
    command: Callable[[Spot], Command],
    so_far: Change | None = None,
    **facts: Any,
) -> Work:
    """Run a process on the stage's files, or on `so_far`'s result. `facts` are fields of the work."""
    run = visit.run
    visit.require_go_ahead(why)
    if run.dry:
        return _assume(visit, wanted, why)
    place = await visit.place()
    visit.start(why)
    before = await support.arrange(run, visit.name, place, so_far.after if so_far else wanted.files)
    if wanted.reads and run.workspace.reads_nothing(before, wanted.reads):
        run.say_once("`reads` matches no file, so no change to a file makes it run again", visit.node.path)
    cwd = _working_folder(visit, place)
    intent = Work(
        run.jobs.new_id(),
        wanted.kind,
        visit.name,
        visit.node.path,
        wanted.slot,
        run.memory.whole_key(wanted),
        so_far._replace(after=before) if so_far else Change.none(before),
        place=str(place.root),
        artifacts=visit.settings.artifacts,
        may_edit=visit.may_write,
        **facts,
    )
    work = await _execute(visit, intent, command(Spot(place.root, cwd, run.line.job(intent.id))), place, cwd)
    run.memory.made.add(work.id)
    visit.use(work)
    return work


def _working_folder(visit: Visit, place: Place) -> Path:
    run, top = visit.run, place.root
    if run.workspace.repo.prefix:
        top /= run.workspace.repo.prefix
        top.mkdir(parents=True, exist_ok=True)  # git keeps no empty folder
    if not visit.cwd:
        return top
    if not run.in_place and not (top / visit.cwd).resolve().is_relative_to(place.root):
        raise StageError(Reason.WORKSPACE, f"its `cwd`, {visit.cwd}, is outside its worktree")
    if not (top / visit.cwd).is_dir():
        raise StageError(Reason.WORKSPACE, f"its `cwd`, {visit.cwd}, is not a folder", support.lacking(run))
    return (top / visit.cwd).resolve()


async def _execute(visit: Visit, intent: Work, command: Command, place: Place, cwd: Path) -> Work:
    run, folder = visit.run, visit.run.line.job(intent.id)
    for name, content in command.files.items():
        (folder / name).write_bytes(content)
    env = support.environment(run, visit.name, place, {**visit.env, **command.env})
    env["LOOM_INPUTS"] = str(handoffs.inputs_folder(run, visit.inputs.needs))
    mailbox = Mailbox.of(folder)
    env[MAILBOX] = str(mailbox.folder)
    job = Job(folder, command.argv, cwd, env, folder / command.stdin if command.stdin else None, hold=visit.seat.locks)
    clocks = (visit.clock, *visit.scope.clocks)
    services = visit.settings.services if command.real else {}
    with ExitStack() as stack:
        for clock in clocks:
            stack.enter_context(clock.ticking())
        async with support.serving(run, visit.name, services, job, place, min(c.left for c in clocks)) as job:
            left = min(clock.left for clock in clocks)
            job = job._replace(
                timeout=max(left, 0.001) if left < math.inf else None,
                pause_file=mailbox.pause_file,
                merge_stderr=intent.kind == "verify",
                direct_stdout=intent.adapter is not None,
            )
            began = trio.current_time()
            with run.people.heard_from(folder, visit.name, visit.slot):
                work = await run.jobs.execute(intent, job, place)
    if mailbox.pause_file.exists():
        for clock in clocks:
            clock.limit += trio.current_time() - began - work.seconds  # the time spent waiting for a person
    return work


def _assume(visit: Visit, wanted: Wanted, why: str) -> Work:
    """A plan goes on as if the stage gave the same result as last time."""
    visit.forecast = visit.forecast or Forecast("run", why)
    work = None if wanted.slot in visit.assumed else visit.run.memory.last_success(wanted)
    if work is None:
        raise Unsettled(why)
    visit.assumed.add(wanted.slot)
    return work
