"""loom under GitHub Actions, its composite action, and its pre-commit hook."""

import json
import re
import signal

import psutil
import pytest
import yaml

from tests.e2e.clones import clone_of
from tests.e2e.project import PATIENCE
from tests.e2e.runner import ACTION, TOP, Runner, commands


@pytest.fixture
def runner(project):
    return Runner(project)


def test_a_run_has_groups_annotations_a_summary_and_outputs(project, runner):
    project.pipeline(
        """\
        stages:
          left: {run: 'echo one; touch "$OUT/l" new.txt; until [ -e "$OUT/r" ]; do sleep 0.05; done; echo three'}
          right: {run: 'until [ -e "$OUT/l" ]; do sleep 0.05; done; echo two; touch "$OUT/r"'}
          typed: {run: 'echo "{\\"said\\": \\"$API_TOKEN\\"}"', outputs: {said: string}}
          group:
            stages:
              bad:
                cli: fake
                rounds: 1
                prompt: Go.
                verify: echo "100% $API_TOKEN"; false
          allowed: {run: exit 1, allow_failure: true}
          ask: {needs: left, approve: Go on?}
        """,
        "ci/a,b.yaml",
    )
    log = project.loom(
        "up", "-f", "a,b.yaml", cwd=project.root / "ci", code=None, env={"API_TOKEN": "hunter2-x"}
    ).stderr
    group, grouped = None, []
    for line in log.splitlines():
        if line.startswith(("::group::", "::endgroup::")):
            assert (group is None) == line.startswith("::group::")
            group = line.removeprefix("::group::") if group is None else None
        elif group:
            assert line.split()[:2] == [group, "|"]
            grouped.append(line.split()[-1])
    assert group is None
    assert {"one", "two", "three"} <= set(grouped)

    error, warning, notice = (line for line in commands(log) if "group::" not in line[:12])
    assert error.startswith("::error title=group.bad failed (verify),file=ci/a%2Cb.yaml,line=7,col=7::`verify` failed")
    assert "%0A100%25 ***" in error
    assert warning.startswith("::warning title=allowed failed (exit),file=ci/a%2Cb.yaml,line=12,")
    assert notice == "::notice title=ask is waiting for a person,file=ci/a%2Cb.yaml,line=13,col=3::Go on?"
    summary, outputs = runner.read("GITHUB_STEP_SUMMARY"), runner.outputs()
    assert all(part in summary for part in ("```mermaid", "group.bad", "new.txt", "Go on?"))
    assert "hunter2" not in summary + log
    assert (outputs["waiting"], json.loads(outputs["outputs"])) == ('["ask"]', {"typed": {"said": "***"}})


def test_no_text_of_a_stage_is_a_command_and_no_stage_has_the_runners_files(project, runner):
    tries = [
        "\ufeff::error::a",
        " \t::error::b",
        "x\r::error::c",
        "x ###[error]d",
        ":\x1b[0m:error::e",
        "\xa0::error::f",
    ]
    project.write("tries.txt", "\n".join([*tries, "status=forged", ""]))
    # These straddle the chunks in which logs and long texts are read.
    project.write("long.txt", "x" * 65535 + "##[error]g\n" + "y" * (2**20 - 65548) + "\n::error::h\n")
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          agent: {prompt: "[[sh:cat tries.txt; cp tries.txt copy.txt; touch '##[error]i'; env > $OUT/env]]"}
          long: {run: cat long.txt}
          fails: {run: cat tries.txt; cat tries.txt >&2; false}
          ask: {needs: agent, approve: "{{ stages.agent.text }}"}
    """)
    for command in (
        "up agent",
        "up long",
        "up",
        "up --json",
        "logs",
        "show ask",
        "show agent --json",
        "diff",
        "status",
    ):
        done = project.loom(*command.split(), code=None)
        own = re.compile(r"::(group::\w+$|endgroup::$|(error|notice) title=(fails|ask) )")
        assert [line for line in commands(done.stdout) + commands(done.stderr) if not own.match(line)] == []
        assert "##[" not in done.stdout + done.stderr
        if command == "up agent":
            assert "error::a" in done.stdout
            assert (runner.outputs()["status"], runner.outputs()["handoff"][-18:]) == (
                "succeeded",
                "status=forged\ndone",
            )
    inherited = set(re.findall(r"^GITHUB_\w+", (project.outside / "env").read_text(), re.MULTILINE))
    assert inherited == {"GITHUB_ACTIONS", "GITHUB_WORKSPACE", "GITHUB_ACTION_PATH"}


def test_the_runners_limits_are_kept(project, runner):
    project.pipeline("""
        stages:
          many: {for_each: "range(12) | list", approve: "{{ 'long ' * 3000 }}"}
          big: {run: cat big.json, outputs: {a: "list[integer]"}}
    """)
    project.write("big.json", json.dumps({"a": [1] * 40_000}))
    (runner.temp / "GITHUB_STEP_SUMMARY").write_text("x" * (2**20 - 5000))
    said = commands(project.loom("up", code=3).stderr)
    notices = [line for line in said if line.startswith("::notice")]
    assert (len(notices), notices[-1]) == (10, "::notice title=loom::3 more: see the log")
    assert max(map(len, notices)) < 4096
    assert 2**20 - 5000 < (runner.temp / "GITHUB_STEP_SUMMARY").stat().st_size <= 2**20
    assert runner.outputs()["outputs"] == ""
    assert any("`outputs` is left empty" in line for line in said)


def test_the_hook_validates_each_file_by_itself_and_mistakes_are_annotated(project, runner):
    (hook,) = yaml.safe_load((TOP / ".pre-commit-hooks.yaml").read_text())
    project.pipeline("stages: {a: {run: 'true'}}")
    project.pipeline("stages:\n  b: {needs: a, run: 'true'}", "sub/loom.yml")
    project.pipeline("stages:\n\n  c: {rn: 'true'}", "x.loom.yaml")
    changed = ["sub/loom.yml", "loom.yaml", "x.loom.yaml", "loom.override.yaml", "heirloom.yaml", "loom.lock"]
    done = project.loom(*hook["entry"].split()[1:], *filter(re.compile(hook["files"]).search, changed), code=2)
    assert done.stdout == "loom.yaml is valid: 1 stage\n"
    places = {re.search(r"file=(.*?),line=(\d+)", line).groups() for line in commands(done.stderr)}
    assert places == {("sub/loom.yml", "2"), ("x.loom.yaml", "3")}


def test_the_action_waits_in_one_job_and_goes_on_in_the_next(project, runner):
    project.pipeline(
        """
        vars: {task: "", other: ""}
        stages:
          plan: {cli: fake, prompt: "[[say:{{ vars.task }}/{{ vars.other }}]]"}
          where: {needs: plan, approve: Where?, choices: [here, there]}
          sure: {needs: plan, approve: Sure?}
          build: {needs: [where, sure], run: "echo {{ stages.plan.text }} {{ stages.where.outputs.choice }} | tee out"}
        """,
        "my ci.yaml",
    )
    project.commit()
    carried = runner.temp / "new folder" / "run.loom"
    code, outputs, log = runner.use_action(
        {"file": "my ci.yaml", "vars": "task=$(a) * b\n\nother=c\n", "export": carried}
    )
    assert (code, outputs["status"], sorted(json.loads(outputs["waiting"]))) == (0, "waiting", ["sure", "where"]), log

    second = clone_of(project)
    inputs = {"file": "my ci.yaml", "import": carried, "approve": "where=there\nsure\n", "args": "-j 1\n--apply"}
    code, ended, log = Runner(second).use_action(inputs)
    assert (code, ended["status"], ended["changed"], ended["run"]) == (0, "succeeded", "true", outputs["run"]), log
    assert ended["handoff"] == second.read("out").strip() == "$(a) * b/c there"
    assert second.new_calls() == []


def test_the_action_is_red_when_a_stage_fails_and_still_exports(project, runner):
    project.pipeline("stages: {a: {run: exit 3}}")
    # A python3 that makes a stand-in venv, since installing for real needs the network.
    (project.bin / "python3").write_text(
        '#!/bin/sh\nmkdir -p "$3/bin"; ln -s "$(command -v loom)" "$3/bin/loom"\n'
        """printf '#!/bin/sh\\necho "$@" > "$OUT/pip"' > "$3/bin/pip"; chmod +x "$3/bin/pip"\n"""
    )
    (project.bin / "python3").chmod(0o755)
    code, outputs, log = runner.use_action({"export": runner.temp / "run.loom", "install": "true"})
    assert (code, outputs["status"]) == (1, "failed"), log
    assert (runner.temp / "run.loom").exists()
    assert (project.outside / "pip").read_text().endswith(f" {TOP}\n")
    assert runner.read("GITHUB_PATH") == f"{runner.temp}/loom/bin\n"


def test_cancelling_the_step_ends_its_stages(project, runner):
    project.pipeline("""stages: {slow: {run: 'echo $$ > "$OUT/pid"; touch "$OUT/began"; exec sleep 600'}}""")
    shell = runner.start(next(step for step in ACTION["runs"]["steps"] if step.get("id") == "up"), {})
    project.wait_for("began")
    shell.send_signal(signal.SIGINT)
    shell.communicate(timeout=PATIENCE)
    assert (shell.returncode, runner.outputs()["status"]) == (130, "cancelled")
    assert not psutil.pid_exists(int((project.outside / "pid").read_text()))


def test_the_example_workflows_fit_the_action():
    for path in TOP.glob("examples/workflows/*.yml"):
        steps = [step for job in yaml.safe_load(path.read_text())["jobs"].values() for step in job["steps"]]
        given = {name for step in steps if step.get("uses", "").startswith("OWNER/loom@") for name in step["with"]}
        assert given
        assert given <= ACTION["inputs"].keys()
        assert set(re.findall(r"steps\.loom\.outputs\.(\w+)", path.read_text())) <= ACTION["outputs"].keys()
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])
