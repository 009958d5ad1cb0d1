"""Plain data, and how it reads as text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loomfile.documents.locations import Scalar, SpecError
from loomfile.model.secrets import MASK

_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")


def number_or_text(text: str) -> int | float | str:
    """Returns the text as a number only if it would be written back the same, so `3.10` and `010` stay text."""
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match[1] else int(text)
        if str(number) == text:
            return number
    return str(text)


def plain(value: Any) -> Any:
    """Returns the value in JSON's types only, without locations. Raises SpecError if it is not data."""
    if isinstance(value, Scalar):
        if not value.bare:
            return str(value)
        return _BOOLEANS[value] if value in _BOOLEANS else number_or_text(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(type(value), "as_plain"):  # a template's null or unknown name
        return value.as_plain()
    if isinstance(value, Mapping):
        return {str(key): plain(value[key]) for key in value}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [plain(element) for element in value]
    if callable(value):
        raise SpecError("the expression gives a function, not a value", "Call it, by adding `()`.")
    raise SpecError(f"the expression gives a {type(value).__name__}, which is not data")


def as_text(value: Any) -> str:
    """Returns the value as text: text is itself, null is empty and the rest is JSON."""
    if isinstance(value, str):
        return value
    value = plain(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def describe(value: Any) -> str:
    """Returns a value in a few words, for a message."""
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        return "a map"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    text = MASK(as_text(value))
    shown = text if len(text) <= 60 else text[:57] + "…"
    if isinstance(value, Scalar) and value.bare and "\n" not in shown:
        return f"`{shown}`"
    return f"the text {json.dumps(shown, ensure_ascii=False)}" if isinstance(value, str) else shown


def either(words: Sequence[str]) -> str:
    """Returns the words as "a, b or c"."""
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]
