"""Limits the time and memory that one rendering may take, whatever it spends them on.

A timer interrupts the rendering to check both. Python runs the handler only between its own steps, so what a single
step can allocate or walk is bounded separately. Lists and maps have their size checked once made. A filter or a
method whose result a number or a second text can make huge has its size estimated before it runs.
"""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from types import GeneratorType
from typing import Any, TypeVar

from loomfile.documents import limits
from loomfile.documents.locations import SpecError

T = TypeVar("T")

_TICK = 0.01  # seconds of processor time; an ordinary rendering ends before the first
_HINT = "Do the heavy work in a `run` stage, and use its result."

SizeEstimate = Callable[..., int]  # takes the same arguments as what it measures

_CONTAINERS: tuple[type[Any], ...] = (list, tuple, dict, type({}.items()), type({}.keys()), type({}.values()))
_PRINTF = re.compile(r"%(?:\([^()]*\))?[-+ #0]*(\*|\d*)(?:\.(\*|\d*))?.")


class _LimitExceeded(BaseException):
    """Raised by the timer's handler to stop a rendering. Not an Exception, which filters catch."""


@dataclass
class _Baseline:
    """The processor time and memory at the first tick, so that an ordinary rendering measures nothing."""

    started: float = 0
    memory: int = 0


_baseline: _Baseline | None = None  # set while a rendering runs


def run_within_limits(render: Callable[[], T]) -> T:
    """Returns what `render` does. Raises SpecError if it takes too much time or memory."""
    global _baseline
    if _baseline or threading.current_thread() is not threading.main_thread():  # no other thread receives a signal
        return render()
    _install_handler()
    try:
        try:
            _baseline = _Baseline()
            signal.setitimer(signal.ITIMER_PROF, _TICK)
            return render()
        finally:
            _baseline = None
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _LimitExceeded as exceeded:
        message = str(exceeded)
    except MemoryError:
        message = "the template needs more memory than there is"
    raise SpecError(message, _HINT)  # out here, so that no traceback keeps what the template made


@cache
def _install_handler() -> None:
    signal.signal(signal.SIGPROF, _check_usage)


def _check_usage(*_: object) -> None:
    """Handles a tick of the timer. Raises _LimitExceeded if the rendering is over a limit."""
    if _baseline is None:
        return
    import psutil

    memory = psutil.Process().memory_info().rss
    if not _baseline.memory:
        _baseline.started, _baseline.memory = time.thread_time(), memory
    signal.setitimer(signal.ITIMER_PROF, _TICK)
    if memory - _baseline.memory > limits.TEMPLATE_MEMORY:
        raise _LimitExceeded(
            f"the template needs more than the limit of {limits.TEMPLATE_MEMORY // limits.MIB} MiB of memory"
        )
    if time.thread_time() - _baseline.started > limits.TEMPLATE_SECONDS:
        raise _LimitExceeded(f"the template takes more than the limit of {limits.TEMPLATE_SECONDS} s")


def check_output_size(size: int) -> None:
    """Raises SpecError if this many characters are more than a template may give."""
    if size > limits.TEMPLATE_OUTPUT:
        raise SpecError(f"the template gives more than the limit of {limits.TEMPLATE_OUTPUT // limits.MIB} MiB")


def size_checked(value: T) -> T:
    """Returns the value. Raises SpecError if it is a list or a map whose expanded size is over the limit.

    A list that holds another twice costs little to make, and double to write, compare or hash.
    """
    if isinstance(value, _CONTAINERS):
        expanded_size(value)
    return value


def expanded_size(value: Any) -> int:
    """Returns the size of a list or a map with every repeat written out. Raises SpecError past the limit."""
    return _expanded_size(value, {}, 1)


def _expanded_size(value: Any, known: dict[int, tuple[int, Any]], depth: int) -> int:
    if depth > limits.YAML_DEPTH:
        raise SpecError(f"the template nests a list or a map more than {limits.YAML_DEPTH} deep")
    total = len(value) * limits.TEMPLATE_VALUE_SIZE
    if total <= limits.TEMPLATE_OUTPUT:
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            if isinstance(each, (str, bytes)):
                total += len(each)
            elif isinstance(each, _CONTAINERS):
                if id(each) not in known:
                    known[id(each)] = _expanded_size(each, known, depth + 1), each  # kept, so that its id is not reused
                total += known[id(each)][0]
            elif isinstance(each, range):
                total += len(each) * limits.TEMPLATE_VALUE_SIZE
    if total > limits.TEMPLATE_OUTPUT:
        limit = limits.TEMPLATE_OUTPUT // limits.MIB
        message = f"the template makes more than the limit of {limit} MiB, or about a million values"
        raise SpecError(message, "What a list or a map holds twice counts twice.")
    return total


def check_estimate(size: SizeEstimate, /, *args: Any, **kwargs: Any) -> None:
    """Raises SpecError if the estimated size of a call with these arguments is over the limit."""
    with suppress(TypeError):  # the call itself will say what is wrong with its arguments
        check_output_size(size(*args, **kwargs))


def with_size_checks(size: SizeEstimate | None, function: Any) -> Any:
    """Returns a filter wrapped so that its size is estimated before it runs, and checked after."""
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes its context or environment first

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if size:
            check_estimate(size, *args[skipped:], **kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, GeneratorType):  # thousands of them, one inside the other, would overflow the C stack
            result = list(result)
        return result if type(result) is str or result is args[skipped] else size_checked(result)

    return checked


def _padded(text: Any, width: int = 0, fill: str = "") -> int:
    return width


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    times = str(text).count(str(old))
    return (times if count is None or count < 0 else min(times, count)) * len(str(new))


def _as_characters(value: Any, *args: Any, **kwargs: Any) -> int:
    return len(value) * limits.VALUE_SIZE if isinstance(value, str) else 0


def _split(text: Any, sep: str | None = None, maxsplit: int = -1) -> int:
    cuts = sum(map(text.count, [sep] if sep else " \t\n")) if isinstance(text, str) else 0
    return (cuts if maxsplit < 0 else min(cuts, maxsplit)) * limits.VALUE_SIZE


def _wrapped(
    text: Any, width: int = 79, break_long_words: bool = True, wrapstring: str = "", *_: Any, **__: Any
) -> int:
    return (len(text) // max(width, 1) + str(text).count("\n")) * len(wrapstring)


def _stripped(text: Any, chars: str | None = None) -> int:
    """Returns the cost of `strip`, which makes nothing but searches `chars` for each character that it takes off."""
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


FILTER_SIZES: dict[str, SizeEstimate] = {
    "batch": lambda value, linecount, fill_with=None: 0 if fill_with is None else linecount * limits.VALUE_SIZE,
    "center": _padded,
    "format": _printed,
    "from_json": lambda value: _split(value, ","),
    "indent": _indented,
    "lines": lambda value: _split(value, "\n"),
    "list": _as_characters,
    "replace": _replaced,
    "round": lambda value, precision=0, method="": abs(precision) * 2000,
    "slice": lambda value, slices, fill_with=None: slices * limits.VALUE_SIZE * 4,
    "sort": _as_characters,
    "tojson": lambda value, indent=0: indent and indent * len(str(value)),
    "trim": _stripped,
    "wordwrap": _wrapped,
}
METHOD_SIZES: dict[str, SizeEstimate] = {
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
