"""Which files a run works on when the checkout holds an applied result."""

import pytest

TICKETS = """
    stages:
      ticket: {run: cat $OUT/ticket}
      build: {needs: ticket, cli: fake, prompt: "[[sh:cat $OUT/ticket >> README.md]]", verify: test -s README.md}
      review: {needs: build, cli: fake, writes: [], prompt: Review.}
"""


@pytest.fixture
def applied(project):
    project.pipeline(TICKETS)
    project.commit()
    (project.outside / "ticket").write_text("one\n")
    project.loom("up", "--apply")
    project.new_calls()
    return project


@pytest.mark.parametrize("committed", [True, False])
def test_the_next_ticket_builds_on_the_last_and_is_paid_for_once(applied, committed):
    if committed:
        applied.commit()
    (applied.outside / "ticket").write_text("two\n")
    assert "works on today's checkout" in applied.loom("up", "--apply").stderr
    assert applied.read("README.md") == "hello\none\ntwo\n"
    assert applied.new_calls() == ["build", "review"]

    applied.loom("up", "--apply")
    assert applied.read("README.md") == "hello\none\ntwo\n"
    assert applied.new_calls() == []
    applied.loom("check")


def test_an_edited_prompt_builds_on_the_result_unless_it_is_to_replace_it(applied):
    applied.edit("cat $OUT/ticket >>", "echo better >>")
    assert "works on today's checkout" in applied.loom("plan").stderr
    applied.loom("up")
    assert "+better" in applied.loom("diff").stdout and "-one" not in applied.loom("diff").stdout
    assert applied.new_calls() == ["build", "review"]
    applied.loom("up")
    assert applied.new_calls() == []

    applied.loom("up", "--replace", "--apply")
    assert applied.read("README.md") == "hello\nbetter\n"


def test_an_edit_to_a_later_stage_pays_for_that_stage_alone(applied):
    applied.edit("Review.", "Review closely.")
    applied.loom("up", "--apply")
    assert applied.new_calls() == ["review"]
    assert applied.read("README.md") == "hello\none\n"


def test_a_stage_that_is_removed_or_skipped_does_not_take_its_result_back(applied):
    applied.edit("build: {", "build: {if: 'false', ")
    applied.loom("up", "--apply")
    assert applied.read("README.md") == "hello\none\n"


def test_rerunning_an_applied_stage_builds_on_the_checkout(applied):
    applied.loom("run", "--stage", "build", "--downstream", "--apply")
    assert applied.new_calls() == ["build", "review"]
    assert applied.read("README.md") == "hello\none\none\n"


def test_a_script_that_gives_other_changes_keeps_what_it_gave_before(project):
    project.pipeline("stages: {log: {run: cat $OUT/entry >> log}}")
    for entry in ("one\n", "two\n"):
        (project.outside / "entry").write_text(entry)
        project.loom("up", "--apply")
    assert project.read("log") == "one\ntwo\n"


def test_a_person_is_asked_once_about_each_ticket(project):
    project.pipeline(TICKETS)
    project.edit("build: {needs: ticket,", "ok: {needs: ticket, approve: Go}\n  build: {needs: ok,")
    for ticket in ("one\n", "two\n"):
        (project.outside / "ticket").write_text(ticket)
        project.loom("up", code=3)
        project.loom("approve")
        project.loom("up", "--apply")
        assert project.new_calls() == ["build", "review"]
    assert project.read("README.md") == "hello\none\ntwo\n"


def test_a_result_that_came_home_as_a_patch_is_not_made_again(project):
    project.pipeline(TICKETS)
    (project.outside / "ticket").write_text("one\n")
    project.loom("up")
    (project.home / "patch").write_text(project.loom("diff").stdout)
    project.git("apply", project.home / "patch")
    project.new_calls()
    project.loom("up", "ticket")
    project.loom("up")
    assert project.new_calls() == []


def test_a_replace_that_failed_is_not_carried_over_to_the_next_ticket(project):
    project.pipeline(TICKETS.replace("run: cat $OUT/ticket", "run: echo $TICKET | tee $OUT/ticket"))
    project.loom("up", "--apply", env={"TICKET": "one"})
    project.edit("[[sh:", "[[2:sh:false]] [[sh:")
    assert "`loom up --replace` continues it" in project.loom("up", "--replace", code=1, env={"TICKET": "one"}).stderr
    project.loom("up", "--apply", env={"TICKET": "two"})
    assert project.read("README.md") == "hello\none\ntwo\n"


def test_a_script_that_reads_no_file_runs_once_when_the_run_moves_to_the_checkout(project):
    project.pipeline(TICKETS.replace("run: cat $OUT/ticket", "reads: [], cache: false, run: bash next"))
    project.write("next", "echo x >> $OUT/taken; wc -l < $OUT/taken | tr -d ' ' | tee $OUT/ticket")
    for _ in range(2):
        project.loom("up", "--apply")
    assert project.read("README.md") == "hello\n1\n2\n"
