"""The real `claude` as a client of `loom mcp`."""

import json
import os
import subprocess

import pytest

from tests.e2e.project import LOOM, PATIENCE, Project, until

SERVERS = json.dumps({"mcpServers": {"loom": {"command": LOOM, "args": ["mcp"]}}})


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path, os.environ["PATH"])
    made.env = dict(os.environ)
    yield made
    made.close()


def test_claude_starts_a_run_and_reads_its_result(project, model_requests):
    project.pipeline("stages: {greet: {run: printf %s-%s watchword pear}}")
    calls = {"start": {}, "status": {"wait": 45}, "show": {"stage": "greet"}}
    prompt = " ".join(f"[[tool:mcp__loom__{tool}:{json.dumps(given)}]]" for tool, given in calls.items())
    command = ["claude", "-p", prompt, f"--mcp-config={SERVERS}", "--allowedTools=mcp__loom"]
    subprocess.run(command, cwd=project.root, stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE)
    assert project.statuses() == {"greet": "succeeded"}
    assert "watchword-pear" in model_requests()[-1]["told"]


def test_claude_as_a_stage_asks_through_the_server(project, model_requests):
    project.write("servers.json", SERVERS)
    project.pipeline("""
        stages:
          work:
            cli: claude
            flags: [--mcp-config=servers.json, --allowedTools=mcp__loom__ask]
            prompt: '[[tool:mcp__loom__ask:{"question": "Which word?"}]] [[say:Thanks.]]'
    """)
    engine = project.start("up")
    until(lambda: '"question"' in project.loom("status", "--json", code=None).stdout or engine.poll() is not None)
    project.loom("approve", "-m", "watchword-fig")
    assert engine.wait() == 0, engine.log.read_text()
    assert "watchword-fig" in model_requests()[-1]["told"]
