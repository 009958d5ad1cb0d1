"""A person's answer to a gate. Any process may leave one; the engine alone journals it."""

import getpass
import json
import os
from typing import NamedTuple

from loomfile.state.line import WAKE, Line
from loomfile.state.log import write_whole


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


def read_answer(line: Line, run: str, ask: str) -> Answer | None:
    try:
        return Answer(**json.loads(line.answer(run, ask).read_bytes()))
    except FileNotFoundError:
        return None


def leave_answer(line: Line, run: str, ask: str, answer: Answer) -> bool:
    """False if another answer came first."""
    try:
        write_whole(line.answer(run, ask), json.dumps(answer._asdict()).encode(), exclusive=True)
    except FileExistsError:
        return False
    line.ring(WAKE)
    return True
