"""The types of the file's values. The same rules check a literal value and a rendered one.

A SpecError that starts with "must" is given its key's name by `validation`.
"""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from loomfile.documents.locations import SMART_QUOTES, SMART_QUOTES_HINT, Map, Scalar, Seq, SpecError, did_you_mean
from loomfile.documents.values import as_text, describe, either, plain
from loomfile.model.durations import DURATION, DURATION_HINT, to_seconds
from loomfile.spec.outputs import Outputs, from_schema, from_short_form
from loomfile.templates.syntax import is_template

Schema = dict[str, Any]

TEXT: Schema = {"type": ["string", "number", "boolean"]}  # an editor's YAML parser reads `3.10` as a number
_TEXTS: Schema = {"type": ["string", "number", "boolean", "array"]}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Rule:
    """Annotates a type with the function that reads it and the JSON Schema of what that accepts."""

    def __init__(self, read: Callable[[Any], Any], schema: Schema) -> None:
        self.read = read
        self.schema = schema

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> Schema:
        return dict(self.schema)


def must_be(wanted: str, value: Any, hint: str = "") -> SpecError:
    """Returns the error "must be …, not …" for a value."""
    if isinstance(value, str) and value[:1] and value[0] in SMART_QUOTES:
        hint = SMART_QUOTES_HINT
    return SpecError(f"must be {wanted}, not {describe(value)}", hint, getattr(value, "location", None))


def text(value: Any) -> str:
    """Returns a scalar as text. Raises SpecError for a list or a map."""
    if isinstance(value, str | int | float):
        return str(as_text(value))
    raise must_be("text", value, "If it holds `: ` or starts with `[` or `{`, put it in quotes.")


def _template(value: Any) -> Any:
    """Returns text that keeps its location, for errors when it is rendered."""
    return value if isinstance(value, Scalar) else text(value)


def _name(value: Any) -> str:
    name = _argument(text(value)).strip()
    if not name or name[0] in SMART_QUOTES:
        raise must_be("a name", value)
    return name


def _argument(value: Any) -> str:
    """Returns text that can be passed to a process. A rendered list or map becomes JSON."""
    word = text(value) if isinstance(value, Seq | Map) else str(as_text(value))
    if "\0" in word:
        raise SpecError("must not hold a NUL character", "Pass such data as a file, with the `file` filter.")
    return word


def boolean(value: Any) -> bool:
    """Returns true, yes, on and their opposites as a boolean. Raises SpecError for anything else."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _BOOLEANS:
        return _BOOLEANS[value.strip().lower()]
    raise must_be("true or false", value)


def _whole(least: int) -> Rule:
    def read(value: Any) -> int:
        if isinstance(value, str | int) and re.fullmatch(r"\s*[0-9]{1,9}\s*", str(value)) and int(value) >= least:
            return int(value)
        raise must_be(f"a whole number, {least} or more", value)

    return Rule(read, {"type": ["integer", "string"], "minimum": least, "pattern": "^[0-9]+$"})


def _amount(value: Any) -> float:
    if re.fullmatch(r"\$?[0-9]{1,9}(\.[0-9]+)?", written := as_text(value).strip()):
        return float(written.removeprefix("$"))
    raise must_be("an amount", value, "Write dollars with a point: 5, 0.50.")


def seconds(value: Any) -> float:
    """Returns a duration in seconds. Raises SpecError if the value is not one."""
    if (length := to_seconds(as_text(value))) is None:
        raise must_be("a duration", value, DURATION_HINT)
    return length


def _timeout(value: Any) -> float:
    if length := seconds(value):
        return length
    raise must_be("longer than zero", value)


def one_of(*allowed: str) -> Rule:
    """Returns the rule for a value that must be one of these words."""

    def read(value: Any) -> str:
        if value in allowed:
            return str(value)
        raise must_be(either(allowed), value, did_you_mean(as_text(value), allowed))

    return Rule(read, {"enum": list(allowed)})


def flattened(value: Any) -> Iterator[Any]:
    """Yields the one value, or a list's elements. An inner list, from an alias or an expression, is spliced in."""
    if isinstance(value, list):
        for element in value:
            yield from flattened(element)
    else:
        yield value


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_name, flattened(value))))


def _choices(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list) and value):
        raise must_be("a list of at least one choice", value, "For example: `choices: [ship, hold]`.")
    return _names(value)


def _globs(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise must_be("a glob or a list of globs", value)
    globs = [_argument(text(each)) for each in flattened(value) if each is not None]
    for glob in globs:
        if glob.strip() == "!" or "\n" in glob.strip() or glob[:1] in tuple(SMART_QUOTES):
            raise must_be("a glob or a list of globs", glob, "To split text into a list, use `| lines`.")
    return tuple(glob.strip("\n") for glob in globs if glob.strip())


def _argv(value: Any) -> tuple[str, ...]:
    argv = tuple(map(_argument, flattened(value)))
    if not argv or not argv[0] or argv[0].startswith("-"):
        hint = "YAML reads a value that starts with `[` as a list; put a shell test in quotes."
        raise SpecError("must start with a program", hint if argv and argv[0] else "")
    return argv


def _command(value: Any) -> list[str]:
    if isinstance(value, str) and " " in value and not is_template(value) and not value.startswith("/"):
        raise must_be("a list of arguments", value, "For example: `command: [aider, --yes]`.")
    _argv(value)
    return ["" if each is None else each for each in flattened(value)]


def _script(value: Any) -> Any:
    if isinstance(value, tuple):  # a Script, already rendered
        return value
    if isinstance(value, str | int | float) and not isinstance(value, Scalar):
        raise SpecError("must be written in the file, since a value is never code", "Or add `| shell`.")
    if not text(value).strip() or value[0] in SMART_QUOTES:
        raise must_be("a shell command", value)
    return value


def _flags(value: Any) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(_argument(each) for each in flattened(value) if each is not None)
    if not isinstance(value, dict):
        raise must_be("a list or a map", value, "For example: `[--max-turns, 10]` or `{max_turns: 10}`.")
    words: list[str] = []
    for key, given in value.items():
        flag = str(key)
        if not flag.startswith("-"):
            dashes = "-" if len(flag) == 1 else "--"
            flag = dashes + flag.replace("_", "-")
        for each in flattened(given):
            data = plain(each)
            if data is True:
                words.append(flag)
            elif data is not None and data is not False:
                words += [flag, _argument(data)]
    return tuple(words)


def _variables(value: Any) -> dict[str, str | None]:
    if not isinstance(value, dict):
        raise must_be("a map of names to values", value, "Write each as `NAME: value`.")
    for name in value:
        if not name or "=" in name or "\0" in name:
            raise must_be("a map of names to values", name, "Write each as `NAME: value`.")
    return {str(name): None if each is None else _argument(each) for name, each in value.items()}


def _map(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    raise must_be("a map", value, "Write each entry as `name: …`, with no `-` before it.")


def _expression(value: Any) -> Any:
    if isinstance(value, str) and value.strip() and isinstance(plain(value), str | bool):
        return value
    raise must_be("an expression", value, "For example: `vars.mode == 'fast'`.")


def _items(value: Any) -> Any:
    if isinstance(value, list) or (isinstance(plain(value), str) and value.strip()):
        return value
    raise must_be("a list, or an expression that gives one", value, "For example: `[a, b]` or `range(3)`.")


def _list(value: Any) -> Any:
    if isinstance(value, list) and value:
        return value
    raise must_be("a list of at least one value", value)


_DURATIONS: Schema = {"type": ["number", "string"], "minimum": 0, "pattern": f"^({DURATION})$"}

Prose = Annotated[str | None, Rule(text, TEXT)]
Template = Annotated[str | None, Rule(_template, TEXT)]
Name = Annotated[str | None, Rule(_name, TEXT)]
Names = Annotated[tuple[str, ...], Rule(_names, _TEXTS)]
Choices = Annotated[tuple[str, ...], Rule(_choices, {"type": "array", "minItems": 1})]
_BOOLEAN = Rule(boolean, {"anyOf": [{"type": "boolean"}, {"enum": list(_BOOLEANS)}]})
Boolean = Annotated[bool, _BOOLEAN]
MaybeBoolean = Annotated[bool | None, _BOOLEAN]
Count = Annotated[int, _whole(0)]
Positive = Annotated[int | None, _whole(1)]
Amount = Annotated[float | None, Rule(_amount, {"type": ["number", "string"], "minimum": 0})]
Delay = Annotated[float | None, Rule(seconds, _DURATIONS)]
Timeout = Annotated[float | None, Rule(_timeout, _DURATIONS)]
Globs = Annotated[tuple[str, ...] | None, Rule(_globs, _TEXTS)]
Paths = Annotated[tuple[str, ...] | None, Rule(_names, _TEXTS)]
Command = Annotated[list[str] | None, Rule(_command, _TEXTS)]
Script = Annotated[Any, Rule(_script, TEXT)]
Scripts = Annotated[tuple[Any, ...], Rule(lambda value: tuple(map(_script, flattened(value))), _TEXTS)]
Run = Annotated[Any, Rule(lambda value: _argv(value) if isinstance(value, list) else _script(value), _TEXTS)]
Flags = Annotated[tuple[str, ...], Rule(_flags, {"type": ["array", "object"]})]
Variables = Annotated[
    dict[str, str | None],
    Rule(_variables, {"type": "object", "additionalProperties": {"type": [*TEXT["type"], "null"]}}),
]
MAP = Rule(_map, {"type": "object"})  # for a map whose entries are validated one by one
AnyMap = Annotated[Any, MAP]
AnyList = Annotated[Any, Rule(_list, {"type": "array", "minItems": 1})]
Expression = Annotated[Any, Rule(_expression, {"type": ["string", "boolean"]})]
Items = Annotated[Any, Rule(_items, {"type": ["array", "string"]})]
ShortOutputs = Annotated[Outputs | None, Rule(from_short_form, {"type": "object", "minProperties": 1})]
SchemaOutputs = Annotated[Outputs | None, Rule(from_schema, {"type": "object"})]
