from pathlib import Path

from loomfile.spec.outputs import Outputs, from_short_form
from tests.spec.support import rendered

REVIEW = from_short_form(
    {
        "verdict": ["pass", "revise"],
        "notes?": "list[string]",
        "rows": [{"line": "integer", "fix?": ["a", "b"]}],
    }
)


def test_the_short_form(tmp_path: Path) -> None:
    outputs = rendered(tmp_path, "run: x, outputs: {a: [yes, no], b: [1, 2], c?: 'list[list[number]]'}").outputs
    numbers = {"type": "array", "items": {"type": "number"}}
    assert outputs and outputs.schema == {
        "type": "object",
        "properties": {
            "a": {"type": "string", "enum": ["yes", "no"]},
            "b": {"type": "integer", "enum": [1, 2]},
            "c": {"type": ["array", "null"], "items": numbers},
        },
        "required": ["a", "b"],
        "additionalProperties": False,
    }


def test_problems_are_in_plain_words() -> None:
    assert REVIEW.problems({"verdict": "pass", "notes": None, "rows": [{"line": 1, "fix": None}]}) == []
    assert REVIEW.problems({"verdict": "ok", "rows": [{"line": "1"}, {}], "extra": 1}) == [
        '`verdict` must be one of "pass", "revise", not the text "ok"',
        '`rows[0].line` must be an integer, not the text "1"',
        "`rows[1].line` is missing",
        "`extra` is not one of the fields (verdict, notes, rows)",
    ]
    assert REVIEW.problems([1]) == ["the value must be an object, not a list"]


def test_optional_fields_at_any_depth() -> None:
    filled = REVIEW.fill({"verdict": "pass", "rows": [{"line": 1}]})
    assert filled == {"verdict": "pass", "notes": None, "rows": [{"line": 1, "fix": None}]}
    row = {"type": "object", "properties": {"n": {"type": "integer"}}}
    rows = Outputs({"type": "array", "items": {"$ref": "#/$defs/row"}, "$defs": {"row": row}})
    assert rows.fill([{}]) == [{"n": None}]
    assert rows.problems([{"n": None}]) == []


def test_a_reference_is_never_fetched(tmp_path: Path) -> None:
    (tmp_path / "other.json").write_text("{}")
    (problem,) = Outputs({"$ref": (tmp_path / "other.json").as_uri()}).problems({})
    assert "which is not in it" in problem
