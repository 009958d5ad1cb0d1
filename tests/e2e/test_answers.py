"""What counts as a stage's answer, and what goes back to an agent that gave none."""

import json

from tests.e2e.loops import endings, prompts


def test_a_mention_and_two_answers_go_back_with_what_was_wrong(project):
    project.pipeline("""
        stages:
          work:
            cli: fake
            prompt: |
              [[1:say:I cannot answer {"done": true} yet.]]
              [[2:say:One task is open.]] [[2:say:{"done": true}]] [[2:say:{"done": false}]]
              [[3:say:{"done": false}]]
            outputs: {done: boolean}
    """)
    project.loom("up")
    _, second, third = prompts(project, "work")
    assert "Your reply held JSON only inside a sentence" in second
    assert 'Your reply held two different answers, {"done": true} and {"done": false}.' in third
    shown = project.show("work")
    assert (shown["text"], shown["outputs"]) == ("One task is open.", {"done": False})


def test_a_script_may_log_but_not_print_two_results(project):
    project.pipeline("""
        defaults: {outputs: {ok: boolean}}
        stages:
          logs: {run: [printf, 'starting\\n{"level": "info"}\\n{"ok": true}\\nfinished']}
          two: {run: [printf, '{"ok": false}\\n{"ok": true}']}
    """)
    assert "it printed two different answers" in project.loom("up", code=1).stderr
    assert endings(project) == {"logs": "succeeded", "two": "outputs"}
    assert project.show("logs")["outputs"] == {"ok": True}


def test_a_reply_that_version_1_accepted_keeps_its_reading(project):
    project.pipeline("""
        defaults: {cli: fake, outputs: {n: integer}, rounds: 1}
        stages:
          mention: {prompt: '[[say:I pick {"n": 1} today.]]'}
          code: {prompt: '[[say:Mine: `{"n": 2}`]]'}
    """)
    project.loom("up", code=1)
    log = project.root / ".loom/loom/results.jsonl"
    jobs = [record["work"]["id"] for record in map(json.loads, log.read_text().splitlines()) if "work" in record]
    passed = json.dumps({"mark": "passed", "works": jobs, "value": True})
    log.write_text(log.read_text().replace('"key_version":2,', "") + f"{passed}\n")  # as version 1 recorded them
    said = project.loom("up").stderr
    assert said.count("it keeps the reading that an earlier loom gave it") == 1
    assert "loom run --stage mention" in said
    assert project.new_calls() == ["code", "mention"]
    mention, code = project.show("mention"), project.show("code")
    assert (mention["text"], mention["outputs"]) == ("I pick\n\ntoday.", {"n": 1})
    assert (code["text"], code["outputs"]) == ("Mine: `\n\n`", {"n": 2})
