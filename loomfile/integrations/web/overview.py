"""What the page shows of a whole run: its heading, its graph and its timeline."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from loomfile.model.digest import digest
from loomfile.model.status import Status
from loomfile.ops import inspect
from loomfile.state.events import Answered, Asked, Event, JobEnded, JobStarted, RunEnded, StageChanged, StageEnded
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.outline import Box, Spending, of_run, tally, walk
from loomfile.views.text import cost, duration, first_line, safe

WHOLE_RUN = "run"  # stands where a stage's id would
QUESTION_LENGTH = 200


def stage_id(name: str) -> str:
    """Returns the id by which the page knows a stage, since a name is masked like any other text."""
    return digest(name)[:12]


def heading(project: Project, state: RunState) -> dict[str, Any]:
    stands = inspect.status(project, state)
    folder = project.pipeline.parent.name + ("" if project.pipeline.stem == "loom" else f"/{project.pipeline.name}")
    flag = f" -p {project.name}" if project.name and not project.dispatched else ""
    return {
        "run": state.id,
        "title": safe((state.invocation.name or folder) + flag),
        "status": "interrupted" if stands["engine"] == "dead" else stands["status"],
        "rehearsal": project.rehearsal,
        "started": state.created.time,
        "open": project.current() == state.id and (state.status is Status.RUNNING or bool(state.open_asks)),
    }


def overview(project: Project, state: RunState, events: Sequence[Event]) -> dict[str, Any]:
    boxes, spans, spending = of_run(state), _spans(events), Spending(state)
    rounds = {event.stage: event.round for event in events if isinstance(event, StageChanged) and event.round}

    def drawn(box: Box) -> dict[str, Any]:
        stage = state.stages[box.name]
        notes = [f"round {rounds[box.name]}"] if box.name in rounds else box.notes
        return {
            "id": stage_id(box.name),
            "name": safe(state.items.shown(box.name)),
            "label": safe(box.label),
            "kind": box.kind,
            "status": box.status,
            "reused": spending.was_reused(box.name),
            "note": safe(stage.result.reason or ", ".join(notes)),
            "waits": list(map(stage_id, box.waits)),
            "revise": box.revise and stage_id(box.revise),
            "fansOut": box.fans_out,
            "spans": spans[box.name],
            "inner": list(map(drawn, box.inner)),
        }

    leaves = [box for box in walk(boxes) if not box.inner]
    asks = [
        {
            "id": stage_id(name),
            "name": safe(state.items.shown(name)),
            "question": first_line(safe(ask.question))[:QUESTION_LENGTH],
        }
        for name, ask in state.open_asks.items()
        if not project.answer(state.id, ask.id).exists()
    ]
    spent = cost(state.usage, state.cost_leaves_out())
    return heading(project, state) | {
        "facts": [fact for fact in (f"{duration(state.seconds)} at work", *spent, tally(leaves)) if fact],
        "warnings": _warnings(project, state, answered=len(asks) < len(state.open_asks)),
        "updated": state.updated,
        "asks": asks,
        "stages": list(map(drawn, boxes)),
    }


def _warnings(project: Project, state: RunState, *, answered: bool) -> list[str]:
    engine, last = inspect.engine_of(project, state), project.current() == state.id
    warnings = {
        "This is a rehearsal. No agent was called: the replies were scripted.": project.rehearsal,
        "Not every stage is current: this run left some out, or used a stale result.": state.end.partial,
        f"The run has no result: {state.items.in_message(state.end.error or '')}": state.end.error is not None,
        "Its engine has died. `loom up` takes its stages over.": engine == "dead" and last,
        "A newer run has taken its place, so its questions are closed.": state.open_asks and not last,
        "An answer is recorded. No engine is running, so the next `loom up` acts on it.": answered
        and last
        and not engine,
    }
    for name in state.waiting_for_limits() if engine == "live" else ():
        warnings[f"Stages are {state.stages[name].why}. They go on by themselves."] = True
    return [safe(text) for text, holds in warnings.items() if holds]


def _spans(events: Sequence[Event]) -> dict[str, list[dict[str, Any]]]:
    """Returns each stage's timeline: its jobs and its waits for a person. A span that goes on has no `end`."""
    spans: dict[str, list[dict[str, Any]]] = defaultdict(list)
    going: dict[str, dict[str, Any]] = {}  # by job, or by the stage that asks

    def begin(key: str, stage: str, kind: str, time: float) -> None:
        if key not in going:  # each engine asks again what is still unanswered
            going[key] = {"kind": kind, "start": time}
            spans[stage].append(going[key])

    for event in events:
        match event:
            case JobStarted(job=job):
                begin(job.id, job.stage, job.kind, event.time)
            case Asked():
                begin(event.stage, event.stage, "approval", event.time)
            case JobEnded() if span := going.pop(event.job_id, None):
                span["end"] = span["start"] + event.seconds  # a later engine may record it long after
            case Answered():
                going.pop(event.stage, {})["end"] = event.time
            case StageChanged() | StageEnded() if event.status is not Status.WAITING:
                going.pop(event.stage, {})["end"] = event.time
            case RunEnded(status=Status.CANCELLED):
                while going:
                    going.popitem()[1]["end"] = event.time
    return spans
