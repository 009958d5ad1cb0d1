"""A run at a terminal: a table of its stages, redrawn as they run. Notices scroll by above it."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from loomfile.model.job import AgentCall
from loomfile.model.secrets import MASK
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.state.events import Event, InvocationStarted, JobStarted, Notice, Output, StageChanged, StageEnded
from loomfile.state.journal import RunState, StageState
from loomfile.views.progress import Progress
from loomfile.views.text import COLORS, duration, first_line, safe, who_revised

MARKS = {
    "pending": "·",
    "waiting": "?",
    "succeeded": "✓",
    "failed": "✗",
    "rejected": "✗",
    "skipped": "-",
    "blocked": "-",
    "cancelled": "■",
}
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
BAR_WIDTH = 12
# When not all fit, those that come first here keep their rows.
URGENCY = ("waiting", "running", "failed", "rejected", "cancelled", "pending", "blocked", "succeeded", "skipped")


class LiveView(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._state = RunState("")
        self._doing: dict[str, str] = {}
        self._calls: dict[str, AgentCall] = {}  # each stage's last agent call
        self._started: dict[str, float] = {}
        self._changing = threading.Lock()  # rich draws from a thread of its own
        self._console = Console(stderr=True, highlight=False)
        self._live: Live | None = None

    def __call__(self, event: Event) -> None:
        with self._changing:
            self._note(event)
        super().__call__(event)
        if isinstance(event, InvocationStarted):
            self._start()

    def _note(self, event: Event) -> None:
        if event.time:
            self._state.apply(event)
        match event:
            case Output(stage=stage):
                if lines := [line for line in event.lines if line.strip()]:
                    self._doing[stage] = lines[-1]
            case JobStarted(job=job) if job.kind == "agent":
                self._calls[job.stage] = job.call
            case StageChanged(stage=stage, status=Status.RUNNING):
                self._started.setdefault(stage, event.time)
                self._doing[stage] = event.why or ""
            case StageEnded(stage=stage):
                self._started.pop(stage, None)

    def _show(self, event: Event, text: str) -> None:
        """Prints the opening line and notices. The table shows every other event."""
        if not isinstance(event, InvocationStarted | Notice):
            return
        if self._live:
            self._console.print(Text.from_ansi(MASK(text)), soft_wrap=True)
        else:
            super()._show(event, text)

    def _start(self) -> None:
        if self._live is None and self._held is None:
            self._live = Live(
                console=self._console,
                get_renderable=self._draw,
                refresh_per_second=8,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
            self._console.print(self._draw())

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._stop()
        try:
            with super().paused():
                yield
        finally:
            self._start()

    def close(self) -> None:
        self._stop()

    def _draw(self) -> RenderableType:
        with self._changing:
            names, left_out = self._fitting(max(4, self._console.height - 4))
            rows = [self._row(name) for name in names]
        table = Table.grid(padding=(0, 1), expand=True)
        widths = [min(most, max((row[n].cell_len for row in rows), default=0)) for n, most in enumerate(self._limits())]
        columns = [n for n, width in enumerate(widths) if width]
        for n in columns:
            table.add_column(width=widths[n], no_wrap=True, justify="right" if n in (4, 5) else "left")
        table.add_column(ratio=1, no_wrap=True)
        for row in rows:
            table.add_row(*(row[n] for n in columns), row[-1])
        if left_out:
            table.caption = Text("and " + ", ".join(f"{number} {status}" for status, number in left_out.items()), "dim")
            table.caption_justify = "left"
        return table

    def _limits(self) -> tuple[int, ...]:
        """Returns the greatest width of each column but the last."""
        share = self._console.width // 5
        return 1, 2 * share if self._state.items.lists else share + 2, 9, share, 6, 13

    def _fitting(self, room: int) -> tuple[list[str], Counter[str]]:
        stages, names = self._state.stages, list(self._visible(""))
        kept = set(sorted(names, key=lambda name: URGENCY.index(stages[name].status))[:room])
        return [n for n in names if n in kept], Counter(str(stages[n].status) for n in names if n not in kept)

    def _visible(self, parent: str) -> Iterator[str]:
        """Yields the instances that get a row. A fan-out is a bar, with rows only for active or failed items."""
        for name in self._state.children(parent):
            if not name.endswith("]") or self._state.stages[name].status in URGENCY[:4]:
                yield name
                yield from self._visible(name)

    def _row(self, name: str) -> list[Text]:
        stage, call = self._state.stages[name], self._calls.get(name, AgentCall())
        status, result = str(stage.status), stage.result
        color = COLORS.get(status, "dim")
        mark = MARKS.get(status) or SPINNER[int(time.time() * 8) % len(SPINNER)]
        agent = " ".join(filter(None, (result.cli or call.cli, result.model or call.model)))
        seconds = time.time() - self._started[name] if name in self._started else result.seconds
        usage = result.usage if result.usage != Usage() else self._state.spent.get(name, (0, Usage()))[1]
        return [
            Text(mark, color),
            _plain("  " * (name.count(".") + name.count("[")) + self._state.items.shown_in_group(name)),
            Text("reused" if result.reused and status == "succeeded" else status, color),
            _plain(agent, "dim"),
            Text(duration(seconds) if seconds else "", "dim"),
            Text(_short(usage), "dim"),
            self._detail(name, stage, call),
        ]

    def _detail(self, name: str, stage: StageState, call: AgentCall) -> Text:
        items = [self._state.stages[item] for item in self._state.children(name) if item.endswith("]")]
        if items and self._state.children(name)[0].startswith(f"{name}["):
            return _bar([item.status for item in items])
        if stage.status == Status.RUNNING:
            number = stage.round or (call.round if call.round > 1 else None)
            return _plain(
                ": ".join(filter(None, (f"round {number}" if number else "", self._doing.get(name, "").strip())))
            )
        result = stage.result
        if stage.status is Status.SUCCEEDED and (result.change.paths or result.revisions):
            return _plain(", ".join([*who_revised(result.revisions), *result.change.paths[:5]]), "dim")
        if stage.ask:
            return _plain(first_line(stage.ask.question))
        error = self._state.items.in_message(result.error, name)
        return _plain(first_line(error or (f"by {result.by}" if result.by else "")))


def _plain(text: str, style: str = "") -> Text:
    return Text(" ".join(safe(text)[:2000].split("\n")).replace("\t", " "), style, overflow="ellipsis")


def _short(usage: Usage) -> str:
    tokens = f"{usage.tokens / 1e6:.1f}M" if usage.tokens >= 1e6 else f"{usage.tokens / 1000:.1f}k"
    tokens = tokens if usage.tokens >= 1000 else str(usage.tokens)
    return " ".join([tokens] * bool(usage.tokens) + ([f"${usage.usd:.2f}"] if usage.usd else []))


def _bar(statuses: list[Status]) -> Text:
    ended = sum(status not in ("pending", "running", "waiting") for status in statuses)
    failed = sum(status in ("failed", "rejected") for status in statuses)
    full = BAR_WIDTH * ended // len(statuses)
    bar = Text.assemble(("━" * full, "red" if failed else "green"), ("─" * (BAR_WIDTH - full), "dim"))
    return bar.append(f" {ended}/{len(statuses)}" + (f", {failed} failed" if failed else ""))
