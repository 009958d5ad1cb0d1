"""Values that carry their source location, and the errors and diagnostics that point there."""

import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from loomfile.documents import limits
from loomfile.model.diagnostics import Diagnostic, FileError
from loomfile.model.errors import UsageError

SMART_QUOTES = "“”‘’"
SMART_QUOTES_HINT = "Typographic quotes (“ ” ‘ ’) do not quote anything. Use straight ones: \" or '."


class SpecError(ValueError):
    """Raised when a value is invalid. The code that catches it supplies the location, unless `at` is set."""

    def __init__(self, message: str, hint: str = "", at: "SourceLocation | None" = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.at = at
        self.others: list[SpecError] = []  # found in the same value

    @property
    def sentence(self) -> str:
        """Returns the message with a capital and a full stop."""
        return self.message[:1].upper() + self.message[1:] + "."


class File:
    """A file's path and decoded text."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text

    @cached_property
    def name(self) -> str:
        return os.path.relpath(self.path)

    @cached_property
    def lines(self) -> list[str]:
        return re.split("[\n\x85\u2028\u2029]", self.text)  # the breaks that libyaml counts


class SourceLocation(NamedTuple):
    """Where a value starts in a file, and its last line. Lines and columns count from 0, as in libyaml."""

    file: File
    line: int = 0
    column: int = 0
    last_line: int = 0

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line + 1}"

    @property
    def source(self) -> str:
        """Returns the text of the line."""
        return self.file.lines[self.line] if self.line < len(self.file.lines) else ""

    def diagnostic(self, message: str, hint: str = "") -> Diagnostic:
        return Diagnostic(self.file.name, self.line + 1, self.column + 1, self.source, message, hint)

    def find(self, pattern: str, lines_down: int = 0) -> "SourceLocation | None":
        """Returns where in this value the pattern's last group matches, or None.

        A match at least `lines_down` lines into the value is preferred.
        """
        search = re.compile(pattern).search
        last = min(self.last_line, len(self.file.lines) - 1)
        in_block = self.file.path.suffix in (".yaml", ".yml") and self.source[self.column :][:1] in ("|", ">")
        for first in (self.line + lines_down + in_block, self.line):
            for line in range(first, last + 1):
                if match := search(self.file.lines[line], self.column if line == self.line else 0):
                    return SourceLocation(self.file, line, match.start(match.lastindex or 0), line)
        return None


class Scalar(str):
    """A YAML scalar as typed. The key that holds it decides whether it means text, a number or a boolean."""

    __slots__ = ("bare", "location")
    location: SourceLocation
    bare: bool  # written without quotes


class Seq(list[Any]):
    """A YAML sequence with its location."""

    __slots__ = ("location",)
    location: SourceLocation


class Map(dict[Any, Any]):
    """A YAML mapping with its location. Its keys are Scalars."""

    __slots__ = ("location",)
    location: SourceLocation

    def key_location(self, key: str) -> SourceLocation:
        """Returns where the key is written, or the map's own location if it is absent."""
        return next((location_of(written, self.location) for written in self if written == key), self.location)

    def value_location(self, key: str) -> SourceLocation:
        """Returns where the key's value is written, or else where the key is."""
        return getattr(self.get(key), "location", None) or self.key_location(key)


def scalar_at(location: SourceLocation, value: str, bare: bool = False) -> Scalar:
    text = Scalar(value)
    text.location, text.bare = location, bare
    return text


def map_at(location: SourceLocation, items: Any = ()) -> Map:
    mapping = Map(items)
    mapping.location = location
    return mapping


def location_of(value: object, otherwise: SourceLocation) -> SourceLocation:
    return getattr(value, "location", otherwise)


def read_file(path: Path) -> File:
    """Returns a file's text, with every line ending as a newline. Raises SpecError if it cannot be read.

    The file may be UTF-8, with or without a BOM, or UTF-16.
    """
    name = os.path.relpath(path)
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise SpecError(f"there is no file {name}", did_you_mean(path.name, beside)) from None
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    if len(data) > limits.FILE_BYTES:
        raise SpecError(f"{name} is larger than the limit of {limits.FILE_BYTES // limits.MIB} MiB")
    encoding = json.detect_encoding(data)
    try:
        return File(path, TextIOWrapper(BytesIO(data), encoding).read())
    except UnicodeError as error:
        location = SourceLocation(File(path, TextIOWrapper(BytesIO(data), encoding, "replace").read()))
        at = location._replace(last_line=len(location.file.lines)).find("\ufffd") or location
        raise SpecError(f"{name} is not UTF-8 or UTF-16 text", "Save it as UTF-8.", at) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a hint that names the nearest known name, or "" if none is near."""
    from difflib import get_close_matches

    by_lower = {str(name).lower(): name for name in islice(known, 2000)}
    close = get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=0.7)
    return f"Did you mean `{by_lower[close[0]]}`?" if close else ""


def choose_from(word: str, known: Iterable[str]) -> str:
    """Returns a hint that names the nearest known name, or else lists them."""
    names = list(islice(known, 2000))
    if not names:
        return ""
    more = ", …" if len(names) > 30 else "."
    return did_you_mean(word, names) or f"Choose from: {', '.join(map(str, names[:30]))}{more}"


class Report:
    """Collects diagnostics, so that the user sees them all at once."""

    def __init__(self) -> None:
        self._diagnostics: dict[Diagnostic, None] = {}  # a default or an anchor is wrong once, however often used

    @property
    def is_empty(self) -> bool:
        return not self._diagnostics

    def add(self, location: SourceLocation, message: str, hint: str = "") -> None:
        self._diagnostics[location.diagnostic(message, hint)] = None
        if len(self._diagnostics) >= limits.DIAGNOSTICS:
            self.stop(location, f"stopped after {limits.DIAGNOSTICS} mistakes")

    def add_error(self, error: SpecError, location: SourceLocation) -> None:
        """Adds an error at its own location, or at `location` if it has none."""
        self.add(error.at or location, error.message, error.hint)

    def stop(self, location: SourceLocation, message: str, hint: str = "") -> NoReturn:
        """Raises FileError with the diagnostics so far and this one, which makes reading on pointless."""
        raise FileError([*self._in_order(), location.diagnostic(message, hint)])

    def stop_at_error(self, error: SpecError) -> NoReturn:
        """Raises for a file that could not be read: UsageError if `error` has no location, else FileError."""
        if error.at is None:
            raise UsageError(error.sentence, error.hint) from error
        self.stop(error.at, error.message, error.hint)

    def raise_any(self) -> None:
        """Raises FileError if there are any diagnostics."""
        if self._diagnostics:
            raise FileError(self._in_order())

    def _in_order(self) -> list[Diagnostic]:
        files = list(dict.fromkeys(diagnostic.file for diagnostic in self._diagnostics))
        return sorted(self._diagnostics, key=lambda each: (files.index(each.file), each.line, each.column))
