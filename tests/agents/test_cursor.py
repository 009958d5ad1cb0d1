"""Cursor through the `loom` command, against a stand-in: the real CLI needs an account."""

import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.e2e.project import Project, tools_folder


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return tools_folder(tmp_path_factory.mktemp("tools") / "bin")


@pytest.fixture
def project(tmp_path, tools):
    made = Project(tmp_path.resolve(), tools)
    stand_in = Path(__file__).with_name("cursor_stand_in.py")
    (made.bin / "cursor-agent").write_text(f"#!/bin/sh\nexec '{sys.executable}' -I -S '{stand_in}' \"$@\"\n")
    (made.bin / "cursor-agent").chmod(0o755)
    return made


def up(project, prompt, code=0, **keys):
    stage = {"cli": "cursor", "prompt": prompt, "retry": 0, **keys}
    project.write("loom.yaml", yaml.safe_dump({"stages": {"it": stage}}))
    return project.loom("up", code=code)


def test_the_reply_is_the_last_message(project):
    up(project, "--version", model="gpt", system="Be brief", flags={"approve_mcps": True})
    [call], shown = project.calls(), project.show("it")
    assert (call["prompt"], call["model"]) == ("Your task:\n\nBe brief\n\n--version", "gpt")
    assert (shown["text"], shown["usage"]["input_tokens"]) == ("Done", 100)


@pytest.mark.parametrize(
    ("permissions", "files"), [("read-only", []), ("edit", ["written"]), ("full", ["ran", "written"])]
)
def test_permissions(project, permissions, files):
    done = up(project, "WRITE SHELL", permissions=permissions)
    assert project.show("it")["files"] == files
    assert ("was denied: shell touch ran" in done.stderr) == (permissions != "full")


def test_a_prompt_too_long_for_an_argument_goes_in_a_file(project):
    up(project, "é" * 150_000)
    assert project.calls()[0]["prompt"] == "é" * 150_000


def test_a_repair_round_resumes_the_chat(project):
    project.write("check.sh", "test -e written || { echo WRITE; exit 1; }")
    up(project, "Build it", verify="sh check.sh", system="Be brief")
    first, second = project.calls()
    assert first["session"] == second["session"]
    assert "Be brief" not in second["prompt"]


def test_a_process_that_outstays_its_result_is_stopped(project):
    up(project, "WRITE LINGER")
    assert project.show("it")["files"] == ["written"]
    assert not psutil.pid_exists(project.calls()[0]["pid"])


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [
        ("CUT", "exit", "before it finished"),
        ("ERROR LINGER", "exit", "loom logs"),
        ("LOGGED-OUT", "auth", "cursor-agent login"),
        ("LIMIT", "quota", "usage limit"),
    ],
)
def test_faults(project, fault, reason, words):
    assert words in up(project, fault, code=1).stderr
    assert project.json("status")["stages"]["it"]["reason"] == reason


def test_effort_is_refused_before_anything_runs(project):
    assert "cursor-agent models" in up(project, "Go", code=2, effort="high").stderr
    assert project.calls() == []
