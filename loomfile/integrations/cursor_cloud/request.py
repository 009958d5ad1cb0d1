"""What the adapter and the driver tell each other."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

KEY_VARIABLE = "CURSOR_API_KEY"


class CloudRequest(NamedTuple):
    """A call, less its prompt, which is the driver's stdin."""

    root: str
    ticket: str
    repeated: bool
    abandoned: Sequence[tuple[str, str | None]]
    session: str | None
    model: str | None
    flags: list[str]
    artifacts: list[str]
    own_files: list[str]
    local_folders: list[str]  # that the prompt may name, and a cloud agent cannot read


class Session(NamedTuple):
    """Where a conversation stood after a reply."""

    agent: str
    run: str
    commit: str  # whose files the reply left; empty if it is not known

    def __str__(self) -> str:
        return "/".join(self)

    @classmethod
    def parse(cls, text: str) -> "Session":
        return cls(*text.split("/"))


def emit(kind: str, **fields: Any) -> None:
    line = json.dumps({"type": kind, **fields})
    if len(key := os.environ.get(KEY_VARIABLE, "").strip()) >= 8:  # a server may quote it in an error
        line = line.replace(json.dumps(key)[1:-1], "***")
    print(line, flush=True)


def say(text: str) -> None:
    emit("activity", text=text)
