"""What the adapter and the driver tell each other: the request, the options in its flags, and the driver's events."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

KEY_VARIABLE = "CURSOR_API_KEY"

_SWITCHES = ("auto_create_pr", "skip_reviewer_request", "work_on_current_branch")
_LONGEST_NAME = 100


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
    """Prints one event for the adapter, with the API key hidden."""
    line = json.dumps({"type": kind, **fields})
    if len(key := os.environ.get(KEY_VARIABLE, "").strip()) >= 8:  # a server may quote it in an error
        line = line.replace(json.dumps(key)[1:-1], "***")
    print(line, flush=True)


def say(text: str) -> None:
    """Shows a line of activity to the user."""
    emit("activity", text=text)


class Options(NamedTuple):
    """A stage's `flags`, as options of a cloud agent."""

    repo: str = ""
    ref: str = ""
    pr_url: str = ""
    auto_create_pr: bool = False
    skip_reviewer_request: bool = False
    work_on_current_branch: bool = False
    machine: str = ""
    pool: str = ""
    mode: str = ""
    name: str = ""
    param: tuple[str, ...] = ()

    @property
    def env(self) -> dict[str, str]:
        """Returns the API's `env` field, which is empty for Cursor's own machines."""
        kind = "machine" if self.machine else "pool"
        return {"type": kind, "name": name} if (name := self.machine or self.pool) else {}


def parse_options(flags: Sequence[str]) -> tuple[Options, list[str]]:
    """Returns the options in a stage's flags, and what is wrong with them."""
    values: dict[str, Any] = {}
    wrong = []
    words = list(flags)
    while words:
        flag, joined, value = words.pop(0).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not joined and words and not words[0].startswith("--"):
            value = words.pop(0)
        if not flag.startswith("--") or name not in Options._fields:
            wrong.append(f"has no flag {flag}; it takes {', '.join(map(_flag, Options._fields))}")
        elif name in _SWITCHES:
            values[name] = True
            wrong += [f"takes no value after {flag}"] if value else []
        elif not value:
            wrong.append(f"needs a value after {flag}" + (", such as `default`" if name == "pool" else ""))
        else:
            values[name] = (*values.get(name, ()), value) if name == "param" else value
    options = Options(**values)
    return options, [*wrong, *_contradictions(options)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _contradictions(options: Options) -> Iterator[str]:
    if options.machine and options.pool:
        yield "takes --machine or --pool, not both"
    if options.ref and options.pr_url:
        yield "takes --ref or --pr-url, not both"
    if options.work_on_current_branch and not (options.ref or options.pr_url):
        yield "needs --ref or --pr-url beside --work-on-current-branch, to name the branch that it may push to"
    if options.mode not in ("", "agent", "plan"):
        yield f"has no mode {options.mode!r}; it takes agent, plan"
    if len(options.name) > _LONGEST_NAME:
        yield f"takes a --name of at most {_LONGEST_NAME} characters"
    if any("=" not in param for param in options.param):
        yield "takes each --param as ID=VALUE"
