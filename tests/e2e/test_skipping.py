"""Skipped stages neither open an approval nor pass for a round of a loop."""

import pytest

from tests.e2e.loops import endings

GATED = """
    vars: {review: false, ask: true}
    stages:
      build: {run: "true"}
      review: {needs: build, if: vars.review, run: "true"}
      ok: {needs: review, if: vars.ask, approve: Deploy?}
      deploy: {needs: [build, ok], run: touch $OUT/deployed}
"""


def test_an_exposed_approval_without_an_if_is_refused(project):
    project.pipeline(GATED.replace("if: vars.ask, ", ""))
    assert "`deploy` would still run, with nobody asked" in project.loom("up", code=2).stderr
    assert not (project.outside / "deployed").exists()


def test_an_exposed_approval_asks_when_its_if_is_true(project):
    project.pipeline(GATED)
    project.loom("up", code=3)
    assert project.statuses() == {"build": "succeeded", "review": "skipped", "ok": "waiting", "deploy": "pending"}
    project.loom("approve")
    project.loom("up")
    assert (project.outside / "deployed").exists()
    project.loom("up", "--var", "ask=false")
    assert project.statuses()["ok"] == "skipped"


def test_an_approval_that_guards_nothing_is_skipped_with_its_needs(project):
    project.pipeline(GATED.replace("[build, ok]", "ok"))
    project.loom("up")
    assert project.statuses() == {"build": "succeeded", "review": "skipped", "ok": "skipped", "deploy": "skipped"}


@pytest.mark.parametrize("until", ["stages.test.ok", "round == 2"])
def test_a_round_of_only_skipped_stages_is_an_error_and_gets_no_more(project, until):
    project.pipeline(f"""
        stages:
          loop:
            until: {until}
            stages:
              fix: {{if: round == 1, cli: fake, prompt: Fix it.}}
              test: {{needs: fix, run: exit 1, allow_failure: true}}
              extra: {{stages: {{lint: {{if: round == 1, run: "true"}}}}}}
    """)
    for _ in range(2):
        said = project.loom("up", code=1).stderr
        for part in (
            "every stage of round 2 was skipped",
            "fix: its `if` is false",
            "test: all its needs were skipped",
        ):
            assert part in said
        assert "grants" not in said
        assert endings(project)["loop"] == "until"
    assert project.new_calls() == ["loop.fix"]
