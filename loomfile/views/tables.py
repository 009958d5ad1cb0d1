"""`status`, `plan` and `history`, for people."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from loomfile.model.durations import clock_time
from loomfile.model.items import ItemNames
from loomfile.state.project import Project
from loomfile.views.text import cost, duration, first_line, table, who_revised


def status_text(project: Project, status: Mapping[str, Any], items: ItemNames) -> str:
    rows = [
        (
            stage.get("label", name),
            _state(stage),
            duration(stage["seconds"]) if "seconds" in stage else "",
            "; ".join(filter(None, [_detail(name, stage, items), *who_revised(stage.get("revisions", ()))])),
        )
        for name, stage in status["stages"].items()
    ]
    head = f"{'Rehearsal' if project.rehearsal else 'Run'} {status['run']}: {_run_state(status)}"
    lines = [", ".join([head, duration(status["seconds"]), *cost(status["usage"], status["cost_leaves_out"])])]
    if status["error"]:
        lines.append(items.in_message(status["error"]))
    if status["engine"] == "dead":
        lines.append(f"`{project.command('up')}` takes its stages over; `{project.command('down')}` stops them.")
    if (project.folder / "applying").exists() and not project.is_live():
        lines.append(
            f"An apply was interrupted, so the checkout may hold part of it. Run `{project.command('apply')}`."
        )
    return "\n".join([*lines, "", table(rows, ("STAGE", "STATUS", "TIME", "DETAIL"))])


def _run_state(run: Mapping[str, Any]) -> str:
    if run["engine"] == "dead":
        return "interrupted (its engine is dead)"
    return f"{run['status']} (not every stage is current)" if run["partial"] else str(run["status"])


def _state(stage: Mapping[str, Any]) -> str:
    notes = [note for note in (stage["reason"], stage["reused"] and "reused") if note]
    return f"{stage['status']} ({', '.join(notes)})" if notes else str(stage["status"])


def _detail(name: str, stage: Mapping[str, Any], items: ItemNames) -> str:
    if answer := stage.get("answer"):
        verdict = "timed out" if answer["timed_out"] else "approved" if answer["approved"] else "rejected"
        return f"{verdict}; the next `loom up` acts on it"
    if "waits_until" in stage:
        return str(stage["why"])
    if stage.get("process") == "ended":
        return "its process has ended"
    if "silent_seconds" in stage:
        return f"silent for {duration(stage['silent_seconds'])}"
    if said := stage.get("question") or items.in_message(stage.get("error", ""), name):
        return first_line(said)[:100]
    agent = " ".join(stage[key] for key in ("cli", "model") if key in stage)
    spent = cost(stage.get("usage"), stage.get("cost_leaves_out", ()))
    return ", ".join(filter(None, [agent, *spent, f"round {stage['round']}" if "round" in stage else ""]))


def runs_text(runs: Sequence[Mapping[str, Any]]) -> str:
    def row(run: Mapping[str, Any]) -> tuple[str, ...]:
        project = [f"-p {run['project']}"] if run["project"] else []
        what = " ".join([run["pipeline"] or f'"{run["name"]}"', *project, *["(rehearsal)"] * run["rehearsal"]])
        labels = {name: item["label"] for name, item in run["items"].items()}
        now = [f"{labels.get(name, name)} asks" for name in run["waiting"]]
        for name in run["running"]:
            until, label = run["waits_until"].get(name), labels.get(name, name)
            now.append(f"{label} waits until {clock_time(until)}" if until else label)
        at = ", ".join(now[:3]) + (f" and {len(now) - 3} more" if now[3:] else "")
        folder = run["folder"].replace(os.path.expanduser("~/"), "~/", 1)
        state = "interrupted" if run["engine"] == "dead" else "queued" if run["engine"] and not now else run["status"]
        return run["run"], state, duration(time.time() - run["started"]), folder, what, at

    return table([row(run) for run in runs], ("RUN", "STATUS", "AGE", "FOLDER", "WHAT", "AT"))


def plan_text(stages: Mapping[str, Mapping[str, Any]], items: ItemNames) -> str:
    def price(one: Mapping[str, Any]) -> str:
        if one["calls_agent"] is False:
            return "" if one["action"] == "reuse" else "free"
        last = ", ".join(cost(one["last_usage"], one["cost_leaves_out"]))
        return ("agent call" if one["calls_agent"] else "may call") + (f" (last: {last})" if last else "")

    rows = [
        (items.shown(name), one["action"], price(one), items.in_message(one["why"], name))
        for name, one in stages.items()
    ]
    return table(rows, ("STAGE", "ACTION", "COST", "WHY"))


def history_text(history: Mapping[str, Any]) -> str:
    runs = [
        (
            run["run"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])),
            _run_state(run),
            duration(run["seconds"]),
            run["ran"],
            run["reused"],
            ", ".join(cost(run["usage"], run["cost_leaves_out"])),
        )
        for run in history["runs"]
    ]
    medians = [
        (
            one.get("label", name),
            one["runs"],
            duration(one["seconds"]),
            ", ".join(cost({"output_tokens": round(one["tokens"] or 0), "usd": one["usd"]})),
        )
        for name, one in history["stages"].items()
    ]
    tables = [table(runs, ("RUN", "STARTED", "STATUS", "TIME", "RAN", "REUSED", "USAGE"))]
    if medians:
        tables.append(table(medians, ("STAGE", "TIMES RUN", "MEDIAN TIME", "MEDIAN USAGE")))
    return "\n\n".join(tables)
