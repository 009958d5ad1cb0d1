"""What can be told about a script's inputs from its text."""

import re
from collections.abc import Iterable
from functools import lru_cache

WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_COMMAND_BREAK = re.compile(r"[\n;|(`]|(?<![<>])&")
_COMMAND = re.compile(r"\s*(?:(?:if|then|elif|else|while|until|do|!|\{|\w+=[^\s\"']*)\s+)*(\S*)")
# Builtins and small tools that read no credentials, and no file but those that they are given.
_PLAIN_COMMANDS = frozenset(
    {"", ":", "[", "[[", "}", "cd", "done", "echo", "exit", "false", "fi", "for", "printf", "test", "true"}
    | {"cat", "cksum", "cmp", "cp", "cut", "date", "head", "mkdir", "mv", "rm", "seq", "sleep", "sort"}
    | {"grep", "tail", "tee", "touch", "tr", "wc"}
)


def words_in(scripts: Iterable[str]) -> set[str]:
    return {word for script in scripts for word in WORD.findall(script)}


@lru_cache(maxsize=256)
def is_plain(script: str) -> bool:
    """Whether the script can read only what it names. One that is misread counts as able to read anything."""
    commands = (_COMMAND.match(part) for part in _COMMAND_BREAK.split(script))
    return "${!" not in script and all(found and found[1].rstrip(')"') in _PLAIN_COMMANDS for found in commands)


def may_find_files(script: str) -> bool:
    """Whether a plain script can reach files that it does not name, by a glob or by searching a folder."""
    return "*" in script or bool(re.search(r"\b(?:grep|cp) +(?:-\S+ +)*-\w*[rRa]", script))
