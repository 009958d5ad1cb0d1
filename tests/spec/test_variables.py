from pathlib import Path
from typing import Any

import pytest

from loomfile.model.errors import UsageError
from loomfile.spec.variables import bind_vars, load_env_files, parse_vars
from tests.spec.support import load_text

STAGES = "\nstages: {a: {run: x}}"


def bind(folder: Path, declared: str, **given: Any) -> dict[str, Any]:
    return bind_vars(load_text(folder, f"vars: {{{declared}}}{STAGES}").graph.source, given, {"USER": "ada"})


def test_parse_vars(tmp_path: Path) -> None:
    (tmp_path / "task").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    pairs = ["a=b=c", "empty=", f"task=@{tmp_path / 'task'}", "who=@@ada"]
    assert parse_vars(pairs) == {"a": "b=c", "empty": "", "task": "one\ntwo", "who": "@ada"}
    with pytest.raises(UsageError, match="NAME=VALUE"):
        parse_vars(["a"])
    with pytest.raises(UsageError, match="who=@@nobody-by-that-name"):
        parse_vars(["who=@nobody-by-that-name"])


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ("no", None, "no"),
        ("3.10", None, "3.10"),
        ("010", None, "010"),
        ("1:30", None, "1:30"),
        ("'3'", None, "3"),
        ("[1, on, false]", None, [1, "on", False]),
        ("{default: null}", None, None),
        ("{type: string, default: 3}", None, "3"),
        ("null", "3", "3"),
        ("null", "{{ env.USER }}", "{{ env.USER }}"),
        ("null", [1], [1]),
        ("3", "5", 5),
        ("3.11", "3.10", "3.10"),
        ("true", "no", False),
        ("[a]", "b, c", ["b", "c"]),
        ("{type: list}", "[1, b]", [1, "b"]),
        ("{type: list}", "a,b\nc\n", ["a,b", "c"]),
        ("{type: integer}", "010", 10),
        ("{type: number}", "1e3", 1000.0),
        ("{type: json}", '{"a": 1.50}', {"a": 1.5}),
        ("{choices: [1, 2]}", "2", 2),
    ],
)
def test_types(tmp_path: Path, declared: str, given: Any, expected: Any) -> None:
    value = bind(tmp_path, f"v: {declared}", **({} if given is None else {"v": given}))["v"]
    assert (value, type(value)) == (expected, type(expected))


def test_a_default_sees_env_and_earlier_vars(tmp_path: Path) -> None:
    assert bind(tmp_path, "a: x, b: '{{ env.USER }}/{{ vars.a }}'", a="y") == {"a": "y", "b": "ada/y"}


def test_every_wrong_var_is_named(tmp_path: Path) -> None:
    declared = "task: {description: What to build}, n: {type: integer}, mode: {choices: [fast, slow]}"
    with pytest.raises(UsageError) as caught:
        bind(tmp_path, declared, tsak="x", n="many", mode="fats")
    assert str(caught.value).splitlines() == [
        "loom.yaml has no var `tsak`. Did you mean `task`?",
        "The var `task` needs a value: What to build",
        'The var `n` must be an integer, not the text "many".',
        'The var `mode` must be one of fast, slow, not the text "fats". Did you mean `fast`?',
        "Add --var task=…",
    ]


def test_env_files(tmp_path: Path) -> None:
    pipeline = load_text(tmp_path, f"env_file: [.env, more]{STAGES}", {"more": 'B="${A} x"\nC=new\nBARE'})
    with pytest.raises(UsageError, match=r"loom.yaml:1: there is no file .*\.env"):
        load_env_files(pipeline)
    (tmp_path / ".env").write_bytes(b"\xef\xbb\xbfexport A='a b' # note\r\nC=old\r\n")
    assert load_env_files(pipeline) == {"A": "a b", "B": "a b x", "C": "new"}
    (tmp_path / ".env").write_text('A=1\n\nTOKEN="secret\n')
    with pytest.raises(UsageError, match=r"\.env:3: this line is not NAME=value") as caught:
        load_env_files(pipeline)
    assert "secret" not in str(caught.value)
