"""Approvals with `choices`, `timeout` and `revise`."""

from tests.e2e.loops import crash, endings, marks, prompts
from tests.e2e.project import PATIENCE, until

PLAN = """
    defaults: {cli: fake}
    stages:
      plan: {prompt: "[[sh:echo step >> plan.txt]] [[1:say:plan one]] [[2:say:plan two]] [[3:say:plan three]]"}
      cost: {needs: plan, run: wc -l < plan.txt | tee -a $OUT/costs}
      aside: {prompt: x}
      ask: {needs: [plan, cost, aside], approve: Build it?, revise: plan}
      build: {needs: ask, prompt: "[[sh:cat plan.txt]] [[say:{{ stages.ask.text }}]]"}
"""


def test_a_rejection_goes_back_and_all_that_used_the_work_runs_again(either):
    either.pipeline(PLAN)
    either.loom("up", code=3)
    either.loom("reject", "-m", "too vague")
    assert "plan two" in either.loom("up", code=3).stderr
    either.loom("reject", "-m", "too long")
    assert "plan three" in either.loom("up", code=3).stderr
    either.loom("approve", "-m", "go ahead")
    assert either.loom("up").stdout == "step\nstep\nstep\ngo ahead\n"
    assert either.new_calls() == ["aside", "build", "plan", "plan", "plan"]
    assert marks(either, "costs") == ["1", "2", "3"]
    _, second, third = prompts(either, "plan")
    assert "too vague" in second
    assert "too vague" in third
    assert "too long" in third
    [told] = prompts(either, "build")
    assert "plan three" in told
    assert "plan one" not in told

    either.loom("up")
    assert either.new_calls() == []


def test_a_crash_during_the_rework_repeats_no_call(project):
    project.pipeline(PLAN.replace("[[2:say:", "[[2:sh:hold]] [[2:say:"))
    project.loom("up", code=3)
    project.loom("reject", "-m", "too vague")
    crash(project)
    assert "plan two" in project.loom("up", code=3).stderr
    assert project.new_calls() == ["aside", "plan", "plan"]


def test_gates_fail_closed(project):
    project.pipeline("""
        stages:
          plan: {cli: fake, prompt: x}
          silent: {needs: plan, approve: Silent?, revise: plan}
          plain: {approve: Plain?}
          late: {approve: Late?, timeout: 1ms}
          pick: {approve: Which?, choices: [red, blue]}
          red: {if: stages.pick.outputs.choice == 'red', run: "true"}
          blue: {if: stages.pick.outputs.choice == 'blue', run: "true"}
          after: {needs: late, run: "true"}
    """)
    project.loom("up", code=1)  # a failure counts for more than the gates that still wait
    project.loom("reject", "silent")
    project.loom("reject", "plain", "-m", "not today")
    project.loom("approve", "late", code=2)
    project.loom("approve", "pick", code=2)
    project.loom("approve", "pick", "--choice", "blue")
    project.loom("approve", "pick", "--choice", "red", code=2)
    project.loom("up", "--wait", code=1)
    assert endings(project) == {
        "plan": "succeeded",
        "silent": "rejected",
        "plain": "rejected",
        "late": "timeout",
        "pick": "succeeded",
        "red": "skipped",
        "blue": "succeeded",
        "after": "blocked",
    }
    assert project.new_calls() == ["plan"]


def test_a_group_is_revised_from_its_own_result(project):
    project.pipeline("""
        stages:
          work:
            until: stages.test.ok
            stages:
              write: {cli: fake, prompt: "[[sh:echo line >> app.txt]]"}
              test: {needs: write, run: test $(wc -l < app.txt) -ge 2, allow_failure: true}
          ask: {needs: work, approve: Ship?, revise: work}
          after: {needs: ask, run: wc -l < app.txt}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "one more line")
    project.loom("up", code=3)
    project.loom("approve")
    assert project.loom("up").stdout.strip() == "3"
    assert ["one more line" in prompt for prompt in prompts(project, "work.write")] == [False, False, True]


def test_every_item_of_a_fan_out_is_revised(project):
    project.pipeline("""
        stages:
          write: {for_each: [a, b], cli: fake, prompt: "[[sh:echo {{ item }} >> {{ item }}.txt]]"}
          ask: {needs: write, approve: Ship?, revise: write}
          after: {needs: ask, run: cat a.txt b.txt}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "say it twice")
    assert project.loom("up", "--approve", "ask").stdout.split() == ["a", "a", "b", "b"]
    assert ["say it twice" in call["prompt"] for call in project.calls()] == [False, False, True, True]


def test_reworked_work_is_checked_again_and_may_fail(project):
    project.pipeline("""
        stages:
          write: {cli: fake, prompt: "[[2:sh:touch broken]]", verify: test ! -e broken, rounds: 2}
          ask: {needs: write, approve: Ship?, revise: write}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "break it")
    project.loom("up", code=1)
    assert endings(project) == {"write": "verify", "ask": "blocked"}
    assert len(project.calls()) == 3


def test_an_unchanged_rework_is_asked_about_again_and_two_gates_may_send_back_one_stage(project):
    project.pipeline("""
        stages:
          write: {cli: fake, prompt: "[[3:sh:touch changed]]"}
          first: {needs: write, approve: First?, revise: write}
          second: {needs: first, approve: Second?, revise: write}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "think again")
    assert "First?" in project.loom("up", code=3).stderr
    project.loom("approve")
    assert "Second?" in project.loom("up", code=3).stderr
    project.loom("reject", "-m", "change it")
    project.loom("up", code=3)
    assert endings(project) == {"write": "succeeded", "first": "waiting", "second": "pending"}
    assert len(project.calls()) == 3


def test_a_live_engine_takes_answers_item_by_item(project):
    project.pipeline("""
        stages:
          parts:
            for_each: [a, b]
            parallel: 1
            stages:
              write: {cli: fake, prompt: "[[sh:echo {{ item }} >> {{ item }}.txt]] [[2:sh:touch $OUT/again]]"}
              ask: {needs: write, approve: "{{ item }}?", revise: write}
    """)
    engine = project.start("up", "--wait", "--apply")
    until(lambda: "waiting for a person" in engine.log.read_text())

    def answer(verb, stage):
        until(lambda: project.statuses().get(stage) == "waiting", stage)
        project.loom(verb, stage, "-m", "twice")

    answer("reject", "parts[0].ask")
    project.wait_for("again")
    answer("approve", "parts[0].ask")
    answer("approve", "parts[1].ask")
    assert engine.wait(PATIENCE) == 0
    assert project.read("a.txt") + project.read("b.txt") == "a\na\nb\n"
