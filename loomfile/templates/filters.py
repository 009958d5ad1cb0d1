"""The filters, tests and functions that templates may use, and the null that passes through them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from jinja2 import Environment, StrictUndefined, Undefined, pass_context, pass_environment
from jinja2.defaults import DEFAULT_NAMESPACE
from jinja2.filters import FILTERS as DEFAULT_FILTERS
from jinja2.filters import do_indent, make_attrgetter, sync_do_sum
from jinja2.runtime import Context
from jinja2.tests import TESTS as DEFAULT_TESTS

from loomfile.documents import limits
from loomfile.documents.locations import SpecError
from loomfile.documents.values import as_text, describe, plain
from loomfile.templates.resource_limits import FILTER_SIZES, check_output_size, size_checked, with_size_checks
from loomfile.templates.shell import Code, ScriptBuilder

RENDERING = "<rendering>"  # not a name that a template can spell


@dataclass
class Rendering:
    """One rendering's state; Jinja's context holds it under RENDERING."""

    context: Mapping[str, Any]
    builder: ScriptBuilder | None = None  # in a script
    steps: int = 0
    size: int = 0  # of the values written, or added to lists, so far

    def count(self, steps: int) -> None:
        """Counts iterations of a loop. Raises SpecError past the limit."""
        self.steps += steps
        if self.steps > limits.TEMPLATE_STEPS:
            raise SpecError(f"the template's loops turn more than {limits.TEMPLATE_STEPS:,} times")

    def grow(self, size: int) -> None:
        """Adds to the size of the output. Raises SpecError past the limit."""
        self.size += size
        check_output_size(self.size)


class CodeList(list[str]):
    """What `shell` makes of a list: several commands."""


class Null(Undefined):
    """A known name with no value. It is empty as text, as a list and to `default`, and equals none."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Null)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(None)

    def as_plain(self) -> None:
        return None


NULL = Null("a value is null, so it cannot be compared or calculated with; give it a `| default(…)`")


class Unknown(StrictUndefined):
    """An unknown name: an error, unless `default` or `is defined` gets to it first."""

    __slots__ = ()

    def as_plain(self) -> None:
        self._fail_with_undefined_error()


def unknown(explain: Callable[[], SpecError]) -> Unknown:
    """Returns an Unknown that calls `explain` only if it is raised, since that searches for a near name."""
    return Unknown("unknown", exc=lambda _: explain())  # type: ignore[arg-type]


@pass_context
def _counted(context: Context, values: Iterable[Any] | None) -> list[Any]:
    """Returns a loop's elements, counted towards the limit on iterations."""
    elements = [] if values is None else list(islice(values, limits.TEMPLATE_STEPS + 1))
    context[RENDERING].count(len(elements))
    return size_checked(elements) if isinstance(values, Iterator) else elements


def _text(value: Any) -> str:
    """Returns the value as text. Its size is checked here because a filter such as `map` makes its list only now."""
    return value if isinstance(value, str) else as_text(size_checked(plain(value)))


@pass_context  # which also keeps Jinja from writing constant expressions without asking
def written(context: Context, value: Any) -> str:
    """Returns the text that `{{ value }}` writes, or in a script its placeholder."""
    rendering: Rendering = context[RENDERING]
    if isinstance(value, CodeList):
        raise SpecError("`shell` was given a list, which only a whole `verify` or `setup` can be", "Join it first.")
    text = _text(value)
    rendering.grow(len(text))
    return rendering.builder.mark(text) if rendering.builder else text


def _range(*bounds: int) -> range:
    numbers = range(*bounds)
    if numbers[limits.ITEMS :]:
        raise SpecError(f"`range` gives more than the limit of {limits.ITEMS:,} numbers")
    return numbers


def _to_yaml(value: Any) -> str:
    import yaml

    # libyaml's dumper escapes emoji, and the other one ends a bare scalar with "...".
    text = yaml.safe_dump(json.loads(_to_json(value)), sort_keys=False, allow_unicode=True, width=float("inf"))
    return text.removesuffix("\n...\n").removesuffix("\n")


@pass_context
def _file(context: Context, value: Any) -> str:
    rendering: Rendering = context[RENDERING]
    try:
        write = rendering.context["__file__"]
    except KeyError:
        raise SpecError("the `file` filter works only in a stage") from None
    return str(write(_text(value)))


@pass_environment
def _join(environment: Environment, values: Any, d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        values = map(make_attrgetter(environment, attribute), values)
    texts = [] if values is None else [_text(value) for value in values]
    check_output_size(sum(map(len, texts)) + len(d) * len(texts))
    return d.join(texts)


@pass_environment
def _sum(environment: Environment, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns Jinja's `sum`, fed by a generator: summing lists is slow, and only then can the timer interrupt it."""
    return sync_do_sum(environment, (value for value in values), *args, **kwargs)


def _concatenated(*values: Any) -> str:
    texts = [_text(value) for value in values]
    check_output_size(sum(map(len, texts)))
    return "".join(texts)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    absent = value is None or isinstance(value, Undefined)
    return default_value if absent or (boolean and not value) else value


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else len(list(() if value is None else value))


def _from_json(value: Any) -> Any:
    if _is_none(value):
        return NULL
    try:
        return json.loads(_text(value))
    except json.JSONDecodeError as error:
        raise SpecError(f"`from_json` was given {describe(value)}, which is not JSON: {error}") from error


def _from_yaml(value: Any) -> Any:
    from loomfile.documents.reader import parse_data

    text = _text(value)
    try:
        data = parse_data(text)
    except SpecError as error:
        raise SpecError(f"`from_yaml` cannot read {describe(text)}: {error.message}") from error
    return NULL if data is None else data


def _lines(value: Any) -> list[str]:
    return [line.removesuffix("\r") for line in _text(value).split("\n") if line.strip()]


@pass_context
def _shell(context: Context, value: Any, *, _given: bool = False) -> Any:
    data = size_checked(plain(value))
    builder = context[RENDERING].builder
    if isinstance(data, list):
        return CodeList(Code(as_text(each)) for each in data)
    return builder.code(as_text(data), _given) if builder else Code(as_text(data))


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(size_checked(plain(value)), ensure_ascii=False, indent=indent)


def _is_none(value: Any) -> bool:
    return value is None or isinstance(value, Null)


def _null_as(empty: Any, name: str) -> Callable[..., Any]:
    """Returns the Jinja filter `name`, which would refuse null, changed to read null as `empty`."""
    original: Any = DEFAULT_FILTERS[name]

    def lenient(value: Any, *args: Any, **kwargs: Any) -> Any:
        return original(empty if _is_none(value) else value, *args, **kwargs)

    return lenient


# Nothing random: a prompt that differs each time could never be reused.
FILTERS: dict[str, Any] = {name: each for name, each in DEFAULT_FILTERS.items() if name != "random"} | {
    "count": _length,
    "d": _default,
    "default": _default,
    "dictsort": _null_as({}, "dictsort"),
    "file": _file,
    "float": _null_as("", "float"),
    "from_json": _from_json,
    "from_yaml": _from_yaml,
    "indent": lambda value, *args, **kwargs: do_indent(_text(value), *args, **kwargs),
    "int": _null_as("", "int"),
    "join": _join,
    "length": _length,
    "lines": _lines,
    "shell": _shell,
    "string": _text,
    "sum": _sum,
    "to_yaml": _to_yaml,
    "tojson": _to_json,
}
FILTERS = {name: with_size_checks(FILTER_SIZES.get(name), each) for name, each in FILTERS.items()}
FILTERS |= {"_concatenated": _concatenated, "_counted": _counted, "_written": written}
TESTS: dict[str, Any] = {**DEFAULT_TESTS, "none": _is_none, "null": _is_none}
GLOBALS: dict[str, Any] = {
    "dict": dict,
    "namespace": DEFAULT_NAMESPACE["namespace"],
    "null": NULL,
    "range": _range,
}
