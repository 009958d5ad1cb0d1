"""Values that remember where they were written, and the mistakes that point there."""

import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from loomfile.model.errors import FileError, Mistake
from loomfile.spec import limits

SMART_QUOTES = "“”‘’"
SMART_QUOTES_HINT = "Typographic quotes (“ ” ‘ ’) do not quote anything. Use straight ones: \" or '."


class Problem(ValueError):
    """Something wrong with a value. Whoever catches it knows the place, unless `at` says better."""

    def __init__(self, message: str, hint: str = "", at: "Place | None" = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.at = at
        self.others: list[Problem] = []  # found in the same value

    @property
    def sentence(self) -> str:
        return self.message[:1].upper() + self.message[1:] + "."


class File:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text

    @cached_property
    def name(self) -> str:
        return os.path.relpath(self.path)

    @cached_property
    def lines(self) -> list[str]:
        return re.split("[\n\x85\u2028\u2029]", self.text)  # the breaks that libyaml counts


class Place(NamedTuple):
    """Lines and columns count from 0, as in libyaml."""

    file: File
    line: int = 0
    column: int = 0
    last_line: int = 0

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line + 1}"

    @property
    def source(self) -> str:
        return self.file.lines[self.line] if self.line < len(self.file.lines) else ""

    def mistake(self, message: str, hint: str = "") -> Mistake:
        return Mistake(self.file.name, self.line + 1, self.column + 1, self.source, message, hint)

    def find(self, pattern: str, lines_down: int = 0) -> "Place | None":
        """Where in this value the pattern's last group matches, best at or after the given line."""
        search = re.compile(pattern).search
        last = min(self.last_line, len(self.file.lines) - 1)
        in_block = self.file.path.suffix in (".yaml", ".yml") and self.source[self.column :][:1] in ("|", ">")
        for first in (self.line + lines_down + in_block, self.line):
            for line in range(first, last + 1):
                if match := search(self.file.lines[line], self.column if line == self.line else 0):
                    return Place(self.file, line, match.start(match.lastindex or 0), line)
        return None


class Text(str):
    """A scalar as typed. The key that holds it decides whether it means text, a number or a boolean."""

    __slots__ = ("bare", "place")
    place: Place
    bare: bool  # written without quotes


class Seq(list[Any]):
    __slots__ = ("place",)
    place: Place


class Map(dict[Any, Any]):
    """Its keys are Text."""

    __slots__ = ("place",)
    place: Place

    def key_place(self, key: str) -> Place:
        return next((place_of(written, self.place) for written in self if written == key), self.place)

    def value_place(self, key: str) -> Place:
        return getattr(self.get(key), "place", None) or self.key_place(key)


def text_at(place: Place, value: str, bare: bool = False) -> Text:
    text = Text(value)
    text.place, text.bare = place, bare
    return text


def map_at(place: Place, items: Any = ()) -> Map:
    mapping = Map(items)
    mapping.place = place
    return mapping


def place_of(value: object, otherwise: Place) -> Place:
    return getattr(value, "place", otherwise)


def read_file(path: Path) -> File:
    """UTF-8, with or without a BOM, or UTF-16; any line ending becomes a newline."""
    name = os.path.relpath(path)
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise Problem(f"there is no file {name}", did_you_mean(path.name, beside)) from None
    except (OSError, ValueError) as error:
        raise Problem(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    if len(data) > limits.FILE_BYTES:
        raise Problem(f"{name} is larger than the limit of {limits.FILE_BYTES // limits.MIB} MiB")
    encoding = json.detect_encoding(data)
    try:
        return File(path, TextIOWrapper(BytesIO(data), encoding).read())
    except UnicodeError as error:
        place = Place(File(path, TextIOWrapper(BytesIO(data), encoding, "replace").read()))
        at = place._replace(last_line=len(place.file.lines)).find("\ufffd") or place
        raise Problem(f"{name} is not UTF-8 or UTF-16 text", "Save it as UTF-8.", at) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    by_lower = {str(name).lower(): name for name in islice(known, 2000)}
    close = get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=0.7)
    return f"Did you mean `{by_lower[close[0]]}`?" if close else ""


def choose_from(word: str, known: Iterable[str]) -> str:
    """The nearest name, or else the names there are."""
    names = list(islice(known, 2000))
    if not names:
        return ""
    more = ", …" if len(names) > 30 else "."
    return did_you_mean(word, names) or f"Choose from: {', '.join(map(str, names[:30]))}{more}"


class Report:
    """Collects mistakes, so that the user sees them all at once."""

    def __init__(self) -> None:
        self._mistakes: dict[Mistake, None] = {}  # a default or an anchor is wrong once, however often used

    @property
    def is_empty(self) -> bool:
        return not self._mistakes

    def add(self, place: Place, message: str, hint: str = "") -> None:
        self._mistakes[place.mistake(message, hint)] = None
        if len(self._mistakes) >= limits.MISTAKES:
            self.stop(place, f"stopped after {limits.MISTAKES} mistakes")

    def add_problem(self, problem: Problem, place: Place) -> None:
        self.add(problem.at or place, problem.message, problem.hint)

    def stop(self, place: Place, message: str, hint: str = "") -> NoReturn:
        """Give up at a mistake that makes reading on pointless."""
        raise FileError([*self._in_order(), place.mistake(message, hint)])

    def raise_any(self) -> None:
        if self._mistakes:
            raise FileError(self._in_order())

    def _in_order(self) -> list[Mistake]:
        files = list(dict.fromkeys(mistake.file for mistake in self._mistakes))
        return sorted(self._mistakes, key=lambda m: (files.index(m.file), m.line, m.column))
