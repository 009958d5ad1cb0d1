"""How `loom ask` reaches the engine: files in a folder of the stage's job, which a sandbox can be opened to."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from loomfile.model.digest import digest
from loomfile.process.locks import lock, try_lock
from loomfile.state.answers import Answer
from loomfile.state.log import write_whole

VARIABLE = "LOOM_MAILBOX"


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]
    deadline: float

    @property
    def id(self) -> str:
        return digest(self.text, self.choices)


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pause_file = folder / "waiting"

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, job: Path) -> "Mailbox":
        return cls(job / "mailbox")

    def post(self, question: Question) -> None:
        """Leaves a question for the engine. Posting the same one again changes nothing."""
        self.folder.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            write_whole(self.folder / f"{question.id}.question", json.dumps(question).encode(), exclusive=True)

    def unanswered(self) -> Question | None:
        """Returns the unanswered question whose time runs out first."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        questions = []
        for name in names:
            if name.endswith(".question") and name.replace(".question", ".answer") not in names:
                with suppress(ValueError, TypeError, OSError):  # the stage can write anything here
                    text, choices, deadline = json.loads((self.folder / name).read_bytes())
                    question = Question(str(text), tuple(map(str, choices)), float(deadline))
                    questions += [question] if name == f"{question.id}.question" else []
        return min(questions, key=lambda question: question.deadline, default=None)

    def deliver(self, question: Question, answer: Answer) -> None:
        write_whole(self.folder / f"{question.id}.answer", json.dumps(answer._asdict()).encode())

    def answer_to(self, question: Question) -> Answer | None:
        try:
            return Answer(**json.loads((self.folder / f"{question.id}.answer").read_bytes()))
        except FileNotFoundError:
            return None

    def is_waiting(self) -> bool:
        """Whether the job is waiting for a person."""
        with suppress(FileNotFoundError), self.pause_file.open("rb") as file:
            return not try_lock(file)
        return False

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """Pauses the job's timeout: the keeper puts off the deadline for as long as this lock is held."""
        with self.pause_file.open("ab") as file:
            lock(file, shared=True)
            yield
