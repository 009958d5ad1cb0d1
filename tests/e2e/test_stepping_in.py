"""`loom revise`, `edit` and `shell`, and edits in an approval's folder."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.e2e.clones import clone_of
from tests.e2e.project import until
from tests.e2e.test_interruptions import claude, sessions
from tests.e2e.test_live_view import Terminal

pytestmark = pytest.mark.slow

CHAIN = """
    vars: {task: {description: What to do}}
    defaults: {cli: fake}
    stages:
      facts: {run: echo ran >> $OUT/facts}
      build: {needs: facts, prompt: "{{ vars.task }} [[1:sh:echo nearly > f.txt]]", verify: "! grep -r broken f.txt"}
      other: {needs: facts, reads: [README.md], prompt: "[[sh:touch other]]"}
      review: {needs: build, prompt: "[[sh:cat f.txt]][[say:]]"}
"""


def built(project):
    project.pipeline(CHAIN)
    project.commit()
    project.loom("up", "--var", "task=Build it.")
    project.new_calls()


def edit(project, stage, script, **options):
    return project.loom("edit", stage, "--", "bash", "-c", script, **options)


def test_a_hand_edit_costs_no_call_for_its_own_stage_and_lasts(either):
    either.pipeline(CHAIN)
    either.loom("up", "--var", "task=Build it.")
    either.new_calls()
    said = edit(either, "build", "echo mended > f.txt").stderr
    assert "tester's edit of f.txt becomes its result" in said
    assert (either.new_calls(), either.show("review")["text"]) == (["review"], "mended")
    either.loom("up", "--var", "task=Build it.")
    assert (either.new_calls(), either.show("review")["text"]) == ([], "mended")


def test_revise_gives_one_more_turn_and_only_what_depends_on_it_runs(project):
    built(project)
    project.loom("revise", "build", "-m", "Shout. [[sh:tr a-z A-Z < f.txt > g; mv g f.txt]]")
    assert (project.new_calls(), project.show("review")["text"]) == (["build", "review"], "NEARLY")
    assert (project.outside / "facts").read_text() == "ran\n"
    assert len(project.json("history")["runs"]) == 1
    project.loom("revise", "build", "-m", "And again.")
    assert all(words in project.calls()[-1]["prompt"] for words in ("Build it.", "Shout.", "And again."))


def test_revise_reaches_the_same_conversation_also_after_an_edit_and_with_another_model(project):
    claude(project, "touch first", "touch second")
    project.pipeline("stages: {build: {cli: claude, prompt: Build it., sandbox: false}}")
    project.loom("up")
    edit(project, "build", "touch mine")
    project.loom("revise", "build", "-m", "More.", "--model", "opus")
    assert sessions(project) == ["new", "session-1"] and "has edited your files" in project.calls()[-1]["prompt"]
    assert (project.show("build")["model"], project.json("diff")["files"]) == ("opus", ["first", "mine", "second"])
    assert project.actions() == {"build": "reuse"}


def test_another_cli_takes_the_turn_on_the_same_files(project):
    built(project)
    claude(project, "", "cat f.txt > seen")
    assert "there is no CLI `nobody`" in project.loom("revise", "build", "-m", "x", "--cli", "nobody", code=2).stderr
    project.loom("revise", "build", "-m", "More.", "--cli", "claude")
    assert project.show("build")["cli"] == "claude" and "seen" in project.json("diff")["files"]


def test_a_hint_for_three_failed_items_of_26_costs_three_calls(project):
    project.pipeline("""
        stages:
          migrate:
            cli: fake
            for_each: range(26)
            prompt: "[[1:sh:{{ 'true' if item % 10 == 3 else 'touch done-%d' % item }}]]"
            verify: test -e done-{{ item }}
            recheck: false
            rounds: 1
    """)
    project.loom("up", code=1)
    project.new_calls()
    assert "or add --failed" in project.loom("revise", "migrate", "-m", "x", code=2).stderr
    project.loom("revise", "migrate", "--failed", "-m", "[[sh:touch done-$(tr -dc 0-9 <<< $LOOM_STAGE)]]")
    assert project.new_calls() == ["migrate[13]", "migrate[23]", "migrate[3]"]
    assert len(project.json("diff")["files"]) == 26


def test_a_message_whose_call_fails_is_given_by_the_next_run(project):
    built(project)
    message = "[[sh:test -e $OUT/go; echo revised > f.txt]]"
    project.loom("revise", "build", "-m", message, code=1)
    assert "revised by tester" in project.json("plan")["stages"]["build"]["why"]
    (project.outside / "go").touch()
    project.loom("up")
    assert project.show("review")["text"] == "revised"


def test_an_edit_that_fails_a_check_is_shown_and_no_agent_is_called(project):
    built(project)
    said = edit(project, "build", "echo broken > f.txt", code=1).stderr
    assert "`verify` failed" in said and "no agent was called" in said
    project.loom("up", code=1)
    edit(project, "build", "sed -i s/broken/whole/ f.txt")
    assert (project.new_calls(), project.show("review")["text"]) == (["review"], "whole")


def test_an_edit_mends_a_stage_that_failed(project):
    project.pipeline("stages: {a: {cli: fake, prompt: '[[sh:touch half; exit 1]]', verify: ls half rest}}")
    project.loom("up", code=1)
    edit(project, "a", "touch rest")
    assert (project.new_calls(), project.json("diff")["files"]) == (["a"], ["half", "rest"])


def test_a_command_that_fails_keeps_nothing_and_a_shell_keeps_whatever_its_code(project):
    built(project)
    assert "its changes to f.txt were dropped" in edit(project, "build", "echo x > f.txt; exit 4", code=4).stderr
    assert "Nothing was changed" in edit(project, "build", "grep nearly f.txt").stderr
    project.write("../bin/myshell", "#!/bin/sh\necho typed > f.txt; exit 1").chmod(0o755)
    project.loom("edit", "build", env={"SHELL": "myshell"})
    assert project.show("review")["text"] == "typed"


def test_shell_has_the_stages_surroundings_and_keeps_nothing(project):
    project.write(".gitignore", "deps\nlocal.cfg\n")
    project.write("local.cfg", "copied\n")
    project.write("sub/x", "")
    project.pipeline("""
        workspace: {setup: {run: echo installed > deps, reads: []}, copy: local.cfg}
        stages:
          test:
            run: echo changed > ../README.md; exit 1
            cwd: sub
            env: {MODE: fast}
            services: {web: {run: "touch $OUT/up; sleep 60", ready: test -e $OUT/up}}
    """)
    project.loom("up", code=1)
    look = ("--", "bash", "-c", "cat ../README.md ../deps ../local.cfg; echo $MODE ${WEB_PORT:+port}; touch new")
    done = project.loom("shell", "test", *look)
    assert done.stdout.split() == ["changed", "installed", "copied", "fast", "port"]
    assert "Your changes to sub/new were dropped" in done.stderr
    assert project.loom("shell", "test", "--before", *look).stdout.split()[0] == "hello"
    assert "has made no files" in edit(project, "test", "true", code=2).stderr
    assert project.read("local.cfg") == "copied\n" and project.git("status", "--short", "README.md") == ""


@pytest.mark.parametrize(("answer", "expected"), [("y", "by hand"), ("n", "nearly")])
def test_at_a_terminal_shell_outlasts_ctrl_c_and_offers_to_keep_changes(project, answer, expected):
    built(project)
    terminal = Terminal(project, "shell", "build", SHELL="sh", PS1="ready>")
    terminal.row("ready>")
    terminal.process.sendline("sh -c 'echo by hand > f.txt; echo wait$((1 + 1)); exec sleep 60'")
    terminal.row("wait2")
    terminal.process.sendintr()
    terminal.process.sendline("exit 0")
    terminal.row("You changed f.txt")
    terminal.process.sendline(answer)
    assert (terminal.finish(), project.show("review")["text"]) == (0, expected)


def test_undo_drops_the_last_revision_for_nothing(project):
    built(project)
    edit(project, "build", "echo edited > f.txt")
    project.loom("revise", "build", "-m", "[[sh:echo revised > f.txt]]")
    project.new_calls()
    for expected in ("edited", "nearly"):
        project.loom("revise", "build", "--undo")
        assert (project.show("review")["text"], project.new_calls()) == (expected, [])
    assert "prompt changed" in project.loom("plan", "--var", "task=Another.").stdout
    assert "no revision to undo" in project.loom("revise", "build", "--undo", code=2).stderr


def test_an_edit_that_is_left_behind_is_named_once_and_can_be_seen(project):
    built(project)
    edit(project, "build", "echo mine > f.txt")
    said = project.loom("up", "--var", "task=Build another. [[sh:echo new > f.txt]]").stderr
    assert "tester's edit of f.txt is left behind" in said and "`loom diff build --edits` shows it" in said
    project.loom("clean", "--yes")
    assert "-nearly\n+mine\n" in project.loom("diff", "build", "--edits").stdout
    assert "left behind" not in project.loom("up", "--var", "task=A third. [[sh:touch f.txt]]").stderr


@pytest.mark.parametrize("then", ["nothing", "up", "commit and edit"])
def test_after_an_apply_the_next_apply_brings_the_difference(project, then):
    built(project)
    project.loom("apply")
    if then == "up":
        project.loom("up", "--var", "task=Build it.")
    if then == "commit and edit":
        project.commit()
        project.write("other", "mine\n")
    edit(project, "build", "echo broken > f.txt", code=1)
    project.loom("up", code=1)
    edit(project, "build", "echo mended > f.txt")
    assert project.new_calls() == ["review"] and project.json("diff")["files"] == ["f.txt"]
    project.loom("apply")
    assert (project.read("f.txt"), project.read("other")) == ("mended\n", "mine\n" * (then == "commit and edit"))
    if then != "commit and edit":
        project.loom("up", "--var", "task=Build it.")
        assert project.new_calls() == [] and project.json("diff")["files"] == []


GATED = """
    stages:
      build: {cli: fake, prompt: "[[1:sh:echo nearly > f.txt]]", verify: "! grep broken f.txt"}
      look: {needs: build, approve: "Good?", revise: build}
      ship: {needs: look, run: cat f.txt}
"""


def folder_to_try(project):
    project.pipeline(GATED)
    return Path(re.search("^Try it in (.*)", project.loom("up", code=3).stderr, re.MULTILINE)[1])


def test_edits_in_an_approvals_folder_are_adopted_and_the_yes_covers_them(project):
    (folder_to_try(project) / "f.txt").write_text("mended\n")
    project.loom("up", code=3)
    project.loom("approve")
    assert project.loom("up").stdout == "mended\n"
    assert project.loom("up", "--apply").stdout == "mended\n"
    assert (project.read("f.txt"), project.new_calls()) == ("mended\n", ["build"])


def test_such_edits_are_checked(project):
    (folder_to_try(project) / "f.txt").write_text("broken\n")
    project.loom("approve")
    assert "after the edit, `verify` failed" in project.loom("up", code=1).stderr
    edit(project, "look", "echo whole > f.txt", code=3)
    project.loom("approve")
    assert (project.loom("up").stdout, project.new_calls()) == ("whole\n", ["build"])


def test_such_edits_outlast_a_rejection_and_are_kept_when_nobody_answers(project):
    (folder_to_try(project) / "mine").write_text("one\n")
    project.loom("reject", "-m", "[[sh:echo better > f.txt]]")
    project.loom("up", code=3)
    assert project.json("diff", "look")["files"] == ["f.txt", "mine"]
    (Path(project.show("look")["folder"]) / "mine").write_text("two\n")
    assert "edit of mine is left behind" in project.loom("down").stderr
    assert "+two" in project.loom("diff", "look", "--edits").stdout


def test_an_approval_asks_again_after_an_edit_before_it(project):
    folder_to_try(project)
    project.loom("approve")
    project.loom("up")
    edit(project, "build", "echo mended > f.txt", code=3)
    project.loom("approve")
    assert project.loom("up").stdout == "mended\n"


def test_a_scripts_result_can_be_edited_and_the_edit_outlasts_its_running_again(project):
    project.pipeline("stages: {make: {run: echo made > f.txt}, use: {needs: make, run: cat f.txt}}")
    project.loom("up")
    assert edit(project, "make", "echo mine >> f.txt").stdout == "made\nmine\n"
    assert project.loom("up").stdout == "made\nmine\n"
    project.edit("echo made", "echo other")
    done = project.loom("up")
    assert done.stdout == "other\n" and "left behind" in done.stderr


def test_a_revision_travels_in_an_export(project):
    project.pipeline(GATED)
    project.commit()
    project.loom("up", code=3)
    edit(project, "build", "echo mended > f.txt", code=3)
    edit(project, "look", "echo more >> f.txt", code=3)
    project.loom("export", project.outside / "run.loom")
    second = clone_of(project)
    second.loom("import", project.outside / "run.loom")
    second.loom("approve")
    assert (second.loom("up").stdout, second.calls()) == ("mended\nmore\n", [])


def test_a_live_engine_takes_up_an_edit_and_interrupts_a_running_item_for_a_message(project):
    project.pipeline("""
        stages:
          first: {cli: fake, prompt: "[[sh:echo one > first]]"}
          work:
            cli: fake
            for_each: [a, b]
            reads: [README.md]
            prompt: "[[1:sh:touch half-{{ item }} $OUT/{{ item }}; until [ -e $OUT/go ]; do sleep 0.02; done]]"
          look: {needs: [first, work], approve: "Good?"}
    """)
    engine = project.start("up", "--wait")
    for item in "ab":
        project.wait_for(item)
    until(lambda: project.statuses()["first"] == "succeeded")
    assert "it is running" in edit(project, "work[0]", "true", code=2).stderr
    assert "The run is live" in edit(project, "first", "echo two > first").stderr
    project.loom("revise", "work[0]", "-m", "[[sh:ls half-a > seen]]")
    until(lambda: project.statuses()["work[0]"] == "succeeded")
    (project.outside / "go").touch()
    until(lambda: project.statuses()["look"] == "waiting")
    project.loom("revise", "work[1]", "-m", "[[sh:touch late]]")
    until(lambda: "late" in project.loom("diff", "look", code=None).stdout)
    project.loom("approve")
    assert engine.wait() == 0
    assert project.new_calls() == ["first", "work[0]", "work[0]", "work[1]", "work[1]"]
    assert project.json("diff")["files"] == ["first", "half-a", "half-b", "late", "seen"]
    assert "+two" in project.loom("diff").stdout


@pytest.mark.parametrize(
    ("command", "end", "expected"),
    [
        ("edit", "exit 0", "mine"),
        ("edit", "kill -9 0", "mine"),
        ("edit", "exit 1", "nearly"),
        ("shell", "exit 0", "nearly"),
    ],
)
def test_no_edit_is_lost_when_loom_is_killed(project, command, end, expected):
    built(project)
    script = f"echo mine > f.txt; echo $PPID > $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done; {end}"
    visitor = project.start(command, "build", "--", "bash", "-c", script)
    project.wait_for("began")
    visitor.send_signal(signal.SIGKILL)
    visitor.wait()
    project.loom("up", "-p", "other", "--var", "task=[[sh:touch f.txt]]")
    (project.outside / "go").touch()
    until(lambda: not _is_alive(int((project.outside / "began").read_text())))
    project.loom("up", "--var", "task=Build it.")
    assert project.show("review")["text"] == expected
    assert "+mine" in project.loom("diff", "build", "--edits").stdout


def _is_alive(pid):
    return os.path.exists(f"/proc/{pid}/cwd")


def test_a_message_outlasts_a_killed_loom(project):
    built(project)
    message = "[[sh:touch $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done; echo revised > f.txt]]"
    engine = project.start("revise", "build", "-m", message)
    project.wait_for("began")
    engine.kill()
    engine.wait()
    (project.outside / "go").touch()
    project.loom("up")
    assert (project.new_calls(), project.show("review")["text"]) == (["build", "review"], "revised")


@pytest.mark.parametrize("command", [("edit", "build", "--", "touch", "mine"), ("revise", "build", "-m", "More.")])
def test_a_result_whose_inputs_have_changed_is_refused_before_any_work(project, command):
    built(project)
    project.pipeline(CHAIN.replace("nearly", "almost"))
    assert "prompt changed" in project.loom(*command, code=2).stderr
    assert project.new_calls() == []


def test_plan_and_up_name_a_message_that_is_left_behind(project):
    built(project)
    project.loom("revise", "build", "-m", "Use tabs.")
    assert "leaves tester's message behind" in project.loom("plan", "--var", "task=Other.").stdout
    assert "can give it again: Use tabs." in project.loom("up", "build", "--var", "task=Other.").stderr


def test_an_applied_edit_is_named_before_an_apply_takes_it_out(project):
    built(project)
    edit(project, "review", "touch mine")
    project.loom("apply")
    assert "edit of mine is left behind" in edit(project, "build", "echo other > f.txt").stderr


def test_the_agent_is_told_once_that_a_turn_was_undone(project):
    claude(project, "true")
    project.pipeline("stages: {build: {cli: claude, sandbox: false, prompt: Build.}}")
    project.loom("up")
    for arguments in (["-m", "Wrong."], ["--undo"], ["-m", "Right."], ["-m", "More."]):
        project.loom("revise", "build", *arguments)
    assert ["has undone" in call["prompt"] for call in project.calls()] == [False, False, True, False]


def test_an_items_edit_is_found_and_undone_after_its_list_is_reordered(project):
    pipeline = "stages: {each: {for_each: [%s], cli: fake, prompt: '{{ item }}'}}"
    project.pipeline(pipeline % "x, z")
    project.loom("up")
    edit(project, "each[z]", "echo mine > z")
    project.pipeline(pipeline % "z, x")
    project.loom("up")
    assert "+mine" in project.loom("diff", "each[z]", "--edits").stdout
    project.loom("revise", "each[x]", "--undo", code=2)
    project.loom("revise", "each[z]", "--undo")
    assert project.json("diff")["files"] == []


def test_an_edit_lands_although_another_run_and_a_message_came_while_it_was_made(project):
    built(project)
    waiting = "touch mine $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done"
    editing = project.start("edit", "build", "--", "bash", "-c", waiting)
    until((project.outside / "began").exists, "the edit")
    project.loom("up", "--var", "task=Build it.")
    project.loom("revise", "build", "-m", "[[sh:touch asked]]")
    (project.outside / "go").touch()
    assert editing.wait() == 0
    assert project.json("diff", "build")["files"] == ["asked", "f.txt", "mine"]
    project.loom("revise", "build", "--undo")
    assert project.json("diff", "build")["files"] == ["asked", "f.txt"]


def test_in_place_a_failed_message_can_be_withdrawn_and_a_failed_edit_mended_in_the_folder(folder):
    folder.pipeline(CHAIN)
    folder.loom("up", "--var", "task=Build it.")
    folder.loom("revise", "build", "-m", "[[sh:false]]", code=1)
    folder.new_calls()
    folder.loom("revise", "build", "--undo")
    edit(folder, "build", "echo broken > f.txt", code=1)
    folder.write("f.txt", "mended\n")
    folder.loom("up")
    assert "build" not in folder.new_calls()


TESTED = """
    stages:
      build: {cli: fake, prompt: "[[sh:touch built]]"}
      checks: {needs: build, stages: {test: {run: "echo >> $OUT/tested; test ! -e bad"}}}
      lint: {needs: build, run: test ! -e ugly, allow_failure: true}
      unrelated: {needs: build, run: test ! -e ugly}
      look: {needs: [checks, lint], approve: "Good?"}
"""


def test_scripts_before_an_approval_run_again_on_its_edits(project):
    project.pipeline(TESTED)
    project.loom("up", code=3)
    assert "edit build, and it runs again" in edit(project, "checks.test", "touch bad", code=2).stderr
    (Path(project.show("look")["folder"]) / "bad").touch()
    project.loom("approve")
    assert "after the edit, checks.test fails" in project.loom("up", code=1).stderr
    assert "after the edit, lint fails" in edit(project, "look", "mv bad ugly", code=3).stderr
    project.loom("approve")
    project.loom("up")
    assert (project.outside / "tested").read_text() == "\n" * 3


@pytest.mark.parametrize("change", ["echo late > f.txt", "rm f.txt"])
def test_a_yes_does_not_cover_what_is_changed_after_it(project, change):
    folder = folder_to_try(project)
    project.loom("approve")
    subprocess.run(change, shell=True, cwd=folder, check=True)
    assert "after the yes" in project.loom("up", code=3).stderr


@pytest.mark.parametrize(("turn", "code"), [("echo better > f.txt", 3), ("test -e $OUT/go", 1)])
def test_edits_in_an_approvals_folder_outlast_a_revision_before_it(project, turn, code):
    (folder_to_try(project) / "mine").touch()
    project.loom("revise", "build", "-m", f"[[sh:{turn}]]", code=code)
    (project.outside / "go").touch()
    project.loom("up", code=3)
    assert "mine" in project.json("diff", "look")["files"]


def test_an_edit_that_a_rejection_rests_on_is_not_undone(project):
    folder_to_try(project)
    edit(project, "build", "touch mine", code=3)
    project.loom("reject", "-m", "More.")
    project.loom("up", code=3)
    assert "sent back since" in project.loom("revise", "build", "--undo", code=2).stderr


def test_in_place_a_message_whose_turn_has_written_is_not_withdrawn(folder):
    folder.pipeline(CHAIN)
    folder.loom("up", "--var", "task=Build it.")
    folder.loom("revise", "build", "-m", "[[sh:echo broken > f.txt; false]]", code=1)
    assert "has changed files" in folder.loom("revise", "build", "--undo", code=2).stderr
