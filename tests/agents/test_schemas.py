import jsonschema
import pytest

from loomfile.agents.schemas import for_tool, strict, without_null_optionals


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


FINDING = record(["file"], file={"type": "string", "minLength": 1}, line={"type": "integer"})
REVIEW = record(
    ["verdict", "findings", "owner"],
    verdict={"enum": ["pass", "revise"]},
    findings={"type": "array", "items": FINDING},
    owner={"type": ["string", "null"]},
    risk={"enum": ["low", "high"]},
)


def test_strict_closes_every_object_and_types_every_node():
    converted = strict(REVIEW)
    assert converted["required"] == ["verdict", "findings", "owner", "risk"]
    assert converted["properties"]["verdict"] == {"type": "string", "enum": ["pass", "revise"]}
    assert converted["properties"]["findings"]["items"] == {
        "type": "object",
        "properties": {
            "file": {"type": "string"},
            "line": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        },
        "required": ["file", "line"],
        "additionalProperties": False,
    }


def test_a_strict_answer_fits_the_original_once_its_filler_is_gone():
    answer = {"verdict": "pass", "findings": [{"file": "a", "line": None}], "owner": None, "risk": None}
    jsonschema.validate(answer, strict(REVIEW))
    assert without_null_optionals(answer, REVIEW) == {"verdict": "pass", "findings": [{"file": "a"}], "owner": None}


@pytest.mark.parametrize(
    "field",
    [
        True,
        {},
        {"type": "object"},
        {"type": "array"},
        {"$ref": "#"},
        {"allOf": [{"type": "string"}]},
        {"enum": [[1]]},
        FINDING | {"additionalProperties": {"type": "string"}},
        FINDING | {"required": ["unlisted"]},
    ],
)
def test_what_strict_mode_cannot_say_is_not_converted(field):
    assert strict(record(field=field)) is None


def test_only_an_object_can_be_at_the_top():
    listed = {"type": "array", "items": FINDING}
    assert strict(listed) is for_tool(listed) is None


def test_a_tools_schema_loses_what_claude_might_choke_on():
    schema = record(pattern={"type": "string", "pattern": "(?P<a>x)"})
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    assert for_tool(schema | dialect) == record(pattern={"type": "string"})
    assert for_tool(record(pair={"type": "array", "prefixItems": []})) is None
    assert for_tool(record(结论={"type": "string"})) is None
