"""Changes that each pass their checks are checked again once they are merged."""

import pytest

from tests.e2e.loops import endings, marks, prompts

# Each file alone passes, and two together do not.
ALONE = "echo checked >> $OUT/checks; test $(ls *.part | wc -l) -le 1"
WRITER = f"{{cli: fake, prompt: '[[sh:touch $LOOM_STAGE.part]]', verify: '{ALONE}'}}"
ITEMS = f"cli: fake, for_each: [a, b, c], prompt: '[[sh:touch {{{{ item }}}}.part]]', verify: '{ALONE}'"


@pytest.mark.parametrize(
    ("stages", "failing"),
    [
        (f"a: {WRITER}, b: {WRITER}, ship: {{needs: [a, b], run: touch $OUT/shipped, allow_failure: true}}", "ship"),
        (f"each: {{{ITEMS}}}, ship: {{needs: each, run: touch $OUT/shipped}}", "each"),
        (f"both: {{stages: {{a: {WRITER}, b: {WRITER}}}}}, ship: {{needs: both, run: touch $OUT/shipped}}", "both"),
        (f"a: {WRITER}, b: {WRITER}, look: {{needs: a, run: ls}}, ask: {{needs: [look, b], approve: Go}}", "ask"),
    ],
    ids=["needs", "items", "group", "approval"],
)
def test_a_miss_fails_the_join_and_costs_no_call(project, stages, failing):
    project.pipeline(f"stages: {{{stages}}}")
    assert "were merged with others" in project.loom("up", code=1).stderr
    assert endings(project)[failing] == "verify"
    project.new_calls()
    project.loom("up", code=1)
    assert project.new_calls() == []
    assert not (project.outside / "shipped").exists()


def test_the_end_of_a_run_is_a_join(project):
    project.pipeline(f"stages: {{a: {WRITER}, b: {WRITER}}}")
    assert "fail their checks once merged" in project.loom("up", "--apply", code=1).stderr
    status = project.json("status")
    assert (status["status"], status["reason"]) == ("failed", "verify")
    assert [job["kind"] for job in project.json("logs", "result")["jobs"]] == ["verify"]
    assert "were merged with others" in project.loom("report").stdout
    project.loom("report", "--html", project.home / "report.html")
    project.loom("apply", code=1)
    assert not list(project.root.glob("*.part"))


def test_each_distinct_command_runs_once_for_all_who_join(project):
    project.pipeline("""
        stages:
          a: {cli: fake, prompt: "[[sh:touch a]]", verify: [echo shared >> $OUT/checks, echo own >> $OUT/checks]}
          b: {cli: fake, prompt: "[[sh:touch b]]", verify: echo shared >> $OUT/checks}
          one: {needs: [a, b], run: "true"}
          two: {needs: [b, a], run: "true"}
    """)
    project.loom("up")
    assert sorted(marks(project, "checks")) == ["own"] * 2 + ["shared"] * 3
    project.loom("up")
    assert len(marks(project, "checks")) == 5


def test_one_writer_needs_no_second_check_and_a_stage_can_be_exempt(project):
    project.pipeline(f"stages: {{a: {WRITER}, idle: {{run: ls}}, end: {{needs: [a, idle], run: ls}}}}")
    project.loom("up")
    assert marks(project, "checks") == ["checked"]

    exempt = WRITER.replace("{cli", "{recheck: false, cli")
    project.pipeline(f"stages: {{a: {exempt}, b: {exempt}}}")
    project.loom("up", "--apply")
    assert sorted(path.name for path in project.root.glob("*.part")) == ["a.part", "b.part"]


def test_an_item_that_breaks_an_earlier_items_check_is_caught(either):
    either.pipeline("""
        stages:
          each:
            for_each: [a, b]
            sequential: true
            cli: fake
            prompt: "[[sh:echo {{ item }} > last]]"
            verify: grep {{ item }} last
    """)
    either.loom("up", code=1)
    assert endings(either) == {"each": "verify", "each[0]": "succeeded", "each[1]": "succeeded"}


def test_the_resolver_mends_a_miss_once(project):
    (project.bin / "mender").write_text("#!/bin/sh\nfake-agent\nmv b.part b.mended\n")
    (project.bin / "mender").chmod(0o755)
    project.pipeline(f"""
        clis: {{fake: {{command: [fake-agent]}}, mender: {{command: [mender]}}}}
        workspace: {{resolve: {{cli: mender}}}}
        stages: {{a: {WRITER}, b: {WRITER}, list: {{needs: [a, b], run: ls a.* b.*}}}}
    """)
    project.pipeline(project.read("loom.yaml").replace("run: ls a.* b.*", "approve: Go"), "gated.yaml")
    project.loom("up", "-f", "gated.yaml", code=3)
    assert project.json("diff", "-f", "gated.yaml")["files"] == ["a.part", "b.mended"]
    project.new_calls()

    assert project.loom("up").stdout.split() == ["a.part", "b.mended"]
    *writers, resolver = project.new_calls()
    assert writers == ["a", "b"] and "failed with exit code 1" in prompts(project, resolver)[0]
    project.loom("up", "--apply")
    project.loom("up")
    assert project.new_calls() == []
    assert (project.root / "b.mended").exists()


def test_the_resolver_and_its_checks_share_one_job_slot(project):
    project.pipeline(f"""
        clis: {{fake: {{command: [fake-agent]}}, mender: {{command: [rm, b.part]}}}}
        workspace: {{resolve: {{cli: mender}}}}
        stages: {{a: {WRITER}, b: {WRITER}}}
    """)
    project.loom("up", "-j", "1")
    assert project.json("diff")["files"] == ["a.part"]


def test_a_resolver_that_mends_nothing_fails_the_join(project):
    project.pipeline(f"workspace: {{resolve: {{cli: fake}}}}\nstages: {{a: {WRITER}, b: {WRITER}}}")
    assert "could not mend that" in project.loom("up", code=1).stderr


def test_a_miss_from_outside_is_checked_again_before_the_resolver_is_paid_again(project):
    flaky = WRITER.replace("test $(", "test -e $OUT/up || test $(")
    project.pipeline(f"workspace: {{resolve: {{cli: fake}}}}\nstages: {{a: {flaky}, b: {flaky}}}")
    project.loom("up", code=1)
    project.new_calls()
    (project.outside / "up").touch()
    project.loom("up")
    assert project.new_calls() == []


def test_a_script_after_an_agent_does_not_hide_its_check(project):
    other = "{cli: fake, prompt: '[[sh:touch b.part]]'}"
    project.pipeline(f"stages: {{a: {WRITER}, format: {{needs: a, run: echo >> a.part}}, b: {other}}}")
    assert "were merged with others" in project.loom("up", code=1).stderr


def test_no_check_passes_on_what_another_stages_check_made(project):
    project.pipeline("""
        stages:
          a: {cli: fake, prompt: "[[sh:touch a]]", verify: touch made}
          b: {cli: fake, prompt: "[[sh:touch b]]", verify: test ! -e a || test -e made}
    """)
    assert "were merged with others" in project.loom("up", code=1).stderr
