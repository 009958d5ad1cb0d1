"""What a template says, found without rendering it.

Most templates are text with `{{ a.b.c }}` in it. Those never reach Jinja, whose parser and compiler cost
more than running a short stage.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from loomfile.documents.locations import SourceLocation, SpecError, Text, choose_from, did_you_mean
from loomfile.documents.values import describe

# `{#` opens a comment only before a space or `-`, which leaves bash's `${#list[@]}` alone.
_MARKUP = re.compile(r"\{[{%]|(?<!\$)\{#[-\s]")
_PATH = re.compile(r"\{\{\s*([^\W\d]\w*(?:\.\w+(?:-\w+)*)*)\s*\}\}")
_KEYWORDS = frozenset({"true", "false", "none", "null", "True", "False", "None", "not", "loop", "self"})

Step = str | int | None  # None stands for a subscript that is worked out when rendering


class Reference(NamedTuple):
    """A name from the context and the fields taken from it, such as `stages.plan.text`."""

    path: tuple[Step, ...]
    line: int = 0


class Include(NamedTuple):
    name: str
    line: int


class Parsed(NamedTuple):
    references: tuple[Reference, ...] = ()
    includes: tuple[Include, ...] = ()
    lone: bool = False  # one expression and nothing else but white space
    parts: tuple[str | Reference, ...] = ()  # the whole template, if it does not need Jinja
    tree: Any = None  # Jinja's, if it does


class SyntaxProblem(SpecError):
    def __init__(self, message: str, hint: str = "", line: int = 0, near: str = r"\{[{%#]") -> None:
        super().__init__(message, hint)
        self.line = line
        self.near = near

    def location_in(self, location: SourceLocation) -> SourceLocation:
        return location.find(self.near, self.line) or location


def has_markup(text: str) -> bool:
    return "{" in text and _MARKUP.search(text) is not None


def is_template(value: object) -> bool:
    """Only what a file holds is a template; braces in a rendered value are text."""
    return isinstance(value, Text) and has_markup(value)


def templates_in(value: Any) -> Iterator[Text]:
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from templates_in(element)
    elif is_template(value):
        yield value


def is_literal(value: Any) -> bool:
    return next(templates_in(value), None) is None


@lru_cache(maxsize=65536)
def parse(template: str) -> Parsed:
    if simple := _parse_simple(str(template)):
        return simple
    from loomfile.templates.jinja_syntax import parse_with_jinja

    return parse_with_jinja(str(template))


def braced(expression: str) -> str:
    """The template for an expression that may have been written without braces."""
    template = expression if expression.lstrip().startswith(("{{", "{%")) else f"{{{{ {expression} }}}}"
    hint = "Write one expression, with no braces inside it: `vars.mode == 'fast'`."
    try:
        lone = parse(template).lone
    except SyntaxProblem as problem:
        if template is not expression and has_markup(expression):
            problem.hint = hint
        raise
    if not lone:
        raise SyntaxProblem("this must be a single expression", hint)
    return template


def _parse_simple(template: str) -> Parsed | None:
    parts: list[str | Reference] = []
    references = []
    line = 0
    for index, piece in enumerate(_PATH.split(template)):
        if index % 2:
            path = tuple(int(s) if s.isascii() and s.isdigit() and s == str(int(s)) else s for s in piece.split("."))
            if path[0] in _KEYWORDS:
                return None
            references.append(Reference(path, line))
            parts.append(references[-1])
        elif has_markup(piece) or piece.endswith("{"):
            return None
        elif piece:
            parts.append(piece)
            line += piece.count("\n")
    lone = len(references) == 1 and not any(isinstance(part, str) and part.strip() for part in parts)
    return Parsed(tuple(references), (), lone, tuple(parts))


def dotted(path: tuple[Step, ...]) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{'…' if step is None else step}]" for step in path)
    return "".join(steps).removeprefix(".")


def field(value: Any, step: Any) -> Any:
    """One step of a path. Raises LookupError if there is no such field."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        try:
            return value[step]
        except KeyError:
            if isinstance(step, int):  # a stage or a field may be named `1`
                return value[str(step)]
            raise
    if isinstance(value, list | tuple | str) and isinstance(step, int):
        return value[step]
    raise KeyError(step)


def missing_field(owner: str, value: Any, step: Any) -> SpecError:
    """Why `field` failed. `owner` is the path to the value, where that is known."""
    if owner == "env":
        hint = did_you_mean(str(step), value) or f"Set it, or write `env.{step} | default('…')`."
        return SpecError(f"the environment has no variable `{step}`", hint)
    if isinstance(value, Mapping):
        subject = f"`{owner}`" if owner else "the map"
        return SpecError(f"{subject} has no `{step}`", name_hint(str(step), value))
    subject = f"`{owner}` is {describe(value)}, which" if owner else describe(value)
    return SpecError(f"{subject} has no {'element' if isinstance(step, int) else 'field'} `{step}`")


def unknown_name(name: str, known: Any) -> SpecError:
    return SpecError(f"`{name}` is not known here", choose_from(name, (n for n in known if n[:1] != "_")))


def name_hint(name: str, known: Any) -> str:
    left, minus, right = name.partition("-")
    if minus and left in known:
        return f"To subtract, put spaces around the minus: `{left} - {right}`."
    return choose_from(name, known)
