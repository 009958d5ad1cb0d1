"""`require`: a stage fails unless an expression over its own result is true."""

import pytest

from tests.e2e.loops import endings, marks, prompts

REVIEW = """
    stages:
      review:
        cli: fake
        prompt: '[[sh:touch notes.txt]] [[say:It loses data.]] [[say:{"verdict": "revise"}]]'
        outputs: {verdict: [pass, revise]}
        require: outputs.verdict == 'pass'
        retry: 2
      ship: {needs: review, run: ls}
"""


def test_an_agents_answer_stands_and_neither_failing_nor_editing_costs_a_call(either):
    either.pipeline(REVIEW)
    said = either.loom("up", code=1).stderr
    assert "`require` is false: outputs.verdict == 'pass'" in said
    assert "It loses data." in said
    assert "loom run --stage review" in said
    assert endings(either) == {"review": "require", "ship": "blocked"}
    shown = either.show("review")
    assert (shown["text"], shown["outputs"]) == ("It loses data.", {"verdict": "revise"})
    assert either.new_calls() == ["review"]

    plan = either.json("plan")["stages"]["review"]
    assert plan["action"] == "reuse"
    assert "`require` is false" in plan["why"]
    either.loom("up", code=1)
    either.loom("run", "--stage", "ship", code=1)
    either.edit("== 'pass'", "in ['pass', 'revise']")
    assert either.actions() == {"review": "reuse", "ship": "run"}
    assert "notes.txt" in either.loom("up").stdout
    either.edit("in ['pass', 'revise']", "== 'pass'")
    either.loom("up", code=1)
    assert either.new_calls() == []

    either.loom("run", "--stage", "review", code=1)
    assert either.new_calls() == ["review"]


def test_allow_failure_hands_on_the_objection_but_not_the_files(project):
    project.pipeline(REVIEW.replace("retry: 2", "allow_failure: true"))
    project.edit("run: ls", "run: 'ls; echo {{ stages.review.reason }} {{ stages.review.outputs.verdict }}'")
    printed = project.loom("up").stdout
    assert "require revise" in printed
    assert "notes.txt" not in printed
    project.loom("up")
    assert project.new_calls() == ["review"]


def test_a_script_is_retried_and_runs_again_in_the_next_up(project):
    project.pipeline("""
        stages:
          count:
            reads: [README.md]
            run: echo x >> $OUT/ran; echo "{\\"n\\":$(wc -l < $OUT/ran)}"
            outputs: {n: integer}
            require: outputs.n >= 3
            retry: 1
    """)
    assert "trying again (retry 1 of 1)" in project.loom("up", code=1).stderr
    assert endings(project) == {"count": "require"}
    assert project.actions() == {"count": "run"}
    project.loom("up")
    project.edit(">= 3", ">= 2")
    project.loom("up")
    assert len(marks(project, "ran")) == 3


def test_groups_items_and_defaults(project):
    project.pipeline("""
        defaults: {cli: fake, require: "'bad' not in text"}
        stages:
          items: {for_each: [good, bad], prompt: "[[sh:touch {{ item }}]] [[say:{{ item }}]]", allow_failure: true}
          by-item: {for_each: [a, b], run: echo a, require: text == item, allow_failure: true}
          exempt: {run: echo bad, require: null}
          idle: {run: "true", require: files | length > 0, allow_failure: true}
          group:
            stages: {inner: {run: touch inner; echo one}}
            require: stages.inner.text == stages.exempt.text
            allow_failure: true
          after: {needs: [items, group], prompt: "[[sh:ls good bad inner 2>/dev/null || true]]"}
    """)
    assert project.loom("up").stdout.count("good") == 1
    assert {name for name, ending in endings(project).items() if ending == "require"} == {
        *("items", "items[1]", "by-item", "by-item[1]", "idle", "group")
    }
    assert project.show("after")["text"] == "good\ndone"
    assert '<handoff from="group" status="failed">' in prompts(project, "after")[0]


def test_a_loop_is_not_repeated_for_its_require(project):
    project.pipeline("""
        stages:
          loop:
            until: round == 2
            require: stages.work.text == 'never'
            stages: {work: {cli: fake, prompt: "Round {{ round }}"}}
    """)
    project.loom("up", code=1)
    project.loom("up", code=1)
    assert endings(project)["loop"] == "require"
    assert project.new_calls() == ["loop.work"] * 2


def test_what_gives_no_boolean_fails_the_stage_and_keeps_the_work(project):
    project.pipeline("""
        stages:
          agent: {cli: fake, prompt: x, require: text}
          script: {reads: [README.md], run: echo x >> $OUT/ran, require: text}
    """)
    assert "`require` at loom.yaml:3: the condition must give true or false" in project.loom("up", code=1).stderr
    assert endings(project) == {"agent": "template", "script": "template"}
    project.edit("require: text", "require: text != 'no'")
    project.loom("up")
    assert (project.new_calls(), marks(project, "ran")) == (["agent"], ["x"])


def test_a_rehearsal_is_held_to_it(project):
    project.pipeline(REVIEW)
    project.write("rehearsal.yaml", "{review: {outputs: {verdict: revise}}, ship: real}")
    project.loom("up", "--rehearse", "rehearsal.yaml", code=1)
    assert endings(project) == {"review": "require", "ship": "blocked"}
    assert project.calls() == []


@pytest.mark.parametrize(
    ("stage", "said"),
    [
        ("run: x, outputs: {n: integer}, require: outputs.m > 1", "`outputs` has no field `m`"),
        ("run: x, outputs: {n: integer}, require: n > 1", "Did you mean `outputs.n`?"),
        ("run: x, require: outputs.n > 1", "`a` has no outputs"),
        ("run: x, require: stages.a.ok", "In `handoff` or `require`, write `text` or `outputs`"),
        ("stages: {b: {run: x}}, require: stages.c.ok", "there is no stage `c`"),
        ("approve: Go, require: ok", "`require`"),
    ],
)
def test_its_names_are_validated(project, stage, said):
    project.pipeline(f"stages: {{a: {{{stage}}}}}")
    assert said in project.loom("validate", code=2).stderr


def test_a_stale_answer_does_not_meet_it(project):
    project.pipeline("""
        stages:
          review: {cli: fake, prompt: '[[say:{"ok": true}]]', outputs: {ok: boolean}, require: outputs.ok}
          ship: {needs: review, run: "true"}
    """)
    project.loom("up")
    project.write("README.md", "not reviewed")
    assert "cannot meet its `require`" in project.loom("run", "--stage", "ship", code=1).stderr
