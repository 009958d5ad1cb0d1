"""Approvals, at a terminal and from another process."""

from contextlib import contextmanager
from pathlib import Path

import pexpect
import pytest

from tests.e2e.project import LOOM, PATIENCE, until

GATED = """
    stages:
      build: {run: "echo built > app; printf 'the \\\\033]0;title\\\\007\\\\033[2Jreport'"}
      gate: {needs: build, approve: Ship?}
      ship: {needs: gate, run: "echo shipped {{ stages.gate.text }}"}
"""


@contextmanager
def terminal(project, *arguments):
    child = pexpect.spawn(LOOM, list(arguments), cwd=project.root, env=project.env, timeout=PATIENCE, encoding="utf-8")
    child.delaybeforesend = None
    try:
        yield child
    finally:
        child.close(force=True)


def ended(child):
    child.expect(pexpect.EOF)
    return child.wait()


def test_only_an_explicit_yes_passes_at_a_terminal(project):
    project.pipeline(GATED)
    with terminal(project, "up") as child:
        child.expect_exact("[l]ater")
        assert "the report" in child.before
        assert "title" not in child.before
        for typed in ("", "yes but rename it", "d"):
            child.sendline(typed)
            child.expect_exact("[l]ater")
        assert "+built" in child.before
        child.sendeof()
        assert ended(child) == 3
    with terminal(project, "up") as child:
        child.expect_exact("[l]ater")
        child.sendline("n not today")
        assert ended(child) == 1
        assert "said no: not today" in child.before
    with terminal(project, "up") as child:
        child.expect_exact("[l]ater")
        child.sendintr()
        assert ended(child) == 130
    with terminal(project, "up") as child:
        child.expect_exact("[l]ater")
        child.sendline("Y")
        assert ended(child) == 0
        assert "shipped" in child.before
    with terminal(project, "logs") as child:
        assert ended(child) == 0
        assert "\x1b" not in child.before


def test_a_question_at_a_terminal_can_be_answered_elsewhere(folder):
    folder.pipeline("""
        stages:
          first: {approve: First?}
          second: {needs: first, approve: Where?, choices: [Staging, production]}
          ship: {run: "echo {{ stages.first.text }} to {{ stages.second.outputs.choice }}"}
    """)
    with terminal(folder, "up") as child:
        child.expect_exact("[l]ater")
        folder.loom("approve", "-m", "go")
        child.expect_exact("Staging / production")
        child.sendline("y")
        child.expect_exact("Staging / production")
        child.sendline("staging")
        assert ended(child) == 0
        assert "go to Staging" in child.before


def test_several_gates_wait_and_the_first_answer_stands(project):
    project.pipeline("""
        stages:
          build: {run: echo built > app}
          one: {needs: build, approve: One?}
          two: {needs: build, approve: Two?, choices: [a, b]}
          sneak: {run: loom approve one, allow_failure: true}
          late: {approve: Late?, timeout: 1ms}
    """)
    assert "cannot answer an approval" in project.loom("up", code=1).stderr
    assert Path(project.show("one")["folder"], "app").read_text() == "built\n"
    assert "several" in project.loom("approve", code=2).stderr
    assert "a, b" in project.loom("approve", "two", "--choice", "c", code=2).stderr
    assert project.json("reject", "one", "-m", "no")["approved"] is False
    assert "first answer stands" in project.loom("approve", "one", code=2).stderr
    project.loom("approve", "--choice", "b")
    project.loom("up", code=1)
    stages = project.json("status")["stages"]
    assert (stages["one"]["status"], stages["two"]["status"]) == ("rejected", "succeeded")
    assert (stages["late"]["status"], stages["late"]["reason"]) == ("failed", "timeout")


def test_wait_keeps_the_engine_until_the_answer(project):
    project.pipeline(GATED)
    engine = project.start("up", "--wait")
    until(lambda: "waiting for a person" in engine.log.read_text())
    assert project.json("status")["status"] == "waiting"
    assert "loom attach" in project.loom("up", code=2).stderr
    assert project.json("approve", "-m", "gladly")["live"]
    assert engine.wait(PATIENCE) == 0
    assert "shipped gladly" in engine.log.read_text()


def test_an_answer_in_advance(folder):
    folder.pipeline(GATED)
    assert "gate" in folder.loom("up", "--approve", "gaet", code=2).stderr
    assert folder.loom("up", "--approve", "gate").stdout.strip() == "shipped"
    assert "--approve" in folder.read("loom.lock")


@pytest.mark.parametrize("mode", ["worktree", "in-place"])
def test_an_approval_names_the_users_files_that_a_stage_has_committed(project, mode):
    project.pipeline(f"""
        workspace: {{mode: {mode}}}
        stages:
          build: {{cli: fake, prompt: "[[sh:echo new > new; git add new diary; git commit -qm work]]"}}
          push: {{needs: build, approve: Push it}}
    """)
    project.commit()
    project.write("diary", "private\n")
    project.write("left-alone", "private\n")
    said = project.loom("up", code=3).stderr
    assert "diary" in said and "left-alone" not in said
    assert project.show("push")["committed"] == ["diary"]
    assert "diary" in project.loom("report").stdout


def test_a_yes_covers_a_changed_prompt_file(project):
    project.write("ask.md", "Go.")
    project.pipeline("""
        stages:
          ask: {cli: fake, prompt_file: ask.md}
          edit: {needs: ask, run: cp $OUT/text ask.md, cache: false, handoff: edited}
          between: {needs: edit, run: "true"}
          gate: {needs: between, approve: Go}
    """)
    (project.outside / "text").write_text("harmless")
    project.loom("up", "--approve", "gate")
    (project.outside / "text").write_text("harmful")
    project.loom("up", code=3)


def test_a_yes_does_not_cover_another_time_in_the_text(project):
    project.pipeline("stages: {test: {run: cat $OUT/text}, gate: {needs: test, approve: Go}}")
    (project.outside / "text").write_text("1 passed in 0.1s")
    project.loom("up", "--approve", "gate")
    (project.outside / "text").write_text("1 passed in 900.0s")
    project.loom("up", code=3)
