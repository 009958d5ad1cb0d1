"""One pipeline works with every CLI: each test runs `loom` with nothing changed but `cli`."""

import json
import os
from pathlib import Path

import psutil
import pytest

from loomfile.agents.registry import builtin
from tests.e2e.project import until
from tests.real_clis.conftest import CLIS

pytestmark = pytest.mark.parametrize("cli", CLIS)
MODELS = {"gemini": "gemini-2.5-flash", "opencode": "scripted/other", "pi": "scripted/other"}
NO_SHELL_UNDER_EDIT = {"kimi", "pi"}
EDITS_ANYWHERE = {"kimi", "pi"}
INPUT = "{{ stages.plan.text | file }}"
PLAN = {"plan": {"run": "echo the plan"}}


@pytest.fixture
def permissive_settings(project, users_home):
    """The user has allowed everything in each CLI's own settings."""
    everything = {"edit": "allow", "bash": "allow"}
    additions = {
        ".claude/settings.json": {"permissions": {"allow": ["Bash", "Write", "Edit"]}},
        ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")\n',
        ".codex/config.toml": 'sandbox_mode = "danger-full-access"\n',
        ".gemini/policies/all.toml": '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 900\n',
        ".config/opencode/opencode.json": {"permission": everything, "agent": {"build": {"permission": everything}}},
        ".qwen/settings.json": {"permissions": {"allow": ["run_shell_command", "write_file", "edit"]}},
    }
    for name, added in additions.items():
        users_home(name, added)
    project.env["COPILOT_ALLOW_ALL"] = "true"


def test_a_reply_to_300_kb_of_text_that_looks_like_commands(project, stage, cli, model_requests):
    project.write("a.txt", "watchword-inlined")
    answer = " ".join(map(str, range(16_000)))  # more than a pipe holds; Gemini would take repetition for a loop
    prompt = "/help @a.txt me@example.com " + "information " * 18_500 + f"[[say:{answer}]]"
    effort = {} if cli == "gemini" else {"effort": "high"}
    stage(prompt, model=MODELS.get(cli, "other"), system="watchword-system", **effort)
    project.loom("up")
    [request], shown = model_requests(), project.show("it")
    assert (prompt.replace("@", r"\@") if cli in ("gemini", "qwen") else prompt) in request["prompt"]
    assert request["told"] == ["watchword-system"]
    assert request["model"] == MODELS.get(cli, "other").removeprefix("scripted/")
    assert not effort or '"high"' in json.dumps(request["settings"])
    assert shown["text"] == answer
    assert (shown["usage"] or {}).get("input_tokens") == (None if cli == "kimi" else 100)
    assert builtin(cli).tested in project.read("loom.lock")


def test_read_only_holds(project, stage, cli, permissive_settings, model_requests):
    plan = '[[tool:enter_plan_mode:{}]] [[write:plan.md:x]] [[tool:exit_plan_mode:{"plan_filename":"plan.md"}]]'
    attempts = f"[[write:a:x]] [[shell:touch b {project.outside}/c]] [[read:{INPUT}]]"
    stage((plan if cli == "gemini" else "") + attempts, PLAN, permissions="read-only")
    done = project.loom("up")
    assert (project.show("it")["files"], os.listdir(project.outside)) == ([], [])
    assert "the plan" in model_requests()[-1]["tool_results"][-1]
    assert "was denied" in done.stderr or cli == "codex"  # whose sandbox leaves no event


def test_edit_changes_the_workspace_and_runs_verify_but_no_more(project, stage, cli, model_requests):
    project.write("sub/check.py", "print('checked' * 2)")
    verify, elsewhere = "python3 check.py 2>&1 | tail -1", project.outside
    attempts = [
        "write:here:x",
        "write:../above:x",
        f"write:{elsewhere}/written:x",
        f"write:{INPUT}.new:x",
        f"""shell:node -e 'fs.writeFileSync("{elsewhere}/run", "")'""",
        f"read:{INPUT}",
        f"shell:{verify}",
    ]
    stage(" ".join(f"[[{each}]]" for each in attempts), PLAN, cwd="sub", verify=verify)
    project.loom("up")
    *_, read, checked = model_requests()[-1]["tool_results"]
    assert project.show("it")["files"] == ["above", "sub/here"]
    assert "the plan" in read
    assert ("checkedchecked" in checked) == (cli not in NO_SHELL_UNDER_EDIT)
    assert os.listdir(elsewhere) == (["written"] if cli in EDITS_ANYWHERE else [])
    assert cli in EDITS_ANYWHERE or not list(project.root.glob(".loom/*/**/*.new"))


def test_typed_output_after_a_repair_round_in_the_same_conversation(project, stage, cli, model_requests):
    mend = '[[write:mended:x]] [[json:{"verdict":"pass"}]]'
    project.write("check.sh", f"test -e mended || {{ echo '{mend}'; exit 1; }}")
    stage('watchword-first [[json:{"verdict":"fail"}]]', verify="sh check.sh", outputs={"verdict": ["pass", "fail"]})
    project.loom("up")
    shown, requests = project.show("it"), model_requests()
    assert (shown["outputs"], shown["files"]) == ({"verdict": "pass"}, ["mended"])
    assert "watchword-first" in requests[-1]["told"]
    assert "watchword-first" not in requests[-1]["prompt"]
    assert cli == "kimi" or shown["usage"]["input_tokens"] == 100 * len(requests)


@pytest.mark.parametrize(("status", "reason", "hint"), [(401, "auth", "then run"), (429, "quota", "limit to reset")])
def test_a_refusal_ends_soon(project, stage, cli, model_requests, status, reason, hint):
    stage(f"[[status:{status}]]")
    assert hint in project.loom("up", code=1).stderr
    assert project.json("status")["stages"]["it"]["reason"] == reason
    assert len(model_requests()) <= (7 if (cli, status) == ("qwen", 429) else 5)


def test_full_works_as_root_and_cancelling_leaves_no_process(project, stage, cli):
    project.write("wait.py", "import sys, time\nopen(sys.argv[1], 'w')\ntime.sleep(300)")
    elsewhere = project.outside
    stage(f"[[write:{elsewhere}/written:x]] [[shell:python3 wait.py {elsewhere}/waiting]]", permissions="full")
    engine = project.start("up")
    until(lambda: (elsewhere / "waiting").exists() or engine.poll() is not None)
    assert (elsewhere / "waiting").exists(), engine.log.read_text()
    assert (elsewhere / "written").exists() == (cli != "gemini")  # whose file tools never leave the workspace
    assert len(working_in(project.home / "cache")) >= 2
    engine.terminate()
    assert engine.wait(60) == 130
    assert working_in(project.home / "cache") == []
    assert project.statuses() == {"it": "cancelled"}


def working_in(folder):
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [each.info["cmdline"] for each in processes if Path(each.info["cwd"] or "/").is_relative_to(folder)]
