"""The demo's own pipeline, through the real `claude` and `codex`."""

import os
import shutil
from pathlib import Path

from tests.e2e.project import Project

DEMO = Path(__file__).parents[2] / "examples/demo"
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
