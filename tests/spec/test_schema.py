"""The schema file is current, and every pipeline that the project shows is valid."""

import json
import re
from pathlib import Path
from textwrap import dedent

import pytest
import yaml
from jsonschema import Draft7Validator

from loomfile.agents.registry import BUILTIN, builtin
from loomfile.spec import models
from loomfile.spec.load import load
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.rehearsal import load_rehearsal
from loomfile.spec.schema import json_schema

ROOT = Path(__file__).parents[2]
SCHEMA = Draft7Validator(json_schema())
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/pipelines/**/loom.yaml"))


def check_schema(text: str) -> None:
    SCHEMA.validate(json.loads(json.dumps(yaml.load(text, yaml.CSafeLoader))))


def check(path: Path) -> Pipeline:
    check_schema(path.read_text())
    return load([path], lambda name, own: None if own else builtin(name).objections, BUILTIN)


def test_the_file_is_in_step() -> None:
    Draft7Validator.check_schema(json_schema())
    written = json.loads((ROOT / "schema/loomfile.schema.json").read_text())
    assert written == json_schema(), "run: python -m loomfile.spec.schema > schema/loomfile.schema.json"


def test_every_key_is_described() -> None:
    reference = (ROOT / "docs/pipeline-file.md").read_text()
    parts = (models.Retry, models.Service, models.VarDef, models.CliDef, models.Workspace)
    for model in (models.PipelineFile, *models.STAGES.values(), *parts):
        for key, attribute in models.keys_of(model).items():
            assert model.model_fields[attribute].description
            assert f"`{key}`" in reference


@pytest.mark.parametrize(
    "stage",
    [
        "{}",
        "{run: x, prompt: y}",
        "{run: x, depends_on: b}",
        "{run: x, timeout: soon}",
        "{approve: x, retry: 1}",
    ],
)
def test_the_schema_refuses(stage: str) -> None:
    assert not SCHEMA.is_valid({"stages": {"a": yaml.safe_load(stage)}})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.parent.name)
def test_example(path: Path) -> None:
    pipeline = check(path)
    for rehearsal in path.parent.glob("rehearsal*.yaml"):
        load_rehearsal(rehearsal, pipeline)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_yaml_blocks(page: Path, tmp_path: Path) -> None:
    """A block is a whole pipeline, unless it opens with a comment that names another kind of file.

    A rehearsal or an override goes with the pipeline above it, and a used file comes before its user.
    """
    main, pipeline = tmp_path / "loom.yaml", None
    for _, indented in re.findall(r"^( *)```ya?ml\n(.*?)^\1```", page.read_text(), re.M | re.S):
        block = dedent(indented)
        named = re.match(r"# *(\S+\.(?:ya?ml|lock))\b", block)
        path = tmp_path / named[1] if named else main
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
        document = yaml.load(block, yaml.CSafeLoader)
        if "rehears" in path.name and pipeline:
            load_rehearsal(path, pipeline)
        elif ".override." in path.name and pipeline:
            check_schema(json.dumps(check(main).config))
            path.unlink()
        elif not named or (path.suffix != ".lock" and ".override." not in path.name and "stages" in document):
            for name in re.findall(r'(?:prompt_file: |include ")([\w./-]+\.md)', block):
                (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (path.parent / name).touch()
            pipeline = check(path)
