import httpx
import psutil
import pytest

from loomfile.integrations.web.runs import MOST_PAST_RUNS
from tests.e2e.serving import start_ui

GATED = """
    stages:
      make: {run: "echo one $API_TOKEN"}
      gate: {needs: make, approve: Where?, choices: [staging, production]}
"""


@pytest.fixture
def client(folder):
    folder.pipeline(GATED)
    folder.loom("up", code=3, env={"API_TOKEN": "hunter2hunter2"})
    url = httpx.URL(start_ui(folder))
    with httpx.Client(base_url=url, trust_env=False, headers={"Origin": f"http://127.0.0.1:{url.port}"}) as client:
        yield client


def shown(client):
    """The last run, and its gate as the page gets it."""
    run = client.get("runs").json()["here"]
    stage = client.get("run", params={"run": run}).json()["asks"][0]["id"]
    return run, client.get("stage", params={"run": run, "stage": stage}).json()


def answer(client, run, gate, headers=None, **fields):
    body = {"ask": gate["ask"]["ask"], "approved": True, "message": "", "choice": 1} | fields
    return client.post("answer", params={"run": run}, json=body, headers=headers)


def test_only_its_own_page_with_the_token_is_answered(folder, client):
    run, gate = shown(client)
    assert "one ***" in str(gate)
    base = client.base_url
    sockets = psutil.Process(folder._started[-1].pid).net_connections()
    assert [one.laddr for one in sockets if one.status == "LISTEN"] == [("127.0.0.1", base.port)]
    policy = client.get("").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy

    for path in ("/", "/runs", "/wrong/runs", "/é/runs", f"{base.path[:-2]}/runs"):
        assert client.get(base.copy_with(path=path)).status_code == 403
    for host in ("loom.example", "127.0.0.1.loom.example"):
        assert client.get("runs", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 403
    for origin in ("http://loom.example", "null", "http://127.0.0.1:1"):
        assert client.get("runs", headers={"Origin": origin}).status_code == 403
        assert answer(client, run, gate, {"Origin": origin}).status_code == 403
    assert client.get("cancel", params={"run": run}).status_code == 404
    del client.headers["Origin"]
    assert answer(client, run, gate).status_code == 403
    assert client.post("cancel", params={"run": run}).status_code == 403
    stands = folder.json("status")
    assert (stands["status"], stands["stages"]["gate"]["answer"]) == ("waiting", None)


def test_a_malformed_request_changes_nothing_and_the_first_answer_stands(folder, client):
    run, gate = shown(client)
    for fields in ({"approved": "no"}, {"choice": None}, {"choice": -1}, {"choice": 2}, {"ask": "x"}, {"message": 1}):
        assert answer(client, run, gate, **fields).status_code == 409
    for body in (b"{", b"[]", b"\xff"):
        assert client.post("answer", params={"run": run}, content=body).status_code == 409
    for name in ("", "x/y", f"{run}/..", f"{run.partition('/')[0]}/../runs"):
        assert "no such run" in client.get("run", params={"run": name}).json()["error"]

    version = client.get("run", params={"run": run}).json()["version"]
    assert client.get("run", params={"run": run, "seen": version}).json() is None
    assert answer(client, run, gate, message="go").status_code == 200
    assert client.get("run", params={"run": run, "seen": version}).json()["asks"] == []
    assert "first answer stands" in answer(client, run, gate, approved=False).json()["error"]
    folder.loom("up", env={"API_TOKEN": "hunter2hunter2"})
    assert (folder.show("gate")["outputs"], folder.show("gate")["text"]) == ({"choice": "production"}, "go")


def test_an_answer_counts_only_for_the_ask_and_the_run_that_were_shown(folder, client):
    run, gate = shown(client)
    folder.edit("Where?", "Where now?")
    folder.loom("up", code=3, env={"API_TOKEN": "hunter2hunter2"})
    same_run, second = shown(client)
    assert same_run == run
    assert "has changed since it was shown" in answer(client, run, gate).json()["error"]

    folder.loom("up", "--restart", code=3, env={"API_TOKEN": "hunter2hunter2"})
    assert "has changed since it was shown" in answer(client, run, second).json()["error"]
    assert "is over" in client.post("cancel", params={"run": run}).json()["error"]
    stands = folder.json("status")
    assert (stands["status"], stands["stages"]["gate"]["answer"]) == ("waiting", None)

    assert "cannot listen" in folder.loom("ui", "--port", client.base_url.port, code=2).stderr


def test_it_does_not_start_inside_a_stage_or_without_its_extra(folder):
    assert "a stage cannot" in folder.loom("ui", env={"LOOM_STAGE": "build"}, code=2).stderr
    (folder.outside / "waitress.py").write_text("raise ImportError")
    assert "loomfile[ui]" in folder.loom("ui", env={"PYTHONPATH": str(folder.outside)}, code=2).stderr


def test_the_list_has_the_newest_runs_and_each_pipelines_last(folder):
    folder.pipeline(GATED, "gated.yaml")
    folder.loom("up", "-f", "gated.yaml", code=3)
    folder.pipeline("{name: Plain, stages: {only: {run: 'test -e $OUT/mended'}}}")
    folder.loom("up", code=1)
    runs = folder.root / ".loom/loom/runs"
    (first,) = runs.iterdir()
    failed = (first / "journal.jsonl").read_bytes()
    (folder.outside / "mended").touch()
    folder.loom("up")

    def past(name, journal):
        (runs / f"29990101-000000-{name}").mkdir()
        if journal:
            (runs / f"29990101-000000-{name}/journal.jsonl").write_bytes(journal)

    past("ffff", None)  # dropped, but for its logs
    past("fffe", failed.removesuffix(b"\n"))  # a crash left half of its last record
    past("fffd", failed.replace(b'"end",', b'"end",,'))
    past("fffc", failed.replace(b'"format":1', b'"format":99'))
    for number in range(MOST_PAST_RUNS - 3):
        past(f"{number:04}", failed)
    with httpx.Client(base_url=start_ui(folder), trust_env=False) as client:
        listed = client.get("runs").json()
        assert [(run["status"], run.get("open")) for run in listed["runs"]] == [
            ("interrupted", False),
            *[("unreadable", None)] * 2,
            *[("failed", False)] * (MOST_PAST_RUNS - 3),
            ("succeeded", False),
            ("waiting", True),
        ]
        assert listed["runs"][0]["title"] == "Plain"
        assert client.get("runs").json()["older"] is False
        past("0fff", failed)
        assert client.get("runs").json()["older"] is True
