"""The shape of a pipeline or of a run, in the one form from which every picture of it is drawn."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from loomfile.model.job import AgentCall
from loomfile.model.names import containers_of
from loomfile.model.secrets import MASK
from loomfile.model.usage import Usage
from loomfile.state.journal import RunState
from loomfile.views.text import count, who_revised

if TYPE_CHECKING:
    from loomfile.spec.pipeline import Graph, Node

NOTE_LENGTH = 60


class Box(NamedTuple):
    name: str  # in full: "group.stage", "stage[0]"
    label: str  # within its group
    kind: str | None  # a run's journal does not tell the kind of a stage that has not started
    waits: Sequence[str]  # less those that another of them waits for
    notes: Sequence[str] = ()
    status: str | None = None
    revise: str | None = None
    fans_out: bool = False
    inner: Sequence[Box] = ()


def walk(boxes: Sequence[Box]) -> Iterator[Box]:
    for box in boxes:
        yield box
        yield from walk(box.inner)


def _direct(waits: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns `waits` without the edges that a longer path implies. It must list a stage after its needs."""
    bit = {name: 1 << number for number, name in enumerate(waits)}
    before: dict[str, int] = {}
    direct = {}
    for name, needs in waits.items():
        implied = 0
        for need in needs:
            implied |= before[need]
        direct[name] = [need for need in needs if not implied & bit[need]]
        before[name] = implied | sum(bit[need] for need in direct[name])
    return direct


def of_pipeline(graph: Graph, prefix: str = "") -> list[Box]:
    waits = _direct({name: node.waits for name, node in graph.nodes.items()})
    return [
        Box(
            node.path,
            name,
            node.kind,
            [prefix + need for need in waits[name]],
            list(_written_notes(node)),
            revise=node.revise and prefix + node.revise,
            fans_out=node.stage.for_each is not None,
            inner=of_pipeline(node.graph, f"{node.path}.") if node.graph else (),
        )
        for name, node in graph.nodes.items()
    ]


def _written_notes(node: Node) -> Iterator[str]:
    """Yields notes on a stage from its keys as typed, since their templates have no values yet."""

    def typed(key: str, default: object = "") -> str:
        value = node.written.get(key)
        text = " ".join(MASK(str(default if value is None else value)).split())
        text = text.lower() if isinstance(value, bool) else text
        return text if len(text) <= NOTE_LENGTH else f"{text[: NOTE_LENGTH - 1]}…"

    yield f"{typed('cli')} {typed('model')}".strip() or node.kind
    if typed("uses"):
        yield f"uses {typed('uses')}"
    if (items := node.written.get("for_each")) is not None:
        over = count(len(items), "item") if isinstance(items, list) else typed("for_each")
        yield f"for each of {over}{', in turn' * node.stage.sequential}"
    if typed("until"):
        yield f"repeats until {typed('until')}"
        yield f"at most {typed('rounds', getattr(node.stage, 'rounds', ''))} rounds"
    if typed("if"):
        yield f"if {typed('if')}"
    if typed("always") == "true":
        yield "always"


def of_run(state: RunState) -> list[Box]:
    jobs = {job.stage: job for job in state.jobs.values() if job.kind != "verify"}
    approvals = {ask.stage: ask for ask in state.asks.values() if not ask.from_inside}

    def box(name: str, parent: str, waits: list[str]) -> Box:
        stage, inner = state.stages[name], inside(name)
        result = stage.result
        agent = jobs[name].call if name in jobs and not result.cli else AgentCall(cli=result.cli, model=result.model)
        fans_out = bool(inner) and inner[0].name == f"{name}[0]"
        if inner:
            kind = inner[0].kind if fans_out else "group"
        elif name in approvals or result.by:
            kind = "approval"
        else:
            kind = "agent" if agent.cli else "shell" if name in jobs or result.exit_code is not None else None
        notes = [" ".join(filter(None, (agent.cli, agent.model)))]
        notes += [f"round {stage.round}"] if stage.round is not None else []
        notes += who_revised(result.revisions)
        label = name.removeprefix(f"{parent}.") if name.startswith(f"{parent}.") else name.rpartition(".")[2]
        revise = approvals[name].revise if name in approvals else None
        revise = revise and name.removesuffix(label) + revise
        label = state.items.shown_in_group(name) if name.endswith("]") else label
        return Box(name, label, kind, waits, list(filter(None, notes)), stage.status, revise, fans_out, inner)

    def inside(parent: str) -> list[Box]:
        waits = _direct({name: state.waits.get(name, ()) for name in state.children(parent)})
        return [box(name, parent, needs) for name, needs in waits.items()]

    return inside("")


class Spending:
    """What this run spent on each instance, over all rounds. A group or a fan-out has the sum of what is inside it."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._totals: dict[str, tuple[float, Usage]] = {}
        for stage, (seconds, usage) in state.spent.items():
            for name in (stage, *containers_of(stage)):
                seconds_so_far, usage_so_far = self.on(name)
                self._totals[name] = (seconds_so_far + seconds, usage_so_far.plus(usage))
        self._calls: dict[str, list[str]] = defaultdict(list)
        for job in state.jobs.values():
            for name in (job.stage, *containers_of(job.stage)) if job.id in state.calls else ():
                self._calls[name].append(job.id)
        asking = {ask.stage for ask in state.asks.values()}
        self._asked = asking.union(*map(containers_of, asking))

    def on(self, name: str) -> tuple[float, Usage]:
        return self._totals.get(name, (0.0, Usage()))

    def leaves_out(self, name: str) -> list[str]:
        """Returns the CLIs that reported no cost for the instance's calls."""
        return self._state.cost_leaves_out(self._calls.get(name, ()))

    def was_reused(self, name: str) -> bool:
        """Whether the result came from an earlier run. A continued run that reuses its own jobs does not count."""
        return self._state.stages[name].result.reused and name not in self._totals and name not in self._asked


def tally(boxes: Sequence[Box]) -> str:
    return ", ".join(f"{number:,} {status}" for status, number in Counter(box.status for box in boxes).most_common())
