"""`loom apply` does what `loom diff` shows, takes nothing of the user's away, and can be undone."""

import stat

import pytest

LINES = "".join(f"line {number}\n" for number in range(20))


def agent_does(project, script, more=""):
    project.pipeline(f'stages: {{work: {{cli: fake, prompt: "[[sh:{script}]]"{more}}}}}')
    project.git("add", "loom.yaml")
    project.git("commit", "-qm", "pipeline", "loom.yaml")


def mode(project, name):
    return stat.S_IMODE((project.root / name).stat().st_mode)


def test_the_diff_is_what_apply_does_to_todays_checkout(project):
    project.write("list", LINES)
    project.commit()
    agent_does(project, "sed -i.bak 1d list; rm list.bak; echo same > both; echo new > new")
    project.loom("up")
    project.write("list", f"{LINES}mine\n")
    project.write("both", "same\n")
    project.commit()
    shown = project.loom("diff").stdout
    assert project.json("diff", "--from-base")["files"] == ["both", "list", "new"]

    assert project.json("apply")["files"] == ["list", "new"]
    project.git("add", "-A")
    assert project.git("diff", "--cached") == shown.strip()
    after = project.loom("diff")
    assert after.stdout == "" and "--from-base" in after.stderr


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("git checkout -q list", "list: it undoes your edit"),
        ("git checkout -q list; echo theirs >> list", "list: it undoes an edit of yours"),
        ("rm list", "list: it deletes it, with your edit"),
        ("git clean -fdq", "notes: it deletes your untracked file"),
    ],
)
def test_a_result_that_takes_uncommitted_work_away_is_refused(project, script, said):
    project.write("list", LINES)
    project.commit()
    project.write("list", f"mine\n{LINES}")
    project.write("notes", "mine\n")
    agent_does(project, f"{script}; echo new > new")
    assert said in project.loom("up", "--apply", code=1).stderr
    assert said in project.loom("diff").stderr
    assert not (project.root / "new").exists()

    project.loom("apply", "--force")
    assert project.read("new") == "new\n"
    project.loom("apply", "--undo")
    assert (project.read("list"), project.read("notes")) == (f"mine\n{LINES}", "mine\n")


@pytest.mark.parametrize(
    ("script", "more", "applies"),
    [
        ("rm notes", ", writes: [notes]", True),
        ("rm notes", ", writes: ['**']", False),
        ("echo more >> notes; sed -i.bak s/mine/ours/ README.md; rm README.md.bak", "", True),
    ],
)
def test_work_that_is_named_in_writes_or_built_on_is_not_taken_away(project, script, more, applies):
    project.write("README.md", "hello\nmine\n")
    project.write("notes", "mine\n")
    agent_does(project, script, more)
    project.loom("up", "--apply", code=0 if applies else 1)


def test_a_result_that_left_its_history_is_refused(project):
    agent_does(project, "git checkout -q -b fresh main; echo new > new")
    project.git("checkout", "-qb", "feature")
    project.write("feature", "mine\n")
    project.commit()
    said = project.loom("up", "--apply", code=1).stderr
    assert "work left the history" in said and "feature" in said
    assert project.read("feature") == "mine\n"


def test_permissions_are_kept_through_apply_and_undo(project):
    for name in ("private", "tool", "gone"):
        project.write(name, "old\n").chmod(0o600)
    project.commit()
    agent_does(project, "echo new >> private; chmod +x tool; rm gone")
    project.loom("up", "--apply")
    assert (mode(project, "private"), mode(project, "tool")) == (0o600, 0o700)
    project.loom("apply", "--undo")
    assert [mode(project, name) for name in ("private", "tool", "gone")] == [0o600] * 3


def test_undo_goes_back_one_apply_at_a_time_and_keeps_later_edits(project):
    project.write("list", LINES)
    project.pipeline('vars: {n: {}}\nstages: {work: {cli: fake, prompt: "[[sh:echo {{ vars.n }} >> list]]"}}')
    project.commit()
    assert "no apply to take back" in project.loom("up", "--var", "n=one").stderr + undo(project, code=1)
    project.loom("apply")
    project.loom("up", "--var", "n=two", "--apply")

    project.write("list", f"{LINES}one\ntwo, edited\n")
    assert "nothing was taken back" in undo(project, code=1)
    project.write("list", f"mine\n{LINES}one\ntwo\n")
    undo(project)
    assert project.read("list") == f"mine\n{LINES}one\n"
    undo(project)
    assert project.read("list") == f"mine\n{LINES}"
    assert len(project.json("clean", "--all")["kept_unapplied"]) == 2


def undo(project, code=0):
    return project.loom("apply", "--undo", code=code).stderr


def test_undo_deletes_a_branch_unless_it_has_moved(project):
    agent_does(project, "echo new > new")
    project.loom("up")
    project.loom("apply", "--branch", "work")
    undo(project)
    assert project.git("branch", "--list", "work") == ""
    project.loom("apply", "--branch", "work")
    project.git("branch", "-f", "work", "main")
    assert "has moved since" in undo(project, code=1)


FAN_OUT = """
    stages:
      each:
        for_each: [a, b, c]
        cli: fake
        rounds: 1
        prompt: "[[sh:touch {{ item }}.txt]]"
        verify: test {{ item }} != b
"""


@pytest.mark.parametrize(("order", "taken"), [("", ["a.txt", "c.txt"]), ("        sequential: true\n", ["a.txt"])])
def test_unfinished_takes_the_items_that_succeeded(project, order, taken):
    project.pipeline(FAN_OUT + order)
    project.loom("up", code=1)
    assert project.json("diff")["files"] == taken
    assert "without the stages that failed: each[1]" in project.loom("apply", "--unfinished").stderr
    assert sorted(path.name for path in project.root.glob("*.txt")) == taken


def test_one_item_runs_alone(project):
    project.pipeline(FAN_OUT)
    project.loom("up", code=1)
    project.new_calls()
    project.loom("run", "--stage", "each[0]")
    assert project.new_calls() == ["each[0]"]
