from pathlib import Path
from typing import Any

import pytest

from loomfile.model.errors import TemplateError
from loomfile.spec.settings import Flow, Retry, cli_command, file_env, flow, settings, workspace_settings
from tests.spec.support import load_text, rendered

AGENT = "cli: claude, prompt: p"
X = "'{{ vars.x }}'"


@pytest.mark.parametrize(
    ("keys", "x", "name", "expected"),
    [
        ("", None, "timeout", 3600),
        ("", None, "retry", Retry(2, None, False)),
        ("", None, "permissions", "edit"),
        ("writes: []", None, "permissions", "read-only"),
        ("writes: [], permissions: full", None, "permissions", "full"),
        ("timeout: 1h30m", None, "timeout", 5400),
        ("timeout: 1.5", None, "timeout", 1.5),
        (f"timeout: {X}", "250ms", "timeout", 0.25),
        (f"timeout: {X}", None, "timeout", 3600),
        (f"retry: {X}", 4, "retry", Retry(4, None, True)),
        (f"retry: {{times: 0, delay: {X}}}", "1m", "retry", Retry(0, 60, True)),
        ("model: 3.10", None, "model", "3.10"),
        (f"model: {X}", 4, "model", "4"),
        (f"model: {X}", "", "model", None),
        (f"system: {X}", {"a": [True]}, "system", '{"a": [true]}'),
        (f"system: {X}", "{{ vars.x }}", "system", "{{ vars.x }}"),
        (f"cache: {X}", "false", "cache", False),
        ("merge: no", None, "merge", False),
        (f"writes: {X}", ["a", "b"], "writes", ("a", "b")),
        (f"writes: {X}", None, "writes", ()),
        (f"reads: {X}", None, "reads", None),
        (f"writes: [c, {X}]", ["a", "b"], "writes", ("c", "a", "b")),
        (
            "env: {A: no, B: 010, C: 1:30, D: True}",
            None,
            "env",
            {"A": "no", "B": "010", "C": "1:30", "D": "True"},
        ),
        (f"env: {{A: {X}}}", None, "env", {"A": ""}),
        (f"env: {X}", {"A": [1]}, "env", {"A": "[1]"}),
        ("flags: [--a, on, 3.10]", None, "flags", ("--a", "on", "3.10")),
        ("flags: {a_b: true, no: false, c: [1, 2]}", None, "flags", ("--a-b", "-c", "1", "-c", "2")),
        ("flags: {--a_b: 'true', up: off}", None, "flags", ("--a_b", "true", "--up", "off")),
        (f"flags: {{fast: {X}}}", True, "flags", ("--fast",)),
    ],
)
def test_values(tmp_path: Path, keys: str, x: Any, name: str, expected: Any) -> None:
    value = getattr(rendered(tmp_path, f"{AGENT}, {keys}", x=x), name)
    assert value == expected
    assert repr(value) == repr(expected) or name in ("timeout", "retry")


@pytest.mark.parametrize(
    ("keys", "x", "words"),
    [
        (
            f"{AGENT}, timeout: {X}",
            "soon",
            'loom.yaml:3: once rendered, `timeout` must be a duration, not the text "soon"',
        ),
        (f"{AGENT}, permissions: {X}", "root", "must be read-only, edit or full"),
        (f"{AGENT}, rounds: {X}", True, "whole number"),
        (f"{AGENT}, env: {{A: {X}}}", "a\0", "NUL"),
        (f"{AGENT}, outputs: {{v: {X}}}", [], "not a type"),
        (f"{AGENT}, verify: {X}", "pytest -q", "| shell"),
        (f"{AGENT}, services: {X}", {"web": {"run": "x"}}, "a value is never code"),
        (f"cli: {X}, prompt: p", None, "`cli` at"),
        (f"cli: claude, prompt: {X}", " ", "empty once rendered"),
        (f"cli: claude, prompt_file: {X}", "gone.md", "there is no file"),
        ("cli: claude, prompt: '{{ vars.x.y }}'", {}, "loom.yaml:3: `vars.x` has no `y`"),
        (f"run: {X}", None, "the command is empty"),
    ],
)
def test_a_rendered_value_is_judged_like_a_literal(tmp_path: Path, keys: str, x: Any, words: str) -> None:
    with pytest.raises(TemplateError) as caught:
        rendered(tmp_path, keys, x=x)
    assert words in str(caught.value)


def test_commands(tmp_path: Path) -> None:
    assert rendered(tmp_path, f"run: [ls, 010, {X}]", x=["a b", 2]).run == ("ls", "010", "a b", "2")
    assert rendered(tmp_path, f"run: {X}", x=["ls", "-l"]).run == ("ls", "-l")
    keys = "verify: [true, '{{ vars.x | shell }}'], services: {web: 'serve {{ vars.x[0] }}', db: null}"
    stage = rendered(tmp_path, f"{AGENT}, {keys}", x=["pytest -q", "ruff check"])
    assert [script.code for script in stage.verify] == ["true", "pytest -q", "ruff check"]
    assert (stage.services["web"].run.values, stage.services["web"].ready) == (("pytest -q",), None)


def test_allowed_values_can_come_from_a_template(tmp_path: Path) -> None:
    outputs = rendered(tmp_path, f"run: x, outputs: {{winner: {X}}}", x=["a", "b"]).outputs
    assert outputs and outputs.schema["properties"]["winner"] == {"type": "string", "enum": ["a", "b"]}


def test_flow_needs_no_item(tmp_path: Path) -> None:
    stage = "{run: 'echo {{ item }}', for_each: [1], parallel: '{{ env.N }}', allow_failure: true}"
    node = load_text(tmp_path, f"stages:\n  a: {stage}").nodes["a"]
    assert flow(node, {"env": {"N": "3"}}) == Flow(True, False, 3, False)


def test_a_prompt_file_per_item(tmp_path: Path) -> None:
    text = "stages:\n  a: {cli: claude, for_each: [x], prompt_file: 'p/{{ item }}.md'}"
    node = load_text(tmp_path, text, {"p/x.md": "About {{ item }}"}).nodes["a"]
    assert settings(node, {"item": "x"}).prompt == "About x"


def test_the_top_of_the_file(tmp_path: Path) -> None:
    pipeline = load_text(
        tmp_path,
        """
        vars: {mode: in-place}
        env: {MODE: "{{ vars.mode }}", PORT: 080}
        clis: {mine: {command: [mine, "{{ prompt_file }}", "--model={{ model | default('m') }}"]}}
        workspace: {mode: "{{ vars.mode }}", copy: .env, setup: npm ci, resolve: {cli: mine}}
        stages: {a: {run: x}}
        """,
    )
    source, context = pipeline.graph.source, {"vars": {"mode": "in-place"}, "env": {}}
    assert file_env(source, context) == {"MODE": "in-place", "PORT": "080"}
    mode, copy, (setup,), resolve = workspace_settings(pipeline, context)
    assert (mode, copy, setup.run.code, resolve) == ("in-place", (".env",), "npm ci", ("mine", None))
    assert cli_command(source, source.file.clis["mine"], {**context, "prompt_file": "/p", "model": None}) == (
        ("mine", "/p", "--model=m"),
        {"prompt_file", "model"},
    )
