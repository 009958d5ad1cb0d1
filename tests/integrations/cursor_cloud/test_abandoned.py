"""A stage that is edited while its call is in doubt: the old run is not left to be paid for."""

import psutil
import pytest

from tests.e2e.project import until
from tests.integrations.cursor_cloud.service import Turn, error
from tests.integrations.cursor_cloud.support import one_stage

pytestmark = pytest.mark.slow

OUTAGE = [error(503, "upstream_error")] * 5


def leave_in_doubt(project, cloud):
    cloud.turns = [Turn(held=True)]
    cloud.faults = {"stream": [error(410, "stream_expired")], "run": [*OUTAGE]}
    one_stage(project)
    project.loom("up", code=1)
    assert cloud.statuses() == ["RUNNING"]
    project.edit("Build it.", "Build it better.")


@pytest.mark.parametrize("earlier_runs", [0, 1])
def test_the_run_of_a_killed_call_is_cancelled(project, cloud, earlier_runs):
    cloud.turns = [*[Turn("touch first")] * earlier_runs, Turn(held=True), Turn("touch app.txt")]
    one_stage(project, verify="test -f app.txt")
    engine = project.start("up")
    until(lambda: len(cloud.seen("stream")) > earlier_runs)
    family = psutil.Process(engine.pid).children(recursive=True)
    driver = next(process for process in family if "cloud.driver" in " ".join(process.cmdline()))
    for process in (engine, driver.parent(), driver):
        process.kill()
    engine.wait()
    project.edit("Build it.", "Build it better.")
    assert f"cancelled run-{earlier_runs + 1} of" in project.loom("up").stderr
    assert cloud.statuses() == [*["FINISHED"] * earlier_runs, "CANCELLED", "FINISHED"]


def test_no_new_agent_starts_until_the_old_one_can_be_reached(project, cloud):
    leave_in_doubt(project, cloud)
    cloud.faults["cancel"] = [*OUTAGE]
    assert f"since {next(iter(cloud.agents))} could not be cancelled" in project.loom("up", code=1).stderr
    assert cloud.statuses() == ["RUNNING"]
    project.loom("up")
    assert cloud.statuses() == ["CANCELLED", "FINISHED"]
    assert "may still be running" not in project.loom("up", "--force").stderr


def test_a_refusal_to_cancel_is_said(project, cloud):
    leave_in_doubt(project, cloud)
    cloud.faults["cancel"] = [error(403, "role_forbidden")]
    assert f"cancel {next(iter(cloud.agents))} in Cursor, since loom could not" in project.loom("up").stderr
    assert cloud.statuses() == ["RUNNING", "FINISHED"]


def test_another_cli_cannot_cancel_it_and_says_so(project, cloud):
    leave_in_doubt(project, cloud)
    project.pipeline("stages: {build: {cli: fake, prompt: Build it.}}")
    assert "may still be running on cursor-cloud: cancel it there" in project.loom("up").stderr


def test_doctor_does_not_take_python_for_the_cli(project):
    assert project.json("doctor")["clis"]["cursor-cloud"]["path"] == "built into loom"
