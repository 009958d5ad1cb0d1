"""`continues` and `dispatch --from`: a stage or a task starts from a fork of an earlier conversation."""

import pytest

from tests.e2e.clones import clone_of
from tests.e2e.test_spending import install

# Speaks as Claude Code does. A conversation is a file in $OUT with a line for each turn, and a turn costs 10 tokens.
CLAUDE = r"""#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
earlier=$(printf '%s\n' "$@" | sed -n 's/^--resume=//p')
if [ -n "$earlier" ] && [ ! -e "$OUT/$earlier" ]; then echo "No conversation found" >&2; exit 1; fi
session=$earlier
if [ -z "$earlier" ] || [[ " $* " = *" --fork-session "* ]]; then
  session=$(basename "$(mktemp "$OUT/session-XXXXXX")")
  [ -z "$earlier" ] || cp "$OUT/$earlier" "$OUT/$session"
fi
echo '{"type": "system", "subtype": "init", "session_id": "'$session'"}'
known=$(xargs < "$OUT/$session")
echo "$LOOM_STAGE" >> "$OUT/$session"
reply=$(fake-agent "$known") || exit 1
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "'$reply'",' \
  '"modelUsage": {"m": {"inputTokens": 0, "outputTokens": '$((10 * $(wc -l < "$OUT/$session")))'}}}'
"""
PLAN_AND_BUILD = """
    defaults: {cli: claude, sandbox: false}
    stages:
      plan: {prompt: "Plan. [[say:The plan.]]"}
      build: {continues: plan, prompt: Build.}
"""


@pytest.fixture(autouse=True)
def claude(project):
    install(project, "claude", CLAUDE)


def known(project):
    """For each call: its stage, and the stages of the turns that its conversation already had."""
    return [(call["stage"], "".join(call["argv"])) for call in project.calls()]


def test_items_get_a_fork_each_and_pay_only_for_their_own_turn(project):
    project.pipeline(PLAN_AND_BUILD.replace("continues:", "for_each: [a, b], parallel: 1, continues:"))
    project.loom("up")
    assert known(project) == [("plan", ""), ("build[0]", "plan"), ("build[1]", "plan")]
    assert project.show("build")["usage"]["output_tokens"] == 20


def test_it_is_reused_until_the_conversation_changes_even_if_the_reply_does_not(project):
    project.pipeline(PLAN_AND_BUILD)
    project.loom("up")
    project.loom("up")
    assert project.new_calls() == ["build", "plan"]
    project.edit("Build.", "Build well.")
    project.loom("up")
    assert project.new_calls() == ["build"] and known(project)[-1] == ("build", "plan")
    project.edit("Plan.", "Plan well.")
    assert "the conversation that it continues changed" in project.loom("up").stderr
    assert project.new_calls() == ["build", "plan"]


def test_a_chain_passes_on_the_whole_conversation_and_a_rejection_too(project):
    project.pipeline("""
        defaults: {cli: claude, sandbox: false}
        stages:
          plan: {prompt: Plan.}
          ask: {needs: plan, approve: Go on, revise: plan}
          build: {needs: ask, continues: plan, prompt: Build.}
          notes: {continues: build, prompt: Write notes.}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "Think again.")
    project.loom("up", code=3)
    project.loom("approve")
    project.loom("up")
    assert known(project)[2:] == [("build", "plan plan"), ("notes", "plan plan build")]


def test_each_round_of_a_loop_forks_the_stage_before_the_loop(project):
    project.pipeline("""
        defaults: {cli: claude, sandbox: false}
        stages:
          plan: {prompt: Plan.}
          loop:
            until: round == 2
            stages:
              build: {continues: plan, prompt: "[[sh:touch {{ round }}.txt]]"}
    """)
    project.loom("up")
    assert known(project)[1:] == [("loop.build", "plan")] * 2


def test_an_interrupted_fork_goes_on_in_itself(project):
    project.pipeline(PLAN_AND_BUILD.replace("Build.", '"[[1:sh:exit 1]]"'))
    project.loom("up", code=1)
    project.loom("up")
    assert known(project)[1:] == [("build", "plan"), ("build", "plan build")]


def test_a_lost_conversation_gives_way_to_the_handoff_and_is_not_paid_for_again(project):
    project.pipeline(PLAN_AND_BUILD)
    project.loom("up", "plan")
    for path in project.outside.glob("session-*"):
        path.unlink()
    assert "cannot continue the conversation of plan (claude does not have it here)" in project.loom("up").stderr
    assert known(project)[1] == ("build", "")
    assert "The plan." in project.calls()[1]["prompt"] and "next task" not in project.calls()[1]["prompt"]
    project.loom("up")
    assert project.new_calls() == ["build", "plan"]


def test_a_fallback_to_another_cli_gets_the_handoff(project):
    project.pipeline(PLAN_AND_BUILD.replace("continues:", "fallback: fake, continues:"))
    project.loom("up", "plan")
    (project.bin / "claude").unlink()
    assert "(it is claude's, and this call is to fake)" in project.loom("up").stderr
    assert "The plan." in project.calls()[1]["prompt"]


def test_a_revision_reaches_the_fork_and_one_that_was_undone_does_not(project):
    project.pipeline(PLAN_AND_BUILD)
    project.loom("up")
    project.loom("revise", "plan", "-m", "Think again.")
    assert known(project)[2:] == [("plan", "plan"), ("build", "plan plan")]
    project.new_calls()
    project.loom("revise", "plan", "--undo")
    assert project.new_calls() == []
    project.edit("Build.", "Build well.")
    assert "(it has gone on since that result)" in project.loom("up").stderr
    assert known(project)[-1] == ("build", "")


def test_a_hand_edit_leaves_the_conversation_to_continue(project):
    project.pipeline(PLAN_AND_BUILD)
    project.loom("up")
    project.loom("edit", "plan", "--", "touch", "notes")
    assert known(project)[2:] == [("build", "plan")]


def test_an_imported_run_is_reused(project):
    project.pipeline(PLAN_AND_BUILD)
    project.commit()
    project.loom("up")
    project.loom("export", project.outside / "run.tar")
    clone = clone_of(project)
    clone.loom("import", project.outside / "run.tar")
    assert clone.actions() == {"plan": "reuse", "build": "reuse"}
    install(clone, "claude", CLAUDE)
    clone.edit("Build.", "Build well.")
    assert "so it starts from the handoff" in clone.loom("up").stderr


def test_a_skipped_stage_leaves_no_conversation(project):
    project.pipeline(PLAN_AND_BUILD.replace("plan: {", "plan: {if: 'false', "))
    assert "conversation of plan (there is none here)" in project.loom("up").stderr
    assert known(project) == [("build", "")]


@pytest.mark.parametrize(
    ("plan", "build", "error"),
    [
        ("{cli: claude, prompt: P}", "cli: claude, continues: paln", "there is no stage `paln`"),
        ("{cli: claude, prompt: P}", "cli: claude, continues: build", "cannot wait for itself"),
        ("{cli: claude, prompt: P}", "cli: claude, continues: '{{ env.A }}'", "cannot be a template"),
        ("{cli: claude, prompt: P}", "cli: claude, continues: [plan, plan]", "`continues` must be"),
        ("{cli: claude, prompt: P, needs: build}", "cli: claude, continues: plan", "wait for each other"),
        ("{run: 'true'}", "cli: claude, continues: plan", "not an agent stage"),
        ("{cli: claude, prompt: P, for_each: [1]}", "cli: claude, continues: plan", "its own conversation"),
        ("{cli: claude, prompt: P}", "cli: codex, continues: plan", "which uses claude"),
        ("{cli: gemini, prompt: P}", "cli: gemini, continues: plan", "gemini cannot fork"),
        ("{cli: fake, prompt: P}", "cli: fake, continues: plan", "fake cannot fork"),
    ],
)
def test_what_cannot_be_continued_is_refused_at_validation(project, plan, build, error):
    project.pipeline(f"stages: {{plan: {plan}, build: {{prompt: B, {build}}}}}")
    assert error in project.loom("validate", code=2).stderr


def dispatch(project, *arguments):
    run = project.json("dispatch", *arguments, "--cli", "claude", "--permissions", "full")["run"]
    project.loom("attach", run)
    return run


def test_a_task_keeps_the_setup_and_conversation_of_the_one_that_it_is_from(project):
    project.write(".gitignore", "made\n")
    first = dispatch(project, "First.", "--setup", "touch made")
    second = dispatch(project, "[[sh:test -e made]]", "--from", first)
    dispatch(project, "--replay", second)
    dispatch(project, "[[sh:test ! -e made]]", "--from", second, "--setup", "true")
    assert [turns for _, turns in known(project)] == ["", "task", "task", "task task"]
    assert project.show("task", "--run", second)["usage"]["output_tokens"] == 10


def test_a_task_keeps_those_of_a_pipelines_run(project):
    project.write(".gitignore", "made\n")
    setup = '    vars: {word: one}\n    workspace: {setup: "echo {{ vars.word }} > made"}\n'
    project.pipeline(PLAN_AND_BUILD + setup, "sub/loom.yaml")
    project.loom("up", "-f", "sub/loom.yaml", "--var", "word=two; three")
    run = project.json("status", "-f", "sub/loom.yaml")["run"]
    dispatch(project, "[[sh:grep -qx 'two; three' sub/made]]", "--from", run)
    assert known(project)[-1] == ("task", "plan build")
