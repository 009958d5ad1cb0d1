"""A CLI that stays on after its answer, takes another turn, or dies as it starts."""

import json

import pytest

pytestmark = pytest.mark.slow

INIT = {"type": "system", "subtype": "init", "session_id": "one"}


def turn(text, **more):
    said = {"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}}
    return [INIT, said, {"type": "result", "subtype": "success", "result": text, "num_turns": 1, **more}]


def stand_in(project, cli, events, before="", after="", **keys):
    (project.outside / "events").write_text("".join(json.dumps(event) + "\n" for event in events))
    script = f'#!/bin/bash\nfake-agent "$@" >/dev/null\n{before}\ncat "$OUT/events"\n{after}\n'
    (project.bin / "stand-in").write_text(script)
    (project.bin / "stand-in").chmod(0o755)
    stage = {"cli": "own", "prompt": "go", "permissions": "full", "retry": 0, **keys}
    clis = {"own": {"like": cli, "command": ["stand-in"]}}
    project.write("loom.yaml", json.dumps({"clis": clis, "stages": {"work": stage}}))


ANSWERS = {
    "claude": turn("the answer"),
    "codex": [
        {"type": "item.completed", "item": {"type": "agent_message", "text": "the answer"}},
        {"type": "turn.completed"},
    ],
}


@pytest.mark.parametrize("cli", ANSWERS)
def test_a_reply_is_checked_although_the_cli_outlasts_the_timeout(project, cli):
    after = "trap 'exit 1' TERM; sleep 600 & wait"
    stand_in(project, cli, ANSWERS[cli], after=after, timeout="3s", verify="test -e README.md")
    done = project.loom("up")
    assert (done.stdout, len(project.calls())) == ("the answer\n", 1)
    assert "had answered but stayed on" in done.stderr


def test_a_cli_that_has_answered_is_stopped_after_a_silence(project):
    stand_in(project, "claude", turn("the answer"), after="sleep 600")
    assert project.loom("up").stdout == "the answer\n"


@pytest.mark.parametrize(
    "going_on",
    [INIT, {"type": "system", "subtype": "background_tasks_changed", "tasks": [{"task_type": "local_agent"}]}],
)
def test_an_agent_that_is_at_work_again_has_not_answered(project, going_on):
    stand_in(project, "claude", [*turn("waiting for the tests"), going_on], after="sleep 600", timeout="2s")
    project.loom("up", code=1)
    assert project.json("status")["stages"]["work"]["reason"] == "timeout"


@pytest.mark.parametrize(
    ("cli", "events"),
    [
        ("copilot", [{"type": "result", "sessionId": "one", "exitCode": 0}]),
        ("claude", [{"type": "result", "subtype": "error_during_execution", "is_error": True}]),
        (
            "kimi",
            [
                {"role": "tool", "content": "Session closed"},
                {"role": "assistant", "content": "The command failed."},
                {"role": "meta", "type": "session.resume_hint", "session_id": "one"},
            ],
        ),
    ],
)
def test_what_a_cli_says_on_being_stopped_is_no_verdict(project, cli, events):
    stand_in(project, cli, events, before="trap : TERM; sleep 600 & wait", timeout="1s")
    project.loom("up", code=1)
    assert project.json("status")["stages"]["work"]["reason"] == "timeout"


def test_a_later_turn_adds_to_the_answer_and_keeps_its_outputs(project):
    events = [*turn("the answer", structured_output={"verdict": "pass"}), *turn("the server has ended")]
    stand_in(project, "claude", events, outputs={"verdict": ["pass", "fail"]})
    project.loom("up")
    shown = project.show("work")
    assert (shown["text"], shown["outputs"]) == ("the answer\n\nthe server has ended", {"verdict": "pass"})


@pytest.mark.parametrize(("deaths", "code", "calls"), [(2, 0, 3), (99, 1, 5)])
def test_opencode_is_started_again_when_it_loses_the_race_for_its_database(project, deaths, code, calls):
    events = [{"type": "text", "part": {"text": "ok"}}, {"type": "step_finish", "part": {"reason": "stop"}}]
    race = f"(($(wc -l <$FAKE_AGENT_CALLS) > {deaths})) || {{ echo 'Failed query: CREATE TABLE' >&2; exit 1; }}"
    stand_in(project, "opencode", events, before=race)
    project.loom("up", code=code)
    assert len(project.calls()) == calls
