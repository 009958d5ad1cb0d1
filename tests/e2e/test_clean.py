"""`loom clean`, and the bound on disk use without it."""

import os
import subprocess
import sys

import pytest

from tests.e2e.test_reuse import paid

PIPELINE = """
    stages:
      build: {cli: fake, prompt: "[[sh:echo one > app.txt; seq 5000]]"}
      test: {needs: build, run: cat app.txt}
"""


def runs(project):
    return sorted(path.parent.name for path in project.root.glob(".loom/loom/runs/*/journal.jsonl"))


def test_clean_keeps_what_is_current_and_the_only_copy_of_unapplied_work(project):
    project.pipeline(PIPELINE)
    paid(project)
    project.edit("one", "two")
    paid(project), paid(project)
    unapplied, repeated, last = runs(project)
    cleaned = project.json("clean")
    assert (cleaned["dropped"], cleaned["kept_unapplied"]) == ([repeated], [unapplied])
    assert cleaned["worktrees"] and not list(project.home.glob(".cache/loom/worktrees/*/*/project"))
    project.git("gc", "-q", "--prune=now")
    assert "+one" in project.loom("diff", "--run", unapplied).stdout
    assert "\n5000\n" in project.loom("logs", "build").stdout
    assert paid(project) == []

    assert len(project.json("clean", "--all")["kept_unapplied"]) == 2
    project.loom("apply")
    assert project.json("clean", "--all")["kept_unapplied"] == [unapplied]
    project.loom("clean", "--all", "--yes")
    assert (runs(project), project.git("--git-dir=.git/loom/snapshots.git", "for-each-ref")) == ([], "")
    assert not list(project.root.glob(".loom/loom/blobs/*"))
    assert last not in project.loom("history").stdout
    assert paid(project) == ["build"]


def test_clean_leaves_a_waiting_run_able_to_go_on(either):
    either.pipeline(
        PIPELINE.replace("test: {needs: build,", "gate: {needs: build, approve: ok}\n      test: {needs: gate,")
    )
    paid(either, code=3)
    either.loom("approve")
    either.loom("clean")
    assert either.loom("up").stdout == "one\n"
    assert either.new_calls() == []


def test_outside_git_clean_frees_old_snapshots(folder):
    def objects():
        return set(folder.root.glob(".loom/files.git/objects/??/*"))

    folder.pipeline(PIPELINE)
    folder.write("big.bin", "first version")
    blob = folder.git("hash-object", "big.bin")
    paid(folder)
    folder.write("big.bin", "second version")
    paid(folder)
    assert any(path.name == blob[2:] for path in objects())
    for path in objects():
        os.utime(path, (0, 0))  # only those over a minute old go
    folder.loom("clean")
    assert not any(path.name == blob[2:] for path in objects())
    assert paid(folder) == []
    folder.loom("clean", "--all")
    assert paid(folder) == ["build"]


def test_old_runs_go_by_themselves_and_current_work_stays(either):
    either.pipeline("""
        stages:
          think: {cli: fake, reads: [README.md], prompt: "[[sh:seq 5000]]"}
          noisy: {run: "echo $LOOM_RUN | tee noise.txt; seq 5000"}
    """)
    many_runs = """if True:
        from loomfile.ops import resume
        from loomfile.ops import target, up
        up.KEPT_RUNS = 3
        for _ in range(12):
            assert up.up(target.Target(), resume.Options(), []).exit_code == 0
    """
    subprocess.run([sys.executable, "-c", many_runs], cwd=either.root, env=either.env, check=True)
    assert len(runs(either)) == 3
    assert len(list(either.root.glob(".loom/loom/blobs/*"))) <= 5
    assert "\n5000\n" in either.loom("logs", "think").stdout
    assert either.new_calls() == ["think"]


def test_clean_removes_the_worktrees_of_a_repository_that_has_moved(project):
    project.pipeline("stages: {a: {run: echo a}}")
    project.loom("up")
    (old,) = (project.home / ".cache/loom/worktrees").iterdir()
    project.root = project.root.rename(project.home / "moved")
    project.loom("clean")
    assert not old.exists()


def test_a_rejection_outlasts_the_run_that_it_was_made_in(project):
    project.pipeline("""
        stages:
          plan: {cli: fake, prompt: "[[1:say:first]] [[2:say:second]]"}
          gate: {needs: plan, approve: Go?, revise: plan}
    """)
    project.loom("up", code=3)
    project.loom("reject", "gate", "-m", "more")
    project.loom("up", "--approve", "gate")
    project.loom("up")
    project.loom("clean")
    project.loom("up")
    assert (project.show("plan")["text"], len(project.calls())) == ("second", 2)


@pytest.mark.parametrize(
    "stage",
    [
        "cli: fake, rounds: 1, prompt: '[[sh:echo {{ vars.n }} > draft]]', verify: 'test {{ vars.n }} = 2'",
        "cli: fake, merge: false, prompt: '[[sh:echo {{ vars.n }} > draft]]'",
        "until: round == 2, stages: {fix: {cli: fake, prompt: '[[1:sh:echo {{ vars.n }} > draft]]'}}",
    ],
    ids=["unchecked", "unmerged", "first-round"],
)
def test_any_unapplied_change_of_an_agents_is_the_only_copy(project, stage):
    project.pipeline(f"vars: {{n: {{}}}}\nstages: {{work: {{{stage}}}}}")
    project.loom("up", "--var", "n=1", code=1 if "verify" in stage else 0)
    first = project.json("status")["run"]
    project.loom("up", "--var", "n=2")
    assert project.json("clean")["kept_unapplied"] == [first]
    project.git("gc", "-q", "--prune=now")
    assert "+1\n" in project.loom("diff", "work", "--run", first).stdout
