"""A call that is cut off goes on in the same conversation, and its work is neither lost nor counted twice."""

import os
import signal
import time

import psutil
import pytest

from tests.e2e.project import until
from tests.real_clis.conftest import CLIS

# The scripted model goes by the results in the history, so it repeats the first call only in a new conversation.
WORK = "watchword-task [[shell:echo once >>log; echo watchword-$(echo result)]]"
HANG = "[[shell:touch $OUT/waiting; sleep 300]]"
COUNTS_NO_STOPPED_CALL = {"gemini", "kimi"}


def assert_it_went_on(project, requests):
    assert requests[-1]["told"] == ["watchword-result", "watchword-task"]
    assert sum("echo once" in str(request["reply"]["args"]) for request in requests) == 1
    assert project.loom("diff").stdout.count("+once") == 1


@pytest.mark.parametrize("cli", CLIS)
@pytest.mark.parametrize("cause", ["timeout", "ctrl-c"])
def test_an_interrupted_call_goes_on(project, stage, cli, cause, model_requests):
    soon = "8s" if cli in ("claude", "codex") else "20s"  # Codex goes on without a command's result after 10 s
    stage(f"{WORK} {HANG}", permissions="full", timeout=soon if cause == "timeout" else "5m")
    engine = project.start("up")
    until(lambda: (project.outside / "waiting").exists() or engine.poll() is not None)
    if cause == "ctrl-c":
        os.killpg(engine.pid, signal.SIGINT)
    assert engine.wait(60) == (130 if cause == "ctrl-c" else 1), engine.log.read_text()
    project.loom("up")
    assert_it_went_on(project, model_requests())
    # OpenCode reports a request only once its tool call has ended.
    counted = 100 * (len(model_requests()) - (cli == "opencode"))
    assert cli in COUNTS_NO_STOPPED_CALL or project.json("status")["usage"]["input_tokens"] == counted


@pytest.mark.parametrize("cli", CLIS)
def test_a_call_that_is_stopped_while_the_model_thinks_has_not_succeeded(project, stage, cli, model_requests):
    stage("[[shell:true]] [[sleep:3]]", permissions="full")
    engine = project.start("up")
    until(lambda: len(model_requests()) == 2 or engine.poll() is not None)
    os.killpg(engine.pid, signal.SIGINT)
    assert (engine.wait(60), project.statuses()) == (130, {"it": "cancelled"}), engine.log.read_text()


@pytest.mark.parametrize("cli", CLIS)
def test_a_call_whose_first_request_was_refused_keeps_its_task(project, stage, cli, model_requests):
    stage(f"watchword-task [[status:400]] [[say:{cli}]]")
    project.loom("up", code=1)
    before = len(model_requests())
    project.loom("up", code=None)
    assert model_requests()[before]["told"] == ["watchword-task"]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_used_up_window_is_waited_out(project, stage, cli, model_requests):
    project.env |= {"CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    del project.env["ANTHROPIC_API_KEY"]
    stage(f"{WORK} [[window:5]] [[say:{cli} {time.time()}]]", retry={"wait": "5m"})
    engine = project.start("up")
    assert engine.wait(120) == 0, engine.log.read_text()
    _, refused, last = model_requests()
    assert last["time"] >= refused["reply"]["resets_at"]
    assert_it_went_on(project, model_requests())


@pytest.mark.parametrize("cli", ["claude"])
def test_claude_stops_at_the_budget_and_goes_on_once_it_is_raised(project, stage, cli, model_requests):
    stage(WORK + " [[shell:true]]" * 20)
    project.write("loom.yaml", "budget: {usd: 0.002}\n" + project.read("loom.yaml"))
    project.loom("up", code=1)
    assert (project.json("status")["stages"]["it"]["reason"], len(model_requests()) < 10) == ("budget", True)
    project.edit("0.002", "5")
    project.loom("up")
    assert_it_went_on(project, model_requests())


IN_BACKGROUND = {
    "claude": '[[tool:Bash:{"command":"sleep N","run_in_background":true}]]',
    "copilot": '[[tool:bash:{"command":"sleep N","description":"server","mode":"async"}]]',
    "kimi": '[[tool:Bash:{"command":"sleep N","description":"server","run_in_background":true}]]',
}


@pytest.mark.parametrize("cli", IN_BACKGROUND)
@pytest.mark.parametrize(("seconds", "timeout"), [(3, "5m"), (300, "5m"), (300, "12s")])
def test_a_background_command_does_not_cost_the_answer(project, stage, cli, seconds, timeout):
    stage(IN_BACKGROUND[cli].replace("N", str(seconds)) + " [[say:The answer.]]", permissions="full", timeout=timeout)
    project.loom("up")
    assert project.show("it")["text"].startswith("The answer.")


@pytest.mark.parametrize("cli", ["claude"])
def test_claude_leaves_nothing_of_its_sandbox_when_it_is_stopped_or_killed(project, stage, cli):
    stage('[[tool:Bash:{"command":"sleep 300","run_in_background":true}]] [[say:Done.]]', timeout="10s")
    project.loom("up")
    assert (project.show("it")["text"], project.show("it")["files"]) == ("Done.", [])

    stage("[[shell:touch waiting; sleep 300]]")
    engine = project.start("up")
    until(lambda: list(project.home.glob("cache/**/waiting")))
    for process in psutil.Process(engine.pid).children(recursive=True):
        if process.name() == "claude":
            process.kill()
    assert engine.wait(60) == 1
    assert project.show("it")["files"] == ["waiting"]
