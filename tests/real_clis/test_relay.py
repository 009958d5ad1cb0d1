"""The demo's pipeline and the README's, through the real `claude` and `codex`."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.e2e.project import Project

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples/demo"
SLUG = r'import re\n\n\ndef slugify(title):\n    return "-".join(re.findall("[a-z]+", title.lower()))\n'
# The scripted model obeys markers in its prompt, so each stage has its own added to the demo's words.
SCRIPT = {
    "{{ vars.task }}": "[[say:Join the words with hyphens.]]",
    "Implement the plan.": f"[[write:slug.py:{SLUG}]] [[say:Built.]]",
    "{{ diff }}": '[[json:{"verdict": "pass"}]]',
}


def test_claude_plans_codex_builds_and_apply_lands_it(tmp_path, model_requests):
    project = Project(tmp_path, os.environ["PATH"])
    project.env = dict(os.environ)
    shutil.copytree(DEMO, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".loom", "*.override.yaml"))
    for words, markers in SCRIPT.items():
        project.edit(words, f"{words} {markers}")
    project.commit()

    assert "Join the words with hyphens." in project.loom("up", code=3).stderr
    project.loom("approve")
    assert project.loom("up").stdout.startswith("Review: pass.")

    plan, build, *_, review = requests = model_requests()
    assert plan["protocol"] == review["protocol"] != build["protocol"]
    assert "Join the words with hyphens." in build["prompt"]
    assert "+import re" in review["prompt"]
    assert project.git("status", "--porcelain") == "?? loom.lock"

    project.loom("apply")
    assert project.read("slug.py").strip() == SLUG.replace(r"\n", "\n").strip()
    project.loom("check")
    project.loom("up")
    assert model_requests() == requests


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("revise", 1)])
def test_the_readmes_relay(tmp_path, model_requests, verdict, code):
    project = Project(tmp_path, os.environ["PATH"])
    project.env = dict(os.environ)
    for name in (".gitignore", "slug.py", "test_slug.py"):
        shutil.copy(DEMO / name, project.root)
    relay = re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    project.write("loom.yaml", relay)
    # The pipeline stays as printed. The markers of `build` reach it in the approver's message, and that of `review`
    # in the diff, where this comment holds it.
    comment = f'# [[json:{{"verdict": "{verdict}"}}]]'
    project.write("slug.new", SLUG.replace(r"\n", "\n") + f"\n\n{comment}\n")
    project.commit()
    task = ("--var", "task=Make the tests pass. [[say:Join the words with hyphens.]]")

    assert "Join the words with hyphens." in project.loom("up", *task, code=3).stderr
    project.loom("approve", "-m", "[[shell:cp slug.new slug.py]] [[say:Built.]]")
    project.loom("up", code=code)

    plan, build, *_, review = requests = model_requests()
    assert plan["protocol"] == review["protocol"] != build["protocol"]
    assert "Join the words with hyphens." in build["prompt"]
    assert "+import re" in review["prompt"]
    assert "2 passed" in project.loom("logs", "build").stdout
    shown = project.show("review")
    assert (shown["outputs"], shown["reason"]) == ({"verdict": verdict}, "require" if code else None)

    project.loom("up", *task, "--apply", code=code)
    assert (project.read("slug.py") == project.read("slug.new")) == (verdict == "pass")
    assert model_requests() == requests
