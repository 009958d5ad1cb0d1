"""A service that fails, and a loom that dies: never a second agent or run."""

import psutil
import pytest

from tests.e2e.project import until
from tests.integrations.cursor_cloud.service import DROPPED, UNANSWERED, UNHEARD, Turn, error
from tests.integrations.cursor_cloud.support import one_stage, reason

pytestmark = pytest.mark.slow

EDIT = "echo built > app.txt"


def test_passing_faults_are_ridden_out(project, cloud):
    cloud.turns = [Turn("touch one"), Turn("touch two"), Turn("touch three")]
    busy = error(429, "rate_limit_exceeded", {"Retry-After": "0.25"})
    cloud.faults = {
        "create": [busy, error(500, "internal_error"), UNANSWERED],
        "follow_up": [UNHEARD, UNANSWERED, UNANSWERED],
        "run": [(502, b"<html>Bad gateway</html>"), (200, b"<html>Hello</html>"), UNHEARD],
        "usage": [error(403, "feature_unavailable")],
    }
    one_stage(project, verify="ls one two three")
    project.loom("up")
    assert (len(cloud.agents), len(cloud.runs)) == (1, 3)
    logs = project.loom("logs", "build").stdout
    assert "trying again in 0.25 s" in logs
    assert "its usage is unknown" in logs


def test_refusals_are_sorted_and_come_with_a_hint(project, cloud):
    refusals = [
        (error(401, "api_key_not_found"), "auth", "Set CURSOR_API_KEY"),
        (error(403, "plan_required"), "auth", "plan includes cloud agents"),
        (error(429, "rate_limit_exceeded", {"Retry-After": "3600"}), "quota", "a wait of 3600 s"),
        (error(400, "validation_error"), "exit", "`model` and `flags`"),
    ]
    cloud.faults["create"] = [fault for fault, _, _ in refusals]
    stages = "".join(f"  s{number}: {{prompt: Go.}}\n" for number in range(len(refusals)))
    project.pipeline(f"defaults: {{cli: cursor-cloud, retry: 0}}\nstages:\n{stages}")
    said = project.loom("up", code=1).stderr
    found = sorted(stage["reason"] for stage in project.json("status")["stages"].values())
    assert found == sorted(why for _, why, _ in refusals)
    assert all(hint in said for _, _, hint in refusals)
    assert (len(cloud.requests), cloud.agents) == (len(refusals), {})


def test_a_run_in_doubt_is_taken_over_however_many_calls_fail_between(project, cloud):
    cloud.turns = [Turn(EDIT)]
    cloud.faults["create"] = [UNANSWERED, *[error(503, "upstream_error")] * 4]
    one_stage(project)
    project.loom("up", code=1)
    assert reason(project) == "server"
    project.loom("up", code=1, env={"CURSOR_API_KEY": "crsr_expired"})
    hidden = cloud.bare.rename(project.home / "away.git")
    assert "git fetch origin" in project.loom("up", code=1).stderr
    hidden.rename(cloud.bare)
    project.loom("up")
    shown = project.show("build")
    assert (len(cloud.runs), shown["files"], shown["usage"]["output_tokens"]) == (1, ["app.txt"], 20)


def test_the_stream_is_resumed_then_restarted_then_given_up(project, cloud):
    cloud.turns = [Turn(EDIT, held=True)]
    cloud.faults["stream"] = [DROPPED, error(400, "invalid_last_event_id"), DROPPED, error(410, "stream_expired")]
    one_stage(project)
    engine = project.start("up")
    until(lambda: len(cloud.seen("run")) > 5)
    cloud.release()
    assert engine.wait() == 0
    assert [request.headers["Last-Event-ID"] for request in cloud.seen("stream")] == [None, "e4", None, "e4"]
    assert "polling every" in project.loom("logs", "build").stdout


def test_a_run_that_ends_badly_fails_and_a_retry_starts_afresh(project, cloud):
    cloud.turns = [Turn(EDIT, ending="ERROR", error={"message": "the VM broke"}), Turn(ending="EXPIRED")]
    one_stage(project, retry=1)
    said = project.loom("up", code=1).stderr
    assert "ERROR: the VM broke" in said
    assert "ended as EXPIRED" in said
    assert (reason(project), cloud.statuses()) == ("exit", ["ERROR", "EXPIRED"])


def test_the_retry_of_a_failed_follow_up_is_a_new_run(project, cloud):
    cloud.turns = [Turn("touch first"), Turn(ending="ERROR"), Turn(EDIT)]
    one_stage(project, verify="test -f app.txt", retry=1)
    project.loom("up")
    assert (len(cloud.agents), cloud.statuses()) == (1, ["FINISHED", "ERROR", "FINISHED"])


def test_an_agent_that_is_put_elsewhere_is_cancelled(project, cloud):
    cloud.turns, cloud.placed_on = [Turn(held=True)], {"type": "pool", "name": "default"}
    one_stage(project, flags={"machine": "desk"})
    assert "on pool default, not on machine desk" in project.loom("up", code=1).stderr
    assert cloud.statuses() == ["CANCELLED"]


def test_cancelling_cancels_the_cloud_run_and_the_next_up_starts_afresh(project, cloud):
    cloud.turns = [Turn(held=True)]
    one_stage(project)
    engine = project.start("up")
    until(lambda: cloud.seen("stream"))
    engine.terminate()
    assert engine.wait() == 130
    assert cloud.statuses() == ["CANCELLED"]
    project.loom("up")
    assert cloud.statuses() == ["CANCELLED", "FINISHED"]


@pytest.mark.parametrize(
    ("victims", "earlier_runs"),
    [("engine", 0), ("engine keeper", 0), ("engine keeper driver", 0), ("engine keeper driver", 1)],
)
def test_after_a_kill_the_next_up_takes_the_run_over(project, cloud, victims, earlier_runs):
    cloud.turns = [*[Turn("touch first")] * earlier_runs, Turn(EDIT, held=True)]
    one_stage(project, verify="test -f app.txt")
    engine = project.start("up")
    until(lambda: len(cloud.seen("stream")) > earlier_runs)
    family = psutil.Process(engine.pid).children(recursive=True)
    driver = next(process for process in family if "cloud.driver" in " ".join(process.cmdline()))
    processes = {"engine": engine, "keeper": driver.parent(), "driver": driver}
    for name in victims.split():
        processes[name].kill()
    engine.wait()

    second = project.start("up")
    if "keeper" in victims:
        until(lambda: len(cloud.seen("stream")) > earlier_runs + 1 or second.poll() is not None)
    cloud.release()
    assert second.wait() == 0, second.log.read_text()
    assert (len(cloud.agents), cloud.statuses()) == (1, ["FINISHED"] * (earlier_runs + 1))
    assert cloud.seen("cancel") == []


def test_a_long_error_is_not_cut_inside_a_secret(project, cloud):
    project.env["API_TOKEN"] = "Zq81xw0Lp-tok"
    cloud.faults["create"] = [error(400, "validation_error", message="x" * 992 + project.env["API_TOKEN"])]
    one_stage(project)
    said = project.loom("up", code=1).stderr
    assert "x***" in said
    assert "Zq81" not in said
