"""Checks and conversions of a stage's settings that every adapter needs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loomfile.agents.adapter import Call

BREAKS_STREAM = "loom could not read the reply"
OWN_SESSION = "loom starts and continues conversations itself"
OWN_FOLDER = "the agent must work in the stage's own folder; see `cwd`"
FIXED_TOOLS = "a read-only stage has a fixed set of tools"
MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 KiB
PREAMBLE = "Your task:\n\n"  # before a prompt that the CLI might take for a command of its own

_SURROGATE = re.compile("[\ud800-\udfff]")


def use(key: str) -> str:
    return f"use the stage's `{key}` key"


def refused_flags(cli: str, flags: Iterable[str], refusals: Mapping[str, str]) -> list[tuple[str, str]]:
    """`refusals` maps space-separated flags to the reason. `--flag=value` and `-fvalue` count too."""
    reasons = {name: why for names, why in refusals.items() for name in names.split()}
    found = (_flag_name(flag) for flag in flags)
    return [("flags", f"{cli} cannot be given {name}: {reasons[name]}") for name in found if name in reasons]


def _flag_name(word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else word[:2] if word.startswith("-") else ""


def flags_of(settings: Mapping[str, Any]) -> list[str]:
    return [str(flag) for flag in settings.get("flags") or ()]


def stray_word(cli: str, flags: Sequence[str]) -> list[tuple[str, str]]:
    """A word before any flag would be taken for the prompt or a subcommand."""
    if flags and not flags[0].startswith("-"):
        return [("flags", f"{cli} would not take {flags[0]!r} for a flag; flags start with - or --")]
    return []


def unknown_effort(cli: str, effort: Any, levels: Sequence[str]) -> list[tuple[str, str]]:
    if effort is None or effort in levels:
        return []
    return [("effort", f"{cli} has no effort {effort!r}; it takes {', '.join(levels)}")]


def option(flag: str, value: object) -> list[str]:
    """One word, so that a value starting with `-` is no flag and a variadic flag takes no more."""
    return [f"{flag}={value}"] if value else []


def with_system(system: str | None, prompt: str) -> str:
    """For a CLI that has no other way to take a system prompt."""
    return f"{system}\n\n{prompt}" if system else prompt


def instructed(call: Call) -> str:
    """The prompt, led by the system prompt unless the conversation has had that already."""
    return unicode(with_system(None if call.session else call.system, call.prompt))


def as_text(prompt: str) -> str:
    """Keeps a prompt that starts like one of a CLI's own commands from being run as one."""
    return PREAMBLE + prompt if prompt.lstrip().startswith(("/", "!")) else prompt


def without_mentions(prompt: str) -> str:
    """For a CLI that pastes in any file named like the word after an `@`. Only a backslash stops it."""
    escaped, count = re.subn(r"@(?=\S)", r"\\@", prompt)
    note = "(Backslashes were put before at signs in this message, for transport. Read it without them.)"
    return f"{escaped}\n\n{note}" if count else prompt


def toml(value: object) -> str:
    """A string, number, boolean or list of them."""
    # JSON is TOML here, except that TOML has no surrogate pairs and wants DEL escaped.
    return unicode(json.dumps(value, ensure_ascii=False)).replace("\x7f", r"\u007f")


def unicode(text: str) -> str:
    """Models take only Unicode, so each byte that was not UTF-8 becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)
