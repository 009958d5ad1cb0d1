"""The reading commands, their JSON and their exit codes."""

import json
import subprocess

import jsonschema
import yaml

from tests.e2e.project import LOOM


def test_every_mistake_is_reported_at_once_and_nothing_runs(folder):
    folder.pipeline("""\
        stages:
          first: {run: touch ran}
          typo: {run: "true", depends_on: first}
          lost: {needs: frist, run: "echo {{ vars.nope }}"}
          agent: {cli: cluade, prompt: hi}
          hen: {needs: egg, run: "true"}
          egg: {needs: hen, run: "true"}
    """)
    said = folder.loom("up", code=2).stderr
    for expected in ("loom.yaml:3:23:", "depends_on: first}", "`needs`", "`first`", "nope", "`claude`", "egg"):
        assert expected in said
    assert not (folder.root / "ran").exists()
    report = folder.json("validate", code=2)
    assert not report["valid"]
    assert {3, 4, 5} < {mistake["line"] for mistake in report["mistakes"]}


def test_config_is_a_valid_pipeline_that_fits_the_schema(folder):
    folder.pipeline("defaults: {cli: claude}\nstages: {fix: {prompt: 'Fix {{ env.HOME }}', model: 4.10}}", "a.yaml")
    folder.write("b.yaml", "stages: {fix: {cli: codex}}")
    merged = folder.json("-f", "a.yaml", "config", "-f", "b.yaml")
    assert merged["stages"]["fix"] == {"prompt": "Fix {{ env.HOME }}", "model": "4.10", "cli": "codex"}
    jsonschema.validate(merged, folder.json("schema"))
    folder.write("loom.yaml", folder.loom("config", "-f", "a.yaml", "-f", "b.yaml").stdout)
    assert yaml.safe_load(folder.read("loom.yaml")) == merged
    assert folder.loom("validate").stdout == "loom.yaml is valid: 1 stage\n"
    assert "codex" in folder.loom("up", code=2).stderr


def test_bad_usage_exits_2_with_a_next_step(project):
    assert "no loom.yaml" in project.loom("status", code=2).stderr
    assert "not there" in project.loom("-f", "nope.yaml", "validate", code=2).stderr
    project.pipeline("stages: {build: {run: 'true'}}")
    assert "loom up" in project.loom("diff", code=2).stderr
    project.loom("up")
    assert "build" in project.loom("show", "biuld", code=2).stderr
    assert "no approval is waiting" in project.loom("approve", code=2).stderr


def test_files_and_projects_keep_separate_runs(project):
    project.pipeline("vars: {n: 0}\nstages: {say: {run: 'echo {{ vars.n }} | tee n; echo warn >&2'}}", "review.yaml")
    events = project.loom("-f", "review.yaml", "-p", "one", "up", "--var", "n=1", "--json").stdout.splitlines()
    assert json.loads(events[-1])["status"] == "succeeded"
    assert not (project.root / "review.loom.lock").exists()
    project.loom("up", "-f", "review.yaml")
    assert (project.root / "review.loom.lock").exists()

    project.write("review.yaml", "broken: [")
    shown = project.json("-p", "one", "show", "say", "-f", "review.yaml")
    assert {"stage": "say", "text": "1", "handoff": "1", "files": ["n"], "outputs": {}}.items() <= shown.items()
    job = project.json("logs", "-f", "review.yaml")["jobs"][0]
    assert (job["stdout"], job["stderr"]) == ("0\n", "warn\n")
    assert "say      succeeded" in project.loom("status", "-f", "review.yaml").stdout


def test_a_closed_pipe_ends_a_command_quietly(folder):
    folder.pipeline("stages: {long: {run: seq 200000}}")
    for command, first in (("up 2> /dev/null", "1"), ("logs", "long | 1"), ("show long --json", "{")):
        script = f'"$0" {command} | head -1; echo ${{PIPESTATUS[0]}}'
        done = subprocess.run(["bash", "-c", script, LOOM], cwd=folder.root, env=folder.env, capture_output=True)
        assert (done.stdout.decode(), done.stderr) == (f"{first}\n141\n", b"")


def test_an_agents_control_sequences_act_on_no_terminal_or_runner(folder):
    folder.write("reply", "\x1b[2J\x1b]52;c;eA==\x07safe\x08\u202e\n::error::forged\n")
    folder.pipeline("stages: {talk: {cli: fake, prompt: '[[sh:cat reply]]'}, gate: {needs: talk, approve: Go?}}")
    done = folder.loom("up", code=3, env={"GITHUB_ACTIONS": "true"})
    assert "safe" in done.stderr
    assert not any(bad in done.stderr for bad in ("\x1b", "\x08", "\u202e", "\n  ::error"))
    assert folder.show("talk")["text"].startswith(folder.read("reply"))
