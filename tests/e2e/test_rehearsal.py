"""`loom up --rehearse`: the real engine and checks, with scripted replies."""

import re
from pathlib import Path
from textwrap import dedent

from tests.e2e.loops import crash, endings, marks

REHEARSE = ("--rehearse", "../rehearsal.yaml")


def rehearsal(project, text):
    (project.home / "rehearsal.yaml").write_text(dedent(text))


def test_a_rehearsal_takes_every_loop_with_no_agent_and_leaves_real_runs_alone(project):
    project.pipeline("""
        stages:
          plan: {cli: claude, prompt: Plan., outputs: {parts: "list[string]"}}
          ask: {needs: plan, approve: Build?, choices: [now, later], revise: plan}
          build:
            needs: ask
            for_each: stages.plan.outputs.parts
            cli: codex
            prompt: Build.
            verify: grep good {{ item }}
          polish:
            needs: build
            until: stages.review.outputs.fine
            stages:
              review: {cli: fake, prompt: Review., outputs: {fine: boolean}}
              count: {run: "echo {{ round }} >> $OUT/rounds"}
          deploy: {needs: polish, run: touch $OUT/deployed, services: {web: exit 1}}
          end: {run: "echo {{ stages.ask.outputs.choice }} {{ stages.deploy.text }} $(cat a b) $(ls *.md)"}
    """)
    rehearsal(
        project,
        """
        plan: [{outputs: {parts: [a]}}, {outputs: {parts: [a, b]}}]
        ask: [{approve: false, text: Add b.}, {approve: now}]
        build: {files: {a: good, README.md: null}}
        build[1]: [{files: {b: bad}}, {files: {b: good}}]
        polish.review: [{outputs: {fine: false}}, {outputs: {fine: true}}]
        polish.count: real
        deploy: deployed
        end: real
        """,
    )
    done = project.loom("up", *REHEARSE)
    assert done.stdout == "now deployed goodgood\n"
    assert "rehears" in done.stderr.lower()
    assert marks(project, "rounds") == ["1", "2"]
    assert project.calls() == []
    assert not (project.outside / "deployed").exists()
    assert not (project.root / "loom.lock").exists()
    assert project.loom("up", *REHEARSE).stdout == done.stdout
    assert "rehearsal" in project.loom("status").stderr
    assert project.actions()["plan"] == "run"
    project.loom("apply", code=2)


def test_scripted_replies_fail_as_real_ones_do(project):
    project.pipeline("""
        defaults: {cli: claude, rounds: 2}
        stages:
          fails: {prompt: x}
          mistyped: {prompt: x, outputs: {n: integer}}
          strays: {prompt: x, writes: [src/**]}
          runs-out: {prompt: x, verify: "false"}
          refused: {approve: Go?}
    """)
    rehearsal(project, "fails: x")
    assert "`refused`" in project.loom("up", *REHEARSE, code=2).stderr
    rehearsal(
        project,
        """
        fails: {fail: out of ideas}
        mistyped: {outputs: {n: many}}
        strays: {files: {stray.txt: x}}
        runs-out: [only one]
        refused: {approve: false}
        """,
    )
    assert "out of ideas" in project.loom("up", *REHEARSE, code=1).stderr
    expected = {"fails": "exit", "mistyped": "outputs", "strays": "writes", "runs-out": "missing"}
    assert endings(project) == expected | {"refused": "rejected"}


def test_a_list_of_replies_keeps_its_place_over_a_crash_and_a_pause(project):
    project.pipeline("""
        stages:
          loop:
            until: round == 3
            stages:
              say: {cli: claude, prompt: x}
              note: {run: "echo {{ stages.say.text }} >> $OUT/said; hold"}
              ask: {needs: note, if: round == 2, approve: Go on?}
    """)
    rehearsal(project, "{loop.say: [one, two, three], loop.note: real, loop.ask: real}")
    crash(project, *REHEARSE)
    project.loom("up", *REHEARSE, code=3)
    assert "loom up --rehearse ../rehearsal.yaml" in project.loom("approve").stderr
    project.loom("up", *REHEARSE)
    assert marks(project, "said") == ["one", "two", "three"]


def test_a_list_of_replies_starts_over_when_the_pipeline_is_edited(project):
    project.pipeline("""
        stages:
          loop:
            until: stages.say.text == 'two'
            stages:
              say: {cli: claude, prompt: "{{ 'Begin' if round == 1 else 'Go on' }}"}
          end: {needs: loop, run: exit 1}
    """)
    rehearsal(project, "{loop.say: [one, two], end: real}")
    project.loom("up", *REHEARSE, code=1)
    project.edit("Begin", "Start")
    project.edit("Go on", "Carry on")
    project.edit("exit 1", "exit 0")
    project.loom("up", *REHEARSE)


def test_a_conflict_is_settled_by_a_scripted_reply_or_not_at_all(project):
    project.pipeline("""
        workspace: {resolve: {cli: fake}}
        stages:
          clash: {for_each: [a, b], run: "echo {{ item }} > README.md"}
    """)
    rehearsal(project, "clash: real")
    assert "rehearsal calls no agent" in project.loom("up", *REHEARSE, code=1).stderr
    rehearsal(project, "{clash: real, workspace.resolve: real}")
    project.loom("up", *REHEARSE, code=2)
    rehearsal(project, "{clash: real, workspace.resolve: {files: {README.md: both}}}")
    project.loom("up", *REHEARSE)
    assert "+both" in project.loom("diff").stdout
    assert project.calls() == []


def test_the_manuals_rehearsal_runs(project):
    manual = (Path(__file__).parents[2] / "docs/rehearsals.md").read_text()
    pipeline, replies = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    project.pipeline(pipeline)
    rehearsal(project, replies)
    assert project.loom("up", *REHEARSE).stdout == "Published.\n"
