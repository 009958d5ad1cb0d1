"""Loading a pipeline from text, for the tests of loomfile.spec."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import dedent
from typing import Any

import pytest

from loomfile.model.diagnostics import Diagnostic, FileError
from loomfile.spec.load import load
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.settings import Settings, settings

BUILTIN = ("claude", "codex", "cursor")


def write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text).lstrip("\n"), encoding="utf-8")


def load_file(*paths: Path) -> Pipeline:
    return load(paths, lambda name, definition: None, BUILTIN)


def load_text(folder: Path, text: str, others: Mapping[str, str] | None = None) -> Pipeline:
    write(folder, {"loom.yaml": text, **(others or {})})
    return load_file(folder / "loom.yaml")


def mistakes(folder: Path, text: str, others: Mapping[str, str] | None = None) -> tuple[Diagnostic, ...]:
    with pytest.raises(FileError) as caught:
        load_text(folder, text, others)
    return caught.value.diagnostics


def pointed_at(mistake: Diagnostic) -> str:
    return mistake.source[mistake.column - 1 :]


def rendered(folder: Path, stage: str, **variables: Any) -> Settings:
    """The settings of one stage, given in flow style without its braces."""
    declared = ", ".join(f"{name}: null" for name in variables)
    pipeline = load_text(folder, f"vars: {{{declared}}}\nstages:\n  a: {{{stage}}}")
    return settings(pipeline.nodes["a"], {"vars": variables, "env": {}})
