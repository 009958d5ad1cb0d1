"""What adapters share to start a CLI: checks of a stage's settings, and forms for prompts and permission rules."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from loomfile.agents.adapter import Billing, Call, Sandbox, Terminal

BREAKS_STREAM = "loom could not read the reply"
OWN_SESSION = "loom starts and continues conversations itself"
OWN_FOLDER = "the agent must work in the stage's own folder; see `cwd`"
FIXED_TOOLS = "a read-only stage has a fixed set of tools"
NO_SHELL = "has no shell under `edit`, and cannot be given single commands; `permissions: full` gives it one"
MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 KiB
PREAMBLE = "Your task:\n\n"  # before a prompt that the CLI might take for a command of its own

_NO_PROGRAM = "each entry must start with a program, as in `pnpm *`; to allow any, use `permissions: full`"
_NAMES_PROGRAM = re.compile(r"[^\s*]")
_SURROGATE = re.compile("[\ud800-\udfff]")

# All up to the next `;`, `|`, `&&` or newline that is not quoted.
_SIMPLE_COMMAND = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!&)&(?!&)|[^;|&\n])+""", re.S)
_REDIRECTIONS = re.compile(r"""(?: +\d?>>?&? *[^\s'">]+)+$""")


class Builtin:
    """Base class of the built-in adapters. A subclass sets the attributes below, and adds `launch` and `reader`."""

    name: str
    executable: str
    tested: str | None
    install: str
    login_probe: tuple[str, ...] | None = None
    resumes_elsewhere = False
    forks = False
    efforts: ClassVar[Sequence[str] | None] = None  # None: the levels depend on the model
    no_effort: str | None = None  # why `effort` cannot be set at all
    refused: ClassVar[Mapping[str, str]]  # space-separated flags: why not
    refused_if_read_only: ClassVar[Mapping[str, str]] = {}

    @property
    def terminal(self) -> Terminal | None:
        return None

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        found = []
        if self.no_effort and settings.get("effort"):
            found.append(("effort", self.no_effort))
        if not self.forks:
            found += cannot_fork(self.name, settings)
        if self.efforts:
            found += _unknown_effort(self.name, settings.get("effort"), self.efforts)
        refused = dict(self.refused)
        if settings.get("permissions") == "read-only":
            refused.update(self.refused_if_read_only)
        found += [("allow", _NO_PROGRAM) for rule in settings.get("allow") or () if not _NAMES_PROGRAM.match(rule)][:1]
        flags = flags_of(settings)
        return found + _leading_non_flag(self.name, flags) + _refused_flags(self.name, flags, refused)

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return None

    def sandbox(self, call: Call) -> Sandbox | None:
        return None

    def billing(self, call: Call) -> Billing:
        return Billing()


def use_key(key: str) -> str:
    """Returns the reason for refusing a flag that one of the stage's keys already covers."""
    return f"use the stage's `{key}` key"


def cannot_fork(cli: str, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns an objection if the stage has `continues`, for a CLI that cannot honour it."""
    why = f"{cli} cannot fork a conversation into another folder, as claude, codex and pi can; use `needs`"
    return [("continues", why)] if settings.get("continues") else []


def _refused_flags(cli: str, flags: Iterable[str], refusals: Mapping[str, str]) -> list[tuple[str, str]]:
    """Returns an objection to each flag that is refused, also in the forms `--flag=value` and `-fvalue`.

    `refusals` maps space-separated flags to the reason.
    """
    reasons = {name: why for names, why in refusals.items() for name in names.split()}
    found = (_flag_name(flag) for flag in flags)
    return [("flags", f"{cli} cannot be given {name}: {reasons[name]}") for name in found if name in reasons]


def _flag_name(word: str) -> str:
    if word.startswith("--"):
        return word.partition("=")[0]
    return word[:2] if word.startswith("-") else ""


def flags_of(settings: Mapping[str, Any]) -> list[str]:
    """Returns the stage's `flags` as strings."""
    return [str(flag) for flag in settings.get("flags") or ()]


def _leading_non_flag(cli: str, flags: Sequence[str]) -> list[tuple[str, str]]:
    """Returns an objection if the first word is no flag: the CLI would take it for the prompt or a subcommand."""
    if flags and not flags[0].startswith("-"):
        return [("flags", f"{cli} would not take {flags[0]!r} for a flag; flags start with - or --")]
    return []


def _unknown_effort(cli: str, effort: Any, levels: Sequence[str]) -> list[tuple[str, str]]:
    if effort is None or effort in levels:
        return []
    return [("effort", f"{cli} has no effort {effort!r}; it takes {', '.join(levels)}")]


def option(flag: str, value: object) -> list[str]:
    """Returns `--flag=value` as one argument, or none if there is no value.

    As one argument, a value that starts with `-` is no flag, and a variadic flag takes no more.
    """
    return [f"{flag}={value}"] if value else []


def take_option(flags: Sequence[str], name: str) -> tuple[list[str], list[str]]:
    """Returns the values of a flag, written `name=value` or `name value`, and the other flags."""
    values, others, words = [], [], iter(flags)
    for word in words:
        if word == name:
            values.append(next(words, ""))
        elif word.startswith(f"{name}="):
            values.append(word.partition("=")[2])
        else:
            others.append(word)
    return values, others


def with_system(system: str | None, prompt: str) -> str:
    """Returns the prompt led by the system prompt, for a CLI that has no other way to take one."""
    return f"{system}\n\n{prompt}" if system else prompt


def instructed(call: Call) -> str:
    """Returns the call's prompt, led by the system prompt unless the conversation has had that already."""
    return valid_unicode(with_system(None if call.session else call.system, call.prompt))


def prompt_in_fork(call: Call) -> str:
    """Returns the prompt, led in a fork by the system prompt, for a CLI whose forks keep their parent's instead."""
    return with_system(call.system if call.fork_of else None, call.prompt)


def escape_command(prompt: str) -> str:
    """Returns the prompt, behind a preamble if it starts like one of a CLI's own commands and would be run as one."""
    return PREAMBLE + prompt if prompt.lstrip().startswith(("/", "!")) else prompt


def escape_mentions(prompt: str) -> str:
    """Returns the prompt with a backslash before each `@word`, and a note that says so.

    Some CLIs paste in any file that is named like the word after an `@`, and only a backslash stops them.
    """
    escaped, count = re.subn(r"@(?=\S)", r"\\@", prompt)
    note = "(Backslashes were put before at signs in this message, for transport. Read it without them.)"
    return f"{escaped}\n\n{note}" if count else prompt


def toml(value: object) -> str:
    """Returns a string, a number, a boolean or a list of them as TOML."""
    # JSON is TOML here, except that TOML has no surrogate pairs and wants DEL escaped.
    return valid_unicode(json.dumps(value, ensure_ascii=False)).replace("\x7f", r"\u007f")


def valid_unicode(text: str) -> str:
    """Returns the text with U+FFFD for each byte that was not UTF-8, since models take only Unicode."""
    return _SURROGATE.sub("\ufffd", text)


def allowed_commands(scripts: Iterable[str]) -> list[str]:
    """Returns each script and each command in it, for an allow-list.

    Both are listed because CLIs judge some scripts whole and others command by command.
    """
    pieces = (piece.strip() for script in scripts for piece in (script, *_SIMPLE_COMMAND.findall(script)))
    # `*` is a wildcard with no escape: a line that starts with one would allow any program.
    return [piece for piece in dict.fromkeys(pieces) if re.match(r"[^\s*#][^\s*]*(\s|$)", piece)]


def command_prefixes(scripts: Iterable[str]) -> list[str]:
    """Returns `allowed_commands` without their redirections, for a CLI that takes those off before it compares."""
    return [_REDIRECTIONS.sub("", command) for command in allowed_commands(scripts)]


def command_patterns(commands: Iterable[str], allow: Iterable[str]) -> list[str]:
    """Returns rules in which `*` is any text: each command as it is and with further arguments, then `allow`."""
    return list(dict.fromkeys([*(rule for command in commands for rule in (command, f"{command} *")), *allow]))


def allow_ignored(call: Call, why: str) -> tuple[str, ...]:
    """Returns a notice if the call has `allow`, for a CLI that cannot honour it."""
    return (f"`allow` has no effect: {why}",) if call.allow and call.permissions == "edit" else ()


def folder_pattern(folder: Path) -> str:
    """Returns the permission pattern for everything under a folder.

    `//` starts an absolute pattern; `?` replaces characters that a rule would take for syntax.
    """
    return "/" + re.sub(r"[\\*\[\]()]", "?", str(folder)) + "/**"
