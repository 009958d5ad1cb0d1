"""Reading runs. Everything here comes from journals, so it works beside a live engine and with a broken file."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from loomfile.model.digest import decode
from loomfile.model.errors import UsageError
from loomfile.model.files import from_folder
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.process.jobs import probe
from loomfile.state.answers import read_answer
from loomfile.state.journal import RunState, read_run
from loomfile.state.line import Line
from loomfile.state.log import Record, read_log

EXIT_CODES = {Status.FAILED: 1, Status.WAITING: 3, Status.CANCELLED: 130}


def find_stage(state: RunState, name: str) -> str:
    if name in state.stages:
        return name
    from loomfile.reuse.selection import unknown_stage

    raise unknown_stage(name, state.names())


def last_stage(state: RunState) -> str:
    """The one that nothing waits for."""
    waited = {name for stage in state.children("") for name in state.waits.get(stage, ())}
    if len(last := [name for name in state.children("") if name not in waited]) != 1:
        raise UsageError("name a stage", f"Stages: {', '.join(state.names()[:20])}")
    return last[0]


def engine_of(line: Line, state: RunState) -> str | None:
    if state.status is not Status.RUNNING:
        return None
    return "live" if line.current() == state.id and line.is_live() else "dead"


def status(line: Line, state: RunState) -> dict[str, Any]:
    engine, now = engine_of(line, state), time.time()
    stages = {name: _stage_status(state.stages[name]) for name in state.names()}
    for work in state.open_jobs:
        folder = line.job(work)
        if (entry := stages.get(state.jobs[work]["stage"])) and entry["status"] == Status.RUNNING:
            entry["process"] = "running" if "site" in state.jobs[work] or probe(folder) is None else "ended"
            with suppress(OSError):
                entry["silent_seconds"] = round(
                    now - max((folder / n).stat().st_mtime for n in ("stdout", "stderr")), 1
                )
    for name, ask in state.open_asks.items():
        answer = read_answer(line, state.id, ask["ask"])
        stages[name] |= {key: ask.get(key) for key in ("question", "choices", "committed", "folder")}
        stages[name]["answer"] = answer and answer._asdict()
    run_status = state.status
    at_work = any(state.jobs[work]["stage"] not in state.open_asks for work in state.open_jobs)
    if engine == "live" and state.open_asks and not at_work:
        run_status = Status.WAITING
    return {
        "run": state.id,
        "status": run_status,
        "engine": engine,
        "rehearsal": line.rehearsal,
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
    return [from_folder(path, state.sitting["prefix"]) for path in paths]


def show(line: Line, state: RunState, name: str) -> dict[str, Any]:
    stage = state.stages[find_stage(state, name)]
    change = stage.get("change", {})
    shown = {
        "stage": name,
        "status": stage["status"],
        "reason": stage.get("reason"),
        "error": stage.get("error"),
        "reused": stage.get("reused", False),
        "rehearsal": line.rehearsal,
        **{part: decode(b"".join(line.blobs.chunks(stage.get(part, "")))) for part in ("text", "handoff")},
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


def history(line: Line, most: int) -> dict[str, Any]:
    """Newest first. Medians are of the times that a stage ran, so reuse does not pull them down."""
    from statistics import median

    runs = []
    spent: dict[str, list[tuple[float, Usage]]] = defaultdict(list)
    for run in line.run_ids()[::-1][:most]:
        if not (state := read_run(line, run)).sitting:
            continue
        for name, (seconds, usage) in state.spent.items():
            spent[name].append((seconds, usage))
        stages = [stage for name, stage in state.stages.items() if stage.get("works") and not state.children(name)]
        runs.append(
            {
                "run": run,
                "status": state.status,
                "engine": engine_of(line, state),
                "partial": state.ending.get("partial", False),
                "started": state.opening["time"],
                "seconds": round(state.seconds, 3),
                "usage": state.usage._asdict(),
                "ran": len(state.spent),
                "reused": sum(stage["stage"] not in state.spent for stage in stages),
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


def jobs_of(line: Line, state: RunState, stage: str | None) -> list[tuple[str, str, Record]]:
    """(stage, work, its record) for each process behind these stages, in this run or an earlier one."""
    names = state.names() if stage is None else [find_stage(state, stage), *state.names(stage)]
    own: dict[str, list[str]] = defaultdict(list)
    for work, job in state.jobs.items():
        own[job["stage"]].append(work)
    found = []
    for name in names:
        reused = [work for work in state.stages[name].get("works", ()) if "/" in work and work not in state.jobs]
        found += [(name, work) for work in (*reused, *own[name])]
    if stage and not found and not state.stages[stage].get("works") and state.status is not Status.RUNNING:
        raise UsageError(f"{stage} has no logs: it is {state.stages[stage]['status']}")
    jobs = state.jobs
    if any(work not in jobs for _, work in found):
        jobs = {r["work"]["id"]: r["work"] for r in read_log(line.results) if "work" in r} | jobs
    return [(name, work, jobs.get(work, {"kind": None})) for name, work in found]
