"""A run as it happens: one prefixed line for each event, and an account at the end."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from loomfile.model.items import ItemNames
from loomfile.model.names import containers_of
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.model.usage import Usage, unpriced
from loomfile.state.events import (
    Asked,
    Event,
    InvocationStarted,
    JobEnded,
    Notice,
    Output,
    StageChanged,
    StageEnded,
    StagesDeclared,
    stage_of,
)
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.console import paint, say, tell
from loomfile.views.text import COLORS, cost, count, duration, failed_merge, first_line, indented, inert, who_revised

CONTINUING = {
    "running": "its engine died",
    "pending": "stages are left",
    "failed": "it failed",
    "succeeded": "it had succeeded",
}
SHOWN_FAILURES = 5
WIDEST_NAME = 36


class Progress:
    def __init__(self) -> None:
        self.began = 0.0
        self.spent = Usage()
        self.items = ItemNames()
        self._jobs: list[str] = []  # those that have ended in this invocation
        self._calls_inside: dict[str, set[tuple[str, Usage]]] = defaultdict(set)  # of each group and fan-out
        self._ran: set[str] = set()
        self._reused: dict[str, StageEnded] = {}
        self._groups: set[str] = set()
        self._width = 4
        self._held: list[str] | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Holds output back while a person is being asked."""
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            for text in held:
                tell(text)

    def __call__(self, event: Event) -> None:
        match event:
            case InvocationStarted():
                self.began = event.time
                self._line(event, _start_line(event), bold=True)
            case StagesDeclared():
                self._groups.add(event.parent)
                self.items.declare(event.parent, event.values)
                self._width = min(WIDEST_NAME, max([self._width, *map(len, map(self.items.shown, event.names))]))
            case StageChanged() if event.waits_until:
                self._line(event, event.why or "", "yellow")
            case StageChanged() if event.why is not None:
                self._line(event, f"running: {self.items.in_message(event.why)}", "cyan")
            case StageChanged() if event.round is not None:
                self._line(event, f"round {event.round}", "cyan")
            case StageChanged() if event.item_count is not None:
                self._line(event, count(event.item_count, "item"), "cyan")
            case Output():
                self._line(event, "\n".join(event.lines), bar="|")
            case Notice():
                self._line(event, self.items.in_message(event.message), "yellow")
            case Asked() if not event.answered:
                self._line(event, f"waiting for a person ({event.why}): {first_line(event.question)}", "yellow")
            case JobEnded():
                self._ran.add(event.stage)
                self._jobs.append(event.job_id)
                self.spent = self.spent.plus(event.usage)
            case StageEnded() if event.status is not Status.PENDING or event.by:
                if event.reused and event.stage not in self._groups and not event.by:
                    self._reused[f"{event.stage} {list(event.job_ids)}"] = event
                if event.cli:
                    for container in containers_of(event.stage):
                        self._calls_inside[container].add((event.cli, event.usage))
                left_out = unpriced(self._calls_inside.get(event.stage, ()))
                shown = event._replace(error=self.items.in_message(event.error, event.stage))
                self._line(
                    event,
                    "; ".join([_result_line(shown, left_out), *who_revised(event.revisions)]),
                    COLORS.get(event.status),
                )

    def _line(self, event: Event, text: str, color: str | None = None, *, bar: str = " ", bold: bool = False) -> None:
        stage = self.items.shown(stage_of(event) or "loom")
        prefix = paint(f"{inert(stage):<{self._width}} {bar} ", None, bold=bar == " ")
        lines = "\n".join(
            prefix + (paint(line, color, bold=bold) if bar == " " else line) for line in inert(MASK(text)).split("\n")
        )
        self._show(event, lines)

    def _show(self, event: Event, text: str) -> None:
        if self._held is None:
            tell(text)
        else:
            self._held.append(text)

    def close(self) -> None:
        """Restores the terminal."""

    def summary(self, project: Project, state: RunState) -> None:
        _failures(project, state)
        reused = [event for event in self._reused.values() if event.stage not in self._ran]
        saved = Usage.total(event.usage for event in reused)
        words = [
            f"{count(len(self._ran), 'stage')} ran" + _bracketed(cost(self.spent, state.cost_leaves_out(self._jobs)))
        ]
        if reused:
            seconds = duration(sum(event.seconds for event in reused))
            left_out = unpriced((event.cli, event.usage) for event in reused)
            stages = {event.stage for event in reused}  # one in a loop has a result for each round
            words.append(f"{len(stages):,} reused, which saved {', '.join([seconds, *cost(saved, left_out)])}")
        if state.usage != self.spent and (in_all := cost(state.usage, state.cost_leaves_out())):
            words.append(f"the whole run has used {', '.join(in_all)}")
        status = "stopped where it was asked to" if state.status is Status.PENDING else state.status
        head = f"{'Rehearsal' if project.rehearsal else 'Run'} {state.id} {status}"
        took = f" after {duration(state.updated - self.began)}: {'; '.join(words)}."
        tell(f"\n{paint(head, COLORS.get(state.status), bold=True)}{took}")


def _start_line(event: InvocationStarted) -> str:
    run = f"{'rehearsal' if event.rehearsal else 'run'} {event.run}"
    if was := event.previous_status:
        run = f"continuing {run} ({CONTINUING.get(was, f'it was {was}')})"
    scripted = "; REHEARSAL: agent replies are scripted" if event.rehearsal else ""
    return f"{run}, {'in place' if event.in_place else 'in worktrees'}{scripted}"


def _bracketed(words: list[str]) -> str:
    return f" ({', '.join(words)})" if words else ""


def _result_line(result: StageEnded, left_out: list[str]) -> str:
    if result.status is not Status.SUCCEEDED:
        details = [word for word in (result.reason, result.reused and "reused") if word]
        is_allowed = result.status is Status.FAILED and not result.blocks
        allowed = "; allow_failure lets later stages go on" if is_allowed else ""
        return f"{result.status}{_bracketed(details)}: {first_line(result.error)}".rstrip(": ") + allowed
    if result.by:
        return f"approved by {result.by}{' earlier' if result.reused else ''}"
    files = result.change.paths
    details = [f"{count(len(files), 'file')} changed"] if files else []
    if result.reused:
        return "reused" + _bracketed(details)
    return f"succeeded in {duration(result.seconds)}" + _bracketed(details + cost(result.usage, left_out))


def _can_be_entered(project: Project, state: RunState, name: str) -> bool:
    """Whether it is a script or an agent of the pipeline, rather than one that loom added to settle a conflict."""
    is_leaf = name in state.waits and not state.children(name)
    return is_leaf and not (project.rehearsal or state.stages[name].result.by)


def _failures(project: Project, state: RunState) -> None:
    """Prints why each stage failed, the end of its output, and what to type next."""
    failed = [
        (name, stage.result)
        for name in state.names()
        if (stage := state.stages[name]).failed and state.status is Status.FAILED
        if stage.result.blocks and not any(state.stages[inner].result.blocks for inner in state.children(name))
    ]
    for name, result in failed[:SHOWN_FAILURES]:
        reason = _bracketed([result.reason] if result.reason else [])
        tell("\n" + paint(inert(f"{state.items.shown(name)} {result.status}{reason}"), "red", bold=True))
        say(indented(MASK(state.items.in_message(result.error, name))))
        if not (result.cli or result.by or state.children(name)):
            for text in (result.text, result.stderr):
                if end := project.blobs.tail(text, 12):
                    say("\n".join(f"  | {row}" for row in inert(MASK(end)).split("\n")))
        if result.hint:
            say(indented(result.hint))
        if project.dispatched:
            say(f"  To send it again with other options: loom dispatch --replay {state.id}")
        argument = state.items.argument(name)
        if result.job_ids and not result.by:
            say(f"  Its whole output: {project.command(f'logs {argument}')}")
        if result.change.paths:
            say(f"  Its changes: {project.command(f'diff {argument}')}")
        if _can_be_entered(project, state, name):
            say(f"  A shell in its files: {project.command(f'shell {argument}')}")
            if result.cli:
                say(f"  One more turn for its agent: {project.command(f'revise {argument} -m TEXT')}")
    if more := failed[SHOWN_FAILURES:]:
        say(f"\n{count(len(more), 'more stage')} failed: see `{project.command('status')}`.")
    agents = Counter(name.partition("[")[0] for name, result in failed if result.cli and "[" in name)
    for fan_out, number in agents.items():
        if number > 1 and not project.rehearsal:
            command = project.command(f"revise {state.items.argument(fan_out)} --failed -m TEXT")
            say(f"\nOne more turn for the {number:,} failed agents of {fan_out}: {command}")
    if state.end.reason is not None:
        reason = state.end.reason
        tell("\n" + paint(f"{failed_merge(reason)} ({reason})", "red", bold=True))
        say(indented(f"{state.items.in_message(state.end.error or '')}\n{state.end.hint}"))
