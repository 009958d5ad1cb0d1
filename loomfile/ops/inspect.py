"""Reading runs. Everything here comes from journals, so it works beside a live engine and with a broken file."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from loomfile.model.digest import decode
from loomfile.model.errors import UsageError
from loomfile.model.snapshot import from_folder
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.process.jobs import probe
from loomfile.state.answers import read_answer
from loomfile.state.journal import RunState
from loomfile.state.log import Record, read_log
from loomfile.state.project import Project

EXIT_CODES = {Status.FAILED: 1, Status.WAITING: 3, Status.CANCELLED: 130}


def find_stage(state: RunState, name: str) -> str:
    if name in state.stages:
        return name
    from loomfile.model.names import unknown_stage

    raise unknown_stage(name, state.names())


def last_stage(state: RunState) -> str:
    """The stage of the pipeline file that nothing waits for."""
    # An agent that settled a conflict is listed beside them, but has no entry in `waits`.
    declared = [name for name in state.children("") if name in state.waits]
    waited = {name for stage in declared for name in state.waits[stage]}
    if len(last := [name for name in declared if name not in waited]) != 1:
        raise UsageError("name a stage", f"Stages: {', '.join(state.names()[:20])}")
    return last[0]


def engine_of(project: Project, state: RunState) -> str | None:
    if state.status is not Status.RUNNING:
        return None
    return "live" if project.current() == state.id and project.is_live() else "dead"


def status(project: Project, state: RunState) -> dict[str, Any]:
    engine, now = engine_of(project, state), time.time()
    stages = {name: _stage_status(state.stages[name]) for name in state.names()}
    for job_id in state.open_jobs:
        folder = project.job(job_id)
        if (entry := stages.get(state.jobs[job_id]["stage"])) and entry["status"] == Status.RUNNING:
            entry["process"] = "running" if "site" in state.jobs[job_id] or probe(folder) is None else "ended"
            with suppress(OSError):
                entry["silent_seconds"] = round(
                    now - max((folder / n).stat().st_mtime for n in ("stdout", "stderr")), 1
                )
    for name, ask in state.open_asks.items():
        answer = read_answer(project, state.id, ask["ask"])
        stages[name] |= {key: ask.get(key) for key in ("question", "choices", "committed", "folder")}
        stages[name]["answer"] = answer and answer._asdict()
    run_status = state.status
    at_work = any(state.jobs[job_id]["stage"] not in state.open_asks for job_id in state.open_jobs)
    if engine == "live" and state.open_asks and not at_work:
        run_status = Status.WAITING
    return {
        "run": state.id,
        "status": run_status,
        "engine": engine,
        "rehearsal": project.rehearsal,
        "partial": state.ending.get("partial", False),
        "reason": state.ending.get("reason"),
        "error": state.ending.get("error"),
        "seconds": round(state.seconds, 3),
        "usage": state.usage._asdict(),
        "stages": stages,
    }


def _stage_status(stage: dict[str, Any]) -> dict[str, Any]:
    entry = {"status": stage["status"], "reused": stage.get("reused", False), "reason": stage.get("reason")}
    entry |= {key: stage[key] for key in ("error", "why", "round", "cli", "model", "seconds", "usage") if key in stage}
    if stage["status"] == Status.RUNNING:
        entry["seconds"] = round(time.time() - stage["time"], 1)
    return entry


def relative(state: RunState, paths: list[str]) -> list[str]:
    return [from_folder(path, state.invocation["prefix"]) for path in paths]


def show(project: Project, state: RunState, name: str) -> dict[str, Any]:
    stage = state.stages[find_stage(state, name)]
    change = stage.get("change", {})
    shown = {
        "stage": name,
        "status": stage["status"],
        "reason": stage.get("reason"),
        "error": stage.get("error"),
        "reused": stage.get("reused", False),
        "rehearsal": project.rehearsal,
        **{part: decode(b"".join(project.blobs.chunks(stage.get(part, "")))) for part in ("text", "handoff")},
        "outputs": stage.get("outputs", {}),
        "files": relative(state, change.get("paths", [])),
        "artifacts": relative(state, change.get("artifacts", [])),
        "usage": stage.get("usage", {}),
    }
    facts = (
        "id",
        "parents",
        "cli",
        "model",
        "exit_code",
        "seconds",
        "item",
        "by",
        "question",
        "choices",
        "committed",
        "folder",
    )
    return shown | {key: stage[key] for key in facts if key in stage}


def history(project: Project, most: int) -> dict[str, Any]:
    """Newest first. Medians are of the times that a stage ran, so reuse does not pull them down."""
    from statistics import median

    runs = []
    spent: dict[str, list[tuple[float, Usage]]] = defaultdict(list)
    for run in project.run_ids()[::-1][:most]:
        events = read_log(project.journal(run))
        if not (state := RunState(run, events)).invocation:
            continue
        for name, (seconds, usage) in state.spent.items():
            spent[name].append((seconds, usage))
        # An approval is no process, so it counts neither as run nor as reused.
        results = [result for result in _results_of_last_engine(events) if "by" not in result]
        with_work = {result["stage"] for result in results if _work_ids(result)}
        runs.append(
            {
                "run": run,
                "status": state.status,
                "engine": engine_of(project, state),
                "partial": state.ending.get("partial", False),
                "started": state.opening["time"],
                "seconds": round(state.seconds, 3),
                "usage": state.usage._asdict(),
                "ran": len(state.spent),
                "reused": len(with_work - state.spent.keys()),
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
    return {"runs": runs, "stages": medians}


def jobs_of(project: Project, state: RunState, stage: str | None) -> list[tuple[str, str, Record]]:
    """(stage, work, its record) for each process behind these stages, in every round, in this run or an earlier one."""
    works = _reused_works(project, state)
    for job_id, job in state.jobs.items():
        works[job["stage"]].append(job_id)
    # A fan-out may have had more items in an earlier round than it has now.
    names = [*state.names(), *(name for name in works if name not in state.stages)]
    if stage is not None:
        names = [name for name in names if name == stage or name.startswith((f"{stage}.", f"{stage}["))]
        if not names:
            find_stage(state, stage)
    found = [(name, job_id) for name in names for job_id in works[name]]
    if stage and not found and not state.stages[stage].get("works") and state.status is not Status.RUNNING:
        stands = state.stages[stage]["status"]
        why = "it ran no process" if stands in (Status.SUCCEEDED, Status.FAILED) else f"it is {stands}"
        raise UsageError(f"{stage} has no logs: {why}")
    jobs = state.jobs
    if any(job_id not in jobs for _, job_id in found):
        jobs = {r["work"]["id"]: r["work"] for r in read_log(project.results) if "work" in r} | jobs
    return [(name, job_id, jobs.get(job_id, {"kind": None})) for name, job_id in found]


def _reused_works(project: Project, state: RunState) -> defaultdict[str, list[str]]:
    """By stage, the works that its results rest on and that this run started no process for."""
    results = [stage for stage in state.stages.values() if stage.get("event") == "result"]
    listed = {work for result in results for work in result.get("works", ())}
    if any("/" in job_id and job_id not in listed and job_id not in state.jobs for job_id in state.used):
        # The state holds only each stage's last result. Those of earlier rounds and revisions are in the journal.
        results = [*_results_of_last_engine(read_log(project.journal(state.id))), *results]
    works: defaultdict[str, list[str]] = defaultdict(list)
    for result in results:
        for job_id in _work_ids(result):
            if job_id not in state.jobs and job_id not in works[result["stage"]]:
                works[result["stage"]].append(job_id)
    return works


def _results_of_last_engine(events: Iterable[Record]) -> list[Record]:
    """The `result` events since the last `up`. Each engine goes through every round again, and reports it."""
    results: list[Record] = []
    for event in events:
        if event["event"] == "up":
            results = []
        elif event["event"] == "result":
            results.append(event)
    return results


def _work_ids(result: Record) -> list[str]:
    """The works that a result lists. A group or a fan-out lists only a digest, so it has none."""
    return [work for work in result.get("works", ()) if "/" in work]
