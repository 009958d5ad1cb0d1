from playwright.sync_api import expect

from tests.e2e.project import PATIENCE
from tests.e2e.serving import start_ui

GATED = """
    stages:
      plan: {cli: fake, prompt: "[[1:say:first plan]] [[2:say:second plan]]"}
      gate: {needs: plan, approve: Where to?, choices: [staging, production], revise: plan}
      deploy: {needs: gate, run: "echo {{ stages.gate.outputs.choice }} {{ stages.gate.text }}"}
"""


def test_a_run_appears_is_sent_back_and_is_approved_by_click(page, project):
    project.pipeline(GATED)
    page.goto(start_ui(project))
    expect(page.get_by_text("No runs yet")).to_be_visible()
    engine = project.start("up", "--wait")
    page.get_by_role("button", name="Where to?").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("first plan")
    page.get_by_label("Message").fill("think again")
    page.get_by_role("button", name="Reject", exact=True).click()

    expect(page.get_by_role("tabpanel")).to_contain_text("second plan")
    assert "think again" in project.calls()[1]["prompt"]
    page.get_by_label("Message").fill("today")
    page.get_by_role("button", name="production", exact=True).click()
    expect(page.locator("h1")).to_contain_text("succeeded")
    assert engine.wait(PATIENCE) == 0
    assert project.show("deploy")["text"] == "production today"


def test_a_click_on_a_question_that_has_changed_is_refused(page, project):
    project.pipeline("stages: {gate: {approve: Delete one file?}}")
    project.loom("up", code=3)
    page.goto(start_ui(project))
    expect(page.get_by_role("tabpanel")).to_contain_text("Delete one file?")
    # The page goes on showing the old question, as it does between two of its looks.
    page.route("**/run?*", lambda route: route.fulfill(body="null"))
    page.wait_for_event("requestfinished", lambda request: "/runs?" in request.url)
    project.edit("one file", "every file")
    project.loom("up", code=3)
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("has changed since it was shown")
    assert project.json("status")["stages"]["gate"]["answer"] is None

    page.unroute("**/run?*")
    expect(page.get_by_role("tabpanel")).to_contain_text("Delete every file?")
    approve = page.get_by_role("button", name="Approve", exact=True)
    expect(approve).to_be_enabled()
    approve.press("Enter")
    expect(page.get_by_text("the next `loom up` acts on it")).to_be_visible()
    project.loom("up")


def test_output_grows_while_a_stage_runs_and_cancel_stops_it(page, project):
    project.pipeline("""
        stages:
          slow: {run: "echo one; until test -e $OUT/go; do sleep 0.05; done; echo two; sleep 600"}
    """)
    engine = project.start("up")
    page.goto(start_ui(project))
    page.get_by_role("button", name="slow: running").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("one")
    (project.outside / "go").touch()
    expect(page.get_by_role("tabpanel")).to_contain_text("two")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("h1")).to_contain_text("cancelled")
    assert engine.wait(PATIENCE) == 130


def test_the_list_leads_to_other_runs(page, project):
    project.pipeline("stages: {say: {run: 'echo $WORD'}}")
    project.loom("up", env={"WORD": "usual"})
    project.loom("up", "-p", "side", env={"WORD": "separate"})
    page.goto(start_ui(project))
    expect(page.get_by_role("tabpanel")).to_contain_text("usual")
    page.get_by_role("button", name="project -p side").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("separate")
    page.reload()
    expect(page.get_by_role("tabpanel")).to_contain_text("separate")
