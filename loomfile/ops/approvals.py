"""Answering a question, with or without a live engine, and asking one from inside a stage."""

import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from loomfile.model.errors import LoomError, UsageError
from loomfile.model.names import parse_name
from loomfile.state.answers import Answer, leave_answer, read_answer, this_user
from loomfile.state.events import Asked
from loomfile.state.journal import find_run
from loomfile.state.mailbox import VARIABLE, Mailbox, Question
from loomfile.state.project import Project

LOOK_SECONDS = 0.1
GRACE_SECONDS = 2  # for an answer that was given in time to be delivered
LONGEST_QUESTION = 16_000


def refuse_inside_stage() -> None:
    if "LOOM_STAGE" in os.environ:
        raise UsageError("a stage cannot answer an approval", "Only a person can, from outside the pipeline.")


def split_choice(typed: str, paths: Collection[str]) -> tuple[str, str | None]:
    """Splits the `STAGE=CHOICE` of --approve. An item's value may hold `=` too, so it splits after a whole name."""
    ends = [at for at, letter in enumerate(f"{typed}=") if letter == "="]
    end = next((at for at in ends if parse_name(typed[:at], paths)), ends[0])
    return typed[:end], typed[end + 1 :] or None


class GivenAnswer(NamedTuple):
    ask: Asked
    label: str  # the stage's name as shown
    resume_command: str


def answer(
    project: Project,
    stage: str | None,
    *,
    approved: bool,
    message: str = "",
    choice: str | None = None,
    shown: tuple[str, str] | None = None,
) -> GivenAnswer:
    """Leaves an answer. Returns the question, and the command that goes on from there.

    `shown` is the run and the ask that the person saw; then no other is answered.
    """
    state = find_run(project, None)
    answered = {name: read_answer(project, state.id, ask.id) for name, ask in state.open_asks.items()}
    waiting = [name for name, given in answered.items() if given is None]
    if stage is None and len(waiting or answered) == 1:
        stage = next(iter(waiting or answered))
    stage = stage and state.stored_name(stage)
    label = state.items.shown(stage) if stage and stage in state.stages else stage or ""
    if stage not in state.open_asks:
        listed = ", ".join(map(state.items.shown, waiting))
        hint = f"Waiting: {listed}" if waiting else f"`{project.command('status')}` shows how the run stands."
        problem = "several approvals are waiting; name one" if waiting else "no approval is waiting"
        raise UsageError(f"`{label}` is not waiting for an answer" if stage else problem, hint)
    ask = state.open_asks[stage]
    if shown and shown != (state.id, ask.id):
        raise UsageError(f"what {label} asks has changed since it was shown", "Read it again, and answer that.")
    if approved and ask.choices and choice not in ask.choices:
        problem = f"`{choice}` is not one of {label}'s choices" if choice else f"{label} asks for a choice"
        raise UsageError(problem, f"Add --choice with one of: {', '.join(ask.choices)}")
    if choice and not ask.choices:
        raise UsageError(f"{label} has no choices", "Leave out --choice.")
    if ask.deadline is not None and time.time() > ask.deadline:
        leave_answer(project, state.id, ask.id, Answer(False, timed_out=True))
    if not leave_answer(project, state.id, ask.id, Answer(approved, message, choice, this_user())):
        first = read_answer(project, state.id, ask.id)
        assert first
        verdict = (
            "timed out" if first.timed_out else f"was {'approved' if first.approved else 'rejected'} by {first.by}"
        )
        raise UsageError(
            f"{label} {verdict} already, and the first answer stands", f"Go on with `{project.command('up')}`."
        )
    return GivenAnswer(ask, label, state.resume_command)


def ask(text: str, choices: Sequence[str], seconds: float, patience: float | None = None) -> Answer | None:
    """Asks from inside a stage, and waits for the answer.

    Returns None only if `patience` runs out first; the question then stays open, to be asked again.
    """
    if VARIABLE not in os.environ:
        raise UsageError("`loom ask` works only inside a running stage")
    if not text.strip() or len(text) > LONGEST_QUESTION or not all(choice.strip() for choice in choices):
        raise UsageError(f"a question needs 1 to {LONGEST_QUESTION:,} characters, and no choice may be empty")
    mailbox = Mailbox(Path(os.environ[VARIABLE]))
    question = Question(text.strip(), tuple(dict.fromkeys(choices)), time.time() + seconds)
    give_up = question.deadline + GRACE_SECONDS if patience is None else time.time() + patience
    mailbox.post(question)
    with mailbox.timeout_paused():
        while (answer := mailbox.answer_to(question)) is None and time.time() < give_up:
            time.sleep(LOOK_SECONDS)
    if answer is None and patience is not None:
        return None
    if answer is None or answer.timed_out:
        raise LoomError("nobody answered in time", "That is not a yes.")
    return answer
