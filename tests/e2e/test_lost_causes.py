"""No agent is paid where it cannot help: in a loop that stands still, or in a worktree that lacks what checks need."""

import re
import textwrap

import pytest

from tests.e2e.loops import endings
from tests.e2e.project import until
from tests.e2e.test_spending import PRICED, install

pytestmark = pytest.mark.slow

LOOP = """
    stages:
      repair:
        until: stages.test.ok
        rounds: 20
        stages:
          fix: {cli: fake, prompt: "Make the test pass."}
          test: {needs: fix, run: 'echo $RANDOM; test -e $OUT/database', allow_failure: true}
"""


def test_three_rounds_alike_end_a_loop_and_the_next_up_goes_on(either):
    either.pipeline(LOOP)
    assert "3 rounds gave the same files and replies" in either.loom("up", code=1).stderr
    assert (len(either.new_calls()), endings(either)["repair"]) == (3, "until")
    either.loom("up", code=1)
    assert len(either.new_calls()) == 3
    (either.outside / "database").touch()
    either.loom("up")
    assert len(either.new_calls()) == 1


def test_a_tolerated_idle_loop_is_not_paid_for_again(project):
    project.pipeline(LOOP.replace("rounds: 20", "rounds: 20\n        allow_failure: true"))
    project.loom("up")
    project.loom("up")
    assert len(project.calls()) == 3


@pytest.mark.parametrize(
    "work",
    [
        "{cli: fake, prompt: '[[sh:echo x >> log]]'}",
        "{cli: fake, prompt: '[[say:try {{ round // 2 }}]]'}",
        "{run: 'true'}",
    ],
)
def test_a_loop_goes_on_while_files_or_replies_change_or_it_calls_no_agent(either, work):
    either.pipeline(f"stages: {{loop: {{until: round == 5, rounds: 5, stages: {{work: {work}}}}}}}\n")
    assert "round 5" in either.loom("up").stderr


def test_agents_deep_inside_a_loop_count(project):
    project.pipeline("""
        stages:
          loop:
            until: "false"
            rounds: 9
            stages: {inner: {stages: {each: {for_each: "[1, 2]", cli: fake, prompt: "{{ item }}"}}}}
    """)
    project.loom("up", code=1)
    assert len(project.calls()) == 6


@pytest.fixture
def installed(project):
    """A project whose checkout has dependencies and an env file, which git ignores."""
    project.write(".gitignore", "node_modules/\n.env\ndist/\n")
    for name in ("node_modules/pad/index.js", ".env", "dist/app.js"):
        project.write(name, "A=1\n")
    project.commit()
    return project


def fix(verify, workspace="", more=""):
    return f"{workspace}\nstages:\n  fix: {{cli: fake, prompt: '[[sh:touch fixed]]', verify: '{verify}', {more}}}\n"


def test_a_check_that_lacks_ignored_files_stops_before_any_call_and_the_hint_works(installed):
    installed.pipeline(fix("cat .env node_modules/pad/index.js", more="for_each: '[1, 2]'"))
    said = installed.loom("up", code=1).stderr
    assert (installed.calls(), endings(installed)["fix[1]"]) == ([], "workspace")
    assert "lacks .env, node_modules, and" in said
    lines = re.search(r"  workspace:\n(    .*\n)+", said)[0]
    installed.write("loom.yaml", installed.read("loom.yaml") + textwrap.dedent(lines))
    installed.loom("up")
    assert len(installed.calls()) == 2


def test_the_hint_installs_where_the_command_is_known(installed):
    installed.write("package-lock.json", "{}")
    installed.write("api/uv.lock", "")
    installed.write("api/.venv/.gitignore", "*\n")
    installed.write("api/.venv/bin/python", "")
    installed.pipeline(fix("no-such-tool"))
    said = installed.loom("up", code=1).stderr
    assert 'copy: [".env"]' in said and 'setup: ["cd api && uv sync --frozen", "npm ci"]' in said


def test_a_check_that_is_meant_to_fail_stops_only_once(installed):
    installed.pipeline(fix("test -e fixed"))
    assert "`loom up` now goes on" in installed.loom("up", code=1).stderr
    installed.loom("up")
    assert "before any change" not in installed.loom("up", "--force").stderr
    assert len(installed.calls()) == 2


@pytest.mark.parametrize(
    "workspace",
    [
        "{copy: []}",
        "{copy: [.env, node_modules/**]}",
        "{copy: [.env], setup: 'true'}",
        "{setup: 'echo A=2 > .e$()nv'}",
        "{mode: in-place}",
        "{setup: 'true'}\nenv_file: .env",
    ],
)
def test_a_pipeline_that_provides_for_them_is_not_stopped(installed, workspace):
    installed.pipeline(fix("test -e fixed", f"workspace: {workspace}"))
    installed.loom("up")
    assert installed.new_calls() == ["fix"]


def test_a_dispatched_task_is_told_of_the_option_and_can_go_on(installed):
    install(installed, "claude", PRICED)
    installed.write("package-lock.json", "{}")
    run = installed.json("dispatch", "--cli", "claude", "--verify", "test -e fixed", "[[sh:touch fixed]]")["run"]
    said = installed.loom("attach", run, code=1).stderr
    assert "--setup 'npm ci'" in said and f"`loom up --run {run}` now goes on" in said
    until(lambda: installed.loom("up", "--run", run, code=None).returncode != 2, "its engine to end")
    assert (installed.new_calls(), installed.json("status", run)["status"]) == (["task"], "succeeded")


def test_a_check_that_an_earlier_stage_made_fail_is_no_reason_to_stop(installed):
    installed.pipeline(fix("test ! -e new-test || test -e fixed", more="needs: red") + "  red: {run: touch new-test}\n")
    installed.loom("up")
    assert installed.new_calls() == ["fix"]


def test_providing_them_after_a_reply_outdates_no_reply(installed):
    installed.pipeline(fix("cat .env", more="rounds: 1, reads: ['**']"))
    installed.loom("up", code=1)
    installed.loom("up", code=1)
    assert installed.new_calls() == ["fix"]
    installed.write("loom.yaml", installed.read("loom.yaml") + "workspace: {copy: [.env], setup: 'true'}\n")
    installed.loom("up")
    installed.loom("up")
    assert installed.new_calls() == []
    installed.write(".env", "A=2\n")
    installed.loom("up")
    assert installed.new_calls() == ["fix"]


@pytest.mark.parametrize("is_tolerated", [False, True])
def test_the_hint_is_shown_once_and_outdates_no_reply_of_an_earlier_run(installed, is_tolerated):
    plan = "  plan: {cli: fake, prompt: hi, reads: ['**'], writes: []}\n"
    installed.pipeline(f"stages:\n{plan}")
    installed.loom("up")
    installed.pipeline(fix("cat .env", more=f"needs: plan, for_each: [1], allow_failure: {is_tolerated}") + plan)
    assert installed.loom("up", code=int(not is_tolerated)).stderr.count('copy: [".env", "node_modules"]') == 1
    installed.write("loom.yaml", installed.read("loom.yaml") + "workspace: {copy: [.env, node_modules]}\n")
    installed.loom("up")
    assert installed.new_calls() == ["fix[0]", "plan"]


LIMITED = """
    clis: {limited: {command: [bash, -c, 'test -e $OUT/reset || { echo usage limit reached >&2; exit 1; }; echo ok']}}
    stages: {work: {cli: limited, prompt: hi, retry: {times: 2, delay: DELAY}}}
"""


def test_the_refusals_of_earlier_attempts_are_not_replayed(project):
    project.pipeline(LIMITED.replace("DELAY", "0.01"))
    project.loom("up", code=1)
    (project.outside / "reset").touch()
    assert "trying again" not in project.loom("up").stderr


def test_a_refusal_whose_wait_was_interrupted_is_not_replayed(project):
    project.pipeline(LIMITED.replace("DELAY", "1h"))
    engine = project.start("up")
    until(lambda: "trying again" in engine.log.read_text(), "the wait")
    engine.terminate()
    engine.wait()
    (project.outside / "reset").touch()
    assert "trying again" not in project.loom("up").stderr
