"""A run as Markdown, for a pull request or a job's summary.

Whatever loom did not write itself stands in a code span or a code block, where it cannot format, link or mention.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from loomfile.model.errors import LoomError
from loomfile.model.status import Reason, Status
from loomfile.model.text import Text
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.graph import mermaid
from loomfile.views.outline import Spending, of_run, tally, walk
from loomfile.views.text import (
    REVISED,
    committed_warning,
    cost,
    count,
    duration,
    excerpt,
    first_line,
    safe,
    who_revised,
)
from loomfile.workspace.repo import Repo

SIGNS = {"succeeded": "✅", "failed": "❌", "rejected": "❌", "waiting": "✋", "running": "⏳", "cancelled": "🛑"}
CUT = "_This report was cut here to fit. `loom report --html FILE` writes a fuller one._\n"
HANDOFF_BYTES, EVIDENCE_BYTES, CELL_LENGTH = 16_000, 3_000, 120
MOST_EXPLAINED = 10
OPEN_ROWS = 25
GRAPH_LINES = 150  # a larger picture is shrunk past reading


class Block(NamedTuple):
    """A piece of the report. Only the body may be cut, so that what the head opens is always closed."""

    head: str
    body: str = ""
    foot: str = ""


def report(project: Project, state: RunState, *, limit: int | None = None) -> str:
    """Returns the report in at most `limit` bytes. What matters most comes first, so that a cut takes the rest."""
    sections = (_heading, _questions, _failures, _graph, _changes, _revisions, _results, _table)
    blocks = [block for section in sections for block in section(project, state)]
    whole = "\n".join(f"{''.join(block)}\n" for block in blocks)
    if limit is None or len(whole.encode()) <= limit:
        return whole
    kept, room = [], limit - len(CUT)
    for head, body, foot in blocks:
        room -= len(f"{head}{foot}\n\n".encode())
        if len(data := body.encode()) > room:
            if part := data[: max(room, 0)].decode(errors="ignore").rpartition("\n")[0]:
                kept.append(f"{head}{part}{foot}\n\n")
            break
        kept.append(f"{head}{body}{foot}\n\n")
        room -= len(data)
    return "".join([*kept, CUT])[:limit]


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Returns a code span that is safe in a table's cell too, where renderers disagree on how to escape a bar."""
    text = " ".join(safe(text).split()).replace("|", "│")
    text = text if len(text) <= CELL_LENGTH else f"{text[: CELL_LENGTH - 1]}…"
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}" if text else ""


def _fenced(title: str, text: str) -> Block:
    fence = _ticks(text := safe(text).strip("\n"), 3)
    return Block(f"{title}\n\n{fence}text\n", text, f"\n{fence}")


def _quoted(project: Project, state: RunState, text: Text, limit: int, command: str, stage: str) -> str:
    return excerpt(project.blobs.chunks(text), limit, f"loom {command} {state.items.argument(stage)} --run {state.id}")


def _heading(project: Project, state: RunState) -> Iterator[Block]:
    stands = {Status.RUNNING: "has not ended", Status.WAITING: "is waiting for a person", Status.PENDING: "stopped"}
    name = _code(state.invocation.name or project.pipeline.name)
    what = f"{'Rehearsal of ' * project.rehearsal}{name} {stands.get(state.status, state.status)}"
    yield Block(f"## {SIGNS.get(state.status, '⚪')} {what}")
    if project.rehearsal:
        yield Block("> **This is a rehearsal.** No agent was called: the replies were scripted.")
    if state.end.partial:
        yield Block("> **Not every stage is current:** this run left some out, or used a stale result.")
    leaves = [box for box in walk(of_run(state)) if not box.inner]
    spending = Spending(state)
    reused = sum(spending.was_reused(box.name) for box in leaves)
    stages = f"{count(len(leaves), 'stage')}: {tally(leaves)}" + (f" ({reused:,} reused)" if reused else "")
    spent = cost(state.usage, state.cost_leaves_out())
    yield Block(" · ".join([f"Run `{state.id}`", duration(state.seconds), *spent, stages]))


def _questions(project: Project, state: RunState) -> Iterator[Block]:
    asks = list(state.open_asks.values())
    for ask in asks[:MOST_EXPLAINED]:
        choices = f"\nChoices: {', '.join(ask.choices)}" if ask.choices else ""
        text = f"{ask.question}{choices}\n{committed_warning(ask.committed)}".rstrip()
        question = _quoted(project, state, text, EVIDENCE_BYTES, "show", ask.stage)
        yield _fenced(f"### {_code(state.items.shown(ask.stage))} asks", question)
    if more := asks[MOST_EXPLAINED:]:
        yield Block(f"{count(len(more), 'more approval')} waiting: see the table.")


def _failures(project: Project, state: RunState) -> Iterator[Block]:
    def failed(name: str) -> bool:
        return state.stages[name].failed

    causes = [name for name in state.names() if failed(name) and not any(map(failed, state.children(name)))]
    causes.sort(key=lambda name: not state.stages[name].result.blocks)
    spending = Spending(state)
    for name in causes[:MOST_EXPLAINED]:
        result = state.stages[name].result
        is_script = result.exit_code is not None and not result.cli
        label, error = _code(state.items.shown(name)), state.items.in_message(result.error, name)
        parts = (error, result.text, result.stderr) if is_script else (error,)
        said = [_quoted(project, state, part, EVIDENCE_BYTES, "logs", name) for part in parts if part]
        allowed = "" if result.blocks else ", which `allow_failure` allows"
        yield _fenced(f"### {label} {_standing(state, spending, name)}{allowed}", "\n\n".join(said))
        if result.reason == Reason.REQUIRE and result.cli:  # a reviewer's objection is the run's result
            objection = _quoted(project, state, result.handoff, HANDOFF_BYTES, "show", name)
            yield _fenced(f"### From {label}", objection)
    if more := causes[MOST_EXPLAINED:]:
        yield Block(f"{count(len(more), 'more stage')} failed: see the table.")
    if state.end.error is not None:
        yield _fenced("### The run has no result", state.items.in_message(state.end.error))


def _graph(project: Project, state: RunState) -> Iterator[Block]:
    drawn = mermaid(state)
    yield Block(f"```mermaid\n{drawn}\n```" if drawn.count("\n") < GRAPH_LINES else "_The graph is too large to draw._")


def _changes(project: Project, state: RunState) -> Iterator[Block]:
    if not state.result:
        return
    trees = state.base.tree, state.result.tree
    try:
        stat = Repo.containing(project.pipeline.parent, *trees).diff(*trees, "--stat=100", "--stat-count=50")
    except LoomError as error:
        yield _fenced("### Changes", error.message)
    else:
        yield _fenced("### Changes", stat.decode(errors="replace")) if stat else Block("No file changed.")


def _revisions(project: Project, state: RunState) -> Iterator[Block]:
    lines = [
        f"- {_code(state.items.shown(name))} was {REVISED[revision.action]} {_code(revision.by)}"
        + (f": {_code(revision.message)}" if revision.message.strip() else "")
        for name in state.names()
        for revision in state.stages[name].result.revisions
    ]
    if lines:
        yield Block("### Revisions\n\n", "\n".join(lines))


def _results(project: Project, state: RunState) -> Iterator[Block]:
    for name in state.finals:
        if (handoff := state.handoff_of(name)) and state.stages[name].status is Status.SUCCEEDED:
            yield _fenced(f"### From {_code(name)}", _quoted(project, state, handoff, HANDOFF_BYTES, "show", name))


def _standing(state: RunState, spending: Spending, name: str) -> str:
    stage = state.stages[name]
    notes = [note for note in (stage.result.reason, spending.was_reused(name) and "reused") if note]
    return f"{stage.status} ({', '.join(notes)})" if notes else str(stage.status)


def _table(project: Project, state: RunState) -> Iterator[Block]:
    rows, spending = [], Spending(state)
    for box in walk(of_run(state)):
        stage = state.stages[box.name]
        said = stage.ask.question if stage.ask else state.items.in_message(stage.result.error, box.name)
        notes = [first_line(safe(said)), *who_revised(stage.result.revisions)] if said else box.notes
        note = _code(", ".join(notes))
        if stage.result.by and box.status == Status.SUCCEEDED:
            note = f"approved by {_code(stage.result.by)}"
        seconds, usage = spending.on(box.name)
        standing = f"{SIGNS.get(stage.status, '⚪')} {_standing(state, spending, box.name)}"
        spent = ", ".join(cost(usage, spending.leaves_out(box.name)))
        cells = (_code(state.items.shown(box.name)), standing, duration(seconds) if seconds else "", spent, note)
        rows.append(f"| {' | '.join(cells)} |")
    head = "| Stage | Status | Time | Usage | Detail |\n|---|---|--:|--:|---|\n"
    if len(rows) > OPEN_ROWS:
        yield Block(f"<details><summary>Every stage</summary>\n\n{head}", "\n".join(rows), "\n\n</details>")
    else:
        yield Block(f"### Stages\n\n{head}", "\n".join(rows))
