"""Reads as much of bash's grammar as decides what a word is: commands, comments and here-documents."""

import re
from typing import NamedTuple

from loomfile.model.errors import TemplateError
from loomfile.templates.bash_words import HOLE, Hole, Patch, Quoting, WordReader, mark_arithmetic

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


class _Word(NamedTuple):
    text: str
    start: int
    slots: list[Hole]

    @property
    def plain(self) -> str:
        return self.text.strip("\\\"'")


class _Heredoc(NamedTuple):
    delimiter: _Word
    strips_tabs: bool


class CommandReader(WordReader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._heredocs: list[_Heredoc] = []  # their bodies follow the next newline
        self._substitutions = 0

    def commands(self, closed_by_paren: bool = False) -> None:
        words: list[_Word] = []
        while self._next_token():
            if self.take(_PROCESS_SUBSTITUTION):
                self.substitution()
            elif operator := self.take(_REDIRECTION):
                self._redirection(operator.lstrip("0123456789"))
            elif self.text[self.at] not in _WORD_ENDS:
                self._command_word(words)
            else:
                _mark_arguments(words)
                words = []
                if not self.skip(")"):
                    self._operator()
                elif closed_by_paren:
                    return
        _mark_arguments(words)

    def substitution(self) -> None:
        own_slots, heredocs = self.own_slots, self._heredocs
        self.own_slots, self._heredocs = [], []
        self._substitutions += 1
        self.commands(closed_by_paren=True)
        self._substitutions -= 1
        heredocs += self._heredocs
        self.own_slots, self._heredocs = own_slots, heredocs

    def _next_token(self, across_lines: bool = False) -> bool:
        while True:
            self.take(_BLANKS)
            start = self.at
            for hole in re.finditer(HOLE, self.take(_COMMENT)):
                self.slots.append(Hole(start + hole.start(), Quoting.COMMENT))
            if not (across_lines and self._newline()):
                return self.at < len(self.text)

    def _newline(self) -> bool:
        if not self.skip("\n"):
            return False
        heredocs, self._heredocs = self._heredocs, []
        for heredoc in heredocs:
            self._heredoc_body(heredoc)
        return True

    def _operator(self) -> None:
        if self._newline() or self.double_parens():
            return
        if self.take(_CASE_ARM_END):
            self._case_pattern()
        elif self.skip("("):
            self.commands(closed_by_paren=True)
        else:
            self.at += 1

    def _command_word(self, words: list[_Word]) -> None:
        """Adds the next word to `words`, which starts at the command's name."""
        if not words and self.sees("!("):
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
        start, first = self.at, len(self.own_slots)
        if subscripted:
            self.at = self.text.index("[", start) + 1
            subscript = self.balanced("[]", Quoting.BARE)
            if self.sees("=") or self.sees("+="):
                mark_arithmetic(subscript, "an array subscript")
        while char := self.until(_WORD_ENDS + "{", Quoting.BARE):
            before = self.text[self.at - 1] if self.at > start else " "
            if char == "{":
                self._brace()
            elif char == "(" and before == "=" and not regex:
                self._array()
            elif char == "(" and (regex or before in "?*+@!"):
                self.at += 1
                self.balanced("()", Quoting.BARE)
            elif char == "|" and regex:
                self.at += 1
            else:
                break
        return _Word(self.text[start : self.at], start, self.own_slots[first:])

    def _brace(self) -> None:
        start = self.at
        for hole in re.finditer(HOLE, self.take(_SEQUENCE)):
            self.add_slot(start + hole.start(), Quoting.SEQUENCE)
        self.at = max(self.at, start + 1)

    def _array(self) -> None:
        self.skip("(")
        while self._next_token(across_lines=True) and not self.skip(")"):
            if self.take(_PROCESS_SUBSTITUTION):
                self.substitution()
            elif not self._word(subscripted=self.sees("[")).text:
                self.at += 1

    def _case_pattern(self) -> None:
        """Reads through a pattern's `)`, which closes nothing, or through `esac`."""
        self._next_token(across_lines=True)
        if self._word().text == "esac":
            return
        while self._next_token() and not self.skip(")"):
            if not self._word().text:
                self.at += 1

    def _conditional(self) -> None:
        previous = _Word("", self.at, [])
        while self._next_token(across_lines=True):
            word = self._word(regex=previous.text == "=~")
            if word.text == "]]":
                return
            if not word.text:
                self.at += 1
            elif word.text in _COMPARISONS:
                mark_arithmetic(previous.slots, f"[[ {word.text} ]]")
            elif previous.text in _COMPARISONS:
                mark_arithmetic(word.slots, f"[[ {previous.text} ]]")
            elif previous.text == "-v":
                _mark_name(word)
            previous = word

    def _redirection(self, operator: str) -> None:
        self.take(_BLANKS)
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
            mark_arithmetic(target.slots, "the redirection >&")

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
            inner = CommandReader(body)
            inner.until("", Quoting.HEREDOC)
            self.adopt(inner, range(start, end + 1))
        self.skip("\n")

    def _through_delimiter(self, delimiter: str, strips_tabs: bool, line_pattern: re.Pattern[str]) -> int:
        """Reads through the delimiter that ends a here-document, and returns where the body ends."""
        while self.at < len(self.text):
            start = self.at
            line = self.take(line_pattern)
            content = line.lstrip("\t") if strips_tabs else line
            if content.replace("\\\n", "") == delimiter:
                return start
            if self._substitutions and content.startswith(delimiter + ")"):
                self.at -= len(content) - len(delimiter)
                return start
            self.skip("\n")
        return self.at

    def _unquote_heredoc(self, delimiter: _Word, start: int, end: int) -> None:
        """Nothing expands under a quoted delimiter, so unquote it and escape the body instead."""
        longest = max(re.findall("LOOM_END_*", self.text[start:end]), key=len, default="LOOM_END")
        fresh = longest + "_"
        self.patches.append(Patch(delimiter.start, delimiter.start + len(delimiter.text), fresh))
        for match in _LIVE_IN_HEREDOC.finditer(self.text, start, end):
            if match[0] == HOLE:
                self.slots.append(Hole(match.start(), Quoting.LITERAL_HEREDOC))
            else:
                self.patches.append(Patch(match.start(), match.end(), "\\" + match[0]))
        if end < len(self.text):
            self.patches.append(Patch(end, self.at, fresh))


def _mark_arguments(words: list[_Word]) -> None:
    """Marks the arguments that a builtin evaluates."""
    if not any(word.slots for word in words):
        return
    command, arguments = words[0].plain, words[1:]
    declares = command in _DECLARATIONS
    declares_integers = declares and any(re.fullmatch(r"-\w*i\w*", word.plain) for word in arguments)
    for previous, word in zip(words, arguments, strict=False):
        if command == "let":
            mark_arithmetic(word.slots, "let")
        elif declares_integers:
            mark_arithmetic(word.slots, f"{command} -i")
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
    for hole in word.slots:
        offset = hole.at - word.start
        if offset < match.end(1):
            hole.names_variable = True
        elif offset < match.end():
            hole.arithmetic = "an array subscript"
