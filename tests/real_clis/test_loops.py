"""Checked results and rework through the real CLIs, each in one conversation."""

import os

import pytest

from tests.e2e.project import Project

pytestmark = pytest.mark.parametrize("cli", ["claude", "codex"])


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path, os.environ["PATH"])
    made.env = dict(os.environ)
    return made


def test_a_failed_verify_and_a_rejection_resume_the_conversation(project, cli, model_requests):
    # The scripted model obeys the markers in its latest prompt, so the evidence is what tells it the cure.
    project.write("check.sh", """test -e more.txt || { echo '[[write:more.txt:x]] [[json:{"try": 2}]]'; exit 1; }""")
    project.pipeline("""
        vars: {cli: {description: The CLI under test}}
        stages:
          build:
            cli: "{{ vars.cli }}"
            prompt: 'The original task. [[write:app.txt:x]] [[json:{"try": 1}]]'
            outputs: {try: integer, note?: string}
            verify: bash check.sh
          ask: {needs: build, approve: "Take try {{ stages.build.outputs.try }}?", revise: build}
          after: {needs: ask, run: "echo {{ stages.build.outputs }} *.txt"}
    """)
    assert "Take try 2?" in project.loom("up", "--var", f"cli={cli}", code=3).stderr
    project.loom("reject", "-m", '[[write:last.txt:x]] [[json:{"try": 3, "note": "done"}]]')
    assert "Take try 3?" in project.loom("up", code=3).stderr
    project.loom("approve")
    assert project.loom("up").stdout == '{"try": 3, "note": "done"} app.txt last.txt more.txt\n'

    first, second, third = (request for request in model_requests() if not request["tool_results"])
    assert "A check of your work failed" in second["prompt"]
    assert "sent it back" in third["prompt"]
    assert "The original task." not in second["prompt"] + third["prompt"]
    assert first["messages"] < second["messages"] < third["messages"]


def test_mending_verify_asks_the_model_nothing(project, cli, model_requests):
    project.pipeline(f"stages: {{build: {{cli: {cli}, prompt: '[[write:app.txt:x]]', verify: tset -e app.txt}}}}")
    project.loom("up", code=1)
    asked = model_requests()
    project.edit("tset", "test")
    project.loom("up")
    assert model_requests() == asked
    assert project.show("build")["usage"]["output_tokens"] == 20 * len(asked)
