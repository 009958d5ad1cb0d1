"""Stages outlive the engine, and nothing outlives a stop."""

import os
import signal

import pytest

from loomfile.process.jobs import probe
from tests.e2e.project import until
from tests.e2e.test_reuse import paid, scripts
from tests.process.support import SETSID, is_gone

pytestmark = pytest.mark.slow

HOLD = "echo $PPID > $OUT/parent; touch $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done"
SLOW = f"""
    stages:
      first: {{cli: fake, reads: [README.md], prompt: hi}}
      slow: {{needs: first, cli: fake, prompt: "[[1:sh:{HOLD}]] [[sh:echo work >> work.txt]] [[say:old]]"}}
      last: {{needs: slow, run: cat work.txt}}
"""


def begin(project, pipeline=SLOW):
    project.pipeline(pipeline)
    engine = project.start("up")
    project.wait_for("began")
    return engine


def crash(project, pipeline=SLOW):
    engine = begin(project, pipeline)
    engine.kill()
    engine.wait()
    project.new_calls()


def let_finish(project):
    (project.outside / "go").touch()
    until(lambda: all(probe(path.parent) for path in project.root.glob(".loom/loom/runs/*/*/status")))


def test_a_live_process_is_taken_over(either):
    crash(either)
    status = either.json("status")
    assert (status["engine"], status["stages"]["slow"]["process"]) == ("dead", "running")
    assert status["stages"]["slow"]["silent_seconds"] >= 0
    assert "has died" in either.loom("attach", code=1).stderr

    engine = either.start("up")
    until(lambda: "taking over" in engine.log.read_text())
    assert either.json("status")["engine"] == "live"
    refusal = either.loom("up", code=2).stderr
    assert "loom attach" in refusal and "loom down" in refusal
    watcher = either.start("attach")
    until(lambda: "slow" in watcher.log.read_text())
    (either.outside / "go").touch()
    assert (engine.wait(), watcher.wait()) == (0, 0)
    assert (either.new_calls(), either.show("last")["text"]) == ([], "work")
    assert either.json("status")["run"] == status["run"]


@pytest.mark.parametrize(
    ("either", "first"),
    [
        ("worktree", "up --restart"),
        ("worktree", "clean --all --yes"),
        ("worktree", "down"),
        ("in-place", "up --restart"),
    ],
    indirect=["either"],
)
def test_a_process_that_ended_alone_is_collected(either, first):
    crash(either)
    let_finish(either)
    either.loom(*first.split())
    assert either.loom("up").stdout == "work\n"
    assert either.new_calls() == []


def test_an_edit_after_a_dead_run_was_cancelled_is_taken_up(either):
    crash(either)
    either.loom("down")
    either.write("README.md", "edited\n")
    assert paid(either) == ["first", "slow"]


def test_attach_follows_the_run_of_an_engine_that_is_only_starting(project):
    project.pipeline("stages: {a: {run: test ! -e $OUT/began}}")
    project.loom("up")
    # Holds the engine up after it has taken the lock, and before it has a run.
    (project.bin / "git").write_text(f'#!/bin/sh\n{HOLD}\nPATH="${{PATH#*:}}" exec git "$@"\n')
    (project.bin / "git").chmod(0o755)
    project.start("up")
    project.wait_for("began")
    watcher = project.start("attach")
    until(lambda: "starting" in watcher.log.read_text())
    (project.outside / "go").touch()
    assert watcher.wait() == 1


def test_a_process_whose_prompt_was_edited_meanwhile_is_stopped(either):
    crash(either)
    either.edit("say:old", "say:new")
    assert "stopping the process" in either.loom("up").stderr
    assert is_gone(int((either.outside / "parent").read_text()))
    assert (either.new_calls(), either.show("slow")["text"]) == (["slow"], "new")


def test_a_deadline_holds_with_no_engine_and_exiting_0_does_not_meet_it(project):
    script = "trap 'exit 0' TERM; touch $OUT/began; sleep 60 & wait"
    crash(project, f'stages: {{late: {{run: "{script}", timeout: 1}}}}')
    let_finish(project)
    project.loom("up", code=1)
    assert project.json("status")["stages"]["late"]["reason"] == "timeout"


def test_a_script_whose_end_is_unknown_runs_again_only_when_named(either):
    crash(either, f'stages: {{deploy: {{run: "echo deploy >> $OUT/ran; {HOLD}"}}}}')
    os.kill(int((either.outside / "parent").read_text()), signal.SIGKILL)  # the keeper
    assert "loom run --stage" in either.loom("up", code=1).stderr
    (either.outside / "go").touch()
    either.loom("up", "--restart", code=1)
    assert (either.show("deploy")["reason"], scripts(either)) == ("lost", ["deploy"])
    either.loom("run", "--stage", "deploy")
    assert scripts(either) == ["deploy"]


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "down", "crash, down", "timeout", "exit"])
def test_no_descendant_outlives_its_stage(project, ending):
    project.write(
        "strays.sh",
        f"""
        stray='echo $$ >> $OUT/pids; exec sleep 600'
        touch $OUT/pids
        sh -c "$stray" &
        nohup sh -c "$stray" >/dev/null 2>&1 &
        ({SETSID} sh -c "$stray" &)
        until [ $(wc -l < $OUT/pids) -ge 3 ]; do sleep 0.01; done
        {HOLD}
        """,
    )
    timeout = ", timeout: 2" * (ending == "timeout")
    pipeline = f"stages: {{paid: {{cli: fake, prompt: hi}}, tree: {{needs: paid, run: . ./strays.sh{timeout}}}}}"
    engine = begin(project, pipeline)
    strays = [int(pid) for pid in (project.outside / "pids").read_text().split()]
    if ending.startswith("SIG"):
        engine.send_signal(getattr(signal, ending))
    if ending == "crash, down":
        engine.kill()
        engine.wait()
    if ending.endswith("down"):
        assert "cancelled" in project.loom("down").stderr
    if ending == "exit":
        (project.outside / "go").touch()
    assert engine.wait() == {"crash, down": -9, "timeout": 1, "exit": 0}.get(ending, 130)
    assert all(is_gone(stray) for stray in strays)
    if ending not in ("timeout", "exit"):
        assert project.statuses() == {"paid": "succeeded", "tree": "cancelled"}
        (project.outside / "go").touch()
        assert paid(project) == ["paid"]


def test_of_two_at_once_one_runs_and_other_pipelines_are_undisturbed(project):
    project.pipeline(SLOW)
    project.pipeline("stages: {other: {cli: fake, prompt: '[[sh:echo other > other.txt]]'}}", "other.yaml")
    engines = [project.start("up"), project.start("up")]
    assert until(lambda: [code for engine in engines if (code := engine.poll()) is not None]) == [2]
    project.wait_for("began")
    project.loom("up", "-f", "other.yaml")
    assert project.json("diff", "-f", "other.yaml")["files"] == ["other.txt"]
    project.loom("clean", "--all", "--yes", "-f", "other.yaml")
    assert "already running" in project.loom("clean", "--all", "--yes", code=2).stderr
    (project.outside / "go").touch()
    assert sorted(engine.wait() for engine in engines) == [0, 2]
    assert project.json("diff")["files"] == ["work.txt"]
    assert project.new_calls() == ["first", "other", "slow"]
