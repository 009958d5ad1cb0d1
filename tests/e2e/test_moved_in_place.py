"""In place, a run that goes on with a changed checkout does not run earlier scripts again on later stages' work."""

import pytest

from tests.e2e.loops import marks
from tests.e2e.test_moved_checkout import fail_last, paid

pytestmark = pytest.mark.slow

LINT = """
  lint: {run: "echo lint >> $OUT/ran; grep -c TODO app || true"}
  fix: {needs: lint, prompt: "[[sh:echo done > ap?]]", verify: "echo verify >> $OUT/ran"}"""


def test_a_script_before_the_last_writer_stands_until_restart(folder):
    folder.write("app", "TODO\n")
    fail_last(folder, LINT.replace("{run", "{cache: true, run"), "fix")
    folder.write("README.md", "edited\n")
    assert folder.actions()["lint"] == "reuse"
    assert "it does not run again although README.md changed" in folder.loom("up").stderr
    assert (folder.new_calls(), marks(folder, "ran")) == ([], ["lint", "verify", "verify"])
    assert paid(folder) == []
    folder.loom("up", "--restart")
    assert marks(folder, "ran").count("lint") == 2


def test_it_runs_again_once_the_later_work_is_undone(folder):
    folder.write("app", "TODO\n")
    fail_last(folder, LINT, "fix")
    folder.write("app", "TODO\n")
    assert (paid(folder), marks(folder, "ran").count("lint")) == (["fix"], 2)


def test_it_stands_in_a_waiting_run_and_when_it_uses_git(project):
    project.write("app", "TODO\n")
    stages = LINT.replace("grep", "git grep") + "\n  gate: {needs: fix, approve: Ok}\n"
    project.pipeline(f"workspace: {{mode: in-place}}\ndefaults: {{cli: fake}}\nstages:{stages}")
    project.commit()
    assert paid(project, code=3) == ["fix"]
    project.write("README.md", "edited\n")
    project.git("commit", "-qm", "pulled", "README.md")
    assert (paid(project, code=3), marks(project, "ran")) == ([], ["lint", "verify", "verify"])


@pytest.mark.parametrize(
    "stages",
    [
        "  test: {run: grep hello README.md}\n  write: {needs: test, run: touch bundle}",
        "  test: {run: grep hello README.md, reads: [README.md]}\n  write: {needs: test, prompt: '[[sh:touch app]]'}",
    ],
)
def test_a_check_runs_again_after_a_build_or_work_that_it_does_not_read(folder, stages):
    fail_last(folder, stages, "write")
    folder.write("README.md", "broken\n")
    assert (paid(folder, code=1), folder.statuses()["test"]) == ([], "failed")


@pytest.mark.parametrize("fix", ["cli: fake, prompt: '[[sh:touch round{{ round }}]]'", "run: 'touch round{{ round }}'"])
def test_an_early_rounds_verdict_does_not_pass_a_later_rounds_files(folder, fix):
    folder.pipeline(
        """
        stages:
          loop:
            until: stages.test.ok and stages.review.text == 'round 1'
            rounds: 2
            stages:
              fix: {FIX}
              test: {needs: fix, run: test -e round2, allow_failure: true}
              review: {needs: fix, cli: fake, writes: [], prompt: "[[say:round {{ round }}]]"}
        """.replace("FIX", fix)
    )
    folder.loom("up", code=1)
    folder.write("README.md", "edited\n")
    folder.loom("up", code=1)
    assert (folder.root / "round4").exists()


@pytest.mark.parametrize("work", ["cli: fake, prompt: '[[sh:WORK]]'", "run: 'WORK'"])
def test_an_item_that_is_half_done_stays_in_its_list(folder, work):
    folder.write("a.py", "old\n")
    folder.write("keep.py", "")
    work = work.replace("WORK", "echo half > {{ item }}; test -e $OUT/ok || exit 1; echo new > {{ item }}")
    folder.pipeline(f"""
        stages:
          find: {{run: "grep -l old *.py || true"}}
          work: {{for_each: "stages.find.text | lines", {work}}}
    """)
    folder.loom("up", code=1)
    (folder.outside / "ok").touch()
    folder.write("README.md", "edited\n")
    folder.loom("up")
    assert folder.read("a.py") == "new\n"
