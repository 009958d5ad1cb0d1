"""Reading runs. Everything here comes from journals, so it works beside a live engine and with a broken file."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from loomfile.model.digest import decode
from loomfile.model.errors import UsageError
from loomfile.model.job import JobRecord
from loomfile.model.names import path_of, unknown_stage
from loomfile.model.snapshot import from_folder
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.process.jobs import probe
from loomfile.state.answers import read_answer
from loomfile.state.envelope import revision_json
from loomfile.state.events import Asked, Event, InvocationStarted, StageEnded, usage_json
from loomfile.state.journal import RunState, StageJob, StageState, read_events, read_run
from loomfile.state.log import read_log
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.state.visits import waiting_revisions
from loomfile.views.outline import Spending

EXIT_CODES = {Status.FAILED: 1, Status.WAITING: 3, Status.CANCELLED: 130}
_ITEM = re.compile(r"\[.*?\]")


def find_stage(state: RunState, name: str) -> str:
    """Returns the stored name of the instance that was typed, in which an item goes by its index or its value."""
    if (found := state.stored_name(name)) in state.stages:
        return found
    raise unknown_stage(name, map(state.items.shown, state.names()))


def is_of_stage(state: RunState, store: JobStore, name: str) -> Callable[[JobRecord], bool]:
    """Returns the test of whether a job is that instance's, in any round. An item may have had another index."""
    shown = state.stages.get(name)
    jobs = (store.jobs.get(job_id) for job_id in (shown.result.job_ids if shown else ()))
    known = next((job for job in jobs if job and job.node == path_of(name)), None)
    if known is None:
        return lambda job: job.stage == name
    items = _ITEM.findall(known.instance_id)
    return lambda job: job.node == known.node and _ITEM.findall(job.instance_id) == items


def note_on_waiting_revisions(project: Project, state: RunState) -> str:
    """Says which stages have a revision that no engine is carrying out, if any."""
    waiting = waiting_revisions(project, state.id, state.used)
    if not waiting or project.is_live():
        return ""
    names = ", ".join(dict.fromkeys(state.items.shown(one.stage) for one in waiting))
    return f"an edit or a message for {names} is not in the result yet; `{project.command('up')}` takes it up"


def last_stage(state: RunState) -> str:
    """Returns the one stage of the pipeline file that nothing waits for."""
    # An agent that settled a conflict is listed beside them, but has no entry in `waits`.
    declared = [name for name in state.children("") if name in state.waits]
    waited = {name for stage in declared for name in state.waits[stage]}
    if len(last := [name for name in declared if name not in waited]) != 1:
        raise UsageError("name a stage", f"Stages: {', '.join(map(state.items.shown, state.names()[:20]))}")
    return last[0]


def engine_of(project: Project, state: RunState) -> str | None:
    if state.status is not Status.RUNNING:
        return None
    return "live" if project.current() == state.id and project.is_live() else "dead"


def status(project: Project, state: RunState) -> dict[str, Any]:
    if engine_of(project, state) == "dead":  # or it has ended since the state was read
        state = read_run(project, state.id)
    engine, now = engine_of(project, state), time.time()
    spending = Spending(state)
    stages = {
        name: _stage_status(state.stages[name], name, spending) | state.items.as_json(name) for name in state.names()
    }
    for job_id in state.open_jobs:
        folder = project.job(job_id)
        if (entry := stages.get(state.jobs[job_id].stage)) and entry["status"] == Status.RUNNING:
            entry["process"] = "running" if state.jobs[job_id].placement.remote or probe(folder) is None else "ended"
            with suppress(OSError):
                entry["silent_seconds"] = round(
                    now - max((folder / n).stat().st_mtime for n in ("stdout", "stderr")), 1
                )
    for name, ask in state.open_asks.items():
        answer = read_answer(project, state.id, ask.id)
        stages[name] |= _ask_json(ask)
        stages[name]["answer"] = answer and answer._asdict()
    run_status = state.status
    at_work = any(state.jobs[job_id].stage not in state.open_asks for job_id in state.open_jobs)
    if engine == "live" and state.open_asks and not at_work:
        run_status = Status.WAITING
    return {
        "run": state.id,
        "status": run_status,
        "engine": engine,
        "rehearsal": project.rehearsal,
        "partial": state.end.partial,
        "reason": state.end.reason,
        "error": state.end.error,
        "seconds": round(state.seconds, 3),
        "usage": state.usage._asdict(),
        "cost_leaves_out": state.cost_leaves_out(),
        "stages": stages,
    }


def _stage_status(stage: StageState, name: str, spending: Spending) -> dict[str, Any]:
    """Returns how the instance stands, with what this run has spent on it, so that the stages add up to the run."""
    result, (seconds, usage) = stage.result, spending.on(name)
    entry: dict[str, Any] = {"status": stage.status, "reused": result.reused, "reason": result.reason}
    entry |= _without_none(
        error=result.error or None,
        why=stage.why,
        waits_until=stage.waits_until,
        round=stage.round,
        revisions=_revisions_json(result),
        cli=result.cli,
        model=result.model,
        seconds=round(seconds, 3) or result.seconds or None,
        usage=usage_json(usage) or None,
        cost_leaves_out=spending.leaves_out(name) or None,
    )
    if stage.status is Status.RUNNING:
        entry["seconds"] = round(time.time() - stage.since, 1)
    return entry


def _revisions_json(result: StageEnded) -> list[dict[str, str]] | None:
    return [revision_json(revision) for revision in result.revisions] or None


def _ask_json(ask: Asked) -> dict[str, Any]:
    return {"question": ask.question, "choices": ask.choices, "committed": ask.committed or None, "folder": ask.folder}


def _without_none(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def relative(state: RunState, paths: Iterable[str]) -> list[str]:
    return [from_folder(path, state.invocation.prefix) for path in paths]


def show(project: Project, state: RunState, name: str) -> dict[str, Any]:
    name = find_stage(state, name)
    stage = state.stages[name]
    result = stage.result
    shown = {
        "stage": name,
        **state.items.as_json(name),
        "status": stage.status,
        "reason": result.reason,
        "error": result.error or None,
        "reused": result.reused,
        "rehearsal": project.rehearsal,
        "text": decode(b"".join(project.blobs.chunks(result.text))),
        "handoff": decode(b"".join(project.blobs.chunks(result.handoff))),
        "outputs": result.outputs,
        "files": relative(state, result.change.paths),
        "artifacts": relative(state, result.change.artifacts),
        "usage": usage_json(result.usage),
    }
    shown |= _without_none(
        id=result.id or None,
        parents=result.parents or None,
        cli=result.cli,
        model=result.model,
        exit_code=result.exit_code,
        seconds=result.seconds or None,
        by=result.by,
        revisions=_revisions_json(result),
        conversation=result.conversation,
    )
    if stage.ask:
        shown |= _without_none(**_ask_json(stage.ask))
    return shown


def history(project: Project, most: int) -> dict[str, Any]:
    """Returns the runs, newest first, and each stage's medians over the times that it ran rather than was reused."""
    from statistics import median

    runs = []
    spent: dict[str, list[tuple[float, Usage]]] = defaultdict(list)
    labels: dict[str, set[str]] = defaultdict(set)
    for run in project.run_ids()[::-1][:most]:
        events = read_events(project, run)
        if not (state := RunState(run, events)).has_started:
            continue
        for name, (seconds, usage) in state.spent.items():
            spent[name].append((seconds, usage))
            labels[name].add(state.items.shown(name))
        # An approval is no process, so it counts neither as run nor as reused.
        results = [result for result in _results_of_last_invocation(events) if not result.by]
        with_jobs = {result.stage for result in results if _job_ids(result)}
        runs.append(
            {
                "run": run,
                "status": state.status,
                "engine": engine_of(project, state),
                "partial": state.end.partial,
                "started": state.created.time,
                "seconds": round(state.seconds, 3),
                "usage": state.usage._asdict(),
                "cost_leaves_out": state.cost_leaves_out(),
                "ran": len(state.spent),
                "reused": len(with_jobs - state.spent.keys()),
            }
        )

    def middle(values: list[Any]) -> Any:
        known = [value for value in values if value is not None]
        return round(median(known), 6) if known else None

    medians = {
        name: {
            "runs": len(times),
            "seconds": middle([seconds for seconds, _ in times]),
            "tokens": middle([usage.tokens or None for _, usage in times]),
            "usd": middle([usage.usd for _, usage in times]),
        }
        for name, times in spent.items()
    }
    for name, (label, *others) in labels.items():
        if label != name and not others:  # an index that has stood for several items keeps its number
            medians[name]["label"] = label
    return {"runs": runs, "stages": medians}


def jobs_of(project: Project, state: RunState, stage: str | None) -> list[StageJob]:
    """Returns the jobs behind a stage or all stages, in every round, from this run or an earlier one."""
    job_ids = _reused_jobs(project, state)
    for job_id, job in state.jobs.items():
        job_ids[job.stage].append(job_id)
    for name, stage_state in state.stages.items():
        if stage_state.result.revisions:  # an edit has no intent, so it was listed with the reused jobs
            job_ids[name].sort(key=_in_order_made)
    # A fan-out may have had more items in an earlier round than it has now.
    names = [*state.names(), *(name for name in job_ids if name not in state.stages)]
    found = [(name, state.label_of_job(job_id, name), job_id) for name in names for job_id in job_ids[name]]
    if stage is not None:
        if any(_is_within(name, stage) for name in names):
            found = [job for job in found if _is_within(job[0], stage)]
        else:  # by value: in an earlier round the item may have had another index, and it may have left the list since
            wanted = stage
            if not any(_is_within(label, wanted) for _, label, _ in found):
                stage = find_stage(state, stage)
                wanted = state.items.shown(stage)
            found = [job for job in found if _is_within(job[1], wanted)]
    if stage and not found and not state.stages[stage].job_ids and state.status is not Status.RUNNING:
        stands = state.stages[stage].status
        why = "it ran no process" if stands in (Status.SUCCEEDED, Status.FAILED) else f"it is {stands}"
        raise UsageError(f"{state.items.shown(stage)} has no logs: {why}")
    records = dict(state.jobs)
    if reused := {job_id for _, _, job_id in found} - records.keys():
        records |= _read_jobs(project, reused)
    return [
        StageJob(name, label, job_id, records.get(job_id), job_id not in state.open_jobs)
        for name, label, job_id in found
    ]


def _in_order_made(job_id: str) -> tuple[str, int]:
    run, _, number = job_id.partition("/")
    return run, int(number)


def _is_within(name: str, stage: str) -> bool:
    return name == stage or name.startswith((f"{stage}.", f"{stage}["))


def _read_jobs(project: Project, job_ids: set[str]) -> dict[str, JobRecord]:
    """Returns these jobs from the results log. Loading a JobStore would parse those of every run."""
    stored = (record["work"] for record in read_log(project.results) if "work" in record)
    return {job["id"]: JobRecord.from_json(job) for job in stored if job["id"] in job_ids}


def _reused_jobs(project: Project, state: RunState) -> defaultdict[str, list[str]]:
    """Returns, by stage, the jobs that its results rest on and that this run started no process for."""
    results = [stage.result for stage in state.stages.values() if stage.has_result]
    listed = {job_id for result in results for job_id in result.job_ids}
    if any("/" in job_id and job_id not in listed and job_id not in state.jobs for job_id in state.used):
        # The state holds only each stage's last result. Those of earlier rounds and revisions are in the journal.
        results = [*_results_of_last_invocation(read_events(project, state.id)), *results]
    job_ids: defaultdict[str, list[str]] = defaultdict(list)
    for result in results:
        for job_id in _job_ids(result):
            if job_id not in state.jobs and job_id not in job_ids[result.stage]:
                job_ids[result.stage].append(job_id)
    return job_ids


def _results_of_last_invocation(events: Iterable[Event]) -> list[StageEnded]:
    """Returns the results since the last `up` event. Each invocation reports every round again."""
    results: list[StageEnded] = []
    for event in events:
        if isinstance(event, InvocationStarted):
            results = []
        elif isinstance(event, StageEnded):
            results.append(event)
    return results


def _job_ids(result: StageEnded) -> list[str]:
    """Returns the jobs that a result lists. A group or a fan-out lists only a digest, so it has none."""
    return [job_id for job_id in result.job_ids if "/" in job_id]
