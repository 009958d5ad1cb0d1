"""`loom diff` and `loom apply`."""

import shutil

import psutil
import pytest

from tests.e2e.project import until

LINES = "".join(f"{number}\n" for number in range(1, 21))


def test_apply_merges_with_later_edits_wholly_or_not_at_all(project):
    project.write("list", LINES)
    project.pipeline("stages: {edit: {run: 'echo last >> list; touch added; rm README.md'}}")
    project.commit()
    project.loom("up")

    project.write("list", LINES + "mine\n")
    assert "both changed list; nothing was applied" in project.loom("apply", code=1).stderr
    assert not (project.root / "added").exists()

    project.write("list", "mine\n" + LINES)
    assert project.json("apply") == {"files": ["README.md", "added", "list"], "branch": None}
    assert project.read("list") == f"mine\n{LINES}last\n"
    assert project.git("diff", "--cached") == ""
    assert "nothing to apply" in project.loom("apply").stderr


def test_apply_never_overwrites_an_ignored_file_and_never_stops_half_way(project):
    project.write(".gitignore", "x-*\n")
    project.commit()
    project.pipeline("""
        stages:
          edit: {run: ": > .gitignore; rm README.md; touch x-file x-folder; mkdir x-parent; touch x-parent/a"}
    """)
    project.loom("up")
    for mine in ("x-file", "x-folder/data", "x-parent"):
        path = project.write(mine, "precious")
        assert mine.split("/")[0] in project.loom("apply", code=1).stderr
        assert (project.read(mine), project.read("README.md")) == ("precious", "hello\n")
        shutil.rmtree(path.parent) if "/" in mine else path.unlink()
    project.loom("apply")


def test_a_pipeline_in_a_subfolder_changes_the_whole_repository(project):
    project.pipeline("stages: {edit: {run: 'touch here ../top', writes: [here, ../top]}}", "a [b]/loom.yaml")
    deep = project.write("a [b]/deep/file", "").parent
    project.loom("up", cwd=deep)
    assert project.json("diff", cwd=deep)["files"] == ["here", "../top"]
    assert project.json("apply", cwd=deep)["files"] == ["here", "../top"]
    assert (project.root / "top").exists()
    assert (project.root / "a [b]/loom.lock").exists()


def test_a_branch_gets_the_runs_changes_and_none_of_the_users(project):
    project.write("list", LINES)
    project.pipeline("stages: {edit: {run: 'echo last >> list; touch added; git add -A; git commit -qm all'}}")
    project.commit()
    project.write("list", "mine\n" + LINES)
    project.write("staged", "mine")
    project.git("add", "staged")
    project.write("untracked", "mine")
    project.loom("up")
    status = project.git("status", "--short")

    for bad in ("", "main", "a..b"):
        project.loom("apply", "--branch", bad, code=2)
    assert "as one commit" in project.loom("apply", "--branch", "result").stderr

    assert project.git("show", "result:list") == LINES + "last"
    assert "mine" not in project.git("log", "-p", "main..result")
    assert project.git("rev-parse", "result^") == project.git("rev-parse", "main")
    assert project.git("status", "--short") == status


def test_a_branch_keeps_the_stages_commits_but_not_their_artifacts(project):
    project.pipeline("""
        stages:
          edit: {run: 'touch one; git add -A; git commit -qm "Add one"; touch two', artifacts: [report]}
    """)
    project.commit()
    project.loom("up")
    project.loom("apply", "--branch", "kept")
    assert project.git("log", "--format=%s", "main..kept").splitlines() == ["loom.yaml: edit", "Add one"]

    project.edit("touch one", "touch one report")
    project.commit()
    project.loom("up")
    project.loom("apply", "--branch", "squashed")
    assert project.git("log", "--format=", "--name-only", "main..squashed").split() == ["one", "two"]


def test_an_unfinished_run_is_applied_only_on_request(project):
    project.pipeline("stages: {good: {run: touch good}, bad: {needs: good, run: touch bad; false}}")
    project.loom("up", "--apply", code=1)
    assert "--unfinished" in project.loom("apply", code=1).stderr
    assert project.json("apply", "--unfinished")["files"] == ["good"]


@pytest.fixture
def stalled(project):
    """`loom apply` and its git, which has rewritten `list` and not yet `z`, and waits for $OUT/go."""
    project.write("list", LINES)
    project.write("z", "old\n")
    project.write(".gitattributes", "z filter=slow\n")
    project.pipeline("stages: {edit: {cli: fake, prompt: '[[sh:echo new | tee -a list z; rm README.md; touch a]]'}}")
    project.commit()
    project.write("z", "mine\n")
    project.loom("up")
    project.git(
        "config", "filter.slow.smudge", 'touch "$OUT/writing"; until [ -e "$OUT/go" ]; do sleep 0.05; done; cat'
    )
    loom = project.start("apply")
    project.wait_for("writing")
    (git,) = psutil.Process(loom.pid).children()
    loom.kill()
    loom.wait()
    yield git
    (project.outside / "go").touch()


def finish(project):
    """Once all of the killed apply's processes have ended."""
    (project.outside / "go").touch()
    until(lambda: "is writing" not in project.loom("plan", code=2).stderr)


def assert_applied(project):
    assert (project.read("list"), project.read("z"), project.read("a")) == (f"{LINES}new\n", "mine\nnew\n", "")
    assert not (project.root / "README.md").exists()
    assert not list(project.root.glob(".git/loom-apply*"))
    assert "interrupted" not in project.loom("status").stdout
    project.loom("up")
    assert project.new_calls() == ["edit"]


def test_an_apply_that_outlives_loom_is_waited_for_and_then_recorded(project, stalled):
    assert "is writing to this checkout" in project.loom("apply", code=2).stderr
    finish(project)
    assert "put back" not in project.loom("apply").stderr
    assert_applied(project)


def test_an_apply_that_is_killed_half_way_is_named_and_then_finished(project, stalled):
    stalled.kill()
    finish(project)
    assert not (project.root / "z").exists() or not project.read("z")
    assert "An apply was interrupted" in project.loom("status").stdout
    for command in ("up", "check"):
        assert "Finish it with `loom apply`" in project.loom(command, code=2).stderr
    assert "your files were first put back" in project.loom("apply").stderr
    assert_applied(project)


def test_an_edit_after_a_killed_apply_is_never_overwritten(project, stalled):
    stalled.kill()
    finish(project)
    project.write("list", "precious\n")
    assert "cannot be undone: list changed since" in project.loom("apply", code=1).stderr
    assert (project.read("list"), project.read(".git/loom-apply/files/z")) == ("precious\n", "mine\n")
    (project.root / "list").unlink()
    project.loom("apply")
    assert_applied(project)


def test_copies_from_an_apply_that_wrote_nothing_are_cleared(project):
    project.write(".git/loom-apply/files/README.md", "hel")
    project.pipeline("stages: {only: {run: 'true'}}")
    project.loom("up")
    assert not (project.root / ".git/loom-apply").exists()
