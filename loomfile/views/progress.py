"""A run as it happens: one prefixed line for each event, and an account at the end."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.state.journal import RunState
from loomfile.state.log import Record
from loomfile.state.project import Project
from loomfile.views.console import paint, say, tell
from loomfile.views.words import COLORS, cost, count, duration, failed_merge, first_line, indented, inert

CONTINUING = {"running": "its engine died", "waiting": "it was waiting", "pending": "stages are left"}
SHOWN_FAILURES = 5


class Progress:
    def __init__(self) -> None:
        self.began = 0.0
        self.spent = Usage()
        self._ran: set[str] = set()
        self._reused: dict[str, Record] = {}
        self._groups: set[str] = set()
        self._width = 4
        self._held: list[str] | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While a person is being asked."""
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            for text in held:
                tell(text)

    def __call__(self, event: Record) -> None:
        stage = event.get("stage", "loom")
        match event["event"]:
            case "up":
                self.began = event["time"]
                self._line(event, _opening(event), bold=True)
            case "stages":
                self._groups.add(event["parent"])
                self._width = min(28, max([self._width, *map(len, event["names"])]))
            case "stage" if "why" in event:
                self._line(event, f"running: {event['why']}", "cyan")
            case "stage" if "round" in event:
                self._line(event, f"round {event['round']}", "cyan")
            case "stage" if "items" in event:
                self._line(event, count(event["items"], "item"), "cyan")
            case "output":
                self._line(event, "\n".join(event["lines"]), bar="|")
            case "notice":
                self._line(event, event["message"], "yellow")
            case "ask" if not event["answered"]:
                self._line(event, f"waiting for a person ({event['why']}): {first_line(event['question'])}", "yellow")
            case "done":
                self._ran.add(stage)
                self.spent = self.spent.plus(Usage(**event.get("usage", {})))
            case "result" if event["status"] != Status.PENDING or event.get("by"):
                if event.get("reused") and stage not in self._groups and not event.get("by"):
                    self._reused[f"{stage} {event['works']}"] = event
                self._line(event, _ending(event), COLORS.get(event["status"]))

    def _line(self, event: Record, text: str, color: str | None = None, *, bar: str = " ", bold: bool = False) -> None:
        stage = event.get("stage", "loom")
        prefix = paint(f"{inert(stage):<{self._width}} {bar} ", None, bold=bar == " ")
        lines = "\n".join(
            prefix + (paint(line, color, bold=bold) if bar == " " else line) for line in inert(MASK(text)).split("\n")
        )
        self._show(event, lines)

    def _show(self, event: Record, text: str) -> None:
        if self._held is None:
            tell(text)
        else:
            self._held.append(text)

    def close(self) -> None:
        """Give the terminal back."""

    def summary(self, project: Project, state: RunState) -> None:
        _failures(project, state)
        reused = [event for event in self._reused.values() if event["stage"] not in self._ran]
        saved = Usage()
        for event in reused:
            saved = saved.plus(Usage(**event.get("usage", {})))
        words = [f"{count(len(self._ran), 'stage')} ran" + _bracketed(cost(self.spent))]
        if reused:
            seconds = duration(sum(event.get("seconds", 0) for event in reused))
            stages = {event["stage"] for event in reused}  # one in a loop has a result for each round
            words.append(f"{len(stages):,} reused, which saved {', '.join([seconds, *cost(saved)])}")
        status = "stopped where it was asked to" if state.status is Status.PENDING else state.status
        head = f"{'Rehearsal' if project.rehearsal else 'Run'} {state.id} {status}"
        took = f" after {duration(state.updated - self.began)}: {'; '.join(words)}."
        tell(f"\n{paint(head, COLORS.get(state.status), bold=True)}{took}")


def _opening(event: Record) -> str:
    run = f"{'rehearsal' if event['rehearsal'] else 'run'} {event['run']}"
    if was := event.get("continues"):
        run = f"continuing {run} ({CONTINUING.get(was, f'it {was}' if was == 'failed' else f'it was {was}')})"
    scripted = "; REHEARSAL: agent replies are scripted" if event["rehearsal"] else ""
    return f"{run}, {'in place' if event['mode'] == 'in-place' else 'in worktrees'}{scripted}"


def _bracketed(words: list[str]) -> str:
    return f" ({', '.join(words)})" if words else ""


def _ending(event: Record) -> str:
    status, reused = event["status"], event.get("reused")
    if status != Status.SUCCEEDED:
        details = [word for word in (event.get("reason"), reused and "reused") if word]
        allowed = (
            "; allow_failure lets later stages go on" if status == Status.FAILED and not event.get("blocks") else ""
        )
        return f"{status}{_bracketed(details)}: {first_line(event.get('error', ''))}".rstrip(": ") + allowed
    if event.get("by"):
        return f"approved by {event['by']}{' earlier' if reused else ''}"
    files = event["change"].get("paths")
    details = [f"{count(len(files), 'file')} changed"] if files else []
    if reused:
        return "reused" + _bracketed(details)
    return f"succeeded in {duration(event.get('seconds', 0))}" + _bracketed(details + cost(event.get("usage")))


def _failures(project: Project, state: RunState) -> None:
    """Why, the end of the output, and what to type next."""
    failed = [
        (name, stage)
        for name in state.names()
        if (stage := state.stages[name])["status"] in (Status.FAILED, Status.REJECTED) and state.status is Status.FAILED
        if stage.get("blocks") and not any(state.stages[inner].get("blocks") for inner in state.children(name))
    ]
    for name, stage in failed[:SHOWN_FAILURES]:
        reason = _bracketed([stage["reason"]] if "reason" in stage else [])
        tell("\n" + paint(inert(f"{name} {stage['status']}{reason}"), "red", bold=True))
        say(indented(MASK(stage.get("error", ""))))
        if "cli" not in stage and "by" not in stage and not state.children(name):
            for part in ("text", "stderr"):
                if end := project.blobs.tail(stage.get(part, ""), 12):
                    say("\n".join(f"  | {row}" for row in inert(MASK(end)).split("\n")))
        if stage.get("hint"):
            say(indented(stage["hint"]))
        if project.dispatched:
            say(f"  To send it again with other options: loom dispatch --replay {state.id}")
        if stage.get("works") and "by" not in stage:
            say(f"  Its whole output: {project.command(f'logs {shlex.quote(name)}')}")
        if stage["change"].get("paths"):
            say(f"  Its changes: {project.command(f'diff {shlex.quote(name)}')}")
    if more := failed[SHOWN_FAILURES:]:
        say(f"\n{count(len(more), 'more stage')} failed: see `{project.command('status')}`.")
    if "reason" in state.ending:
        reason = state.ending["reason"]
        tell("\n" + paint(f"{failed_merge(reason)} ({reason})", "red", bold=True))
        say(indented(f"{state.ending['error']}\n{state.ending['hint']}"))
