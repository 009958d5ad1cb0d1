"""`loom ask`: a running stage puts a question to a person."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from loomfile.model.errors import LoomError, UsageError
from loomfile.state.answers import Answer
from loomfile.state.mailbox import VARIABLE, Mailbox, Question

LOOK_SECONDS = 0.1
GRACE_SECONDS = 2  # for an answer that was given in time to be delivered
LONGEST_QUESTION = 16_000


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
    with mailbox.clock_stopped():
        while (answer := mailbox.answer_to(question)) is None and time.time() < give_up:
            time.sleep(LOOK_SECONDS)
    if answer is None and patience is not None:
        return None
    if answer is None or answer.timed_out:
        raise LoomError("nobody answered in time", "That is not a yes.")
    return answer
