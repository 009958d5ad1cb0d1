"""fallback, budget, limits and doctor."""

import signal

from tests.e2e.project import until

# Speaks as Claude Code does, and reports 100 tokens and 25 cents for each call.
PRICED = """#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
if [ "$1" = auth ]; then echo '{"loggedIn": false}'; exit 1; fi
fake-agent "$@" >/dev/null
echo '{"type": "assistant", "message": {"content": [{"type": "text", "text": "done"}]}}'
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "done", "total_cost_usd": 0.25,' \\
     '"modelUsage": {"some-model": {"inputTokens": 80, "outputTokens": 20}}}'
"""


def install(project, name, script):
    (project.bin / name).write_text(script)
    (project.bin / name).chmod(0o755)


def test_fallbacks_are_tried_in_order_and_said_aloud(project):
    project.pipeline("""
        clis:
          absent: {command: [no-such-agent]}
          logged-out: {command: [bash, -c, 'echo 401 Unauthorized >&2; exit 1']}
          spent: {command: [bash, -c, 'echo 429 Too Many Requests >&2; exit 1']}
          fake: {command: [fake-agent, "{{ model }}"]}
        stages:
          work:
            cli: absent
            flags: [--only-for-absent]
            fallback: [logged-out, {cli: spent}, {cli: fake, model: small}]
            prompt: "[[2:sh:touch fixed]]"
            verify: test -e fixed
    """)
    said = project.loom("up").stderr
    assert "(missing); falling back to logged-out" in said
    assert "(auth); falling back to spent" in said
    assert "(quota); falling back to fake small" in said
    assert [call["argv"] for call in project.calls()] == [["small"], ["small"]]
    assert (project.show("work")["cli"], project.show("work")["model"]) == ("fake", "small")
    assert "cli: fake" in project.read("loom.lock")

    project.new_calls()
    assert "its recorded reply is from the fallback, fake small" in project.loom("up").stderr
    assert project.new_calls() == []
    project.edit("model: small", "model: large")
    assert "no longer a fallback" in project.json("plan")["stages"]["work"]["why"]


def test_a_wrong_answer_is_no_reason_to_fall_back(project):
    project.pipeline("""
        clis:
          broken: {command: ['false']}
          fake: {command: [fake-agent]}
        stages:
          work: {cli: broken, fallback: fake, prompt: go}
    """)
    project.loom("up", code=1)
    assert project.json("status")["stages"]["work"]["reason"] == "exit"
    assert project.calls() == []


def test_up_refuses_only_when_no_cli_of_a_stage_that_must_run_is_installed(project):
    install(project, "claude", PRICED)
    project.pipeline("""
        stages:
          first: {run: touch $OUT/ran}
          work: {needs: first, cli: codex, fallback: claude, prompt: go}
          never: {if: 'false', cli: codex, prompt: go}
    """)
    project.loom("up")
    (project.bin / "claude").unlink()
    (project.outside / "ran").unlink()
    refused = project.loom("up", "--force", code=2)
    assert "`codex` is not installed" in refused.stderr
    assert not (project.outside / "ran").exists()


def test_mistakes_in_these_keys_have_a_place(project):
    project.pipeline("""\
        limits: {cluade: 2}
        budget: {usd: lots, token: 5}
        stages:
          work:
            cli: claude
            prompt: go
            fallback: [codx, {cli: claude, effort: extreme}]
          other: {cli: claude, prompt: go, fallback: [{cli: codex, modle: x}]}
    """)
    said = project.loom("validate", code=2).stderr
    for expected in (
        "loom.yaml:1:10: there is no CLI `cluade`",
        "loom.yaml:2:15: `budget.usd` must be an amount",
        "Did you mean `tokens`?",
        "loom.yaml:7:16: there is no CLI `codx`",
        "loom.yaml:7:44: ",
        "loom.yaml:8:60: unknown key `modle`",
    ):
        assert expected in said


def test_a_budget_covers_the_whole_run_however_often_it_is_continued(project):
    install(project, "claude", PRICED)
    project.pipeline("""
        vars: {most: 0.5}
        budget: {usd: "{{ vars.most }}"}
        defaults: {cli: claude}
        stages:
          a: {prompt: one}
          gate: {needs: a, approve: Go on?}
          b: {needs: gate, prompt: two}
          c: {needs: b, prompt: three}
          tidy: {needs: c, always: true, run: touch $OUT/tidied}
    """)
    project.loom("up", code=3)
    assert "$0.5 of $0.5" in project.loom("up", "--approve", "gate", code=1).stderr
    assert project.json("status")["stages"]["c"]["reason"] == "budget"
    assert (project.outside / "tidied").exists()
    project.loom("up", code=1)
    assert project.new_calls() == ["a", "b"]

    project.edit("most: 0.5", "most: 2")
    assert "100 tokens, $0.25" in project.loom("up").stderr
    assert project.new_calls() == ["c"]
    assert project.json("status")["usage"]["usd"] == 0.75


def test_a_budget_stops_repair_rounds_and_queued_items_and_admits_what_it_cannot_see(project):
    install(project, "claude", PRICED)
    project.pipeline("""
        budget: {tokens: 150}
        stages:
          blind: {cli: fake, prompt: go}
          fix: {needs: blind, cli: claude, prompt: "[[sh:echo x >> tries]]", verify: 'false', rounds: 5}
          many: {needs: fix, always: true, cli: claude, for_each: [1, 2], prompt: go}
    """)
    assert "fake reports no tokens, so budget.tokens does not count" in project.loom("up", "-j1", code=1).stderr
    assert project.new_calls() == ["blind", "fix", "fix"]
    reasons = {name: stage["reason"] for name, stage in project.json("status")["stages"].items()}
    assert reasons == {"blind": None, "fix": "budget", "many": "budget", "many[0]": "budget", "many[1]": "budget"}
    assert "+x\n+x\n" in project.loom("diff", "fix").stdout


HELD = """
    vars: {name: x}
    limits: {fake: 2}
    stages:
      work:
        cli: fake
        prompt: "[[sh:touch $OUT/in-{{ vars.name }}; until [ -e $OUT/go-{{ vars.name }} ]; do sleep 0.02; done]]"
"""


def test_a_limit_holds_across_runs_oldest_first_and_outlasts_a_killed_engine(project):
    project.pipeline(HELD)

    def entered():
        return sorted(path.name[3:] for path in project.outside.glob("in-*"))

    engines = {}
    for name in "abcd":
        engine = engines[name] = project.start("up", "-p", name, "--var", f"name={name}")
        until(lambda name=name, engine=engine: name in entered() or "queued: the limit is 2" in engine.log.read_text())
    engines["a"].send_signal(signal.SIGKILL)
    engines["a"].wait()
    assert project.statuses("-p", "c") == {"work": "pending"}
    assert entered() == ["a", "b"]

    (project.outside / "go-a").touch()
    project.wait_for("in-c")
    assert project.statuses("-p", "d") == {"work": "pending"}
    assert entered() == ["a", "b", "c"]

    for name in "bcd":
        (project.outside / f"go-{name}").touch()
    assert [engines[name].wait() for name in "bcd"] == [0, 0, 0]
    project.loom("up", "-p", "a")
    assert len(project.calls()) == 4


def test_stages_queued_behind_a_limit_leave_their_turns_to_others(project):
    project.pipeline("""
        limits: {fake: 1}
        stages:
          agents:
            cli: fake
            for_each: [1, 2, 3]
            prompt: "[[sh:mkdir $OUT/only; until [ -e $OUT/go ]; do sleep 0.02; done; rmdir $OUT/only]]"
          first: {run: 'true'}
          release: {needs: first, run: touch $OUT/go}
    """)
    project.loom("up", "-j2")
    assert len(project.calls()) == 3


def test_doctor_says_what_the_pipeline_lacks_and_calls_no_model(project):
    assert "There is no pipeline here" in project.loom("doctor").stdout
    install(project, "claude", PRICED)
    project.pipeline("""
        vars: {task: {description: Required}}
        stages:
          plan: {cli: claude, prompt: "{{ vars.task }}"}
          build: {cli: "{{ item }}", for_each: [codex, fake], prompt: go}
          review: {cli: codex, fallback: fake, prompt: go}
    """)
    report = project.json("doctor", code=1)
    assert report["git"]["ok"]
    claude = report["clis"]["claude"]
    assert (claude["version"], claude["tested"], claude["logged_in"]) == ("9.9.9", False, False)
    assert report["clis"]["codex"]["path"] is None
    assert report["clis"]["fake"]["needed_by"] == ["build", "review"]
    assert [problem.partition(", but")[0] for problem in report["problems"]] == [
        "claude is needed by plan",
        "codex is needed by build",
    ]
    assert "9.9.9 (tested with" in project.loom("doctor", code=1).stdout
    assert project.calls() == []

    project.pipeline("stages: {work: {cli: fake, prompt: go}}")
    assert "has all that it needs" in project.loom("doctor").stdout
