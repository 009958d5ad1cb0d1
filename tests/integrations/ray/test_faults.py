"""Whatever stops, nothing finished is lost, nothing is left running, and loom says what happened."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

import loomfile
from tests.e2e.project import until
from tests.integrations.ray.nodes import Cluster, Forward, free_port

HOLD = "until test -e $OUT/go; do sleep 0.05; done"
SLEEPER = "setsid sleep 7654 & echo $NODE >$OUT/began; wait"


def sleepers(cluster):
    live = [node for node in cluster.nodes.values() if node.process.poll() is None]
    return [process for node in live for process in node.processes("sleep 7654") if process.name() == "sleep"]


def go(project):
    (project.outside / "go").touch()


def reasons(project):
    return {name: stage["reason"] for name, stage in project.json("status")["stages"].items()}


def test_a_timeout_ends_the_whole_tree_on_the_node(project, cluster):
    project.pipeline(f"stages:\n  slow: {{runs_on: ray, timeout: 1s, run: '{SLEEPER}'}}\n")
    project.loom("up", code=1)
    assert project.mark("began")
    assert reasons(project) == {"slow": "timeout"}
    assert not sleepers(cluster)


@pytest.mark.parametrize("how", ["interrupt", "down", "down after a kill"])
def test_cancelling_ends_the_whole_tree_on_the_node_and_empties_the_queue(project, cluster, how):
    project.pipeline(f"""
        stages:
          slow: {{for_each: [1, 2, 3], runs_on: {{ray: {{resources: {{one: 100}}}}}}, run: '{SLEEPER}'}}
    """)
    engine = project.start("up")
    until(lambda: sleepers(cluster))
    if how != "down":
        engine.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGKILL)
        engine.wait(timeout=30)
    if how != "interrupt":
        project.loom("down")
    assert engine.wait(timeout=30) == (-9 if "kill" in how else 130)
    assert not sleepers(cluster)
    assert project.json("status")["status"] == "cancelled"


@pytest.mark.parametrize("address", ["address", "client_address"])
def test_a_killed_node_loses_no_finished_work(project, cluster, address):
    project.env["RAY_ADDRESS"] = getattr(cluster, address)
    project.pipeline(f"""
        defaults: {{runs_on: {{ray: {{cpus: 0.25}}}}}}
        stages:
          first: {{cli: fake, prompt: "[[sh:echo 1 >first]]"}}
          agent:
            needs: first
            runs_on: {{ray: {{cpus: 0.25, resources: {{doomed: 1}}, wait: 1m}}}}
            cli: fake
            prompt: "[[1:sh:touch half; echo x >$OUT/agent; sleep 7654]] [[2:sh:cat first >second]]"
          checked:
            runs_on: {{ray: {{cpus: 0.25, resources: {{doomed: 1}}, wait: 1m}}}}
            cli: fake
            prompt: "[[sh:echo 3 >third]]"
            verify: echo x >$OUT/verify; {HOLD}; test -e third
          script:
            runs_on: {{ray: {{cpus: 0.25, resources: {{doomed: 1}}}}}}
            retry: 2
            run: echo x >>$OUT/script; {HOLD}
    """)
    doomed = cluster.add("doomed")
    engine = project.start("up")
    for name in ("agent", "verify", "script"):
        project.mark(name)
    doomed.kill()
    shutil.rmtree(doomed.home)
    go(project)
    cluster.add("doomed")
    assert engine.wait(timeout=90) == 1, engine.log.read_text()

    assert reasons(project) == {"first": None, "agent": None, "checked": None, "script": "lost"}
    assert project.new_calls() == ["agent", "agent", "checked", "first"]
    assert engine.log.read_text().count("its process on doomed was lost; trying again (retry 1 of 2)") == 2
    assert project.show("agent")["files"] == ["second"]
    assert "run --stage 'script'" in project.loom("up", code=1).stderr
    assert project.mark("script") == "x"
    project.loom("run", "--stage", "script")
    assert project.new_calls() == []


def test_a_node_that_ray_gives_up_does_not_go_on_working(project, cluster):
    project.pipeline(f"stages:\n  slow: {{runs_on: {{ray: {{resources: {{cut: 1}}}}}}, run: '{SLEEPER}'}}\n")
    cut = cluster.add("cut")
    engine = project.start("up")
    until(lambda: sleepers(cluster))
    cut.processes("raylet/raylet")[0].kill()
    assert engine.wait(timeout=60) == 1
    assert reasons(project) == {"slow": "lost"}
    until(lambda: not sleepers(cluster))
    assert cut.process.poll() is None


@pytest.mark.parametrize("ends", ["after the next up begins", "while there is no engine"])
def test_the_next_up_takes_over_after_a_kill(project, cluster, ends):
    project.pipeline(f"""
        defaults: {{runs_on: ray}}
        stages:
          agent: {{cli: fake, prompt: "[[sh:echo before; echo x >$OUT/agent; {HOLD}; echo made >made]] [[say:after]]"}}
          script: {{run: "echo x >>$OUT/script; {HOLD}; echo ran"}}
    """)
    engine = project.start("up")
    project.mark("agent"), project.mark("script")
    engine.kill()
    engine.wait()
    del project.env["RAY_ADDRESS"]  # it looks where they were started
    project.write(".git/info/exclude", "marks.env\n*.swp\n")  # and in the mirror that they were started in
    if ends == "while there is no engine":
        go(project)
        until(lambda: not cluster.stages_at_work(), "the workers to give up their room")
    engine = project.start("up")
    until(lambda: "taken over" in engine.log.read_text())
    go(project)
    assert engine.wait(timeout=60) == 0, engine.log.read_text()
    assert (project.new_calls(), project.mark("script")) == (["agent"], "x")
    assert project.show("agent")["text"] == "before\nafter"
    assert project.show("agent")["files"] == ["made"]
    assert project.show("script")["text"] == "ran"


@pytest.mark.parametrize("disk", ["kept", "wiped"])
def test_a_result_is_found_on_a_node_that_was_restarted_or_else_its_loss_is_said(project, cluster, disk):
    project.pipeline(f"""
        stages:
          agent:
            runs_on: {{ray: {{resources: {{{disk}: 1}}}}}}
            cli: fake
            prompt: "[[sh:echo x >$OUT/agent; {HOLD}; touch made]]"
    """)
    node = cluster.add(disk)
    engine = project.start("up")
    project.mark("agent")
    engine.kill()
    go(project)
    until(lambda: not cluster.stages_at_work())
    node.kill()
    if disk == "wiped":
        shutil.rmtree(node.home)
    cluster.add(disk)
    said = project.loom("up").stderr
    assert project.show("agent")["files"] == ["made"]
    assert len(project.calls()) == (1 if disk == "kept" else 2)
    assert ("was lost" in said) == (disk == "wiped")


def test_an_agent_that_is_taken_over_counts_towards_its_limit(project):
    project.pipeline(f"""
        limits: {{fake: 1}}
        stages:
          agent: {{for_each: [1, 2], runs_on: ray, cli: fake, prompt: "[[sh:echo x >$OUT/agent; {HOLD}]]"}}
    """)
    engine = project.start("up")
    project.mark("agent")
    engine.kill()
    engine.wait()
    engine = project.start("up")
    until(lambda: "queued: the limit is 1 fake" in engine.log.read_text())
    go(project)
    assert (engine.wait(timeout=60), len(project.calls())) == (0, 2)


def test_after_a_broken_connection_the_next_up_takes_over_and_clears_the_queue(project, cluster):
    project.pipeline(f"""
        stages:
          agent: {{for_each: range(8), runs_on: ray, cli: fake, prompt: "[[sh:{HOLD}]]"}}
    """)
    with Forward(cluster.client_address) as forward:
        project.env |= {"RAY_ADDRESS": forward.address, "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "2"}
        engine = project.start("up")
        until(lambda: len(project.calls()) == 4)
    assert engine.wait(timeout=100) == 1
    assert f"the connection to the Ray cluster at {forward.address} was lost" in engine.log.read_text()
    with Forward(cluster.client_address, forward.port):
        engine = project.start("up")
        until(lambda: "taken over" in engine.log.read_text())
        go(project)
        assert engine.wait(timeout=100) == 0, engine.log.read_text()
        assert len(project.calls()) == 8
        until(lambda: not cluster.stages_at_work())


def test_a_worker_that_dies_on_a_live_node_is_replaced_and_its_process_does_not_run_on(project, cluster):
    project.pipeline(f"""
        workspace: {{setup: "test -e $OUT/setup || {{ echo $NODE >$OUT/setup; sleep 7654; }}"}}
        stages:
          agent: {{runs_on: ray, cli: fake, prompt: "[[1:sh:{SLEEPER}]] [[2:sh:touch made]]"}}
    """)
    engine = project.start("up")
    for mark in ("setup", "began"):
        project.mark(mark)
        until(lambda: len(cluster.stages_at_work()) == 1)
        cluster.stages_at_work()[0].kill()
    assert engine.wait(timeout=60) == 0, engine.log.read_text()
    assert "trying again (retry 2 of 2)" in engine.log.read_text()
    assert (project.new_calls(), project.show("agent")["files"]) == (["agent", "agent"], ["made"])
    assert not sleepers(cluster)


def test_with_no_address_a_local_cluster_serves_the_run_and_outlives_a_kill(alone):
    def its_processes():
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("HOME") == str(alone.home)]

    for name in Cluster.settings:
        del alone.env[name]
    alone.pipeline(f"""
        stages:
          agent: {{runs_on: ray, cli: fake, prompt: "[[sh:echo x >$OUT/agent; {HOLD}; touch made]]"}}
    """)
    alone.write("ray.py", "raise SystemExit('the project must not shadow a module')\n")
    engine = alone.start("up")
    alone.mark("agent")
    assert "RAY_ADDRESS is not set, so loom starts a Ray cluster on this machine" in engine.log.read_text()
    raylet = next(one for one in its_processes() if one.name() == "raylet")
    assert (raylet.environ()["RAY_USAGE_STATS_ENABLED"], raylet.environ()["RAY_AUTH_MODE"]) == ("0", "token")
    assert {one.laddr.ip.removeprefix("::ffff:") for one in raylet.net_connections()} == {"127.0.0.1"}
    scratch = next(Path(word.partition("=")[2]) for word in raylet.cmdline() if word.startswith("--temp_dir="))
    assert scratch.exists()
    engine.kill()
    engine.wait()

    engine = alone.start("up")
    until(lambda: "taken over" in engine.log.read_text())
    go(alone)
    assert engine.wait(timeout=60) == 0, engine.log.read_text()
    assert (alone.new_calls(), alone.show("agent")["files"]) == (["agent"], ["made"])
    until(lambda: not its_processes(), "the cluster to end with the run")
    assert not scratch.exists()

    (alone.outside / "agent").unlink(), (alone.outside / "go").unlink()
    engine = alone.start("up", "--force")
    alone.mark("agent")
    engine.kill()
    go(alone)
    until(lambda: not its_processes(), "the cluster to end by itself")
    alone.loom("up")
    assert (alone.new_calls(), alone.show("agent")["files"]) == (["agent"], ["made"])


def test_a_lost_connection_stops_the_run_and_pays_for_nothing_again(alone, tmp_path, tools, projects):
    cluster = Cluster(tmp_path, tools, projects)
    try:
        cluster.start_head()
        cluster.add("only")
        alone.env["RAY_ADDRESS"] = cluster.address
        alone.pipeline(f"stages:\n  agent: {{runs_on: ray, cli: fake, prompt: '[[sh:{SLEEPER}]]'}}\n")
        engine = alone.start("up")
        alone.mark("began")
        cluster.nodes["head"].kill()
        assert engine.wait(timeout=60) == 1
    finally:
        cluster.close()
    assert "agent is out of reach" in engine.log.read_text()
    assert "`loom down` gives it up" in alone.loom("up", code=1).stderr
    assert "is given up" in alone.loom("down").stderr
    assert alone.new_calls() == ["agent"]
    alone.pipeline("stages:\n  agent: {cli: fake, prompt: hello}\n")
    alone.loom("up")


def failure(project, runs_on="ray", kind="run: 'true'"):
    project.pipeline(f"stages:\n  it: {{for_each: [1, 2], runs_on: {runs_on}, {kind}}}\n")
    said = project.loom("up", code=1).stderr
    return reasons(project)["it[1]"], said


def test_an_unreachable_cluster_is_named(alone):
    alone.env["RAY_ADDRESS"] = address = f"127.0.0.1:{free_port()}"
    reason, said = failure(alone)
    assert (reason, f"cannot reach the Ray cluster at {address}: Connection refused" in said) == ("cluster", True)


def test_a_wrong_token_is_named(project):
    project.env["RAY_AUTH_TOKEN"] = "not-the-clusters-token"
    reason, said = failure(project)
    assert reason == "cluster"
    assert "token" in said.replace(str(project.home), "").lower()


def test_resources_that_no_node_has_are_named(project):
    reason, said = failure(project, "{ray: {cpus: 3, resources: {GPU: 1}, wait: 2s}}")
    assert reason == "cluster"
    assert "has 3 CPUs, 1 GPU" in said


def test_a_cli_that_the_node_lacks_is_named_and_fallen_back_from(project):
    (project.bin / "claude").symlink_to(shutil.which("false"))  # having it here does not help
    reason, said = failure(project, "{ray: {resources: {two: 1}}}", "cli: claude, prompt: hello")
    assert reason == "missing"
    assert "`claude` is not installed, or not on PATH, on the node two" in said
    project.pipeline("stages:\n  it: {runs_on: ray, cli: claude, fallback: fake, prompt: hello}\n")
    assert "falling back to fake" in project.loom("up").stderr


@pytest.mark.parametrize("other", ["has loom 0.0.1", "has no loom"])
def test_a_node_with_another_loom_is_named(project, cluster, tmp_path, other):
    copy = shutil.copytree(Path(loomfile.__file__).parent, tmp_path / "other/loomfile")
    (copy / "__init__.py").write_text("__version__ = '0.0.1'\n" if "0.0.1" in other else "raise ImportError\n")
    cluster.add("odd", env={"PYTHONPATH": str(copy.parent)})
    reason, said = failure(project, "{ray: {resources: {odd: 1}}}")
    assert reason == "cluster"
    assert f"the node odd {other}" in said
