"""`loom init`. Nothing is downloaded: the one dependency is a folder of the project's."""

import json
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest

from loomfile.agents.registry import BUILTIN
from loomfile.ops.init import writing
from loomfile.ops.init.survey import Survey
from loomfile.ops.init.templates import read_template, template_names
from loomfile.ops.init.toolchains import detect
from loomfile.ops.target import Target

ROOT = Path(__file__).parents[2]
NODE = {"package.json": '{"scripts": {"test": "vitest"}, "devDependencies": {"vitest": "1"}}'}
PYTEST = {"tests/test_a.py": "def test_a(): pass"}
NEW_VENV = "python3 -m venv .venv && echo '*' > .venv/.gitignore"
PIP, OWN_PYTEST = ".venv/bin/python -m pip install -q", ".venv/bin/python -m pytest"
STAND_IN = """
clis:
  fake: {command: [fake-agent]}
stages:
  plan: {cli: fake, prompt: Plan.}
  change:
    stages:
      build: {cli: fake, prompt: "%s"}
      review: {cli: fake, prompt: '[[say:{"verdict": "pass", "findings": []}]]'}
"""


@pytest.mark.parametrize(
    ("files", "setup", "test"),
    [
        ({}, [], None),
        (NODE | {"package-lock.json": ""}, ["npm ci"], "npm test"),
        (NODE | {"package-lock.json": "", ".gitignore": "*-lock.json"}, ["npm install --no-package-lock"], "npm test"),
        (NODE | {"pnpm-lock.yaml": ""}, ["pnpm install --frozen-lockfile"], "pnpm test"),
        (NODE | {"yarn.lock": ""}, ["yarn install --frozen-lockfile"], "yarn test"),
        (NODE | {"yarn.lock": "#\n__metadata:\n"}, ["yarn install --immutable"], "yarn test"),
        (NODE | {"bun.lock": ""}, ["bun install --frozen-lockfile"], "bun run test"),
        ({"package.json": '{"scripts": {"test": "echo Error: no test specified"}}'}, [], None),
        ({"package.json": "[1", "pyproject.toml": "[[", "Makefile": "check: all\n"}, [], "make check"),
        (
            PYTEST | {"uv.lock": "", "pyproject.toml": "project.optional-dependencies.dev = []"},
            ["uv sync --frozen --extra dev"],
            OWN_PYTEST,
        ),
        (PYTEST | {"poetry.lock": ""}, [NEW_VENV, 'VIRTUAL_ENV="$PWD/.venv" poetry install'], OWN_PYTEST),
        (PYTEST | {"requirements.txt": ""}, [NEW_VENV, f"{PIP} -r requirements.txt pytest"], OWN_PYTEST),
        (
            PYTEST | {"pyproject.toml": "project.optional-dependencies.test = []\n[build-system]"},
            [NEW_VENV, f"{PIP} -e '.[test]' pytest"],
            OWN_PYTEST,
        ),
        ({"tests/test_a.py": "import unittest"}, [], "python3 -m unittest discover -s tests"),
        ({"Cargo.toml": "", "go.mod": ""}, ["cargo fetch", "go mod download"], "cargo test && go test ./..."),
        ({"Makefile": "test := 1\n"}, [], None),
    ],
)
def test_what_is_detected(project, files, setup, test):
    for name, text in files.items():
        project.write(name, text)
    assert detect(Survey(project.root))[:2] == (tuple(setup), test)


@pytest.mark.parametrize("template", [None, *template_names()])
def test_every_template_is_valid_with_whichever_clis_are_installed(tmp_path, monkeypatch, template):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for number, installed in enumerate([[], ["gemini", "codex"], *([cli] for cli in BUILTIN if "cloud" not in cli)]):
        monkeypatch.setattr(writing, "installed_clis", installed.copy)
        made = writing.write_pipeline(path := tmp_path / f"{number}.yaml", template)
        config = json.dumps(Target((str(path),)).load().config)
        assert not installed or {cli for cli in BUILTIN if f'"{cli}"' in config} == set(made.clis) <= set(installed)


def test_a_wheel_carries_every_template():
    packed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for name in template_names():
        for file in ["loom.yaml", *(path.name for path in read_template(name)[1])]:
            inside = packed["force-include"][f"examples/pipelines/{name}/{file}"]
            assert inside == f"loomfile/ops/init/examples/{name}/{file}"


def test_it_overwrites_nothing_and_says_what_it_could_not_find(project):
    project.write("requirements.md", "Mine.")
    (project.bin / "codex").symlink_to(shutil.which("false"))
    assert "Use one of best-of-three" in project.loom("init", "--template", "nope", code=2).stderr
    made = project.json("init", "--template", "governed-change")
    assert (made["files"], made["clis"], made["next"]) == (["loom.yaml"], ["codex"], "loom up --var test='…'")
    assert project.read("requirements.md") == "Mine."
    schema = project.read("loom.yaml").partition("\n")[0].partition("$schema=")[2]
    assert json.loads(project.read(schema))["title"] == "loom pipeline"
    assert project.git("status", "--porcelain") == "?? loom.yaml\n?? requirements.md"

    (project.root / "loom.yaml").rename(project.root / "loom.yml")
    assert "loom.yml exists already" in project.loom("init", code=2).stderr
    assert not (project.root / "loom.yaml").exists()


@pytest.mark.parametrize(("verdicts", "code"), [(["revise", "pass"], 0), (["revise"] * 3, 1)])
def test_its_pipeline_sends_findings_back_and_fails_if_they_stand(project, verdicts, code):
    project.loom("init")
    builds = [{"files": {"app.txt": f"attempt {number}"}} for number in range(3)]
    reviews = [{"outputs": {"verdict": verdict, "findings": ["It loses data."]}} for verdict in verdicts]
    script = {"plan": "The plan.", "sign-off": {"approve": True}, "change.build": builds, "change.review": reviews}
    project.write("rehearsal.yaml", json.dumps(script))
    project.loom("up", "--rehearse", "rehearsal.yaml", "--var", "task=Tea", "--var", "test=true", code=code)
    prompts = [path.read_text() for path in project.root.glob(".loom/*/**/prompt.md")]
    repairs = [prompt for prompt in prompts if "Repair what its review found" in prompt]
    assert len(repairs) == len(verdicts) - 1
    assert all("It loses data." in prompt and "The plan." in prompt for prompt in repairs)
    assert project.json("status")["stages"]["change"]["reason"] == ("until" if code else None)


def mends_on_the_second_try(project, cure):
    """So the tests ran, and on the worktree's code: they fail on the checkout's, and pass after the cure."""
    project.commit()
    project.loom("init")
    project.write("loom.override.yaml", STAND_IN % f"[[2:sh:{cure}]]")
    project.loom("up", "--var", "task=Answer 42", "--approve", "sign-off")
    assert project.new_calls() == ["change.build", "change.build", "change.review", "plan"]
    return project.json("diff")["files"]


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_its_pipeline_runs_in_a_node_repository(project):
    for tool in ("node", "npm"):
        (project.bin / tool).symlink_to(shutil.which(tool))
    project.env |= {"npm_config_offline": "true", "npm_config_audit": "false", "npm_config_update_notifier": "false"}
    project.write(".gitignore", "node_modules/\n")
    project.write("package.json", '{"scripts": {"test": "node test.js"}, "dependencies": {"answer": "file:answer"}}')
    project.write("answer/package.json", '{"name": "answer", "version": "1.0.0"}')
    project.write("answer/index.js", "module.exports = 0")
    project.write("test.js", "process.exit(require('answer') === 42 ? 0 : 1)")
    subprocess.run(["npm", "install"], cwd=project.root, env=project.env, check=True, capture_output=True)
    assert mends_on_the_second_try(project, "echo module.exports = 42 > answer/index.js") == ["answer/index.js"]


def test_its_pipeline_runs_on_a_venv_that_no_file_describes(project):
    venv.create(project.root / ".venv", symlinks=True)
    [packages] = project.root.glob(".venv/lib/python*/site-packages")
    (packages / "editable.pth").write_text(str(project.root / "src"))
    project.write(".gitignore", ".venv/\n__pycache__/\n")
    project.write("src/answer.py", "VALUE = 0")
    project.write("test_answer.py", "import os, unittest, answer\nos._exit(answer.VALUE != 42)")
    assert mends_on_the_second_try(project, "echo VALUE = 42 > src/answer.py") == ["src/answer.py"]
