"""`continues` and `dispatch --from` fork a conversation of each real CLI that can."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.parametrize("cli", ["claude", "codex", "pi"])
TRANSCRIPTS = {"claude": ".claude/projects", "codex": ".codex/sessions", "pi": ".pi/agent/sessions"}


def told_with(requests, word):
    """The watchwords in the last request that had this one."""
    return set(next(request["told"] for request in reversed(requests) if word in request["told"]))


def test_each_fork_knows_the_plan_but_not_its_sibling_and_works_in_its_own_files(project, cli, model_requests):
    plan = {"prompt": "watchword-plan [[read:README.md]] [[say:Planned.]]", "writes": [], "system": "Only plan."}
    build = {
        "continues": "plan",
        "for_each": ["a", "b"],
        "system": "watchword-system",
        "prompt": "watchword-{{ item }} [[write:{{ item }}.txt:x]]",
    }
    project.write("loom.yaml", yaml.safe_dump({"defaults": {"cli": cli}, "stages": {"plan": plan, "build": build}}))
    assert "cannot continue" not in project.loom("up").stderr

    for item in "ab":
        word = f"watchword-{item}"
        assert told_with(model_requests(), word) == {"watchword-plan", "watchword-system", word}
    assert project.json("diff")["files"] == ["a.txt", "b.txt"]
    shown = [project.show(name) for name in ("plan", "build[0]", "build[1]")]
    assert [one["usage"]["output_tokens"] for one in shown] == [40, 40, 40]

    project.edit("- b\n", "- b\n    - c\n")
    project.loom("up")
    assert told_with(model_requests(), "watchword-c") == {"watchword-plan", "watchword-system", "watchword-c"}
    assert len(model_requests()) == 8


def test_a_failed_check_goes_on_in_the_fork(project, stage, cli, model_requests):
    project.write("check.sh", "test -e more.txt || { echo 'watchword-check [[write:more.txt:x]]'; exit 1; }")
    plan = {"cli": cli, "prompt": "watchword-plan"}
    stage("watchword-build", {"plan": plan}, continues="plan", verify="bash check.sh")
    project.loom("up")
    assert told_with(model_requests(), "watchword-check") == {"watchword-plan", "watchword-build", "watchword-check"}
    assert project.show("it")["usage"]["output_tokens"] == 60


def test_a_lost_conversation_gives_way_to_the_handoff(project, stage, cli, model_requests):
    stage("Build.", {"plan": {"cli": cli, "prompt": "watchword-plan [[say:The plan.]]"}}, continues="plan")
    project.loom("up", "plan")
    shutil.rmtree(Path.home() / TRANSCRIPTS[cli])
    assert re.search("cannot continue the conversation of plan .*handoff", project.loom("up").stderr)
    _, build = model_requests()
    assert "The plan." in build["prompt"] and not build["told"]


def test_a_dispatched_task_continues_the_conversation_of_another(project, cli, model_requests):
    first = project.json("dispatch", "watchword-first [[write:a.txt:x]]", "--cli", cli)["run"]
    project.loom("attach", first)
    second = project.json("dispatch", "watchword-second [[write:b.txt:x]]", "--cli", cli, "--from", first)
    project.loom("attach", second["run"])
    assert told_with(model_requests(), "watchword-second") == {"watchword-first", "watchword-second"}
    assert project.json("diff", "--run", second["run"])["files"] == ["a.txt", "b.txt"]
    assert project.show("task", "--run", second["run"])["usage"]["output_tokens"] == 40
