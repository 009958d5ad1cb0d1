"""Reads enough of a bash script to learn how each hole in it is quoted, and whether bash would evaluate it.

That takes quotes and expansions, and as much grammar as decides what a word is: commands, comments and
here-documents. The reader is lenient: what it does not understand is plain text, and syntax errors are left to bash.
"""

import re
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

_WORD_ENDS = " \t\n;&|<>()"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+")
_COMMENT = re.compile(r"#[^\n]*")
_CASE_ARM_END = re.compile(r";;&?|;&")
_PROCESS_SUBSTITUTION = re.compile(r"[<>]\(")
_REDIRECTION = re.compile(r"[0-9]*+(?:<<[<-]?|[<>]&|>[>|]|<>|[<>])|&>>?")
_SEQUENCE = re.compile(r"\{(?:-?[0-9]+|\0)(?:\.\.(?:-?[0-9]+|\0)){1,2}\}")
_SUBSCRIPTED = re.compile(r"[A-Za-z_]\w*+\[", re.ASCII)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*+(?:\[.*\])?\+?=", re.ASCII | re.DOTALL)
_NAME_ARGUMENT = re.compile(r"""([\w\0"']*+)(\[.*?\](?=["']*(?:\+?=|\Z)))?""", re.DOTALL)
_DELIMITER_QUOTES = re.compile(r"""\\\n|\\(.)|\$?'([^']*)'|\$?"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
_LINE = re.compile(r"[^\n]*")
_CONTINUED_LINE = re.compile(r"(?:[^\n\\]|\\.?)*+", re.DOTALL)
_LIVE_IN_HEREDOC = re.compile(r"[\0\\$`]")

# After any of these the command's name is still to come.
_PREFIXES = {"!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "coproc"}
_PREFIXES |= {"builtin", "command", "-p"}
_BODY_OPENERS = {("function", "{"), ("for", "do"), ("select", "do")}
_DECLARATIONS = {"declare", "typeset", "local"}
_COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}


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
    """A position in a script where a value goes, with what surrounds it."""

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


def _mark_arithmetic(holes: Iterable[Hole], construct: str) -> None:
    for hole in holes:
        hole.arithmetic = construct


class _Word(NamedTuple):
    text: str
    start: int
    holes: list[Hole]

    @property
    def plain(self) -> str:
        return self.text.strip("\\\"'")


class _Heredoc(NamedTuple):
    delimiter: _Word
    strips_tabs: bool


class BashReader:
    """Reads one script. After `read_commands`, the results are in `holes` and `patches`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.holes: list[Hole] = []
        self.patches: list[Patch] = []
        # Leaves out the holes in command substitutions: in $(( $(wc -l <HOLE) )) the value is no number.
        self.own_holes: list[Hole] = []
        self._not_arithmetic: set[int] = set()
        self._heredocs: list[_Heredoc] = []  # their bodies follow the next newline
        self._substitutions = 0

    # Commands

    def read_commands(self, closed_by_paren: bool = False) -> None:
        """Reads commands to the end of the text or, with `closed_by_paren`, through the closing parenthesis."""
        words: list[_Word] = []
        while self._next_token():
            if self._take(_PROCESS_SUBSTITUTION):
                self._substitution()
            elif operator := self._take(_REDIRECTION):
                self._redirection(operator.lstrip("0123456789"))
            elif self.text[self.at] not in _WORD_ENDS:
                self._command_word(words)
            else:
                _mark_arguments(words)
                words = []
                if not self._skip(")"):
                    self._operator()
                elif closed_by_paren:
                    return
        _mark_arguments(words)

    def _substitution(self) -> None:
        """Reads the commands after a `$(`, and the closing parenthesis."""
        own_holes, heredocs = self.own_holes, self._heredocs
        self.own_holes, self._heredocs = [], []
        self._substitutions += 1
        self.read_commands(closed_by_paren=True)
        self._substitutions -= 1
        heredocs += self._heredocs
        self.own_holes, self._heredocs = own_holes, heredocs

    def _next_token(self, across_lines: bool = False) -> bool:
        """Skips blanks and comments, and returns whether any text is left."""
        while True:
            self._take(_BLANKS)
            start = self.at
            for hole in re.finditer(HOLE, self._take(_COMMENT)):
                self.holes.append(Hole(start + hole.start(), Quoting.COMMENT))
            if not (across_lines and self._newline()):
                return self.at < len(self.text)

    def _newline(self) -> bool:
        if not self._skip("\n"):
            return False
        heredocs, self._heredocs = self._heredocs, []
        for heredoc in heredocs:
            self._heredoc_body(heredoc)
        return True

    def _operator(self) -> None:
        if self._newline() or self._double_parens():
            return
        if self._take(_CASE_ARM_END):
            self._case_pattern()
        elif self._skip("("):
            self.read_commands(closed_by_paren=True)
        else:
            self.at += 1

    def _command_word(self, words: list[_Word]) -> None:
        """Adds the next word to `words`, which starts at the command's name."""
        if not words and self._peek("!("):
            self.at += 1  # a negated subshell, where elsewhere it would be a pattern
            return
        word = self._word(subscripted=not words and bool(_SUBSCRIPTED.match(self.text, self.at)))
        if words:
            words.append(word)
            if (words[0].text, word.text) in _BODY_OPENERS:
                words.clear()
        elif word.text == "[[":
            self._conditional()
        elif word.text == "case":
            for _subject_then_in in range(2):
                self._next_token(across_lines=True)
                self._word()
            self._case_pattern()
        elif word.text not in _PREFIXES and not _ASSIGNMENT.match(word.text):
            words.append(word)

    def _word(self, subscripted: bool = False, regex: bool = False) -> _Word:
        start, first = self.at, len(self.own_holes)
        if subscripted:
            self.at = self.text.index("[", start) + 1
            subscript = self._balanced("[]", Quoting.BARE)
            if self._peek("=") or self._peek("+="):
                _mark_arithmetic(subscript, "an array subscript")
        while char := self._until(_WORD_ENDS + "{", Quoting.BARE):
            before = self.text[self.at - 1] if self.at > start else " "
            if char == "{":
                self._brace()
            elif char == "(" and before == "=" and not regex:
                self._array()
            elif char == "(" and (regex or before in "?*+@!"):
                self.at += 1
                self._balanced("()", Quoting.BARE)
            elif char == "|" and regex:
                self.at += 1
            else:
                break
        return _Word(self.text[start : self.at], start, self.own_holes[first:])

    def _brace(self) -> None:
        start = self.at
        for hole in re.finditer(HOLE, self._take(_SEQUENCE)):
            self._add_hole(start + hole.start(), Quoting.SEQUENCE)
        self.at = max(self.at, start + 1)

    def _array(self) -> None:
        self._skip("(")
        while self._next_token(across_lines=True) and not self._skip(")"):
            if self._take(_PROCESS_SUBSTITUTION):
                self._substitution()
            elif not self._word(subscripted=self._peek("[")).text:
                self.at += 1

    def _case_pattern(self) -> None:
        """Reads through a pattern's `)`, which closes nothing, or through `esac`."""
        self._next_token(across_lines=True)
        if self._word().text == "esac":
            return
        while self._next_token() and not self._skip(")"):
            if not self._word().text:
                self.at += 1

    def _conditional(self) -> None:
        """Reads the inside of `[[ … ]]`, and marks the operands that bash evaluates."""
        previous = _Word("", self.at, [])
        while self._next_token(across_lines=True):
            word = self._word(regex=previous.text == "=~")
            if word.text == "]]":
                return
            if not word.text:
                self.at += 1
            elif word.text in _COMPARISONS:
                _mark_arithmetic(previous.holes, f"[[ {word.text} ]]")
            elif previous.text in _COMPARISONS:
                _mark_arithmetic(word.holes, f"[[ {previous.text} ]]")
            elif previous.text == "-v":
                _mark_name(word)
            previous = word

    def _redirection(self, operator: str) -> None:
        self._take(_BLANKS)
        target = self._word()
        if operator in ("<<", "<<-"):
            if HOLE in target.text:
                raise TemplateError(
                    "a value cannot be a here-document's delimiter",
                    "Use a fixed word such as EOF: no value in the body can end the document early.",
                )
            self._heredocs.append(_Heredoc(target, strips_tabs=operator == "<<-"))
        elif operator == ">&":
            # Bash expands this target a second time if it is not a number.
            _mark_arithmetic(target.holes, "the redirection >&")

    def _heredoc_body(self, heredoc: _Heredoc) -> None:
        written = heredoc.delimiter.text
        delimiter = _DELIMITER_QUOTES.sub(lambda match: match[1] or match[2] or match[3] or "", written)
        literal = delimiter != written.replace("\\\n", "")
        start = self.at
        end = self._through_delimiter(delimiter, heredoc.strips_tabs, _LINE if literal else _CONTINUED_LINE)
        body = self.text[start:end]
        if HOLE in body and literal:
            self._unquote_heredoc(heredoc.delimiter, start, end)
        elif HOLE in body:
            inner = BashReader(body)
            inner._until("", Quoting.HEREDOC)
            self._adopt(inner, range(start, end + 1))
        self._skip("\n")

    def _through_delimiter(self, delimiter: str, strips_tabs: bool, line_pattern: re.Pattern[str]) -> int:
        """Reads through the delimiter that ends a here-document, and returns where the body ends."""
        while self.at < len(self.text):
            start = self.at
            line = self._take(line_pattern)
            content = line.lstrip("\t") if strips_tabs else line
            if content.replace("\\\n", "") == delimiter:
                return start
            if self._substitutions and content.startswith(delimiter + ")"):
                self.at -= len(content) - len(delimiter)
                return start
            self._skip("\n")
        return self.at

    def _unquote_heredoc(self, delimiter: _Word, start: int, end: int) -> None:
        """Unquotes a here-document's delimiter and escapes its body instead, since nothing expands under quotes."""
        longest = max(re.findall("LOOM_END_*", self.text[start:end]), key=len, default="LOOM_END")
        fresh = longest + "_"
        self.patches.append(Patch(delimiter.start, delimiter.start + len(delimiter.text), fresh))
        for match in _LIVE_IN_HEREDOC.finditer(self.text, start, end):
            if match[0] == HOLE:
                self.holes.append(Hole(match.start(), Quoting.LITERAL_HEREDOC))
            else:
                self.patches.append(Patch(match.start(), match.end(), "\\" + match[0]))
        if end < len(self.text):
            self.patches.append(Patch(end, self.at, fresh))

    # Words: quotes and expansions

    def _peek(self, prefix: str) -> bool:
        """Whether `prefix` comes next."""
        return self.text.startswith(prefix, self.at)

    def _skip(self, prefix: str) -> bool:
        """Reads `prefix` if it comes next, and returns whether it did."""
        found = self._peek(prefix)
        if found:
            self.at += len(prefix)
        return found

    def _take(self, pattern: re.Pattern[str]) -> str:
        """Reads and returns what the pattern matches here, or ""."""
        match = pattern.match(self.text, self.at)
        if not match:
            return ""
        self.at = match.end()
        return match[0]

    def _add_hole(self, at: int, quoting: Quoting) -> None:
        hole = Hole(at, quoting)
        self.holes.append(hole)
        self.own_holes.append(hole)

    def _until(self, stops: str, quoting: Quoting) -> str:
        """Reads up to the first unquoted character of `stops` and returns it, or "" at the end."""
        while match := _SPECIAL.search(self.text, self.at):
            char = match[0]
            if char in stops:
                self.at = match.start()
                return char
            self.at = match.end()
            if char == HOLE:
                self._add_hole(match.start(), quoting)
            elif char == "\\":
                self._after_backslash(quoting)
            elif char == "$":
                self._after_dollar(quoting)
            elif char == "`":
                self._after_backtick(quoting)
            elif char == '"' and quoting is not Quoting.HEREDOC:
                self._through('"', Quoting.DOUBLE)
            elif char == "'" and quoting in _UNQUOTED:
                self._literal(_IN_SINGLE, Quoting.SINGLE)
            elif char == "'" and quoting in (Quoting.DEFAULT, Quoting.ARITHMETIC):
                self._through("'", Quoting.HEREDOC)  # these hide a closing bracket, but quote nothing
        self.at = len(self.text)
        return ""

    def _through(self, stops: str, quoting: Quoting) -> str:
        """Reads as `_until` does, and the stop character too."""
        char = self._until(stops, quoting)
        self.at += len(char)
        return char

    def _balanced(self, brackets: str, quoting: Quoting) -> list[Hole]:
        """Reads through the bracket that closes the one just read, and returns the holes inside."""
        first, depth = len(self.own_holes), 1
        while depth and (char := self._through(brackets, quoting)):
            depth += 1 if char == brackets[0] else -1
        return self.own_holes[first:]

    def _double_parens(self) -> bool:
        """Reads `((...))`, unless it turns out to be two subshells, as `((a); b)` is."""
        start, holes, own_holes, patches = self.at, len(self.holes), len(self.own_holes), len(self.patches)
        if start in self._not_arithmetic or not self._skip("(("):
            return False
        inside = self._balanced("()", Quoting.ARITHMETIC)
        if self._skip(")"):
            _mark_arithmetic(inside, "(( ))")
            return True
        self._not_arithmetic.add(start)
        self.at = start
        del self.holes[holes:], self.own_holes[own_holes:], self.patches[patches:]
        return False

    def _adopt(self, inner: Self, offsets: Sequence[int]) -> None:
        """Takes over what was found in a part of the text; `offsets` maps its positions to ours."""
        for hole in inner.holes:
            hole.at = offsets[hole.at]
        self.holes += inner.holes
        self.patches += [Patch(offsets[start], offsets[end], text) for start, end, text in inner.patches]

    def _replace_last_char(self, text: str) -> None:
        self.patches.append(Patch(self.at - 1, self.at, text))

    def _after_backslash(self, quoting: Quoting) -> None:
        if self._peek(HOLE):
            # As before a letter: bash drops the backslash when bare, and keeps it in quotes.
            self._replace_last_char("" if quoting in _UNQUOTED else "\\\\")
        elif self.at < len(self.text):
            self.at += 1

    def _after_dollar(self, quoting: Quoting) -> None:
        if self._peek(HOLE) or (quoting in _UNQUOTED and self._peek("\\" + HOLE)):
            self._replace_last_char("\\$")
        elif self._skip("$") or self._double_parens():
            pass
        elif self._skip("("):
            self._substitution()
        elif self._skip("["):
            _mark_arithmetic(self._balanced("[]", Quoting.ARITHMETIC), "$[ ]")
        elif self._skip("{"):
            self._parameter(quoted=quoting not in _UNQUOTED)
        elif quoting not in (Quoting.DOUBLE, Quoting.HEREDOC) and self._skip("'"):
            self._literal(_IN_ANSI_C, Quoting.ANSI_C)

    def _literal(self, special: re.Pattern[str], quoting: Quoting) -> None:
        for match in special.finditer(self.text, self.at):
            if match[0] == "'":
                self.at = match.end()
                return
            if match[0] == "\\" + HOLE:
                self.patches.append(Patch(match.start(), match.start() + 1, "\\\\"))
            if match[0].endswith(HOLE):
                self._add_hole(match.end() - 1, quoting)
        self.at = len(self.text)

    def _parameter(self, quoted: bool) -> None:
        self._take(_PARAMETER)
        if self._skip("["):
            _mark_arithmetic(self._balanced("[]", Quoting.ARITHMETIC), "an array subscript")
        if self._peek(HOLE):
            raise TemplateError(
                "a value cannot be part of a variable's name in ${...}",
                "Read an environment variable with `printenv {{ name }}`.",
            )
        if self._take(_DEFAULT):
            self._through("}", Quoting.DEFAULT if quoted else Quoting.BARE)
        elif self._skip(":"):
            first = len(self.own_holes)
            self._through("}", Quoting.ARITHMETIC)
            _mark_arithmetic(self.own_holes[first:], "${name:offset:length}")
        elif self._skip("//") or self._skip("/"):
            if self._through("/}", Quoting.BARE) == "/":
                self._through("}", Quoting.REPLACEMENT)
        else:
            self._through("}", Quoting.BARE)  # a pattern is not quoted by the quotes around its expansion

    def _after_backtick(self, quoting: Quoting) -> None:
        """Reads a command in backticks. Bash removes one level of backslashes, and reads what is left as a script."""
        start = self.at
        body = self._take(_BACKTICKED)
        self._skip("`")
        if HOLE not in body:
            return
        chars = list((_QUOTED_BACKTICK_CHAR if quoting is Quoting.DOUBLE else _BACKTICK_CHAR).finditer(body))
        inner = BashReader("".join(char[0][-1] for char in chars))
        inner.read_commands()
        for hole in inner.holes:
            hole.backticks += 1
        inner.patches = [patch._replace(text=escape_for_backticks(patch.text)) for patch in inner.patches]
        self._adopt(inner, [*(start + char.start() for char in chars), start + len(body)])


def _mark_arguments(words: list[_Word]) -> None:
    """Marks the arguments that a builtin evaluates."""
    if not any(word.holes for word in words):
        return
    command, arguments = words[0].plain, words[1:]
    declares = command in _DECLARATIONS
    declares_integers = declares and any(re.fullmatch(r"-\w*i\w*", word.plain) for word in arguments)
    for previous, word in zip(words, arguments, strict=False):
        if command == "let":
            _mark_arithmetic(word.holes, "let")
        elif declares_integers:
            _mark_arithmetic(word.holes, f"{command} -i")
        elif (
            declares
            or command == "unset"
            or (command == "read" and not re.fullmatch(r"-\w*[pd]", previous.plain))
            or (command in ("printf", "test", "[") and previous.plain == "-v")
        ):
            _mark_name(word)


def _mark_name(word: _Word) -> None:
    """Marks a word that names a variable, as in `unset "a[1]"` or `declare name=text`."""
    match = _NAME_ARGUMENT.match(word.text)
    assert match
    for hole in word.holes:
        offset = hole.at - word.start
        if offset < match.end(1):
            hole.names_variable = True
        elif offset < match.end():
            hole.arithmetic = "an array subscript"
