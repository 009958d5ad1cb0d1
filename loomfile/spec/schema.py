"""The JSON Schema of a pipeline file, for editors. `python -m loomfile.spec.schema` prints it."""

import json
from typing import Any

from loomfile.spec import models
from loomfile.spec.fields import Rule
from loomfile.spec.sources import VERSION

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _map_of(entry: Schema) -> Schema:
    return {"type": "object", "additionalProperties": entry}


_NULL: Schema = {"type": "null"}
_EXTENSIONS: Schema = {"patternProperties": {"^x-": {"description": "Ignored; a place for YAML anchors."}}}
_STAGES: Schema = {
    **_map_of(_ref("Stage")),
    **_EXTENSIONS,
    "minProperties": 1,
    "propertyNames": {"pattern": r"^(x-.*|[^.\[\]/\s]+)$"},
}
# The keys whose values are other models, or that a Rule alone does not describe.
_SHAPES: dict[str, Schema] = {
    "budget": _ref("Budget"),
    "clis": _map_of(_ref("CliDef")),
    "default": {},
    "defaults": _ref("Defaults"),
    "fallback": {"anyOf": [_ref("Fallback"), {"type": "array", "items": _ref("Fallback")}]},
    "limits": _map_of({"type": ["integer", "string", "null"], "minimum": 1}),
    "notify": _map_of({"anyOf": [_ref("ChannelDef"), _NULL]}),
    "resolve": _ref("Resolver"),
    "retry": _ref("Retry"),
    "services": _map_of({"anyOf": [_ref("Service"), _NULL]}),
    "setup": {"anyOf": [_ref("SetupCommand"), {"type": "array", "items": _ref("SetupCommand")}]},
    "stages": _STAGES,
    "vars": _map_of({"anyOf": [_ref("VarDef"), {"not": {"type": "object"}}]}),
    "version": {"enum": [VERSION, str(VERSION)]},
    "workspace": _ref("Workspace"),
}
_PARTS = (
    models.Retry,
    models.Service,
    models.VarDef,
    models.CliDef,
    models.Resolver,
    models.SetupCommand,
    models.Workspace,
    models.Fallback,
    models.Budget,
    models.ChannelDef,
)


def json_schema() -> Schema:
    stages = {model.__name__: _stage(kind, model) for kind, model in models.STAGES.items()}
    agent_keys = _record(models.AgentStage)["properties"]
    definitions = {
        "TemplateOrNull": {"type": ["string", "null"], "pattern": r"\{[{%]"},
        "Stage": {
            "description": "An agent, a command, an approval or a group.",
            "anyOf": [*map(_ref, stages)],
        },
        **stages,
        "Defaults": _object({key: each for key, each in agent_keys.items() if key in models.DEFAULT_KEYS}),
        **{model.__name__: _with_shorthand(model) for model in _PARTS},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "loom pipeline",
        **_record(models.PipelineFile),
        "required": ["stages"],
        "definitions": definitions,
    }


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, **_EXTENSIONS, "additionalProperties": False}


def _record(model: type[models.Model]) -> Schema:
    """Returns the schema of a model written as a map."""
    properties, required = {}, []
    for key, attribute in models.keys_of(model).items():
        field = model.model_fields[attribute]
        shape = _SHAPES[key] if key in _SHAPES else next(r.schema for r in field.metadata if isinstance(r, Rule))
        # Null is as if the key were absent, which undoes a default or an override.
        forms = [shape, _NULL if key in model.fixed else _ref("TemplateOrNull")]
        if field.is_required():
            required.append(key)
        properties[key] = {"description": field.description, "anyOf": forms}
    return {
        "description": model.__doc__,
        **_object(properties),
        **({"required": required} if required else {}),
    }


def _stage(kind: str, model: type[models.Model]) -> Schema:
    kind_keys = [key for key, its_kind in models.KIND_KEYS.items() if its_kind == kind]
    given = [{"required": [key], "properties": {key: {"not": _NULL}}} for key in kind_keys]
    others = "|".join(sorted(models.STAGE_KEYS - models.keys_of(model).keys()))
    patterns = {**_EXTENSIONS["patternProperties"], f"^({others})$": _NULL}
    return {**_record(model), "patternProperties": patterns, "oneOf": given}


def _with_shorthand(model: type[models.Model]) -> Schema:
    """Returns the schema of a model written as a map or, if it has one, as its shorthand."""
    record = _record(model)
    if model.shorthand is None or model is models.VarDef:
        return record
    return {"anyOf": [record, record["properties"][model.shorthand]]}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
