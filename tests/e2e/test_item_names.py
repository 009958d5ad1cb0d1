"""An item is shown by its value, and commands take the value beside the index."""

import json
import re
import shlex

import pytest
import yaml

from tests.e2e.runner import Runner, commands

SECRET = "hunter2-correct-horse-battery"
MIGRATE = """
stages:
  migrate:
    for_each: [src/a.py, "app/[id].tsx", src/bad.py]
    cli: fake
    prompt: "[[sh:echo about {{ item }}; echo x > $(echo {{ item }} | tr -dc a-z).out; test {{ item }} != src/bad.py]]"
"""
GATES = """
stages:
  work:
    for_each: [src/a.py, "k=v [x].y"]
    stages:
      parts: {for_each: [one, two], run: "echo {{ item }}"}
      ok: {needs: parts, approve: Good?}
"""


def fan_out(project, items, script="true"):
    project.write("loom.yaml", yaml.safe_dump({"stages": {"x": {"for_each": items, "run": script}}}))


def labels(project):
    return [stage["label"] for stage in project.json("status")["stages"].values() if "label" in stage]


def test_every_view_names_an_item_by_its_value(project):
    project.pipeline(MIGRATE)
    assert "migrate[app/[id].tsx]" in project.loom("plan").stdout
    said = project.loom("up", code=1).stderr
    assert re.search(r"^migrate\[src/a\.py\] +running", said, re.MULTILINE)
    assert "1 of 3 items failed: migrate[src/bad.py]" in said and "migrate[src/bad.py] failed (exit)" in said
    project.loom("report", "--html", page := project.home / "page.html")
    views = [project.loom(command).stdout for command in ("status", "report", "logs", "history")]
    for text in (said, *views):
        assert "migrate[src/bad.py]" in text and not re.search(r"(?<!')migrate\[\d\]", text)
    assert "migrate[src/bad.py]" in page.read_text().replace("\\/", "/")


def test_json_keys_the_lock_and_the_stage_s_own_name_keep_the_index(project):
    project.pipeline(MIGRATE)
    project.loom("up", code=1)
    assert project.new_calls() == ["migrate[0]", "migrate[1]", "migrate[2]"]
    for stages in (project.json("status")["stages"], project.json("plan")["stages"]):
        assert (stages["migrate[2]"]["item"], stages["migrate[2]"]["label"]) == ("src/bad.py", "migrate[src/bad.py]")
        assert "item" not in stages["migrate"]
    assert "migrate[2]" in yaml.safe_load(project.read("loom.lock"))["stages"]
    assert project.show("migrate")["error"] == "1 of 3 items failed: migrate[2]"  # later prompts hold it


def test_reading_commands_take_a_value(project):
    project.pipeline(MIGRATE)
    project.loom("up", code=1)
    shown = project.show("migrate[app/[id].tsx]")
    assert (shown["stage"], shown["item"]) == ("migrate[1]", "app/[id].tsx")
    assert "item: src/a.py\n" in project.loom("show", "migrate[src/a.py]").stdout
    assert project.loom("logs", "migrate[src/a.py]").stdout == project.loom("logs", "migrate[0]").stdout != ""
    assert project.json("diff", "migrate[src/a.py]")["files"] == ["srcapy.out"]
    assert "Did you mean `migrate[src/a.py]`?" in project.loom("show", "migrate[a.py]", code=2).stderr


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["a", "b", "a"], ["0: a", "b", "2: a"]),
        ([8080, 443], ["8080", "443"]),
        ([1, 2, 3], ["0: 1", "1: 2", "2: 3"]),
        ([0, "", None, False, []], ["0", '""', "null", "false", "[]"]),
        ([{"name": "api", "port": 1}, {"port": 2}], ["api", '{"port": 2}']),
        (["two\nlines", "\x1b[31mred\x07", "a].b[c"], ["two lines", "red\ufffd", "a].b[c"]),
        (["a" * 50 + "b" * 50], ["a" * 29 + "…" + "b" * 30]),
    ],
)
def test_whatever_is_shown_can_be_typed(project, items, expected):
    fan_out(project, items)
    project.loom("up")
    assert labels(project) == [f"x[{label}]" for label in expected]
    for index, label in enumerate(labels(project)):
        shown = project.show(label)
        assert (shown["stage"], json.dumps(shown["item"])) == (f"x[{index}]", json.dumps(items[index]))


def test_an_index_wins_and_a_value_that_is_there_twice_is_refused(project):
    fan_out(project, [1, "a", "a", 77])
    project.loom("up")
    assert [project.show(name)["stage"] for name in ("x[1]", "x[77]")] == ["x[1]", "x[3]"]
    assert "x[1], x[2]" in project.loom("show", "x[a]", code=2).stderr


def test_a_long_value_is_not_stored_whole_and_can_still_be_typed(project):
    fan_out(project, [long := "start " + "word " * 2000 + "end", "short"])
    project.loom("up")
    assert project.show(f"x[{long}]")["stage"] == "x[0]"
    assert (project.root / ".loom/loom/current/journal.jsonl").stat().st_size < len(long)


def test_no_part_of_a_secret_in_an_item_is_shown_or_stored(project):
    project.env["API_TOKEN"] = SECRET
    fan_out(project, ["p" * 20 + "{{ env.API_TOKEN }}" + "q" * 50])
    said = project.loom("up").stderr + project.loom("status").stdout
    assert "p***" in said and SECRET[:6] not in said + project.read(".loom/loom/current/journal.jsonl")
    project.loom("export", project.home / "run.zip")


def test_printed_commands_work_when_pasted(project):
    fan_out(project, ["src/a.py", "$(touch pwned) `x` 'q'", "--run"], "echo failing; exit 1")
    printed = re.findall(r"Its whole output: loom (.*)", project.loom("up", code=1).stderr)
    assert printed == ["logs 'x[src/a.py]'", "logs 'x[1]'", "logs 'x[2]'"]
    assert all(project.loom(*shlex.split(command)).stdout == "failing\n" for command in printed)


def test_a_command_inside_a_notice_never_gets_a_value(project):
    stage = {"for_each": ["'; touch pwned; '"], "cli": "fake", "prompt": "[[sh:touch made; false]]"}
    project.pipeline(yaml.safe_dump({"stages": {"x": stage}}))
    said = project.loom("up", code=1).stderr + project.loom("up", code=1).stderr
    printed = re.findall(r"loom (?:diff|logs|shell|revise) (\S+?)[`\s]", said)
    assert set(printed) == {"'x[0]'"}


def test_a_value_gives_a_ci_runner_no_command(project):
    Runner(project)
    fan_out(project, ["a\n::add-mask::b ##[warning]c"], "echo printed; false")
    given = commands(project.loom("up", code=1).stderr)
    assert [line.split("::")[1].split()[0] for line in given] == ["group", "endgroup", "error"]
    assert given[0].startswith("::group::x[a ::add-mask::b #") and "##[" not in "".join(given)


def test_approvals_inside_items_are_named_and_answered_by_value(project):
    project.pipeline(GATES)
    said = project.loom("up", code=3).stderr
    assert "work[k=v [x].y].ok asks: Good?" in said and "loom approve 'work[src/a.py].ok'" in said
    assert "work[src/a.py].ok asks" in project.loom("ps").stdout
    assert project.json("ps")["runs"][0]["items"]["work[0].ok"]["item"] == "src/a.py"
    assert project.show("work[k=v [x].y].parts[two]")["stage"] == "work[1].parts[1]"
    assert "Approved work[src/a.py].ok" in project.loom("approve", "work[src/a.py].ok").stderr
    assert project.json("reject", "work[k=v [x].y].ok")["stage"] == "work[1].ok"
    project.loom("up", code=1)
    assert (project.statuses()["work[0].ok"], project.statuses()["work[1].ok"]) == ("succeeded", "rejected")


def test_an_answer_in_advance_takes_a_value_with_an_equals_sign(project):
    project.pipeline(GATES.replace("approve: Good?", "approve: Where?, choices: [a=b, c]"))
    project.loom("up", "--approve", "work[k=v [x].y].ok=a=b", code=3)
    assert (project.statuses()["work[0].ok"], project.show("work[1].ok")["outputs"]) == ("waiting", {"choice": "a=b"})


def test_a_target_that_names_no_item_is_an_error(project):
    fan_out(project, ["alpha", "twice", "twice"])
    project.loom("up")
    for command in (["plan"], ["up"], ["run", "--stage"]):
        assert "Did you mean `x[alpha]`?" in project.loom(*command, "x[alpah]", code=2).stderr
    assert "2 items of x are `twice`" in project.loom("up", "x[twice]", code=2).stderr


def test_a_value_is_looked_up_in_today_s_list(project):
    script = "echo {{ item }} | tee -a $OUT/ran"
    fan_out(project, ["a", "b"], script)
    project.loom("up")
    fan_out(project, ["new", "a", "b"], script)
    (ran := project.outside / "ran").unlink()
    assert project.loom("run", "--stage", "x[b]").stdout == "b\n"
    assert project.loom("up", "x[new]").stdout == "new\n"
    assert ran.read_text() == "b\nnew\n"


def test_a_target_may_name_items_of_nested_fan_outs(project):
    project.pipeline(GATES)
    project.loom("up", "work[k=v [x].y].parts[two]")
    assert [name for name, status in project.statuses().items() if status == "succeeded"] == ["work[1].parts[1]"]
    assert "has no items" in project.loom("up", "work.ok[one]", code=2).stderr


def test_logs_follow_an_item_whose_index_changes_between_rounds(project):
    project.pipeline("""
        stages:
          loop:
            until: round == 2
            stages:
              x: {for_each: "['a', 'b'] if round == 1 else ['b']", run: "echo {{ item }}{{ round }}"}
    """)
    for _ in ("ran", "reused"):
        project.loom("up")
        assert sorted(project.loom("logs", "loop.x[b]").stdout.split()) == ["b1", "b2"]
        assert "loop.x[a] | a1" in project.loom("logs").stdout
        assert project.loom("logs", "loop.x[a]").stdout == "a1\n"
