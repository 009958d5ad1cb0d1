"""Commands and folders in the forms that CLIs' permission rules take."""

import re
from collections.abc import Iterable
from pathlib import Path

# All up to the next `;`, `|`, `&&` or newline that is not quoted.
_SIMPLE_COMMAND = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!&)&(?!&)|[^;|&\n])+""", re.S)
_REDIRECTIONS = re.compile(r"""(?: +\d?>>?&? *[^\s'">]+)+$""")


def allowed_commands(scripts: Iterable[str]) -> list[str]:
    """CLIs judge some scripts whole and others command by command, so both are listed."""
    pieces = (piece.strip() for script in scripts for piece in (script, *_SIMPLE_COMMAND.findall(script)))
    # `*` is a wildcard with no escape: a line that starts with one would allow any program.
    return [piece for piece in dict.fromkeys(pieces) if re.match(r"[^\s*#][^\s*]*(\s|$)", piece)]


def command_prefixes(scripts: Iterable[str]) -> list[str]:
    """For a CLI that takes a command's redirections off before it compares."""
    return [_REDIRECTIONS.sub("", command) for command in allowed_commands(scripts)]


def below(folder: Path) -> str:
    """`//` starts an absolute pattern; `?` stands in for characters that a rule would take for syntax."""
    return "/" + re.sub(r"[\\*\[\]()]", "?", str(folder)) + "/**"
