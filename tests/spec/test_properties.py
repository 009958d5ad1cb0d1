"""Whatever a file holds, loom answers with a pipeline or with mistakes that point into it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from loomfile.model.diagnostics import FileError
from loomfile.model.errors import TemplateError, UsageError
from loomfile.spec import models
from loomfile.spec import settings as rendering
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.schema import json_schema
from loomfile.spec.variables import bind_vars
from tests.fuzzing import examples
from tests.spec.support import load_file

seeded = examples(200)
SCHEMA = Draft7Validator(json_schema())

GOOD: dict[str, Any] = {
    "vars": {"v": {"default": "x", "type": "string", "choices": ["x"]}, "w": 1},
    "defaults": {"cli": "mine", "env": {"A": "b"}},
    "clis": {"mine": {"command": ["m", "{{ prompt }}"]}},
    "workspace": {"mode": "worktree", "setup": ["x"], "resolve": {"cli": "claude"}},
    "stages": {
        "a": {"prompt": "{{ vars.v }}", "outputs": {"n": [{"m": "integer"}]}, "flags": {"f": 1}},
        "b": {
            "run": "x",
            "retry": {"times": 1},
            "services": {"s": {"run": "y"}},
            "schema": {"type": "object"},
        },
        "c": {"approve": "q", "needs": ["a"], "revise": "a", "choices": ["y"]},
        "g": {"for_each": [1], "until": "stages.i.ok", "stages": {"i": {"run": ["x"]}}},
    },
}
MODELS = [*models.STAGES.values(), models.PipelineFile, models.Workspace, models.VarDef, models.CliDef]
KEYS = st.sampled_from(sorted({"x-a", "times", *(key for each in MODELS for key in models.keys_of(each))}))
WORDS = [
    "",
    " ",
    "a",
    "claude",
    "5m",
    "string",
    "{{ vars.v }}",
    "{{ vars.w }}",
    "{{ [] }}",
    "{{ none }}",
    "{{",
    "\0",
]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 2, -1, 1.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
PIECES = [
    *"\n\t:-[]{},'\"#&*!|>?%",
    "  ",
    "<<",
    "{{",
    "}}",
    "{%",
    "%}",
    "a",
    "é",
    "stages",
    "run",
    "vars.",
    "---",
]


@pytest.fixture(scope="module")
def file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("properties") / "loom.yaml"


def attempt(file: Path, text: str) -> Pipeline | None:
    file.write_text(text, encoding="utf-8")
    try:
        return load_file(file)
    except FileError as error:
        for mistake in error.diagnostics:
            assert 1 <= mistake.line <= text.count("\n") + 2
            assert "Input should" not in mistake.message
        return None


def maps_in(value: Any) -> list[dict[str, Any]]:
    return [value, *(each for inner in value.values() for each in maps_in(inner))] if type(value) is dict else []


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=20), st.sampled_from(["", "stages:\n  a:\n    run: "]))
def test_any_text(file: Path, pieces: list[str], start: str) -> None:
    attempt(file, start + "".join(pieces))


@seeded
@given(st.data())
def test_any_value_under_any_key(file: Path, data: st.DataObject) -> None:
    document = json.loads(json.dumps(GOOD))
    maps = maps_in(document)
    target = maps[data.draw(st.integers(0, len(maps) - 1))]
    target[data.draw(KEYS | st.sampled_from(list(target)))] = data.draw(VALUES)
    if pipeline := attempt(file, json.dumps(document, indent=1)):
        SCHEMA.validate(document)
        with suppress(TemplateError, UsageError):
            context = {"vars": bind_vars(pipeline.graph.source, {}), "env": {}}
            rendering.file_env(pipeline.graph.source, context)
            rendering.workspace_settings(pipeline, context)
            for node in pipeline.nodes.values():
                rendering.flow(node, context)
                rendering.settings(node, context)


@seeded
@given(st.lists(st.sets(st.integers(0, 5), max_size=2), min_size=6, max_size=6))
def test_a_graph_is_ordered_or_has_a_cycle(file: Path, needs: list[set[int]]) -> None:
    stages = {f"s{n}": {"run": "x", "needs": [f"s{m}" for m in each]} for n, each in enumerate(needs)}
    pipeline = attempt(file, json.dumps({"stages": stages}))
    done: list[int] = []
    while ready := [n for n, each in enumerate(needs) if n not in done and each <= {*done}]:
        done.append(ready[0])
    assert (pipeline and list(pipeline.nodes)) == ([f"s{n}" for n in done] if len(done) == 6 else None)
