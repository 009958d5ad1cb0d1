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
        ("git checkout -q list; (echo theirs; cat list) > both; mv both list", "list: it undoes an edit of yours"),
        (": > notes", "notes: it empties your untracked file"),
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
        ("git checkout -q .", ", writes: ['*.md']", False),
        ("git checkout -q .", ", writes: [README.md]", True),
        ("rm notes", ", writes: ['note*']", True),
        ("echo more >> notes; sed -i.bak s/mine/mine,ours/ README.md; rm README.md.bak", "", True),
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
    assert "work left the history" in project.loom("apply", "--branch", "out", code=1).stderr


def test_a_reply_that_undid_work_is_not_applied_over_it_once_it_is_committed(project):
    project.write("reset", "git checkout -q .; echo new > new")
    project.commit()
    agent_does(project, "bash reset")
    project.write("README.md", "mine\n")
    project.loom("up", "--apply", code=1)
    project.commit()
    assert "which you have committed since" in project.loom("up", "--apply").stderr
    assert (project.read("README.md"), project.read("new")) == ("mine\n", "new\n")


def test_clean_keeps_what_a_forced_apply_took(project):
    project.write("notes", "mine\n")
    agent_does(project, "rm notes")
    project.loom("up")
    project.loom("apply", "--force")
    project.loom("clean", "--all")
    project.git("gc", "-q", "--prune=now")
    undo(project)
    assert project.read("notes") == "mine\n"


def test_undo_takes_back_no_other_apply_than_the_last_and_none_that_is_elsewhere(project):
    agent_does(project, "echo line >> README.md")
    project.loom("up", "--apply")
    project.commit()
    project.loom("up", "--apply", "-p", "other")
    assert "in another line of runs" in undo(project, code=1)
    project.git("stash", "-q")
    assert "holds nothing of the apply" in project.loom("apply", "--undo", "-p", "other", code=1).stderr
    project.git("stash", "pop", "-q")
    project.loom("apply", "--undo", "-p", "other")
    undo(project)
    assert project.read("README.md") == "hello\n"


def test_permissions_are_kept_through_apply_and_undo(project):
    for name in ("private", "tool", "gone", "folder/list"):
        project.write(name, LINES if "list" in name else f"{name}\n").chmod(0o600)
    (project.root / "folder").chmod(0o700)
    project.commit()
    agent_does(
        project, "echo new >> private; chmod +x tool; rm gone; mv folder/list list; echo more >> list; rmdir folder"
    )
    project.loom("up", "--apply")
    assert (mode(project, "private"), mode(project, "tool"), mode(project, "list")) == (0o600, 0o700, 0o600)
    project.loom("apply", "--undo")
    assert [mode(project, name) for name in ("private", "tool", "gone")] == [0o600] * 3
    assert mode(project, "folder") == 0o700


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
    assert "without the stages that failed: each[b]" in project.loom("apply", "--unfinished").stderr
    assert sorted(path.name for path in project.root.glob("*.txt")) == taken


def test_one_item_runs_alone(project):
    project.pipeline(FAN_OUT)
    project.loom("up", code=1)
    project.new_calls()
    project.loom("run", "--stage", "each[0]")
    assert project.new_calls() == ["each[0]"]
