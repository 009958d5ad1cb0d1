"""Every view says who revised or edited a result, and a failure says how to step in."""

import re
import shlex

import yaml

from tests.e2e.test_interruptions import claude

PIPELINE = """
    stages:
      build: {cli: fake, prompt: "[[1:sh:echo one > f.txt]]"}
      format: {needs: build, run: echo formatted | tee g.txt}
      other: {cli: fake, reads: [README.md], prompt: Rest.}
"""
MESSAGE = "Louder, @everyone `now`\n<b>please</b>"


def stepped_in(project):
    project.pipeline(PIPELINE)
    project.loom("up")
    project.loom("revise", "build", "-m", MESSAGE)
    project.loom("edit", "build", "--", "touch", "mine")
    return project.loom("edit", "format", "--", "touch", "mine-too").stderr


def test_the_envelope_and_json_have_the_message_and_the_lock_does_not(project):
    stepped_in(project)
    edited = {"action": "edit", "by": "tester"}
    revisions = [{"action": "revise", "by": "tester", "message": MESSAGE}, edited]
    front = next(yaml.safe_load_all(project.loom("show", "build").stdout))
    assert front["revisions"] == project.show("build")["revisions"] == revisions
    assert project.json("status")["stages"]["format"]["revisions"] == [edited]
    locked = yaml.safe_load(project.read("loom.lock"))["stages"]
    assert locked["build"]["revisions"] == [{"action": "revise", "by": "tester"}, edited]
    assert "revisions" not in locked["other"] and "revisions" not in project.loom("show", "other").stdout


def test_progress_status_and_reports_say_who(project):
    for text in (stepped_in(project), project.loom("up").stderr, project.loom("status").stdout):
        assert re.search(r"^build .*revised by tester; edited by tester$", text, re.MULTILINE)
        assert re.search(r"^format .*edited by tester$", text, re.MULTILINE)
    report = project.loom("report").stdout
    assert "- `build` was revised by `tester`: `` Louder, @everyone `now` <b>please</b> ``\n" in report
    assert "- `format` was edited by `tester`\n" in report
    project.loom("report", "--html", page := project.home / "page.html")
    assert all(words in page.read_text() for words in ("Revised by tester", "Edited by tester", "Louder"))
    assert "cleaned away" not in page.read_text()


def test_logs_say_that_an_edit_has_none(project):
    stepped_in(project)
    done = project.loom("logs", "format")
    assert set(done.stdout.split()) == {"formatted"}
    assert done.stderr == "loom: format was edited by tester, which leaves no logs\n"
    assert project.loom("logs", "build").stderr == "loom: build was edited by tester, which leaves no logs\n"
    jobs = project.json("logs", "build")["jobs"]
    assert [job.get("revision", {}).get("action") for job in jobs] == [None, "revise", "edit"]


def test_an_edit_is_no_call_whose_cost_is_unknown(project):
    claude(project, "touch first")
    project.pipeline("stages: {build: {cli: claude, prompt: Build it., sandbox: false}}")
    project.loom("up")
    before = project.json("status")
    project.loom("edit", "build", "--", "touch", "mine")
    after = project.json("status")
    assert (after["usage"], after["cost_leaves_out"]) == (before["usage"], before["cost_leaves_out"])
    assert project.show("build")["conversation"] == "session-1"


def test_a_failure_names_commands_that_work(project):
    project.pipeline("""
        stages:
          script: {run: echo clue > clue.txt; exit 1}
          x: {for_each: [a, b, c], cli: fake, prompt: "{{ item }}", rounds: 1, verify: "test {{ item }} = c"}
    """)
    said = project.loom("up", code=1).stderr
    commands = re.findall(r": loom ((?:shell|revise) .*)", said)
    for_items = [form.format(item) for item in "ab" for form in ("shell 'x[{}]'", "revise 'x[{}]' -m TEXT")]
    assert commands == ["shell script", *for_items, "revise x --failed -m TEXT"]
    assert project.loom(*shlex.split(commands[0]), "--", "cat", "clue.txt").stdout == "clue\n"
    project.new_calls()
    project.loom(*shlex.split(commands[-1]), code=1)
    assert project.new_calls() == ["x[0]", "x[1]"]
