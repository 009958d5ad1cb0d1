"""Giving a file's vars their values, and reading its .env files."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import Any

from loomfile.documents.locations import (
    SMART_QUOTES,
    SMART_QUOTES_HINT,
    Scalar,
    SpecError,
    choose_from,
    did_you_mean,
    read_file,
)
from loomfile.documents.reader import parse_data
from loomfile.documents.values import as_text, number_or_text, plain
from loomfile.model.errors import TemplateError, UsageError
from loomfile.spec.fields import boolean, flattened, must_be
from loomfile.spec.models import VarDef
from loomfile.spec.pipeline import Pipeline, Source
from loomfile.templates.syntax import is_literal


def parse_vars(pairs: Sequence[str]) -> dict[str, str]:
    """Returns the values of `--var name=value` and `--var name=@file`. `@@` stands for a leading `@`."""
    given = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"--var {pair} is not a name and a value.", "Write NAME=VALUE or NAME=@FILE.")
        if value.startswith("@@"):
            value = value[1:]
        elif value.startswith("@"):
            try:
                value = read_file(Path(os.path.expanduser(value[1:]))).text.rstrip("\n")
            except SpecError as error:
                hint = error.hint or f"For a value that starts with @, write {name}=@{value}."
                raise UsageError(f"--var {name}: {error.message}.", hint) from error
        given[name] = value
    return given


def is_required(source: Source, name: str) -> bool:
    """Whether the var has no default."""
    written = source.written["vars"][name]
    return written is None or (isinstance(written, dict) and "default" not in written)


def bind_vars(source: Source, given: Mapping[str, Any], env: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Returns every var's value. Raises UsageError with all that are missing or wrong. `env` is what defaults see."""
    definitions = source.file.vars
    errors = [
        f"{source.path.name} has no var `{name}`. {choose_from(name, definitions)}".strip()
        for name in given
        if name not in definitions
    ]
    missing = [name for name in definitions if name not in given and is_required(source, name)]
    for name in missing:
        about = definitions[name].description
        errors.append(f"The var `{name}` needs a value{f': {about}' if about else '.'}")
    values: dict[str, Any] = {}
    context = {"vars": values, "env": env}
    for name, definition in definitions.items():
        # A null that `with` passes on leaves the default in force.
        value = given.get(name)
        try:
            if value is None and is_literal(definition.default):
                value = definition.default
            elif value is None and not errors:  # else it might fail only for want of an earlier var
                value = source.templates.value(definition.default, context)
            values[name] = typed(definition, value)
        except SpecError as error:
            errors.append(f"The var `{name}` {error.message}. {error.hint}".strip())
        except TemplateError as error:
            errors.append(f"The default of the var `{name}`, at {error}")
    if errors:
        flags = " ".join(f"--var {name}=…" for name in missing)
        raise UsageError("\n".join(errors), f"Add {flags}" if missing else "")
    return values


def typed(definition: VarDef, value: Any) -> Any:
    """Returns a value as its var's type. Raises SpecError if it does not fit."""
    if value is None:
        return None
    result = _READERS[definition.type or _implied_type(definition, value)](value)
    if definition.choices is None:
        return result
    for choice in definition.choices:
        if as_text(plain(choice)) == as_text(result) or choice == value:
            return result if definition.type else plain(choice)
    allowed = [as_text(choice) for choice in definition.choices]
    raise must_be(f"one of {', '.join(allowed)}", value, did_you_mean(as_text(value), allowed))


def _implied_type(definition: VarDef, value: Any) -> str:
    """Returns the type of a var that declares none.

    Text from the command line is read as the default is; any other value keeps its own type.
    """
    if isinstance(value, Scalar) or not isinstance(value, str):
        return "any"
    kinds = {bool: "boolean", int: "numeral", float: "numeral", list: "list", dict: "json"}
    return kinds.get(type(plain(definition.default)), "string")


def _integer(value: Any) -> int:
    with suppress(ValueError):
        return int(as_text(value))
    raise must_be("an integer", value)


def _number(value: Any) -> int | float:
    with suppress(SpecError):
        return _integer(value)
    with suppress(ValueError):
        if math.isfinite(number := float(as_text(value))):
            return number
    raise must_be("a number", value)


def _list(value: Any) -> list[Any]:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [part.strip() for part in value.split("\n" if "\n" in value else ",") if part.strip()]
    data = _json(value)
    if isinstance(data, dict):
        raise must_be("a list", value)
    return data if isinstance(data, list) else [data]


def _json(value: Any) -> Any:
    if not isinstance(value, str):
        return plain(value)
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_constant=int)  # int() refuses NaN and Infinity
    try:
        return parse_data(value)
    except SpecError as error:
        raise must_be("JSON or YAML", value, error.sentence) from error


_READERS: dict[str, Any] = {
    "any": plain,
    "boolean": boolean,
    "integer": _integer,
    "json": _json,
    "list": _list,
    "number": _number,
    "numeral": number_or_text,  # a default of 3.11 must not turn a given 3.10 into 3.1
    "string": lambda value: str(as_text(value)),
}


def _env_line_hint(binding: Any) -> str:
    """Returns a hint if a line of an env file is malformed, else "".

    python-dotenv takes any run of characters for a name, such as all of `NAME:value`.
    """
    text = binding.original.string
    if binding.error or "\0" in text:
        return "Check its `=` and its quotes."
    if binding.key is None:
        return ""
    if odd := re.search(r"[^\w.-]", binding.key):
        return f"The name holds U+{ord(odd[0]):04X}. Write letters, digits and `_`, then a plain `=`."
    return SMART_QUOTES_HINT if text.partition("=")[2].lstrip().startswith(tuple(SMART_QUOTES)) else ""


def load_env_files(pipeline: Pipeline) -> dict[str, str]:
    """Returns the variables of `env_file`. A later file wins, and may use an earlier one's as ${NAME}."""
    source = pipeline.graph.source
    if not source.file.env_file:
        return {}
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    texts = []
    for name in flattened(source.written["env_file"]):
        try:
            file = read_file(name.location.file.path.parent / os.path.expanduser(name))
        except SpecError as error:
            hint = error.hint or "Create it, or take it out of `env_file`."
            raise UsageError(f"{name.location}: {error.message}", hint) from error
        for binding in parse_stream(StringIO(file.text)):
            text, line = binding.original
            if hint := _env_line_hint(binding):  # the line is not shown, since it may hold a secret
                line += text[: len(text) - len(text.lstrip())].count("\n")
                raise UsageError(f"{file.name}:{line}: this line is not NAME=value", hint)
        texts.append(file.text)
    values = dotenv_values(stream=StringIO("\n".join(texts)))
    return {name: value for name, value in values.items() if value is not None}
