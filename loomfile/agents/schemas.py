"""A stage's JSON Schema in the forms that CLIs' own schema flags take.

A schema that a CLI or its endpoint dislikes fails the whole call, so only one that surely fits is
passed on. The prompt asks for the outputs too and loom validates each answer against the original,
so leaving a flag out costs no safety.
"""

import re
from collections.abc import Mapping
from typing import Any

from loomfile.agents.adapter import Schema

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_KEPT = {"description", "title", "minimum", "maximum", "minItems", "maxItems"}
# These only annotate or narrow a value, so without them every valid answer can still be given.
_DROPPED = {
    *("$schema", "$id", "$comment", "default", "examples", "format", "pattern"),
    *("minLength", "maxLength", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
}
_CONVERTED = {"type", "enum", "const", "properties", "required", "additionalProperties", "items"}
_TOOL_ARGUMENT = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# OpenAI's limits are 10 levels, 1,000 enum values and 15,000 characters in one long enum.
_MAX_DEPTH = 10
_MAX_ENUM = 250


class _Inexpressible(Exception):
    """Raised when a schema cannot be put in the form that is asked for."""


def for_tool(schema: Schema) -> dict[str, Any] | None:
    """Returns the schema in the form for a tool's input, or None if it has no such form.

    Claude Code 2.1.358 exits on a keyword or a `$schema` later than draft 7, and on a pattern that is not
    JavaScript's. Anthropic's API takes only an object whose fields have plain names.
    """
    names = schema.get("properties", ())
    if schema.get("type") != "object" or not all(_TOOL_ARGUMENT.fullmatch(str(name)) for name in names):
        return None
    try:
        return _basic(schema)
    except _Inexpressible:
        return None


def strict(schema: Schema) -> dict[str, Any] | None:
    """Returns the schema in the form for OpenAI's strict mode, or None if it has no such form.

    Every node needs a type, and every object must forbid other properties and require all of its own; so an optional
    field becomes a nullable one.
    """
    try:
        return _strict(schema, 1) if schema.get("type") == "object" else None
    except _Inexpressible:
        return None


def without_null_optionals(value: Any, schema: Schema) -> Any:
    """Returns an answer without the nulls that stand for absent optional fields, which undoes `strict`."""
    if isinstance(value, list):
        return [without_null_optionals(item, schema.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = schema.get("properties", {}), schema.get("required", ())
    return {
        name: without_null_optionals(field, properties.get(name, {}))
        for name, field in value.items()
        if field is not None or name in required
    }


def _supported(node: Any) -> Schema:
    """Returns the node, or raises _Inexpressible if it has a keyword that is not handled here."""
    if not isinstance(node, Mapping) or node.keys() - _KEPT - _DROPPED - _CONVERTED:
        raise _Inexpressible
    return node


def _basic(node: Any) -> dict[str, Any]:
    result = {key: value for key, value in _supported(node).items() if key not in _DROPPED}
    if "properties" in result:
        result["properties"] = {name: _basic(field) for name, field in result["properties"].items()}
    for key in ("items", "additionalProperties"):
        if not isinstance(result.get(key, True), bool):
            result[key] = _basic(result[key])
    return result


def _strict(node: Any, depth: int) -> dict[str, Any]:
    if depth > _MAX_DEPTH:
        raise _Inexpressible
    result = {key: value for key, value in _supported(node).items() if key in _KEPT}
    choices = [node["const"]] if "const" in node else list(node.get("enum", ()))
    if len(choices) > _MAX_ENUM or any(type(choice) not in _SCALARS for choice in choices):
        raise _Inexpressible
    declared = node.get("type") or sorted({_SCALARS[type(choice)] for choice in choices})
    types = [declared] if isinstance(declared, str) else list(declared)
    if not types:
        raise _Inexpressible
    result["type"] = types[0] if len(types) == 1 else types
    if choices:
        result["enum"] = choices
    if "array" in types:
        result["items"] = _strict(node.get("items"), depth + 1)
    if "object" in types:
        result |= _closed_object(node, depth)
    return result


def _closed_object(node: Schema, depth: int) -> dict[str, Any]:
    properties, required = node.get("properties"), set(node.get("required", ()))
    # Closing a free-form map would leave the model no way to fill it.
    if not properties or node.get("additionalProperties", False) is not False or required - set(properties):
        raise _Inexpressible
    fields = {name: _strict(field, depth + 1) for name, field in properties.items()}
    return {
        "properties": {
            name: field if name in required else {"anyOf": [field, {"type": "null"}]} for name, field in fields.items()
        },
        "required": list(fields),
        "additionalProperties": False,
    }
