"""Under GitHub Actions: log groups, annotations, the step's summary and its outputs.

The runner's commands go to stderr, with the progress that they frame. `inert` has defused everything else there.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from loomfile.model.diagnostics import Diagnostic
from loomfile.model.errors import LoomError
from loomfile.model.items import ItemNames
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.state.events import Event, JobEnded, Listener, Output, RunEnded, StagesDeclared, stage_of
from loomfile.views.console import tell
from loomfile.views.text import excerpt, failed_merge, safe

if TYPE_CHECKING:
    from loomfile.spec.pipeline import Pipeline
    from loomfile.state.journal import RunState
    from loomfile.state.project import Project

MOST_ANNOTATIONS = 10  # of each level, in a step
ANNOTATION_BYTES = 3800  # of 4,096 characters, with room to say that it was cut
SUMMARY_BYTES = 1 << 20
OUTPUT_BYTES = 100_000  # a job's outputs share 1 MB, counted as UTF-16
HELD_LINES = 2000


def on_runner() -> bool:
    """Whether a runner reads this output. A loom inside a stage writes to that stage's log instead."""
    return os.environ.get("GITHUB_ACTIONS") == "true" and "LOOM_STAGE" not in os.environ


def wrap(listener: Listener) -> Listener:
    return Groups(listener) if on_runner() else listener


class Groups:
    """Wraps each stage's output in a log group. Groups cannot overlap, so one is live and the others are held."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._items = ItemNames()
        self._live: str | None = None
        self._open: str | None = None
        self._held: dict[str, list[str]] = defaultdict(list)

    def __call__(self, event: Event) -> None:
        stage = stage_of(event) or ""
        if isinstance(event, Output):
            self._live = self._live or stage
            self._held[stage] += event.lines
            if stage == self._live or len(self._held[stage]) > HELD_LINES:
                self._release(stage)
            return
        for name in list(self._held) if isinstance(event, RunEnded) else [stage]:
            self._release(name)
        if isinstance(event, JobEnded) and stage == self._live:
            self._live = None
        if isinstance(event, StagesDeclared):
            self._items.declare(event.parent, event.values)
        self._switch(None)
        self._listener(event)

    def _release(self, stage: str) -> None:
        if lines := self._held.pop(stage, None):
            self._switch(stage)
            self._listener(Output(stage, lines))

    def _switch(self, stage: str | None) -> None:
        if stage != self._open:
            if self._open:
                tell("::endgroup::")
            if stage:
                tell(f"::group::{_escaped(self._items.shown(stage))}")
            self._open = stage


class Annotation(NamedTuple):
    level: str
    title: str
    message: str
    location: Diagnostic | None = None


def _escaped(text: str, also: str = "") -> str:
    text = excerpt([safe(text).encode()], ANNOTATION_BYTES)
    for character in f"%\r\n{also}":
        text = text.replace(character, f"%{ord(character):02X}")
    return text


def _annotate(annotations: Sequence[Annotation]) -> None:
    for level in ("error", "warning", "notice"):
        chosen = [one for one in annotations if one.level == level]
        if chosen[MOST_ANNOTATIONS:]:
            more = chosen[MOST_ANNOTATIONS - 1 :]
            chosen[MOST_ANNOTATIONS - 1 :] = [Annotation(level, "loom", f"{len(more)} more: see the log")]
        for _, title, message, at in chosen:
            fields: dict[str, object] = {"title": title}
            if at:
                file = os.path.relpath(at.file, os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or "."))
                fields |= {"file": file, "line": at.line, "col": at.column}
            properties = ",".join(f"{name}={_escaped(str(value), ':,')}" for name, value in fields.items())
            tell(f"::{level} {properties}::{_escaped(message)}")


def annotate_error(error: LoomError) -> None:
    if on_runner():
        diagnostics: Sequence[Diagnostic] = getattr(error, "diagnostics", ())
        found = [Annotation("error", "loom", f"{one.message}\n{one.hint}".strip(), one) for one in diagnostics]
        _annotate(found or [Annotation("error", "loom", str(error))])


def finish(project: Project, state: RunState, load: Callable[[], Pipeline]) -> None:
    """Writes the annotations, outputs and summary. A file that cannot be written does not change the exit code."""
    if not on_runner():
        return
    annotations = list(_annotations(state, load))
    for variable, write in (("GITHUB_OUTPUT", _outputs), ("GITHUB_STEP_SUMMARY", _summary)):
        if path := os.environ.get(variable):
            try:
                with open(path, "ab") as file:
                    file.write(write(project, state, file.tell()).encode(errors="replace"))
            except (OSError, LoomError) as error:
                annotations.insert(0, Annotation("warning", "loom", f"{variable} was not written: {error}"))
    _annotate(annotations)


def _annotations(state: RunState, load: Callable[[], Pipeline]) -> Iterator[Annotation]:
    from loomfile.model.names import path_of

    locations = {}
    with suppress(LoomError):  # in place, a stage may have spoilt the file
        nodes = load().nodes
        for path, node in nodes.items():
            group = nodes.get(path.rpartition(".")[0])
            around = group.written if group and "stages" in group.written else node.source.written
            locations[path] = around["stages"].key_location(node.name).diagnostic("")
    for name in state.names():
        stage, at = state.stages[name], locations.get(path_of(name))
        failed = [state.stages[one].failed for one in state.children(name)]
        label = state.items.shown(name)
        if name in state.open_asks:
            yield Annotation("notice", f"{label} is waiting for a person", state.open_asks[name].question, at)
        elif stage.failed and (stage.result.reason == "until" or not any(failed)):
            level = "error" if stage.result.blocks and state.status is Status.FAILED else "warning"
            title = f"{label} {stage.status}" + (f" ({stage.result.reason})" if stage.result.reason else "")
            error = state.items.in_message(stage.result.error, name)
            yield Annotation(level, title, f"{error}\n{stage.result.hint}".strip(), at)
    if state.end.reason is not None:
        yield Annotation("error", failed_merge(state.end.reason), state.items.in_message(state.end.error or ""))


def _summary(project: Project, state: RunState, used: int) -> str:
    from loomfile.views.markdown import report

    if (room := SUMMARY_BYTES - used - 2) < 4096:
        raise LoomError("the step's summary is full")
    return f"\n{report(project, state, limit=room)}\n"


def _outputs(project: Project, state: RunState, used: int) -> str:
    finals = state.finals if state.status is Status.SUCCEEDED else ()
    handoffs = [part for name in finals if (text := state.handoff_of(name)) for part in ("\n\n", text)]
    outputs = {name: stage.result.outputs for name, stage in state.stages.items() if stage.result.outputs}
    data = json.dumps(MASK.within(outputs))
    if len(data) > OUTPUT_BYTES:
        _annotate([Annotation("warning", "loom", f"`outputs` is left empty: it is over {OUTPUT_BYTES:,} bytes")])
    values = {
        "run": state.id,
        "status": state.status,
        "waiting": json.dumps(list(state.open_asks)),
        "changed": json.dumps(bool(state.result and state.result.tree != state.base.tree)),
        "handoff": excerpt((chunk for text in handoffs[1:] for chunk in project.blobs.chunks(text)), OUTPUT_BYTES),
        "outputs": data if len(data) <= OUTPUT_BYTES else "",
    }
    end = f"loom-{os.urandom(16).hex()}"  # which no agent can know
    return "".join(f"{name}<<{end}\n{value}\n{end}\n" for name, value in values.items())
