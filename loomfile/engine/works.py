"""How a stage comes by its work: recall it if it stands, else perform it."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import trio

from loomfile.engine import handoffs, placing
from loomfile.engine.run import Forecast, Run
from loomfile.engine.visit import Unsettled, Visit
from loomfile.model.errors import StageError
from loomfile.model.files import Change, Files
from loomfile.model.status import Reason
from loomfile.model.work import Work
from loomfile.reuse import keys, version_1
from loomfile.reuse.recall import Wanted
from loomfile.reuse.scripts import words_in
from loomfile.reuse.selection import Mode
from loomfile.sites.base import Command, Order, Setup, Site, SiteLost
from loomfile.state.mailbox import Mailbox


class Spot(NamedTuple):
    """Where a command is about to run."""

    site: Site
    cwd: Path
    folder: Path


async def recall(visit: Visit, wanted: Wanted) -> tuple[Work | None, str]:
    """A work, with the reason if it is stale; or the reason that there is none."""
    run = visit.run
    _convert_old_keys(visit, wanted)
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
    elif work.kind == "shell" and (changed := _changed_within_run(run, work, wanted)):
        run.say_once(f"{changed}; this run's finished scripts stand (--restart runs them again)")
    for notice in work.notices:
        run.say_once(notice, visit.name)
    for earlier in (*run.store.conversation(work)[:-1], work):
        visit.use(earlier)
    return work, why


def _changed_within_run(run: Run, work: Work, wanted: Wanted) -> str:
    if names := run.environment.changed_since(work.key.get("environment")):
        return f"{keys.files_changed(names)} in the environment"
    same_variables = work.key.get("environment") == wanted.key.get("environment")
    return "a secret changed" if same_variables and work.key.get("secrets") != wanted.key.get("secrets") else ""


def _convert_old_keys(visit: Visit, wanted: Wanted) -> None:
    """Gives today's key to the slot's works that are current by version 1's rules."""
    run = visit.run
    open_job = [run.jobs.adopted[wanted.slot].intent] if wanted.slot in run.jobs.adopted else []
    if not (old := version_1.unconverted(run.store, [*run.store.in_slot(wanted.slot), *open_job])):
        return
    if wanted.kind != "agent":
        # A script's environment was not recorded, so it runs again, unless that could cost a call or an approval.
        is_costly = visit.inputs.borrowed or (wanted.kind == "shell" and visit.node.path in run.before_agents)
        old = [work for work in old if is_costly or work.id in run.memory.of_this_run]
    converted = version_1.convert(run.store, old, wanted.version_1_key(), wanted.key)
    if wanted.kind == "agent" and wanted.files.head and converted and wanted.minds_head():
        run.store.mark("head", converted, wanted.files.head)  # it did not count then
    if wanted.kind == "shell" and not wanted.uncached and any(w.id not in run.memory.of_this_run for w in converted):
        again = run.line.command(f"run --stage {shlex.quote(visit.name)}")
        visit.say(f"an earlier loom did not record its environment, so it is taken to be today's; if not: {again}")


async def _take_over(visit: Visit, wanted: Wanted) -> None:
    run = visit.run
    intent = run.jobs.adopted[wanted.slot].intent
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
    key = run.memory.whole_key(wanted)
    kept = work._replace(id=run.jobs.new_id(), key=key, key_version=keys.VERSION, logs=work.logs or work.id)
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
    site = await visit.site()
    visit.start(f"{why}; on {site.host}" if site.host else why)
    with _hinting(visit, Reason.SETUP):
        before = await arrange(run, site, so_far.after if so_far else wanted.files)
    with _hinting(visit, Reason.WORKSPACE):
        cwd = await site.working_folder(visit.cwd)
    if wanted.reads and run.workspace.reads_nothing(before, wanted.reads):
        run.say_once("`reads` matches no file, so no change to a file makes it run again", visit.node.path)
    intent = Work(
        run.jobs.new_id(),
        wanted.kind,
        visit.name,
        visit.node.path,
        wanted.slot,
        run.memory.whole_key(wanted),
        so_far._replace(after=before) if so_far else Change.none(before),
        key_version=keys.VERSION,
        place=str(site.root),
        site=site.where,
        artifacts=visit.settings.artifacts,
        may_edit=visit.may_write,
        **facts,
    )
    work = await _execute(visit, intent, command(Spot(site, cwd, site.here(run.line.job(intent.id)))), site, cwd)
    if work.site and work.id not in run.store.works:
        raise SiteLost(f"its process on {site.host} never started")
    run.memory.made.add(work.id)
    visit.use(work)
    if "refs" in work.key and (refs := run.workspace.repo.refs_digest()) != work.key["refs"]:
        run.store.mark("refs", [work], refs)  # a tag that it made does not outdate it
    if work.site and work.reason is Reason.LOST and work.kind != "shell":
        raise SiteLost(f"its process on {site.host} was lost")
    return work


async def arrange(run: Run, site: Site, files: Files) -> Files:
    """Returns what a stage will find there."""
    if not run.provisions.setup:
        return await site.arrange(files, None)
    if site.where:
        named = words_in(script.code for script in run.provisions.setup) - run.file_env.keys()
        placing.less_those_left_behind(run, "workspace.setup", keys.named_variables(named, run.env))
    setup = Setup(run.provisions.setup, run.provisions.setup_digest, placing.variables(run, site, run.file_env), run.id)
    return await site.arrange(files, site.here(setup))


def lacking(visit: Visit) -> str:
    """What `setup` has made on a node is not known here."""
    run = visit.run
    if (visit.demands and run.provisions.setup) or not (folders := run.workspace.lacking()):
        return ""
    return (
        f"Its worktree lacks these ignored folders of the checkout: {', '.join(folders[:6])}. "
        "If it needs them, make them with `workspace.setup` or bring them with `workspace.copy`."
    )


@contextmanager
def _hinting(visit: Visit, reason: Reason) -> Iterator[None]:
    try:
        yield
    except StageError as error:
        if error.reason is reason:
            error.hint = error.hint or lacking(visit)
        raise


async def _execute(visit: Visit, intent: Work, command: Command, site: Site, cwd: Path) -> Work:
    run, folder = visit.run, visit.run.line.job(intent.id)
    inputs = str(handoffs.inputs_folder(run, visit.inputs.needs))
    env = site.here({**placing.variables(run, site, visit.env), "LOOM_RUN": run.id, "LOOM_INPUTS": inputs})
    services = site.here(visit.settings.services) if command.real else {}
    order = Order(intent.id, command, cwd, env, services, intent.kind == "verify", intent.adapter is not None)
    clocks = (visit.clock, *visit.scope.clocks)
    with ExitStack() as stack:
        for clock in clocks:
            stack.enter_context(clock.ticking())
        try:
            with _hinting(visit, Reason.SERVICE):
                await site.prepare(order, min(clock.left for clock in clocks))
            left, began = min(clock.left for clock in clocks), trio.current_time()
            with run.people.heard_from(folder, visit.name, visit.slot):
                work = await run.jobs.execute(intent, site, max(left, 0.001) if left < math.inf else None)
        except BaseException:
            if not run.jobs.leaving:
                await site.abandon()
            raise
    if Mailbox.of(folder).pause_file.exists():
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
