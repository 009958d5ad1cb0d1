"""Puts values into a bash script as text, never as code.

The script gets a reference to a shell variable where each value stood, and bash does not parse what a
variable expands to. Quoting the values instead would turn any misreading of the script into an injection;
this way it costs a stray quote. Arithmetic does evaluate text, and so takes only integers.
"""

import os
import re
import shlex
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from loomfile.model.errors import TemplateError
from loomfile.templates.bash import HOLE, BashReader, Hole, Patch, Quoting, escape_for_backticks

_LARGEST_INLINE_VALUE = 4096
_INTEGER = re.compile(r"[-+]?[0-9]+")
_HALF_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for raw bytes
_NEEDS_OCTAL = re.compile(rb"[^ -~]|['\\]")
_CODE_HINT = "If the value is meant as code, and you trust it, write {{ value | shell }}."

_REFERENCES = {
    Quoting.BARE: '"${NAME}"',
    Quoting.SEQUENCE: '"${NAME}"',
    Quoting.SINGLE: "'\"${NAME}\"'",
    Quoting.ANSI_C: "'\"${NAME}\"$'",
    # Bash 5.2 needs quotes here to keep `&` as it is, and up to 4.2 prints them unless they are nested.
    Quoting.REPLACEMENT: '${NAME+"${NAME}"}',
}


class Code(str):
    """Text that is spliced into a script as code: what the `shell` filter returns."""

    __slots__ = ()


class Block(str):
    """What a macro or a block wrote in a script. It reads as any text, and records where its values are."""

    _marked: str  # the underscore hides it from templates


class _BlockAsCode(Block, Code):
    """A block that was given to `shell`: its own text is code, and the values in it are still values."""


class Script(NamedTuple):
    """A rendered bash script, with its values kept apart from its code."""

    code: str  # refers to an unexported shell variable for each of `values`
    values: tuple[str, ...]
    shown: str  # with the values written in, for people and allow-lists; loom never runs it

    @property
    def identity(self) -> tuple[str, tuple[str, ...]]:
        """Returns the part of the script that counts in a cache key."""
        return self.code, self.values

    def files(self, folder: Path, name: str) -> dict[str, bytes]:
        """Returns the files to write into `folder`, by name, for `bash -e -o pipefail folder/name` to run this."""
        files: dict[str, bytes] = {}
        prelude: list[bytes] = []
        for index, value in enumerate(self.values):
            variable, content = _variable(index).encode(), _encode(value)
            # Bash marks quoted text with these two bytes, and old versions mangle them in $'...'.
            if len(content) <= _LARGEST_INLINE_VALUE and b"\x01" not in content and b"\x7f" not in content:
                prelude.append(b"%s=%s; " % (variable, _ansi_c(content)))
                continue
            file = f"{name}.value{index + 1}"
            # With its delimiter there, `read` fails only if the file is missing or cut short.
            files[file] = content + b"\0"
            path = _ansi_c(os.fsencode(folder.absolute() / file))
            # In a multibyte locale `read` takes the delimiter for part of a broken character.
            prelude.append(b"LC_ALL=C IFS= read -r -d '' %s <%s || exit; " % (variable, path))
        # The prelude shares the first line, so that bash's errors give the script's own line numbers.
        files[name] = b"".join(prelude) + _encode(self.code)
        return files


class SetupCommand(NamedTuple):
    run: Script
    reads: tuple[str, ...] | None = None  # the files that it depends on, where the pipeline says


class Service(NamedTuple):
    """A service's rendered scripts: the one that runs it, and the one that tells when it is ready."""

    run: Script
    ready: Script | None


class ScriptBuilder:
    """Builds the Script of one rendering: `mark` each value as it is output, then `finish` the result."""

    def __init__(self) -> None:
        self._values: list[str] = []
        self._secret = ""  # unguessable, so that no value can pose as a placeholder
        self._has_blocks = False

    def mark(self, text: str) -> str:
        """Records a value and returns its placeholder. Code is returned as it is."""
        if isinstance(text, Code):
            return self.marked(text)
        self._values.append(str(text))
        self._secret = self._secret or f"{int.from_bytes(os.urandom(12)):029}"
        return f"{HOLE}{self._secret}{len(self._values) - 1}{HOLE}"

    @staticmethod
    def marked(text: str) -> str:
        """Returns a block with its placeholders again, to go into the script; any other text is unchanged."""
        return text._marked if isinstance(text, Block) else text

    def block(self, marked: str) -> str:
        """Returns a block's text with its values in place of placeholders, which must never reach an expression."""
        pieces, values = self._split(marked)
        if not values:
            return marked
        self._has_blocks = True
        block = Block("".join(piece + value for piece, value in zip(pieces, [*values, ""], strict=True)))
        block._marked = marked
        return block

    def code(self, text: str, given: bool) -> Code:
        """Returns the text as code. Raises TemplateError if that might turn a block's values into code.

        `given` says that the text cannot have been made from a block.
        """
        if isinstance(text, Block):
            code = _BlockAsCode(text)
            code._marked = text._marked
            return code
        if self._has_blocks and not given:
            raise TemplateError(
                "`shell` was given text that may be made from a macro or a block, and cannot tell its values from code",
                "Give `shell` the macro or the block as it is, or a name such as `vars.x`.",
            )
        return Code(text)

    def finish(self, rendered: str) -> Script:
        """Returns the script for the rendered text, with a variable reference in place of each placeholder."""
        pieces, values = self._split(rendered)
        for text in {*pieces, *values}:
            _check_characters(text)
        if not values:
            return Script(rendered, (), rendered)
        return _build_script(HOLE.join(pieces), values)

    def _split(self, text: str) -> tuple[list[str], list[str]]:
        """Returns the pieces of `text` around its placeholders, and the values between them."""
        if not self._secret or self._secret not in text:
            return [text], []
        first, *rest = text.split(HOLE + self._secret)
        pieces, values = [first], []
        for part in rest:
            index, _, piece = part.partition(HOLE)
            values.append(self._values[int(index)])
            pieces.append(piece)
        return pieces, values


@lru_cache(maxsize=32)  # the items of a fan-out share their script
def _read(text: str) -> BashReader:
    reader = BashReader(text)
    try:
        reader.read_commands()
    except RecursionError:
        raise TemplateError("the script nests quotes or brackets too deeply") from None
    return reader


def _build_script(text: str, values: list[str]) -> Script:
    reader = _read(text)
    indexes: dict[str, int] = {}
    references, written = [], []
    for hole, value in zip(sorted(reader.holes, key=lambda hole: hole.at), values, strict=True):
        _check_use(hole, value)
        if hole.quoting is Quoting.SEQUENCE and _INTEGER.fullmatch(value):
            reference = value  # bash expands {1..5} before it expands variables
        else:
            variable = _variable(indexes.setdefault(value, len(indexes)))
            reference = _REFERENCES.get(hole.quoting, "${NAME}").replace("NAME", variable)
        references.append(Patch(hole.at, hole.at + 1, reference))
        written.append(Patch(hole.at, hole.at + 1, _written(hole, value)))
    return Script(_patched(text, references + reader.patches), tuple(indexes), _patched(text, written))


def _check_characters(text: str) -> None:
    if "\0" in text:
        raise TemplateError(
            "a bash script cannot hold a NUL character, nor can a value in it",
            "Pass the value as a file instead: {{ value | file }}.",
        )
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        raise TemplateError(f"a script cannot hold U+{ord(half[0]):04X}, which is half of a character")


def _check_use(hole: Hole, value: str) -> None:
    """Raises TemplateError if bash would evaluate the value where it stands."""
    if hole.arithmetic and not _INTEGER.fullmatch(value):
        message = f"a value in {hole.arithmetic} must be an integer"
    elif hole.names_variable and "[" in value.partition("=")[0]:
        message = "a value that names a shell variable cannot have a subscript"
    else:
        return
    excerpt = repr(value) if len(value) <= 200 else f"a text of {len(value)} characters"
    raise TemplateError(f"{message}, but got {excerpt}", f"Bash would evaluate it. {_CODE_HINT}")


def _written(hole: Hole, value: str) -> str:
    """Returns the value quoted as a person would have typed it there."""
    match hole.quoting:
        case Quoting.BARE | Quoting.REPLACEMENT | Quoting.SEQUENCE:
            value = shlex.quote(value)
        case Quoting.SINGLE:
            value = value.replace("'", "'\\''")
        case Quoting.ANSI_C:
            value = _backslashed(value, "\\'")
        case Quoting.DOUBLE | Quoting.DEFAULT:
            value = _backslashed(value, '\\$`"')
        case Quoting.HEREDOC:
            value = _backslashed(value, "\\$`")
        case Quoting.COMMENT:
            value = value.replace("\n", " ")
    for _ in range(hole.backticks):
        value = escape_for_backticks(value)
    return value


def _backslashed(text: str, chars: str) -> str:
    for char in chars:
        text = text.replace(char, "\\" + char)
    return text


def _patched(text: str, patches: list[Patch]) -> str:
    parts: list[str] = []
    at = 0
    for patch in sorted(patches):
        parts += text[at : patch.start], patch.text
        at = patch.end
    return "".join([*parts, text[at:]])


def _variable(index: int) -> str:
    return f"__loom_{index + 1}"


def _ansi_c(content: bytes) -> bytes:
    """Returns one line of ASCII that bash reads as `content` in any locale."""
    return b"$'%s'" % _NEEDS_OCTAL.sub(lambda match: b"\\%03o" % match[0][0], content)


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
