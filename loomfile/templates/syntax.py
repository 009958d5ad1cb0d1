"""Recognises and parses templates, without rendering them.

Most templates are text with `{{ a.b.c }}` in it. Those never reach Jinja, whose parser and compiler cost more than
running a short stage.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from loomfile.documents.locations import Scalar
from loomfile.templates.parsed import Parsed, Reference, TemplateParseError

# `{#` opens a comment only before a space or `-`, which leaves bash's `${#list[@]}` alone.
_MARKUP = re.compile(r"\{[{%]|(?<!\$)\{#[-\s]")
_PATH = re.compile(r"\{\{\s*([^\W\d]\w*(?:\.\w+(?:-\w+)*)*)\s*\}\}")
_KEYWORDS = frozenset({"true", "false", "none", "null", "True", "False", "None", "not", "loop", "self"})


def has_markup(text: str) -> bool:
    """Whether the text holds a Jinja expression, tag or comment."""
    return "{" in text and _MARKUP.search(text) is not None


def is_template(value: object) -> bool:
    """Whether the value was written in a file and holds markup. Braces in a rendered value are text."""
    return isinstance(value, Scalar) and has_markup(value)


def templates_in(value: Any) -> Iterator[Scalar]:
    """Yields the templates in a value, at any depth."""
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from templates_in(element)
    elif is_template(value):
        yield value


def is_literal(value: Any) -> bool:
    """Whether the value holds no template at any depth."""
    return next(templates_in(value), None) is None


@lru_cache(maxsize=65536)
def parse(template: str) -> Parsed:
    """Parses a template, with Jinja only if it holds more than plain paths. Raises TemplateParseError."""
    if simple := _parse_simple(str(template)):
        return simple
    from loomfile.templates.jinja_syntax import parse_with_jinja

    return parse_with_jinja(str(template))


def braced(expression: str) -> str:
    """Returns the template for an expression that may lack braces. Raises TemplateParseError unless it is just one."""
    template = expression if expression.lstrip().startswith(("{{", "{%")) else f"{{{{ {expression} }}}}"
    hint = "Write one expression, with no braces inside it: `vars.mode == 'fast'`."
    try:
        lone = parse(template).lone
    except TemplateParseError as error:
        if template is not expression and has_markup(expression):
            error.hint = hint
        raise
    if not lone:
        raise TemplateParseError("this must be a single expression", hint)
    return template


def _parse_simple(template: str) -> Parsed | None:
    """Parses a template of text and plain paths. Returns None for one that needs Jinja."""
    parts: list[str | Reference] = []
    references = []
    line = 0
    for index, piece in enumerate(_PATH.split(template)):
        if index % 2:  # `split` puts each path between two pieces of text
            path = tuple(_index_or_name(step) for step in piece.split("."))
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


def _index_or_name(step: str) -> int | str:
    is_index = step.isascii() and step.isdigit() and step == str(int(step))
    return int(step) if is_index else step
