"""A failed or interrupted run goes on although the checkout has changed, and keeps the replies that it has paid for."""

import pytest

from tests.e2e.loops import crash, marks, prompts
from tests.e2e.project import until

pytestmark = pytest.mark.slow

LAST = "  last: {needs: NEED, run: 'test -e $OUT/ok; cat README.md'}\n"
NUMBERS = "".join(f"{number}\n" for number in range(1, 21))


def fail_last(project, stages, need, *arguments):
    """Runs these stages and one after them that fails, and then mends that one's cause."""
    project.pipeline(f"defaults: {{cli: fake}}\nstages:\n{stages}\n{LAST.replace('NEED', need)}")
    project.loom("up", *arguments, code=1)
    (project.outside / "ok").touch()
    return project.new_calls()


def paid(project, *arguments, code=0):
    """Returns the stages that `loom up` calls, having checked that `loom plan` foretold them."""
    plan = project.json("plan", *arguments)["stages"]
    project.loom("up", *arguments, code=code)
    calls = project.new_calls()
    assert all(plan[stage]["calls_agent"] is not False for stage in calls if stage in plan), plan
    assert calls or not any(stage["calls_agent"] for stage in plan.values()), plan
    return calls


CHAIN = """
  plan: {writes: [], prompt: "[[say:a plan]]"}
  build: {needs: plan, prompt: "[[sh:echo built > app]]", verify: "echo check >> $OUT/ran; test -e app"}
  review: {needs: build, writes: [], prompt: "Review it."}"""


def test_replies_are_kept_and_checks_run_again_in_the_same_run(either):
    fail_last(either, CHAIN, "review")
    run = either.json("status")["run"]
    either.write("README.md", "edited\n")
    assert {stage["calls_agent"] for stage in either.json("plan")["stages"].values()} == {False}
    done = either.loom("up")
    assert (done.stdout, either.new_calls(), marks(either, "ran")) == ("edited\n", [], ["check"] * 2)
    assert "README.md changed in the checkout" in done.stderr and "--restart" in done.stderr
    assert done.stderr.count("its reply is kept although README.md changed") == 3
    assert either.json("status")["run"] == run
    assert paid(either) == []
    assert "told" not in either.read("loom.lock")


def test_restart_redoes_the_work_before_or_after_it_was_kept(either):
    fail_last(either, CHAIN, "review")
    (either.outside / "ok").unlink()
    either.write("README.md", "edited\n")
    assert paid(either, "--restart", code=1) == ["build", "plan", "review"]
    either.write("README.md", "edited again\n")
    assert paid(either, code=1) == []
    assert paid(either, "--restart", code=1) == ["build", "plan", "review"]
    assert paid(either, "--restart", code=1) == []


def test_they_are_kept_through_several_changes_and_stages_that_were_not_reached(either):
    fail_last(
        either, "  first: {run: 'test ! -e broken'}" + CHAIN.replace("{writes", "{needs: first, writes"), "review"
    )
    either.write("broken", "")
    assert paid(either, code=1) == []
    (either.root / "broken").unlink()
    either.write("README.md", "edited\n")
    assert paid(either) == []
    assert marks(either, "ran") == ["check"] * 2


def test_a_script_that_was_not_reached_still_runs_on_the_changed_files(either):
    stages = "  first: {run: 'test ! -e $OUT/down'}\n  test: {needs: first, run: grep -q hello README.md}"
    fail_last(either, stages, "test")
    either.write("README.md", "broken\n")
    (either.outside / "down").touch()
    either.loom("up", code=1)
    (either.outside / "down").unlink()
    either.loom("up", code=1)
    assert either.statuses()["test"] == "failed"


@pytest.mark.parametrize(
    ("keys", "is_outdated"),
    [
        ("prompt: 'Follow docs/spec.md.'", True),
        ("prompt: 'Follow @spec.md:12'", True),
        ("prompt: hi, system: 'Mind `./docs/spec.md`'", True),
        ("prompt: 'Follow {{ item }}', for_each: \"['docs/spec.md']\"", True),
        ("prompt: hi, reads: [docs/**]", True),
        ("prompt: hi, reads: [src/**]", False),
        ("prompt: 'Not old/spec.md, docs/spec.mdx or myspec.md, but docs/ at large'", False),
        ("prompt: 'See {{ stages.list.text }}'", False),
    ],
)
def test_a_changed_file_outdates_a_reply_only_if_it_is_read_or_named(either, keys, is_outdated):
    either.write("docs/spec.md", "one\n")
    calls = fail_last(either, f"  list: {{run: ls docs/*}}\n  work: {{needs: list, {keys}}}", "work")
    either.write("docs/spec.md", "two\n")
    assert paid(either) == (calls if is_outdated else [])


def test_changes_are_merged_into_the_same_file_or_the_agent_is_called_again(project):
    project.write("numbers", NUMBERS)
    fail_last(
        project,
        "  edit: {prompt: '[[sh:sed -i s/^2$/two/ num*]]'}\n  look: {needs: edit, prompt: '{{ diff }}'}",
        "look",
    )
    (project.outside / "ok").unlink()
    project.write("numbers", NUMBERS + "21\n")
    assert paid(project, code=1) == []
    assert "+two" in project.loom("diff", "edit").stdout
    project.edit("1\n2\n", "one\n2\n", "numbers")
    assert project.json("plan")["stages"]["edit"]["why"] == "its changes no longer apply"
    assert paid(project, code=1) == ["edit", "look"]


def test_in_place_an_edit_on_top_keeps_the_reply_and_undoing_it_does_not(folder):
    folder.write("numbers", NUMBERS)
    fail_last(folder, "  edit: {prompt: '[[sh:sed -i s/^2$/two/ num*]]'}", "edit")
    (folder.outside / "ok").unlink()
    folder.edit("two", "Two", "numbers")
    assert paid(folder, code=1) == []
    folder.write("numbers", NUMBERS)
    assert paid(folder, code=1) == ["edit"]


def test_a_miss_goes_back_into_the_conversation_and_later_agents_see_the_new_work(either):
    build = '{prompt: "[[sh:cp READ* copy]]", verify: cmp README.md copy}'
    fail_last(
        either,
        f"  build: {build}\n  between: {{needs: build, run: 'true'}}\n  review: {{needs: between, prompt: hi}}",
        "review",
    )
    either.write("README.md", "edited\n")
    either.loom("up")
    assert either.new_calls() == ["build", "review"]
    assert all(words in prompts(either, "build")[-1] for words in ("changed the repository", "differ", "last reply"))


def test_a_script_that_writes_something_else_outdates_no_reply_but_one_that_says_something_else_does(either):
    stages = """
  stamp: {run: cksum README.md > stamp}
  after-stamp: {needs: stamp, prompt: "[[sh:echo x > app]]"}
  quote: {needs: after-stamp, run: cat README.md}
  after-quote: {needs: quote, prompt: hi}"""
    fail_last(either, stages, "after-quote")
    either.write("README.md", "edited\n")
    assert paid(either) == ["after-quote"]
    assert paid(either) == []
    either.edit("cksum", "wc")
    assert "after-stamp" in paid(either)


def test_items_and_rounds_are_kept_and_a_loop_gets_more_rounds_at_once(either):
    either.pipeline("""
        defaults: {cli: fake}
        stages:
          items: {for_each: "['a', 'b']", prompt: "[[sh:touch {{ item }}]]", verify: "true"}
          loop:
            needs: items
            until: stages.test.ok
            rounds: 2
            stages:
              fix: {prompt: "[[sh:echo x >> tries]] {{ previous.test.text }}"}
              test: {needs: fix, run: "echo no; test $(cat tries | wc -l) -ge 3", allow_failure: true}
    """)
    either.loom("up", code=1)
    either.new_calls()
    either.write("README.md", "edited\n")
    either.loom("up")
    assert either.new_calls() == ["loop.fix"]


def test_commits_are_made_again_on_todays_head(project):
    stages = """
  a: {prompt: "[[sh:echo x > a; git add a; git commit -qm 'Add a']]"}
  b: {needs: a, prompt: "[[sh:echo x > b; git add b; git commit -qm 'Add b']]"}"""
    project.write(".gitignore", "loom.*\n")
    project.commit()
    fail_last(project, stages, "b")
    (project.outside / "ok").unlink()
    project.commit()
    assert paid(project, code=1) == []
    (project.outside / "ok").touch()
    project.write("README.md", "edited\n")
    project.commit()
    assert paid(project) == [] and paid(project) == []
    project.loom("apply", "--branch", "result")
    assert project.git("log", "--format=%s %an", "main..result").splitlines() == ["Add b Test", "Add a Test"]
    assert project.git("diff", "--name-only", "main", "result").split() == ["a", "b"]


def test_a_replys_branch_and_tag_move_with_its_commits(project):
    project.pipeline("""
        stages:
          work: {cli: fake, prompt: "[[sh:git switch -qc fix; touch a; git add a; git commit -qm a; git tag -am v v]]"}
          last: {needs: work, run: 'test -e $OUT/ok; git branch --show-current; git describe; git log -2 --format=%s'}
    """)
    project.commit()
    project.loom("up", code=1)
    (project.outside / "ok").touch()
    project.write("README.md", "edited\n")
    project.git("commit", "-qm", "pulled", "README.md")
    assert (project.loom("up").stdout.split(), len(project.calls())) == (["fix", "v", "a", "pulled"], 1)


def test_a_reply_that_undid_work_which_has_been_committed_since_is_not_kept(project):
    project.write("README.md", "mine\n")
    fail_last(project, "  work: {prompt: '[[sh:git checkout -q .; touch app]]'}", "work")
    project.write("other", "")
    project.commit()
    assert paid(project) == ["work"]


def test_an_agent_that_outlived_its_engine_is_kept_and_checked_on_todays_files(project):
    project.pipeline("stages: {work: {cli: fake, prompt: '[[sh:hold; touch app]]', verify: 'cat READ* >> $OUT/ran'}}\n")
    crash(project)
    project.new_calls()
    project.write("README.md", "edited\n")
    assert (paid(project), marks(project, "ran")) == ([], ["edited"])
    assert project.json("diff")["files"] == ["app"]


def test_a_check_that_passed_before_the_engine_died_runs_again(either):
    either.pipeline("""
        stages:
          work: {cli: fake, prompt: "[[sh:touch app]]"}
          test: {needs: work, run: grep -q hello README.md}
          slow: {needs: test, run: hold}
    """)
    crash(either)
    until(lambda: either.json("status")["stages"]["slow"].get("process") == "ended", "the script's end")
    either.new_calls()
    either.write("README.md", "broken\n")
    assert (paid(either, code=1), either.statuses()["test"]) == ([], "failed")


def test_a_partly_applied_result_is_not_made_again(project):
    fail_last(project, "  build: {prompt: '[[sh:echo x >> app]]'}", "build")
    project.loom("apply", "--unfinished")
    project.write("README.md", "edited\n")
    assert paid(project) == []
    project.loom("apply")
    assert project.read("app") == "x\n"


GATED = "  build: {prompt: '[[sh:sed -i s/^10$/ten/ num*]]'}\n  gate: {needs: build, approve: Ship}"


def test_a_yes_stands_while_the_question_handoffs_and_diff_are_the_same(either):
    either.write("numbers", NUMBERS)
    fail_last(either, GATED, "gate", "--approve", "gate")
    either.write("README.md", "edited\n")
    assert either.actions()["gate"] == "reuse"
    assert paid(either) == [] and paid(either) == []


def test_a_yes_outlasts_other_line_numbers_but_not_other_lines(project):
    project.write("numbers", NUMBERS)
    fail_last(project, GATED, "gate", "--approve", "gate")
    (project.outside / "ok").unlink()
    project.write("numbers", "0\n" + NUMBERS)
    assert paid(project, code=1) == []
    project.edit("\n8\n", "\neight\n", "numbers")
    assert paid(project, code=3) == []


def test_in_place_an_edit_to_what_was_approved_asks_again(folder):
    folder.write("numbers", NUMBERS)
    fail_last(folder, GATED, "gate", "--approve", "gate")
    folder.edit("ten", "TEN", "numbers")
    assert paid(folder, code=3) == [] and paid(folder, code=3) == []
    folder.loom("approve")
    assert paid(folder) == [] and paid(folder) == []


def test_a_yes_outlasts_a_change_to_tracked_clutter(project):
    project.write("numbers", NUMBERS)
    project.write(".DS_Store", "one")
    project.commit()
    fail_last(project, GATED, "gate", "--approve", "gate")
    project.write(".DS_Store", "two")
    assert paid(project) == []


def test_another_handoff_asks_again(either):
    fail_last(either, "  show: {run: cat README.md}\n  gate: {needs: show, approve: Ship}", "gate", "--approve", "gate")
    either.write("README.md", "edited\n")
    either.loom("up", code=3)


def test_an_answer_given_while_the_engine_was_dead_counts(project):
    project.write("numbers", NUMBERS)
    project.pipeline(f"defaults: {{cli: fake}}\nstages:\n{GATED}\n")
    engine = project.start("up", "--wait")
    until(lambda: "waiting for a person" in engine.log.read_text(), "the question")
    engine.kill()
    engine.wait()
    project.new_calls()
    project.write("README.md", "edited\n")
    assert paid(project, code=3) == []
    project.loom("approve")
    assert paid(project) == []


def test_work_that_was_sent_back_stays_revised(project):
    project.pipeline("""
        stages:
          change: {stages: {build: {cli: fake, prompt: hi}, show: {needs: build, run: cat README.md}}}
          gate: {needs: change, approve: Ship, revise: change}
          last: {needs: gate, run: test -e $OUT/ok}
    """)
    project.loom("up", code=3)
    project.loom("reject", "-m", "[[sh:touch revised]]")
    project.loom("up", "--approve", "gate", code=1)
    project.new_calls()
    project.write("README.md", "edited\n")
    project.loom("up", code=3)
    assert project.json("diff", "gate")["files"] == ["revised"]


def test_a_mended_conflict_is_kept(project):
    project.pipeline("""
        workspace: {resolve: {cli: mender}}
        clis: {fake: {command: [fake-agent]}, mender: {command: [bash, -c, "fake-agent; echo both > app"]}}
        stages:
          each: {for_each: "[1, 2]", cli: fake, prompt: "[[sh:echo {{ item }} > app]]", verify: test -s app}
          last: {needs: each, run: test -e $OUT/ok; cat app README.md}
    """)
    project.loom("up", code=1)
    assert len(project.new_calls()) == 3
    (project.outside / "ok").touch()
    project.write("README.md", "edited\n")
    assert (project.loom("up").stdout, project.new_calls()) == ("both\nedited\n", [])


def test_editors_files_and_other_worktrees_are_no_changes(project):
    project.write("docs/.DS_Store", "tracked")
    project.pipeline("stages: {work: {cli: fake, prompt: hi}, list: {needs: work, run: ls -A}}\n")
    project.commit()
    listed = project.loom("up").stdout
    for name in (".README.md.swp", "README.md~", "#README.md#", ".DS_Store", "docs/.DS_Store"):
        project.write(name, "clutter")
    project.git("worktree", "add", "-q", "trees/other")
    assert set(project.actions().values()) == {"reuse"}
    assert project.loom("up", "--force").stdout == listed


def test_an_interrupted_call_goes_on_with_its_files_on_the_changed_checkout(project):
    project.pipeline("""
        stages:
          work: {cli: fake, prompt: "[[1:sh:echo half > app; exit 1]] [[2:sh:cat app READ* > seen]]"}
          show: {needs: work, run: cat seen}
    """)
    project.loom("up", code=1)
    project.write("README.md", "edited\n")
    assert project.json("plan")["stages"]["work"]["calls_agent"] is True
    assert project.loom("up").stdout == "half\nedited\n"
