"""`loom skill install`."""

import re

import yaml

from loomfile.ops.skill import SKILL, stamped
from loomfile.ops.target import Target

CLAUDE, OTHERS = ".claude/skills/loom/SKILL.md", ".agents/skills/loom/SKILL.md"


def outcomes(project, *flags, **options):
    return list(project.json("skill", "install", *flags, **options)["files"].values())


def test_it_updates_its_own_copies_and_keeps_edited_ones(project):
    assert outcomes(project, cwd=project.write("sub/keep", "").parent) == ["written", "written"]
    current = project.read(CLAUDE)
    assert current == project.read(OTHERS)
    assert current.startswith(SKILL.read_text())

    (project.root / CLAUDE).write_bytes(stamped(b"An earlier version.\n").replace(b"\n", b"\r\n"))
    project.write(OTHERS, edited := f"{current}My own rule.\n")
    assert outcomes(project, code=1) == ["updated", "kept"]
    assert (project.read(CLAUDE), project.read(OTHERS)) == (current, edited)
    assert outcomes(project, "--force") == ["current", "replaced"]
    assert project.read(OTHERS) == current


def test_for_one_agent_of_the_users(project):
    project.loom("skill", "install", "--user", "--for", "codex")
    assert list(project.home.glob("**/SKILL.md")) == [project.home / OTHERS]


def test_the_skill_is_well_formed_and_its_examples_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    text = SKILL.read_text()
    head = yaml.safe_load(text.split("---\n")[1])
    assert head["name"] == "loom"
    assert 0 < len(head["description"]) <= 1024
    examples = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "loom.yaml").write_text(example)
        assert Target((str(tmp_path / "loom.yaml"),)).load().nodes
