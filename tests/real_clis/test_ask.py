"""The real CLIs, with default permissions, may run `loom ask` when the prompt mentions it."""

import os

import pytest

from tests.e2e.project import Project, until


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_an_agent_asks_and_gets_the_answer(tmp_path, cli, model_requests):
    project = Project(tmp_path, os.environ["PATH"])
    project.env = dict(os.environ)
    project.pipeline(f"""
        stages:
          work:
            cli: {cli}
            prompt: '[[shell:loom ask "Which word?"]] [[say:Thanks.]]'
    """)
    engine = project.start("up")
    try:
        until(lambda: "Which word?" in project.loom("status", "--json", code=None).stdout or engine.poll() is not None)
        project.loom("approve", "-m", "watchword-plum")
        assert engine.wait() == 0, engine.log.read_text()
    finally:
        project.close()
    assert "watchword-plum" in model_requests()[-1]["told"]
