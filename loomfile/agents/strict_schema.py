"""JSON Schema as OpenAI's strict mode demands it, and the way back.

The endpoint answers 400 unless every node has a type, and every object forbids other properties and
requires all of its own. Only a schema that surely fits is converted; loom validates each answer
against the original, so leaving the flag out costs no safety.
"""

from collections.abc import Mapping
from typing import Any

from loomfile.agents.adapter import Schema

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_KEPT = {
    "description",
    "title",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
}
# These only annotate or narrow a value, so without them every valid answer can still be given.
_DROPPED = {
    "$schema",
    "$id",
    "$comment",
    "default",
    "examples",
    "format",
    "pattern",
    "minLength",
    "maxLength",
    "multipleOf",
    "uniqueItems",
}
_CONVERTED = {"type", "enum", "const", "properties", "required", "additionalProperties", "items"}
# The endpoint's limits are 10 levels, 1,000 enum values and 15,000 characters in one long enum.
_MAX_DEPTH = 10
_MAX_ENUM = 250


class _Inexpressible(Exception):
    pass


def strict(schema: Schema) -> dict[str, Any] | None:
    """The strict form, with optional fields nullable; None if there is none."""
    try:
        return _convert(schema, 1) if schema.get("type") == "object" else None
    except _Inexpressible:
        return None


def without_filler(value: Any, schema: Schema) -> Any:
    """Undo `strict` in an answer: drop the nulls that stand for absent optional fields."""
    if isinstance(value, list):
        return [without_filler(item, schema.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = schema.get("properties", {}), schema.get("required", ())
    return {
        name: without_filler(field, properties.get(name, {}))
        for name, field in value.items()
        if field is not None or name in required
    }


def _convert(node: Any, depth: int) -> dict[str, Any]:
    if not isinstance(node, Mapping) or depth > _MAX_DEPTH or node.keys() - _KEPT - _DROPPED - _CONVERTED:
        raise _Inexpressible
    result = {key: value for key, value in node.items() if key in _KEPT}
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
        result["items"] = _convert(node.get("items"), depth + 1)
    if "object" in types:
        result |= _closed_object(node, depth)
    return result


def _closed_object(node: Schema, depth: int) -> dict[str, Any]:
    properties, required = node.get("properties"), set(node.get("required", ()))
    # Closing a free-form map would leave the model no way to fill it.
    if not properties or node.get("additionalProperties", False) is not False or required - set(properties):
        raise _Inexpressible
    fields = {name: _convert(field, depth + 1) for name, field in properties.items()}
    return {
        "properties": {
            name: field if name in required else {"anyOf": [field, {"type": "null"}]}
            for name, field in fields.items()
        },
        "required": list(fields),
        "additionalProperties": False,
    }
