from playwright.sync_api import expect

MARKUP = "</script><img src=x onerror=\"document.title='taken'\"><!--<script>"


def open_report(page, project):
    project.loom("report", "--html", project.outside / "run.html")
    page.goto((project.outside / "run.html").as_uri())


def test_the_report_shows_all_of_a_stage_as_text_and_fetches_nothing(page, project):
    (project.outside / "markup").write_text(MARKUP)
    project.pipeline("""
        stages:
          构建: {cli: fake, prompt: "[[sh:cat $OUT/markup | tee app.txt]]", verify: echo all is well}
          gate: {needs: 构建, approve: "{{ stages.构建.text }}"}
    """)
    project.loom("up", "--approve", "gate")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    open_report(page, project)
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator("#graph svg path")).to_have_count(1)
    expect(page.locator("#rows .bar.agent, #rows .bar.verify, #rows .bar.approval")).to_have_count(3)

    page.get_by_role("button", name="构建: succeeded").click()
    tabs = {"Envelope": "cli: fake", "Prompt": "tee app.txt", "Transcript": MARKUP, "Checks": "all is well"}
    for tab, text in (tabs | {"Diff": f"+{MARKUP}", "Usage": "fake"}).items():
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(text)
    page.get_by_role("button", name="gate: succeeded").click()
    page.get_by_role("tab", name="Approvals").click()
    expect(page.get_by_role("tabpanel")).to_contain_text(f"{MARKUP}done✓Approved by tester")
    expect(page.locator("img, fieldset")).to_have_count(0)
    assert "taken" not in page.title()
    assert fetched == [(project.outside / "run.html").as_uri()]


def test_two_hundred_stages_open_at_the_failure_and_work_by_keyboard(page, project):
    project.pipeline("""
        workspace: {mode: in-place}
        stages:
          each: {for_each: "range(200) | list", run: "echo item {{ item }}; test {{ item }} != 150"}
    """)
    project.loom("up", code=1)
    open_report(page, project)
    expect(page.locator(".tile")).to_have_count(200)
    expect(page.locator("#about h2")).to_have_text("each[150]failed")
    expect(page.locator("#rows [aria-current=true]")).to_be_in_viewport()

    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#about h2")).to_have_text("each[151]succeeded")
    page.keyboard.press("Tab")
    page.keyboard.type("failed")
    expect(page.locator(".row .name span:last-child")).to_have_text(["Whole run", "each", "each[150]"])
    for key in ("Tab", "End", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.get_by_role("tab", name="Transcript")).to_be_focused()
    expect(page.get_by_role("tabpanel")).to_contain_text("item 150")
