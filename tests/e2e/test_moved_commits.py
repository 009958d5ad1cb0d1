"""What becomes of a kept reply's commits, and of a yes that a script has used, when the checkout changes."""

import pytest

from tests.e2e.loops import marks
from tests.e2e.test_moved_checkout import NUMBERS, paid

pytestmark = pytest.mark.slow

COMMIT_ALL = "git add -A; git commit -qm work"


def fail_after(project, work, show, more=""):
    """Commits the pipeline, in which `show` prints what it sees of the work once $OUT/ok exists."""
    project.pipeline(f"""
        stages:
          work: {{cli: fake, prompt: "[[sh:{work}]]", {more}}}
          show: {{needs: work, run: "test -e $OUT/ok; {show}"}}
    """)
    project.commit()


def go_on(project):
    """Returns the words that `show` prints and what loom says, having checked that no agent is called."""
    project.new_calls()
    (project.outside / "ok").touch()
    done = project.loom("up")
    assert project.new_calls() == [] and paid(project) == []
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize("pull", [False, True])
@pytest.mark.parametrize(
    "work", [COMMIT_ALL, "git add -A", f"{COMMIT_ALL}; git rm -q --cached sec*; git commit -qm rm"]
)
def test_a_file_that_was_deleted_since_is_in_no_commit(project, work, pull):
    fail_after(project, f"touch app; {work}", "git commit -qm more --allow-empty; git log --format= --name-only")
    project.write("secret", "password\n")
    project.loom("up", code=1)
    (project.root / "secret").unlink()
    if pull:
        project.write("README.md", "edited\n")
        project.commit()
    files, _ = go_on(project)
    assert "app" in files and "secret" not in files


def test_nor_is_it_when_a_new_run_reuses_the_reply(project):
    fail_after(project, f"touch app; {COMMIT_ALL}", "git show --format= --name-only", "reads: [src/**]")
    project.write("secret", "password\n")
    assert paid(project, code=1) == ["work"]
    (project.outside / "ok").touch()
    assert "secret" in project.loom("up").stdout
    (project.root / "secret").unlink()
    files, said = go_on(project)
    assert files == ["app"] and "secret changed after it had committed that" in said


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("edit", ["true", "sed -i s/^2$/two/ dra*"])
def test_a_draft_that_it_committed_follows_the_checkout(project, edit, is_committed):
    fail_after(project, f"touch app; {edit}; {COMMIT_ALL}", "git status -s draft app; git show HEAD:draft")
    project.write("draft", NUMBERS)
    project.loom("up", code=1)
    project.write("draft", NUMBERS + "21\n")
    if is_committed:
        project.commit()
    assert go_on(project)[0] == ["1", "2" if edit == "true" else "two", *map(str, range(3, 22))]


def test_the_commit_of_another_stages_work_keeps_that_work(project):
    project.write("numbers", NUMBERS)
    project.pipeline(f"""
        stages:
          edit: {{cli: fake, prompt: "[[sh:sed -i s/^2$/two/ num*]]"}}
          save: {{needs: edit, cli: fake, prompt: "[[sh:{COMMIT_ALL}]]"}}
          show: {{needs: save, run: "test -e $OUT/ok; git show HEAD:numbers | sed -n '2p;$p'"}}
    """)
    project.commit()
    project.loom("up", code=1)
    project.write("numbers", NUMBERS + "21\n")
    project.commit()
    assert go_on(project)[0] == ["two", "21"]


def test_a_merge_of_a_side_branch_is_made_again(project):
    fail_after(project, "git merge --no-edit side", "git rev-parse HEAD^1 HEAD^2; cat side README.md")
    project.git("switch", "-qc", "side")
    project.write("side", "side\n")
    project.commit()
    project.git("switch", "-q", "main")
    project.write("main", "")
    project.commit()
    project.loom("up", code=1)
    project.write("README.md", "edited\n")
    project.git("commit", "-qm", "pulled", "README.md")
    assert go_on(project)[0] == [*project.git("rev-parse", "main", "side").split(), "side", "edited"]


def test_commits_that_apply_only_together_become_one(project):
    work = "echo x > READ*; git commit -qam try; git checkout HEAD~ .; touch app; git add app; git commit -qm mend"
    fail_after(project, work, "git show --format=%B --name-only; git log -1 --format=%s HEAD~")
    project.loom("up", code=1)
    project.write("README.md", "edited\n")
    project.git("commit", "-qm", "pulled", "README.md")
    words, said = go_on(project)
    assert words == ["try", "mend", "app", "pulled"] and "made again as one" in said


def test_an_approval_asks_again_when_a_committed_draft_has_changed(project):
    project.pipeline(f"""
        stages:
          work: {{cli: fake, prompt: "[[sh:touch app; {COMMIT_ALL}]]"}}
          gate: {{needs: work, approve: Push}}
          push: {{needs: gate, run: "false"}}
    """)
    project.commit()
    project.write("draft", "one\n")
    project.loom("up", "--approve", "gate", code=1)
    project.new_calls()
    project.write("draft", "two\n")
    assert paid(project, code=3) == []


DEPLOY = """
    stages:
      build: {cli: fake, prompt: "[[sh:touch app]]"}
      gate: {needs: build, approve: Deploy}
      deploy: {needs: gate, run: "test ! -e $OUT/down; echo deploy >> $OUT/ran"}
      smoke: {needs: deploy, run: test -e $OUT/ok}
"""


def test_a_script_does_not_run_twice_under_one_yes(either):
    either.pipeline(DEPLOY)
    either.loom("up", "--approve", "gate", code=1)
    either.write("draft", "")
    assert "deploy has run under its yes" in either.json("plan")["stages"]["gate"]["why"]
    either.loom("up", code=3)
    either.loom("up", code=3)
    assert marks(either, "ran") == ["deploy"]
    either.loom("approve")
    either.loom("up", code=1)
    (either.outside / "ok").touch()
    either.loom("up")
    assert (marks(either, "ran"), len(either.calls())) == (["deploy"] * 2, 1)


def test_a_yes_stands_for_a_script_that_has_yet_to_succeed(either):
    either.pipeline(DEPLOY)
    (either.outside / "down").touch()
    either.loom("up", "--approve", "gate", code=1)
    (either.outside / "down").unlink()
    either.write("draft", "")
    either.loom("up", code=1)
    either.loom("up", code=1)
    assert marks(either, "ran") == ["deploy"]
    either.write("draft", "more")
    either.loom("up", code=3)


def test_a_yes_stands_if_the_script_does_not_read_what_changed(either):
    either.pipeline(DEPLOY.replace("needs: gate,", "needs: gate, reads: [app],"))
    either.loom("up", "--approve", "gate", code=1)
    either.write("draft", "")
    (either.outside / "ok").touch()
    either.loom("up")
    assert marks(either, "ran") == ["deploy"]
