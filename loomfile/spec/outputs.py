"""A stage's typed outputs: the short form, and checking a value against the schema."""

import json
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from loomfile.documents.locations import SpecError, did_you_mean
from loomfile.documents.values import describe, plain
from loomfile.model.secrets import MASK
from loomfile.templates.parsed import dotted
from loomfile.templates.syntax import is_literal, is_template

Schema = dict[str, Any]

_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPES = tuple(_TYPE_OF.values())
_TYPE_WORDS = {
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_OTHER_SPELLINGS = {"str": "string", "text": "string", "int": "integer", "float": "number", "bool": "boolean"}
_FORMS = "Use string, integer, number, boolean, list[T], a list of allowed values, or a map of fields."
_MAX_ERRORS = 20


class Outputs:
    """The JSON Schema of a stage's outputs."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outputs) and self.schema == other.schema

    def __repr__(self) -> str:
        return f"Outputs({self.schema!r})"

    def problems(self, value: Any) -> list[str]:
        """Returns what is wrong with a value, in words for the agent."""
        from referencing.exceptions import Unresolvable

        try:
            errors = self._validator.iter_errors(self._optional(value, self.schema, fill=False))
            found = [text for error in islice(errors, _MAX_ERRORS) for text in _explain(error)]
        except RecursionError:
            return ["the value is nested too deeply, or the schema refers to itself without end"]
        except Unresolvable as error:
            return [f"the schema refers to `{error.ref}`, which is not in it"]
        return list(dict.fromkeys(found))

    def fill(self, value: Any) -> Any:
        """Returns the value with None for each absent optional field, at any depth."""
        return self._optional(value, self.schema, fill=True)

    def allows(self, kind: str) -> bool:
        """Whether the value may be of this JSON Schema type."""
        return not self._types or kind in self._types

    def resembles(self, value: Any) -> bool:
        """Whether a value, right or wrong, could be meant as these outputs: it has their type and a field of theirs."""
        if isinstance(value, dict):
            return self.allows("object") and self._has_a_field(value)
        if isinstance(value, list):
            return self.allows("array") and (not value or any(map(self._has_a_field, value)))
        return False

    def _has_a_field(self, value: Any) -> bool:
        return not self.field_names or (isinstance(value, dict) and any(name in value for name in self.field_names))

    @cached_property
    def field_names(self) -> list[str]:
        """Returns the declared fields of the value or, for a list, of its elements."""
        parts = self._parts(self.schema)
        parts += [inner for part in parts for inner in self._parts(part.get("items"))]
        return list(dict.fromkeys(name for part in parts for name in part.get("properties", ())))

    @cached_property
    def _types(self) -> set[str]:
        declared = [part["type"] for part in self._parts(self.schema) if "type" in part]
        return {kind for each in declared for kind in ([each] if isinstance(each, str) else each)}

    def _parts(self, schema: Any) -> list[Schema]:
        """Returns the schema, and those that it refers to or combines."""
        found: dict[int, Schema] = {}
        unvisited = [schema]
        while unvisited:
            part = unvisited.pop()
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                unvisited.append(_target(self.schema, part.get("$ref")))
                unvisited += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
        return list(found.values())

    @cached_property
    def _validator(self) -> Any:
        from referencing import Registry

        return _dialect(self.schema)(self.schema, registry=Registry())  # an empty registry fetches nothing

    def _optional(self, value: Any, schema: Any, fill: bool) -> Any:
        """Returns the value with every null or absent optional field made null (`fill`) or absent.

        The two mean the same.
        """
        if not isinstance(schema, dict):
            return value
        for part in (_target(self.schema, schema.get("$ref")), *schema.get("allOf", ())):
            value = self._optional(value, part, fill)
        if isinstance(value, list):
            return [self._optional(element, schema.get("items"), fill) for element in value]
        if not isinstance(value, dict):
            return value
        fields = schema.get("properties", {})
        optional = [name for name in fields if name not in schema.get("required", ())]
        result = {name: self._optional(each, fields.get(name), fill) for name, each in value.items()}
        if fill:
            return result | {name: None for name in optional if name not in result}
        return {name: each for name, each in result.items() if each is not None or name not in optional}


def from_short_form(fields: Any) -> Outputs:
    """Returns the outputs that the `outputs` key declares. Raises SpecError, with any further errors in `others`."""
    if not isinstance(fields, dict) or not fields:
        hint = "For example: `outputs: {verdict: [pass, revise], notes: string}`."
        raise SpecError(f"`outputs` must be a map of field names to types, not {describe(fields)}", hint)
    errors: list[SpecError] = []
    schema = _compile(fields, fields, errors)
    if errors:
        errors[0].others = errors[1:]
        raise errors[0]
    return Outputs(schema)


def _compile(form: Any, near: Any, errors: list[SpecError]) -> Schema:
    """Returns the JSON Schema for one type in the short form, and adds what is wrong to `errors`."""

    def refuse(message: str, hint: str = _FORMS) -> Schema:
        errors.append(SpecError(message, hint, getattr(form, "location", None) or getattr(near, "location", None)))
        return {}

    if is_template(form):
        return {}  # anything, until it is rendered
    if isinstance(form, dict) and form:
        fields: Schema = {}
        for name, each in form.items():
            schema = _compile(each, name, errors)
            if name.removesuffix("?") in fields:
                refuse(f"the field `{name.removesuffix('?')}` is given twice", "Keep one of them.")
            fields[name.removesuffix("?")] = _or_null(schema) if name.endswith("?") else schema
        required = [str(name) for name in form if not name.endswith("?")]
        return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}
    if isinstance(form, list) and len(form) == 1 and isinstance(form[0], dict | list):
        return {"type": "array", "items": _compile(form[0], form, errors)}
    if isinstance(form, list) and len(form) == 1 and form[0] in _TYPES:
        return refuse(f"this allows only the word `{form[0]}`", f'For a list, write "list[{form[0]}]".')
    if isinstance(form, list) and form and all(isinstance(each, str | int | float) for each in form):
        values = plain(form)
        kinds = {_TYPE_OF[type(each)] for each in values}
        return {"type": kinds.pop(), "enum": values} if len(kinds) == 1 else {"enum": values}
    if not isinstance(form, str):
        return refuse(f"{describe(form)} is not a type of output")
    name, depth = form.replace(" ", ""), 0
    while name.startswith("list[") and name.endswith("]") and depth < 20:
        name, depth = name[5:-1], depth + 1
    if name not in _TYPES:
        if name.endswith("?"):
            return refuse(f"there is no type `{form}`", "For an optional field, put the `?` after its name.")
        hint = did_you_mean(_OTHER_SPELLINGS.get(name, name), _TYPES)
        return refuse(f"there is no type `{name}`", hint or _FORMS)
    schema = {"type": name}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def _or_null(schema: Schema) -> Schema:
    kind = {"type": [schema["type"], "null"]} if "type" in schema else {}
    return schema | kind | ({"enum": [*schema["enum"], None]} if "enum" in schema else {})


def from_schema(written: Any) -> Outputs:
    """Returns the outputs that the `schema` key declares. Raises SpecError if it is not a valid schema."""
    if not isinstance(written, dict):
        raise SpecError(f"`schema` must be a JSON Schema, written as a map, not {describe(written)}")
    if not is_literal(written):
        return Outputs({})
    schema = plain(written)
    if wrong := _schema_error(json.dumps(schema)):
        path, message = wrong
        for step in path:
            written = written[step] or written
            if not isinstance(written, dict | list):
                break
        raise SpecError(f"this is not a valid JSON Schema: {message}", at=getattr(written, "location", None))
    for reference in _references(written):
        if not reference.startswith("#") or (reference[1:2] == "/" and _target(schema, reference) is None):
            hint = "loom fetches nothing. Put the definition under `$defs` and write `#/$defs/NAME`."
            raise SpecError(f"`{reference}` is not in this schema", hint, getattr(reference, "location", None))
    return Outputs(schema)


@lru_cache(maxsize=256)
def _schema_error(text: str) -> tuple[tuple[Any, ...], str] | None:
    """Returns the path and message of what is wrong in a JSON Schema, if anything is."""
    from jsonschema import SchemaError

    schema = json.loads(text)
    try:
        _dialect(schema).check_schema(schema)
    except SchemaError as error:
        return tuple(error.absolute_path), MASK(error.message)[:200]
    return None


def _dialect(schema: Schema) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    named = isinstance(schema.get("$schema"), str)
    return validator_for(schema, Draft202012Validator) if named else Draft202012Validator


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _references(part)


def _target(root: Schema, reference: Any) -> Any:
    """Returns the part of the schema that a `$ref` points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):
        return None


def _explain(error: Any) -> list[str]:
    """Returns one of jsonschema's errors in words for the agent."""
    path = tuple(error.absolute_path)
    subject = f"`{dotted(path)}`" if path else "the value"
    rule, wanted, value = error.validator, error.validator_value, error.instance
    if rule == "required":
        return [f"`{dotted((*path, name))}` is missing" for name in wanted if name not in value]
    if rule == "additionalProperties" and "patternProperties" not in error.schema:
        known = error.schema.get("properties", {})
        extra = [dotted((*path, name)) for name in value if name not in known][:_MAX_ERRORS]
        return [f"`{name}` is not one of the fields ({', '.join(known)})" for name in extra]
    if rule == "type":
        kinds = [wanted] if isinstance(wanted, str) else wanted
        return [f"{subject} must be {' or '.join(_TYPE_WORDS[k] for k in kinds)}, not {describe(value)}"]
    if rule == "enum":
        allowed = ", ".join(json.dumps(each, ensure_ascii=False) for each in wanted)
        return [f"{subject} must be one of {allowed}, not {describe(value)}"]
    return [f"{subject}: {MASK(error.message.replace(repr(value), describe(value), 1))[:300]}"]
