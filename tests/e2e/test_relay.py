RELAY = """
    vars: {task: {description: What to build}}
    defaults: {cli: fake}
    stages:
      plan: {writes: [], prompt: "[[say:the plan for {{ vars.task }}]]"}
      sign-off: {needs: plan, approve: Build this plan?}
      build: {needs: sign-off, prompt: "[[sh:echo built > app.txt]] [[say:built it]]"}
      test: {needs: build, run: cat app.txt}
"""


def test_a_relay_waits_for_its_approval_and_then_goes_on(either):
    either.pipeline(RELAY)
    waiting = either.loom("up", "--var", "task=tea", code=3)
    assert "Build this plan?" in waiting.stderr
    assert "the plan for tea" in waiting.stderr
    assert either.statuses() == {"plan": "succeeded", "sign-off": "waiting", "build": "pending", "test": "pending"}

    either.loom("approve")
    assert either.loom("up").stdout == "built\n"
    assert either.new_calls() == ["build", "plan"]
    assert "the plan for tea" in either.calls()[1]["prompt"]
    assert either.show("build")["files"] == ["app.txt"]

    lock = either.read("loom.lock")
    either.loom("up", "--var", "task=tea")
    assert either.new_calls() == []
    assert either.read("loom.lock") == lock
