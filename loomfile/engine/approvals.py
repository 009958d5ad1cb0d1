"""Getting a person's answer: to an approval, or to a question from inside a stage."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import trio

from loomfile.engine.jobs import JobRunner
from loomfile.model.digest import digest
from loomfile.model.status import Status
from loomfile.state.answers import Answer, leave_answer, read_answer
from loomfile.state.events import (
    Answered,
    Asked,
    StageChanged,
)
from loomfile.state.mailbox import Mailbox, Question

ANSWER_POLL_SECONDS = 30  # `wake` is the usual way to hear of one; a laptop's sleep stops trio's clock
QUESTION_POLL_SECONDS = 0.2
Asker = Callable[[Asked], Awaitable[Answer | None]]


class PlanEntry(NamedTuple):
    """Whether a stage runs, and why."""

    action: Literal["reuse", "maybe", "run"]
    why: str


class Askers(NamedTuple):
    """The ways in which a command can get answers."""

    terminal: Asker | None = None
    wait: bool = False  # for an answer from another process
    in_advance: Sequence[tuple[str, str | None]] = ()  # from --approve: stage and choice
    channels: Sequence[str] = ()  # those that can take an answer


class Approvals:
    def __init__(self, runner: JobRunner, askers: Askers) -> None:
        self._runner, self._journal = runner, runner.journal
        self._askers = askers
        self.unused_answers = list(askers.in_advance)
        self.carried = {ask.id: ask for ask in runner.journal.state.open_asks.values()}  # from the last invocation
        self.must_ask: dict[str, PlanEntry] = {}  # approvals whose earlier yes will not do, by instance id
        self.would_ask = False  # in a plan: an approval has no answer
        self._woken = trio.Event()
        self._listening: dict[Path, tuple[str, str, trio.CancelScope]] = {}  # by job folder
        self._job_started = trio.Event()
        self._terminal = trio.StrictFIFOLock()

    def require_again(self, instance_ids: Iterable[str], entry: PlanEntry) -> None:
        """Has these approvals ask, although an earlier run's yes covers what they show."""
        for instance_id in instance_ids:
            self.must_ask.setdefault(instance_id, entry)

    def answer_to(self, ask_id: str) -> Answer | None:
        return read_answer(self._runner.project, self._journal.state.id, ask_id)

    def give_answer(self, ask_id: str, answer: Answer) -> bool:
        """Stores the answer, and returns whether it was the first."""
        return leave_answer(self._runner.project, self._journal.state.id, ask_id, answer)

    def close_ask(self, ask_id: str, stage: str, answer: Answer, job_id: str | None = None) -> None:
        self._journal.record(Answered(ask_id, stage, *answer, job_id=job_id), sync=True)

    def wake(self) -> None:
        """Has every waiting approval look for its answer."""
        self._woken.set()
        self._woken = trio.Event()

    async def wait_for_answer(self, ask: Asked, *, at_terminal: bool, until_idle: bool) -> None:
        """Waits for an answer from anywhere, or for its deadline. `until_idle` gives up once nothing else runs."""

        async def watch_file() -> None:
            while self.answer_to(ask.id) is None:
                left = ask.deadline - time.time() if ask.deadline else ANSWER_POLL_SECONDS
                if left <= 0:
                    self.give_answer(ask.id, Answer(False, timed_out=True))
                with trio.move_on_after(max(0, min(left, ANSWER_POLL_SECONDS))):
                    await self._woken.wait()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_file)
            answer = None
            if at_terminal and self._askers.terminal:
                async with self._terminal:
                    answer = await self._askers.terminal(ask)
            if answer is None and until_idle and not self._askers.wait:
                await self._runner.limiter.idle()
            elif answer is None:
                await trio.sleep_forever()
            elif not self.give_answer(ask.id, answer):
                self._journal.notice("someone else answered first", ask.stage)
            nursery.cancel_scope.cancel()

    @contextmanager
    def listening_to(self, job_folder: Path, stage: str, instance_id: str) -> Iterator[None]:
        """Lets a job ask questions while it runs."""
        self._listening[job_folder] = (stage, instance_id, scope := trio.CancelScope())
        self._job_started.set()
        try:
            yield
        finally:
            del self._listening[job_folder]
            scope.cancel()

    async def serve_questions(self) -> None:
        """Polls the mailbox of each running job, until it is cancelled."""
        polled: set[Path] = set()

        async def poll(folder: Path, stage: str, instance_id: str, while_it_runs: trio.CancelScope) -> None:
            mailbox = Mailbox.of(folder)
            with while_it_runs, self._runner.guarded():
                while True:
                    await trio.lowlevel.checkpoint()
                    if question := mailbox.unanswered():
                        mailbox.deliver(question, await self._answer_question(question, stage, instance_id))
                    else:
                        await trio.sleep(QUESTION_POLL_SECONDS)

        async with trio.open_nursery() as nursery:
            while True:
                await self._job_started.wait()
                await trio.sleep(QUESTION_POLL_SECONDS)
                for folder in self._listening.keys() - polled:
                    polled.add(folder)
                    nursery.start_soon(poll, folder, *self._listening[folder])
                self._job_started = trio.Event()

    async def _answer_question(self, question: Question, stage: str, instance_id: str) -> Answer:
        """Returns the answer, which holds for the rest of the run. A question that timed out may be put again."""
        for attempt in count():
            ask_id = digest(instance_id, question.id, attempt)
            answer = self.answer_to(ask_id)
            if not (answer and ask_id in self._journal.state.closed_asks):
                break
            if not answer.timed_out:
                return answer
        asked = Asked(
            ask_id,
            stage,
            instance_id,
            "it asks",
            question.text,
            question.choices,
            via=self._askers.channels,
            deadline=question.deadline,
            answered=answer is not None,
            from_inside=True,
        )
        ask = self._journal.record(asked)
        if answer is None:
            await self.wait_for_answer(ask, at_terminal=True, until_idle=False)
            answer = self.answer_to(ask_id)
        assert answer
        self.close_ask(ask_id, stage, answer)
        said = "nobody answered in time" if answer.timed_out else f"{answer.by} answered"
        self._journal.record(StageChanged(stage, Status.RUNNING, said))
        return answer
