"""`workspace.resolve`: an agent settles what git cannot merge."""

from tests.e2e.loops import crash, endings, marks

CLASH = """
    clis: {settler: {command: [bash, -ec, 'cat >> $OUT/prompts; echo call >> $OUT/calls; SETTLE']}}
    workspace: {resolve: {cli: settler}}
    stages:
      left: {run: echo left > README.md; touch left.txt}
      right: {run: echo right > README.md}
      join: {needs: [left, right], run: cat README.md left.txt}
"""
KEEP_BOTH = "grep -x -e left -e right README.md > $OUT/both; cp $OUT/both README.md"


def test_a_conflict_is_settled_once_for_all_who_meet_it(project):
    project.pipeline(CLASH.replace("SETTLE", KEEP_BOTH) + "      other: {needs: [right, left], run: 'true'}\n")
    assert "settle" in project.loom("up").stderr
    assert {"left", "right", "README.md"} <= {word.strip(",.:") for word in marks(project, "prompts")}
    project.loom("up", "--apply")
    assert sorted(project.read("README.md").split()) == ["left", "right"]
    assert (project.root / "left.txt").exists()
    assert marks(project, "calls") == ["call"]


def test_conflicts_among_items_and_at_the_end_are_settled_too(project):
    project.pipeline("""
        clis: {settler: {command: [bash, -ec, 'grep -x "[a-z]" README.md > $OUT/all; cp $OUT/all README.md']}}
        workspace: {resolve: {cli: settler}}
        stages:
          items: {for_each: [a, b, c], run: "echo {{ item }} > README.md"}
          last: {run: echo d > README.md}
    """)
    project.loom("up", "--apply")
    assert sorted(project.read("README.md").split()) == ["a", "b", "c", "d"]


def test_markers_that_are_left_fail_the_join_and_lose_neither_side(project):
    project.pipeline(CLASH.replace("SETTLE", "true"))
    project.loom("up", code=1)
    assert endings(project)["join"] == "conflict"
    assert len(marks(project, "calls")) == 3
    assert "<<<<<<<" in (project.outside / "prompts").read_text()
    for side in ("left", "right"):
        assert f"+{side}" in project.loom("diff", side).stdout


def test_a_crash_while_settling_repeats_no_call(project):
    project.pipeline(CLASH.replace("SETTLE", f"hold; {KEEP_BOTH}"))
    crash(project)
    assert project.loom("up").stdout == "left\nright\n"
    assert marks(project, "calls") == ["call"]
