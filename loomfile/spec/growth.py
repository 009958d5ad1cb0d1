"""How much a filter or a method is about to make, for those that a number or a second text can blow up."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from loomfile.spec.limits import VALUE_SIZE
from loomfile.spec.values import within_limit

Size = Callable[..., int]  # takes the same arguments as what it measures

_PRINTF = re.compile(r"%(?:\([^()]*\))?[-+ #0]*(\*|\d*)(?:\.(\*|\d*))?.")


def check(size: Size, /, *args: Any, **kwargs: Any) -> None:
    with suppress(TypeError):  # the call itself will say what is wrong with its arguments
        within_limit(size(*args, **kwargs))


def bounded(size: Size, function: Any) -> Any:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(size, *args[skipped:], **kwargs)
        return function(*args, **kwargs)

    return checked


def _padded(text: Any, width: int = 0, fill: str = "") -> int:
    return width


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    times = str(text).count(str(old))
    return (times if count is None or count < 0 else min(times, count)) * len(str(new))


def _indented(text: Any, width: int | str = 4, *args: Any, **kwargs: Any) -> int:
    return (str(text).count("\n") + 1) * (len(width) if isinstance(width, str) else width)


def _printed(text: Any, *args: Any, **kwargs: Any) -> int:
    widths = [width for pair in _PRINTF.findall(str(text)) for width in pair if width]
    given = max((abs(each) for each in args if isinstance(each, int)), default=0)
    return sum(given if width == "*" else int(width) for width in widths)


def _formatted(text: str, /, *args: Any, **kwargs: Any) -> int:
    from string import Formatter

    specs = " ".join(spec for _, _, spec, _ in Formatter().parse(text) if spec)
    given = re.findall(r"\d+", str((args, kwargs))) if "{" in specs else []
    return sum(map(int, re.findall(r"\d+", specs))) + max(map(int, given), default=0)


FILTER_SIZES: dict[str, Size] = {
    "batch": lambda value, linecount, fill_with=None: 0 if fill_with is None else linecount * VALUE_SIZE,
    "center": _padded,
    "format": _printed,
    "indent": _indented,
    "replace": _replaced,
    "round": lambda value, precision=0, method="": abs(precision) * 2000,
    "slice": lambda value, slices, fill_with=None: slices * VALUE_SIZE * 4,
    "tojson": lambda value, indent=0: indent * len(str(value)),
}
METHOD_SIZES: dict[str, Size] = {
    "center": _padded,
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "format": _formatted,
    "format_map": _formatted,
    "join": lambda text, parts: len(text) * len(parts),
    "ljust": _padded,
    "replace": _replaced,
    "rjust": _padded,
    "to_bytes": lambda number, length=1, *args, **kwargs: length,
    "zfill": _padded,
}
