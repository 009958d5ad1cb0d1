"""Reads bash's quotes and expansions, to learn how each hole in a script is quoted.

The reader is lenient: what it does not understand is plain text, and syntax errors are left to bash.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from loomfile.model.errors import TemplateError

HOLE = "\0"  # stands for a value; no script can hold one

_SPECIAL = re.compile(r"""[\0\\$`"'()\[\]{}/;&|<> \t\n]""")
_PARAMETER = re.compile(r"[#!]?(?:\w+|[@*#?$!-])?", re.ASCII)
_DEFAULT = re.compile(r":?[-=?+]")
_IN_SINGLE = re.compile(r"[\0']")
_IN_ANSI_C = re.compile(r"\\.|[\0']", re.DOTALL)
_BACKTICKED = re.compile(r"(?:[^`\\]|\\.)*+", re.DOTALL)
_BACKTICK_CHAR = re.compile(r"\\[\\$`]|.", re.DOTALL)
_QUOTED_BACKTICK_CHAR = re.compile(r'\\[\\$`"]|.', re.DOTALL)


class Quoting(Enum):
    BARE = auto()
    DOUBLE = auto()
    SINGLE = auto()
    ANSI_C = auto()
    HEREDOC = auto()
    LITERAL_HEREDOC = auto()
    DEFAULT = auto()  # the word of a "${x:-word}" that is itself quoted
    REPLACEMENT = auto()  # the last part of ${x/pattern/replacement}
    ARITHMETIC = auto()
    SEQUENCE = auto()  # a bound of {1..5}
    COMMENT = auto()


_UNQUOTED = (Quoting.BARE, Quoting.REPLACEMENT)


@dataclass(slots=True)
class Hole:
    """What surrounds the hole at offset `at`."""

    at: int
    quoting: Quoting
    backticks: int = 0
    arithmetic: str = ""  # names the construct, if bash would evaluate the value
    names_variable: bool = False  # bash would evaluate a subscript that the value brings along


class Patch(NamedTuple):
    """A change to the script's own text, without which a reference would not be expanded."""

    start: int
    end: int
    text: str


def escape_for_backticks(text: str) -> str:
    return text.replace("\\", "\\\\").replace("`", "\\`")


def mark_arithmetic(holes: Iterable[Hole], construct: str) -> None:
    for hole in holes:
        hole.arithmetic = construct


class WordReader(ABC):
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.slots: list[Hole] = []
        self.patches: list[Patch] = []
        # Leaves out the slots in command substitutions: in $(( $(wc -l <HOLE) )) the value is no number.
        self.own_slots: list[Hole] = []
        self._not_arithmetic: set[int] = set()

    @abstractmethod
    def commands(self, closed_by_paren: bool = False) -> None: ...

    @abstractmethod
    def substitution(self) -> None:
        """Reads the commands after a `$(`, and the closing parenthesis."""

    def sees(self, prefix: str) -> bool:
        return self.text.startswith(prefix, self.at)

    def skip(self, prefix: str) -> bool:
        found = self.sees(prefix)
        if found:
            self.at += len(prefix)
        return found

    def take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        if not match:
            return ""
        self.at = match.end()
        return match[0]

    def add_slot(self, at: int, quoting: Quoting) -> None:
        hole = Hole(at, quoting)
        self.slots.append(hole)
        self.own_slots.append(hole)

    def until(self, stops: str, quoting: Quoting) -> str:
        """Reads up to the first unquoted character of `stops` and returns it, or "" at the end."""
        while match := _SPECIAL.search(self.text, self.at):
            char = match[0]
            if char in stops:
                self.at = match.start()
                return char
            self.at = match.end()
            if char == HOLE:
                self.add_slot(match.start(), quoting)
            elif char == "\\":
                self._after_backslash(quoting)
            elif char == "$":
                self._after_dollar(quoting)
            elif char == "`":
                self._after_backtick(quoting)
            elif char == '"' and quoting is not Quoting.HEREDOC:
                self.through('"', Quoting.DOUBLE)
            elif char == "'" and quoting in _UNQUOTED:
                self._literal(_IN_SINGLE, Quoting.SINGLE)
            elif char == "'" and quoting in (Quoting.DEFAULT, Quoting.ARITHMETIC):
                self.through("'", Quoting.HEREDOC)  # these hide a closing bracket, but quote nothing
        self.at = len(self.text)
        return ""

    def through(self, stops: str, quoting: Quoting) -> str:
        char = self.until(stops, quoting)
        self.at += len(char)
        return char

    def balanced(self, brackets: str, quoting: Quoting) -> list[Hole]:
        """Reads through the bracket that closes the one just read."""
        first, depth = len(self.own_slots), 1
        while depth and (char := self.through(brackets, quoting)):
            depth += 1 if char == brackets[0] else -1
        return self.own_slots[first:]

    def double_parens(self) -> bool:
        """Reads `((...))`, unless it turns out to be two subshells, as `((a); b)` is."""
        start, slots, own_slots, patches = self.at, len(self.slots), len(self.own_slots), len(self.patches)
        if start in self._not_arithmetic or not self.skip("(("):
            return False
        inside = self.balanced("()", Quoting.ARITHMETIC)
        if self.skip(")"):
            mark_arithmetic(inside, "(( ))")
            return True
        self._not_arithmetic.add(start)
        self.at = start
        del self.slots[slots:], self.own_slots[own_slots:], self.patches[patches:]
        return False

    def adopt(self, inner: Self, offsets: Sequence[int]) -> None:
        """Takes over what was found in a part of the text; `offsets` maps its positions to ours."""
        for hole in inner.slots:
            hole.at = offsets[hole.at]
        self.slots += inner.slots
        self.patches += [Patch(offsets[start], offsets[end], text) for start, end, text in inner.patches]

    def _replace_last_char(self, text: str) -> None:
        self.patches.append(Patch(self.at - 1, self.at, text))

    def _after_backslash(self, quoting: Quoting) -> None:
        if self.sees(HOLE):
            # As before a letter: bash drops the backslash when bare, and keeps it in quotes.
            self._replace_last_char("" if quoting in _UNQUOTED else "\\\\")
        elif self.at < len(self.text):
            self.at += 1

    def _after_dollar(self, quoting: Quoting) -> None:
        if self.sees(HOLE) or (quoting in _UNQUOTED and self.sees("\\" + HOLE)):
            self._replace_last_char("\\$")
        elif self.skip("$") or self.double_parens():
            pass
        elif self.skip("("):
            self.substitution()
        elif self.skip("["):
            mark_arithmetic(self.balanced("[]", Quoting.ARITHMETIC), "$[ ]")
        elif self.skip("{"):
            self._parameter(quoted=quoting not in _UNQUOTED)
        elif quoting not in (Quoting.DOUBLE, Quoting.HEREDOC) and self.skip("'"):
            self._literal(_IN_ANSI_C, Quoting.ANSI_C)

    def _literal(self, special: re.Pattern[str], quoting: Quoting) -> None:
        for match in special.finditer(self.text, self.at):
            if match[0] == "'":
                self.at = match.end()
                return
            if match[0] == "\\" + HOLE:
                self.patches.append(Patch(match.start(), match.start() + 1, "\\\\"))
            if match[0].endswith(HOLE):
                self.add_slot(match.end() - 1, quoting)
        self.at = len(self.text)

    def _parameter(self, quoted: bool) -> None:
        self.take(_PARAMETER)
        if self.skip("["):
            mark_arithmetic(self.balanced("[]", Quoting.ARITHMETIC), "an array subscript")
        if self.sees(HOLE):
            raise TemplateError(
                "a value cannot be part of a variable's name in ${...}",
                "Read an environment variable with `printenv {{ name }}`.",
            )
        if self.take(_DEFAULT):
            self.through("}", Quoting.DEFAULT if quoted else Quoting.BARE)
        elif self.skip(":"):
            first = len(self.own_slots)
            self.through("}", Quoting.ARITHMETIC)
            mark_arithmetic(self.own_slots[first:], "${name:offset:length}")
        elif self.skip("//") or self.skip("/"):
            if self.through("/}", Quoting.BARE) == "/":
                self.through("}", Quoting.REPLACEMENT)
        else:
            self.through("}", Quoting.BARE)  # a pattern is not quoted by the quotes around its expansion

    def _after_backtick(self, quoting: Quoting) -> None:
        """Bash removes one level of backslashes, and reads what is left as a script."""
        start = self.at
        body = self.take(_BACKTICKED)
        self.skip("`")
        if HOLE not in body:
            return
        chars = list((_QUOTED_BACKTICK_CHAR if quoting is Quoting.DOUBLE else _BACKTICK_CHAR).finditer(body))
        inner = type(self)("".join(char[0][-1] for char in chars))
        inner.commands()
        for hole in inner.slots:
            hole.backticks += 1
        inner.patches = [patch._replace(text=escape_for_backticks(patch.text)) for patch in inner.patches]
        self.adopt(inner, [*(start + char.start() for char in chars), start + len(body)])
