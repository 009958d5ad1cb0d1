"""Bounds on what one step of a template makes, since the budget cannot interrupt a step.

Lists and maps are weighed once made. A filter or a method that a number or a second text can blow up is measured
before it runs.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from types import GeneratorType
from typing import Any, TypeVar

from loomfile.documents.limits import MIB, TEMPLATE_OUTPUT, TEMPLATE_VALUE_SIZE, VALUE_SIZE, YAML_DEPTH
from loomfile.documents.locations import SpecError
from loomfile.documents.values import within_limit

T = TypeVar("T")
Size = Callable[..., int]  # takes the same arguments as what it measures

_CONTAINERS: tuple[type[Any], ...] = (list, tuple, dict, type({}.items()), type({}.keys()), type({}.values()))
_PRINTF = re.compile(r"%(?:\([^()]*\))?[-+ #0]*(\*|\d*)(?:\.(\*|\d*))?.")


def weighed(value: T) -> T:
    """A list that holds another twice costs little to make, and double to write, compare or hash."""
    if isinstance(value, _CONTAINERS):
        weight(value)
    return value


def weight(value: Any) -> int:
    """The size of a list or a map with every repeat written out. Raises Problem past the limit."""
    return _weight(value, {}, 1)


def _weight(value: Any, known: dict[int, tuple[int, Any]], depth: int) -> int:
    if depth > YAML_DEPTH:
        raise SpecError(f"the template nests a list or a map more than {YAML_DEPTH} deep")
    total = len(value) * TEMPLATE_VALUE_SIZE
    if total <= TEMPLATE_OUTPUT:
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            if isinstance(each, (str, bytes)):
                total += len(each)
            elif isinstance(each, _CONTAINERS):
                if id(each) not in known:
                    known[id(each)] = _weight(each, known, depth + 1), each  # kept, so that its id is not reused
                total += known[id(each)][0]
            elif isinstance(each, range):
                total += len(each) * TEMPLATE_VALUE_SIZE
    if total > TEMPLATE_OUTPUT:
        message = f"the template makes more than the limit of {TEMPLATE_OUTPUT // MIB} MiB, or about a million values"
        raise SpecError(message, "What a list or a map holds twice counts twice.")
    return total


def check(size: Size, /, *args: Any, **kwargs: Any) -> None:
    with suppress(TypeError):  # the call itself will say what is wrong with its arguments
        within_limit(size(*args, **kwargs))


def bounded(size: Size | None, function: Any) -> Any:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if size:
            check(size, *args[skipped:], **kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, GeneratorType):  # thousands of them, one inside the other, would overflow the C stack
            result = list(result)
        return result if type(result) is str or result is args[skipped] else weighed(result)

    return checked


def _padded(text: Any, width: int = 0, fill: str = "") -> int:
    return width


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    times = str(text).count(str(old))
    return (times if count is None or count < 0 else min(times, count)) * len(str(new))


def _spelled(value: Any, *args: Any, **kwargs: Any) -> int:
    return len(value) * VALUE_SIZE if isinstance(value, str) else 0


def _split(text: Any, sep: str | None = None, maxsplit: int = -1) -> int:
    cuts = sum(map(text.count, [sep] if sep else " \t\n")) if isinstance(text, str) else 0
    return (cuts if maxsplit < 0 else min(cuts, maxsplit)) * VALUE_SIZE


def _wrapped(
    text: Any, width: int = 79, break_long_words: bool = True, wrapstring: str = "", *_: Any, **__: Any
) -> int:
    return (len(text) // max(width, 1) + str(text).count("\n")) * len(wrapstring)


def _stripped(text: Any, chars: str | None = None) -> int:
    """It makes nothing, but searches `chars` for each character that it takes off."""
    return len(str(text)) * (len(chars or "") // 256)


def _longest(values: Iterable[Any]) -> int:
    return max((len(each) for each in values if isinstance(each, str)), default=0)


def _translated(text: str, table: Any) -> int:
    return len(text) * _longest(table.values() if isinstance(table, dict) else table)


def _indented(text: Any, width: int | str = 4, *args: Any, **kwargs: Any) -> int:
    return (str(text).count("\n") + 1) * (len(width) if isinstance(width, str) else width)


def _printed(text: Any, *args: Any, **kwargs: Any) -> int:
    widths = [width for pair in _PRINTF.findall(str(text)) for width in pair if width]
    given = max((abs(each) for each in args if isinstance(each, int)), default=0)
    named = args[0] if args and isinstance(args[0], dict) else kwargs  # a name may be used again and again
    repeats = sum(len(str(named.get(name, ""))) for name in re.findall(r"%\(([^()]*)\)", str(text)))
    return repeats + sum(given if width == "*" else int(width) for width in widths)


def _formatted(text: str, /, *args: Any, **kwargs: Any) -> int:
    from string import Formatter

    fields = [spec for _, _, spec, _ in Formatter().parse(text) if spec is not None]
    specs = " ".join(fields)
    given = re.findall(r"\d+", str((args, kwargs))) if "{" in specs else []
    repeats = max(len(fields) - len(args) - len(kwargs), 0) * _longest((*args, *kwargs.values()))
    return repeats + sum(map(int, re.findall(r"\d+", specs))) + max(map(int, given), default=0)


FILTER_SIZES: dict[str, Size] = {
    "batch": lambda value, linecount, fill_with=None: 0 if fill_with is None else linecount * VALUE_SIZE,
    "center": _padded,
    "format": _printed,
    "from_json": lambda value: _split(value, ","),
    "indent": _indented,
    "lines": lambda value: _split(value, "\n"),
    "list": _spelled,
    "replace": _replaced,
    "round": lambda value, precision=0, method="": abs(precision) * 2000,
    "slice": lambda value, slices, fill_with=None: slices * VALUE_SIZE * 4,
    "sort": _spelled,
    "tojson": lambda value, indent=0: indent and indent * len(str(value)),
    "trim": _stripped,
    "wordwrap": _wrapped,
}
METHOD_SIZES: dict[str, Size] = {
    "center": _padded,
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "format": _formatted,
    "format_map": _formatted,
    "join": lambda text, parts: len(text) * len(parts),
    "ljust": _padded,
    "lstrip": _stripped,
    "replace": _replaced,
    "rjust": _padded,
    "rsplit": _split,
    "rstrip": _stripped,
    "split": _split,
    "splitlines": lambda text, keepends=False: _split(text, "\n"),
    "strip": _stripped,
    "to_bytes": lambda number, length=1, *args, **kwargs: length,
    "translate": _translated,
    "zfill": _padded,
}
