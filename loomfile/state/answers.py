"""A person's answer to a question. Any process may leave one; the engine alone journals it."""

import getpass
import json
import os
from typing import NamedTuple

from loomfile.state.log import write_whole
from loomfile.state.project import WAKE, Project


class Answer(NamedTuple):
    approved: bool
    message: str = ""
    choice: str | None = None
    by: str = ""
    timed_out: bool = False


def this_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def read_answer(project: Project, run: str, ask: str) -> Answer | None:
    try:
        return Answer(**json.loads(project.answer(run, ask).read_bytes()))
    except FileNotFoundError:
        return None


def leave_answer(project: Project, run: str, ask: str, answer: Answer) -> bool:
    """Stores an answer and wakes the engine. Returns False if another answer came first."""
    try:
        write_whole(project.answer(run, ask), json.dumps(answer._asdict()).encode(), exclusive=True)
    except FileExistsError:
        return False
    project.ring(WAKE)
    return True
