"""What `loom plan` says that a stage will cost, and what the totals say that a run did."""

import pytest

from tests.e2e.test_spending import PRICED, install


@pytest.fixture
def priced(project):
    install(project, "claude", PRICED)
    return project


def calls(project):
    return {name: stage["calls_agent"] for name, stage in project.json("plan")["stages"].items()}


def test_plan_tells_a_call_from_a_recheck_and_gives_the_last_cost(priced):
    priced.pipeline("""
        defaults: {cli: claude}
        stages:
          build: {prompt: one, verify: "true"}
          each: {needs: build, for_each: "[1, 2]", prompt: "{{ item }}"}
          test: {needs: each, run: "true"}
    """)
    assert calls(priced) == {"build": True, "each": True, "test": False}
    priced.loom("up")
    assert set(calls(priced).values()) == {False}

    priced.edit('verify: "true"', 'verify: "true again"')
    assert priced.actions()["build"] == "run" and set(calls(priced).values()) == {False}
    assert "free" in priced.loom("plan").stdout

    priced.edit("one", "two")
    assert calls(priced) == {"build": True, "each": None, "each[0]": None, "each[1]": None, "test": False}
    stages = priced.json("plan")["stages"]
    assert [stages[name]["last_usage"]["usd"] for name in ("build", "each")] == [0.25, 0.5]
    assert "agent call (last: 100 tokens, $0.25)" in priced.loom("plan").stdout


def test_a_check_that_failed_on_the_same_files_may_lead_to_a_call(priced):
    priced.pipeline("stages: {build: {cli: claude, prompt: one, verify: 'false', rounds: 1}}\n")
    priced.loom("up", code=1)
    assert calls(priced) == {"build": None}


def test_every_total_is_the_same_and_names_the_cli_that_it_leaves_out(priced):
    priced.pipeline("""
        stages:
          loop: {until: round == 2, stages: {paid: {cli: claude, prompt: hi}}}
          silent: {needs: loop, cli: fake, prompt: hi}
          last: {needs: silent, run: test -e $OUT/ok}
    """)
    note = "not counting calls of fake that report no cost"
    assert f"$0.50, {note}" in priced.loom("up", code=1).stderr
    (priced.outside / "ok").touch()
    assert f"the whole run has used 200 tokens, $0.50, {note}" in priced.loom("up").stderr
    status, run = priced.json("status"), priced.json("history")["runs"][0]
    assert status["usage"] == run["usage"] == status["stages"]["loop.paid"]["usage"]
    assert status["cost_leaves_out"] == run["cost_leaves_out"] == ["fake"]
    priced.loom("report", "--html", page := priced.home / "report.html")
    texts = [priced.loom(*words).stdout for words in (["status"], ["history"], ["report"])]
    assert all("$0.50" in text and note in text for text in (*texts, page.read_text()))

    priced.loom("up")
    status = priced.json("status")
    assert (status["cost_leaves_out"], "usage" in status["stages"]["loop.paid"]) == ([], False)


def test_a_groups_total_names_the_cli_that_it_leaves_out(priced):
    priced.pipeline("stages: {both: {stages: {paid: {cli: claude, prompt: hi}, silent: {cli: fake, prompt: hi}}}}\n")
    ended = next(line for line in priced.loom("up").stderr.splitlines() if line.split()[:2] == ["both", "succeeded"])
    assert "$0.25, not counting calls of fake" in ended
    assert priced.json("status")["stages"]["both"]["cost_leaves_out"] == ["fake"]


@pytest.mark.parametrize("prompt", ["hi", "[[2:sh:touch half; exit 1]]"])
def test_a_reply_that_has_never_passed_may_lead_to_a_call_on_a_changed_checkout(project, prompt):
    project.pipeline(f"stages: {{build: {{cli: fake, prompt: '{prompt}', verify: test -e never, rounds: 2}}}}\n")
    project.loom("up", code=1)
    project.write("README.md", "edited\n")
    assert calls(project) == {"build": None}
