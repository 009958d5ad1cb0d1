"""Waiting for a person: for a gate's answer, or for that to a question from inside a stage."""

import time
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path

import trio

from loomfile.engine.run import Run
from loomfile.model.digest import digest
from loomfile.model.status import Status
from loomfile.state.answers import Answer, leave_answer, read_answer
from loomfile.state.events import Answered, Asked, StageChanged
from loomfile.state.mailbox import Mailbox, Question

ANSWER_LOOK_SECONDS = 30  # the bell is the usual way to hear of one; a laptop's sleep stops trio's clock
QUESTION_LOOK_SECONDS = 0.2


async def await_answer(run: Run, ask: Asked, *, at_terminal: bool, give_up: Callable[[], Awaitable[None]]) -> None:
    """Until there is an answer from anywhere, its time has run out, or `give_up` returns."""

    async def watch_file() -> None:
        while read_answer(run.project, run.id, ask.id) is None:
            left = ask.deadline - time.time() if ask.deadline is not None else ANSWER_LOOK_SECONDS
            if left <= 0:
                leave_answer(run.project, run.id, ask.id, Answer(False, timed_out=True))
            with trio.move_on_after(max(0, min(left, ANSWER_LOOK_SECONDS))):
                await run.approvals.rung.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch_file)
        answer = None
        if at_terminal and run.approvals.asker:
            async with run.approvals.terminal:
                answer = await run.approvals.asker(ask)
        if answer is None:
            await give_up()
        elif not leave_answer(run.project, run.id, ask.id, answer):
            run.journal.notice("someone else answered first", ask.stage)
        nursery.cancel_scope.cancel()


def close_ask(run: Run, ask: str, stage: str, answer: Answer, job_id: str | None = None) -> None:
    run.journal.record(Answered(ask, stage, *answer, job_id=job_id), sync=True)


async def hear_questions(run: Run) -> None:
    """Look into the mailbox of each running stage."""
    approvals, attended = run.approvals, set[Path]()

    async def attend(job: Path, stage: str, instance_id: str, while_it_runs: trio.CancelScope) -> None:
        mailbox = Mailbox.of(job)
        with while_it_runs, run.jobs.guarded():
            while True:
                await trio.lowlevel.checkpoint()
                if question := mailbox.unanswered():
                    mailbox.deliver(question, await _answer(run, question, stage, instance_id))
                else:
                    await trio.sleep(QUESTION_LOOK_SECONDS)

    async with trio.open_nursery() as nursery:
        while True:
            await approvals.someone_runs.wait()
            await trio.sleep(QUESTION_LOOK_SECONDS)
            for job in approvals.listening.keys() - attended:
                attended.add(job)
                nursery.start_soon(attend, job, *approvals.listening[job])
            approvals.someone_runs = trio.Event()


async def _answer(run: Run, question: Question, stage: str, instance_id: str) -> Answer:
    """An answer holds for the rest of the run; a question that ran out of time may be put again."""
    for attempt in count():
        ask_id = digest(instance_id, question.id, attempt)
        answer = read_answer(run.project, run.id, ask_id)
        if not (answer and ask_id in run.journal.state.closed_asks):
            break
        if not answer.timed_out:
            return answer
    ask = Asked(
        id=ask_id,
        stage=stage,
        instance_id=instance_id,
        from_inside=True,
        why="it asks",
        question=question.text,
        choices=question.choices,
        via=run.approvals.channels,
        deadline=question.deadline,
        answered=answer is not None,
    )
    run.journal.record(ask)
    if answer is None:
        await await_answer(run, ask, at_terminal=True, give_up=trio.sleep_forever)
        answer = read_answer(run.project, run.id, ask_id)
    assert answer
    close_ask(run, ask_id, stage, answer)
    said = "nobody answered in time" if answer.timed_out else f"{answer.by} answered"
    run.journal.record(StageChanged(stage, Status.RUNNING, why=said))
    return answer
