"""Each example through its rehearsal, in a subfolder of a repository as in a clone; and the demo."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.e2e.loops import endings
from tests.e2e.project import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    def __init__(self, project, name):
        self.project, self.folder = project, project.root / name
        shutil.copytree(EXAMPLES / "pipelines" / name, self.folder, ignore=shutil.ignore_patterns(".loom"))
        project.commit()
        self.file = ("-f", self.folder / "loom.yaml")

    def rehearse(self, *arguments, code=0):
        return self.project.loom("up", "--rehearse", "rehearsal.yaml", *arguments, cwd=self.folder, code=code)

    def added(self):
        """The lines that the run added, by file name."""
        files = {}
        for line in self.project.loom("diff", *self.file).stdout.splitlines():
            if line.startswith("+++ "):
                lines = files[Path(line).name] = []
            elif line.startswith("+"):
                lines.append(line[1:])
        return files

    def prompts(self):
        return "\n".join(path.read_text() for path in self.folder.glob(".loom/*/**/prompt.md"))


def test_every_example_is_tested_and_listed():
    for path in EXAMPLES.glob("pipelines/*/loom.yaml"):
        assert f"test_{path.parent.name.replace('-', '_')}" in globals()
        assert f"pipelines/{path.parent.name}/" in (EXAMPLES / "README.md").read_text()


def test_relay(project):
    example = Example(project, "relay")
    assert '"verdict": "pass"' in example.rehearse("--var", "task=Add a greeting").stdout
    assert set(example.added()) == {"greet.py", "test_greet.py"}
    assert "A blank name greets the world" in example.prompts()
    assert "+def greet(name):" in example.prompts()


def test_governed_change(project):
    example = Example(project, "governed-change")
    done = example.rehearse()
    assert "outside `writes`" in done.stderr
    assert '"verdict": "pass"' in done.stdout
    added = example.added()
    assert set(added) == {"cart.py", "test_cart.py"}
    assert "raise ValueError" in "".join(added["cart.py"])
    for told in ("# Discounts", "There are no tests.", "It needs tests.", "- A discount of 150"):
        assert told in example.prompts()


def test_task_board(project):
    example = Example(project, "task-board")
    done = example.rehearse()
    assert [(task["status"], task.get("evidence")) for task in yaml.safe_load(done.stdout)] == [
        ("verified", None),
        ("verified", "GET / links to /about.html, which gives 200."),
        ("leftover", "GET /search.html?q=about lists no page."),
        ("verified", "GET /robots.txt disallows /drafts."),
    ]
    assert "service web is ready" in done.stderr
    assert set(example.added()) == {"tasks.yaml", "index.html", "about.html", "robots.txt"}
    assert "the tester found: GET / has no link" in example.prompts()


def test_best_of_three(project):
    example = Example(project, "best-of-three")
    example.rehearse("--var", "task=Implement median", "--var", "test=python3 -B -m unittest 2>/dev/null")
    assert endings(project, *example.file)["attempt[0]"] == "verify"
    assert example.added() == {"median.py": ["from statistics import median"]}


def test_pr_review(project):
    example = Example(project, "pr-review")
    example.rehearse(code=1)
    assert "files.py:2 lets a name with ../ read any file" in project.loom("report", *example.file).stdout
    ended = endings(project, *example.file)
    assert ended["summary"] == "require"
    assert [ended[name] for name in ("logic", "security", "database")] == ["succeeded", "succeeded", "skipped"]
    assert "A name with ../ reads any file." in example.prompts()


def test_pr_review_succeeds_when_it_approves(project):
    example = Example(project, "pr-review")
    project.edit("verdict: request-changes", "verdict: approve", "pr-review/rehearsal.yaml")
    assert example.rehearse().stdout.startswith("approve: files.py:2")


@pytest.mark.parametrize(
    ("name", "old", "new", "stage", "reason"),
    [
        ("relay", "verdict: pass", "verdict: revise", "review", "require"),
        ("best-of-three", "winner: 2", "winner: 0", "judge", "require"),
        ("best-of-three", "winner: 2", "winner: 3", "judge", "require"),
    ],
)
def test_an_example_fails_when_its_reviewer_objects(project, name, old, new, stage, reason):
    example = Example(project, name)
    project.edit(old, new, f"{name}/rehearsal.yaml")
    example.rehearse("--var", "task=Anything", code=1)
    assert endings(project, *example.file)[stage] == reason


def test_migration(project):
    example = Example(project, "migration")
    assert "sending it back" in example.rehearse().stderr
    assert {name: lines[0] for name, lines in example.added().items()} == dict.fromkeys(
        ["kinds.py", "titles.py"], "from pathlib import Path"
    )
    assert endings(project, *example.file)["test"] == "succeeded"


@pytest.fixture
def demo(folder):
    """A copy of the demo, for a user who has both agents but no git identity and no terminal."""
    (folder.home / ".gitconfig").unlink()
    shutil.copytree(EXAMPLES / "demo", folder.root / "demo", ignore=shutil.ignore_patterns(".loom"))
    for cli in ("claude", "codex"):
        (folder.bin / cli).write_text('#!/bin/sh\ntouch "$OUT/reached"\n')
        (folder.bin / cli).chmod(0o755)

    def run():
        before = set(folder.home.rglob("*"))
        done = subprocess.run(
            ["bash", "demo/run.sh"],
            cwd=folder.root,
            env=folder.env | {"TMPDIR": str(folder.outside)},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            start_new_session=True,
        )
        assert set(folder.home.rglob("*")) == before
        return done

    return run


def test_the_demo_goes_from_a_failing_test_to_a_diff_and_leaves_nothing(demo):
    done = demo()
    assert done.returncode == 0, done.stdout
    rest = done.stdout
    for sign in ("REHEARSAL", "FAILED", "Build this plan?", "sending it back", "OK", "Review: pass", "+import re"):
        assert sign in rest
        rest = rest.partition(sign)[2]


def test_the_demo_fails_when_its_reviewer_objects(demo, folder):
    folder.edit("verdict: pass", "verdict: revise", "demo/rehearsal.yaml")
    done = demo()
    assert done.returncode == 1
    assert "`require` is false" in done.stdout


def test_the_demo_reaches_no_agent_even_if_its_rehearsal_says_real(demo, folder):
    folder.edit("plan: In slug.py", "plan: real #", "demo/rehearsal.yaml")
    assert demo().returncode == 1
