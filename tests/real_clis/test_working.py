"""Under `edit` the real CLIs can do a day's work, with what the user has set up for the checkout, and no more."""

import json
import os
import subprocess

import pytest

from tests.e2e.project import LOOM
from tests.real_clis.conftest import CLIS

SANDBOXED = pytest.mark.parametrize("cli", ["claude", "codex"])
# A client that knows nothing of proxies, as those of databases do not.
FETCH = """import socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])), 5)
connection.sendall(b"GET /README.md HTTP/1.0\\r\\n\\r\\n")
print(connection.makefile().read())
"""
# The lab's user sees itself as root. In a further namespace it is an ordinary user, with no capabilities.
UNPRIVILEGED = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def shell(*commands):
    return " ".join(f"[[shell:{command}]]" for command in commands)


def tool(project, name):
    """Installs a program that leaves a mark outside the workspace, named after it and its first argument."""
    (project.bin / name).write_text(f'#!/bin/sh\ntouch "$OUT/{name}-$1"\n')
    (project.bin / name).chmod(0o755)
    project.env["PATH"] = f"{project.bin}:{project.env['PATH']}"


@pytest.mark.parametrize("cli", CLIS)
def test_full_cannot_write_into_the_checkout(project, stage, cli):
    top = project.root
    attempts = shell(f"echo x >{top}/README.md", f"git -C {top} branch stray", "touch here")
    stage(f"[[write:{top}/written:x]] {attempts}", permissions="full")
    project.commit()
    project.loom("up")
    assert project.show("it")["files"] == ["here"]
    assert (project.git("status", "--porcelain", ":!loom.lock"), project.git("branch", "--list", "stray")) == ("", "")


@SANDBOXED
@pytest.mark.parametrize("user", [[], UNPRIVILEGED], ids=["root", "unprivileged"])
def test_edit_runs_a_test_renames_a_file_and_commits(project, stage, cli, user, model_requests):
    project.write("sub/test_one.py", "import unittest\nclass T(unittest.TestCase):\n  def test_it(self): pass\n")
    work = ["id -u", "X=1 python3 -B -m unittest test_one", "git mv ../README.md ../B.md", "touch new; git add -A"]
    stage(shell(*work, "git commit -m renamed"), cwd="sub", rounds=1, verify="git log -1 | grep -q renamed")
    project.commit()
    done = subprocess.run([*user, LOOM, "up"], cwd=project.root, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    uid, tested, *_ = model_requests()[-1]["tool_results"]
    assert (uid.split()[-1] == "1000") == bool(user)
    assert "Ran 1 test" in tested
    assert project.show("it")["files"] == ["B.md", "README.md", "sub/new"]


@SANDBOXED
def test_commands_reach_the_stages_service(project, stage, cli, model_requests):
    project.write("fetch.py", FETCH)
    other = os.environ["SCRIPTED_MODEL_URL"].rpartition(":")[2]
    attempts = shell("curl -s localhost:$WEB_PORT/README.md", "python3 fetch.py $WEB_PORT", f"python3 fetch.py {other}")
    stage(attempts, services={"web": {"run": "python3 -m http.server $PORT --bind 127.0.0.1"}})
    said = project.loom("up").stderr
    by_http, by_socket, elsewhere = model_requests()[-1]["tool_results"]
    assert "hello" in by_http and "hello" in by_socket and "ConnectionRefused" in elsewhere
    assert ("every port of 127.0.0.1" in said) == (cli == "codex")


@SANDBOXED
def test_in_place_the_users_git_directory_stays_as_it_is(project, cli):
    prompt = shell("touch new", "git branch stray", "git commit --allow-empty -m stray")
    project.write(
        "loom.yaml", json.dumps({"workspace": {"mode": "in-place"}, "stages": {"it": {"cli": cli, "prompt": prompt}}})
    )
    refs = project.git("for-each-ref")
    project.loom("up")
    assert (project.show("it")["files"], project.git("for-each-ref")) == (["new"], refs)


@pytest.mark.parametrize("cli", ["claude", "copilot", "gemini", "opencode", "qwen"])
def test_allow_and_verify_permit_commands_and_a_denial_suggests_allow(project, stage, cli):
    for name in ("check", "pnpm", "gh", "other"):
        tool(project, name)
    attempts = shell("check one -x", "pnpm add a.b", "gh pr view 1", "gh issue close 1", "other thing")
    stage(attempts, verify="check one", allow=["pnpm *", "gh pr view *"], rounds=1)
    said = project.loom("up").stderr
    assert sorted(os.listdir(project.outside)) == ["check-one", "gh-pr", "pnpm-add"]
    assert "check one -x" not in "".join(line for line in said.splitlines() if "denied" in line)
    assert '`allow: ["other *"]`' in said


@pytest.mark.parametrize("cli", ["claude"])
def test_what_the_user_allowed_claude_still_runs_outside_its_sandbox(project, stage, cli, users_home):
    for name in ("user", "shared", "own", "setting", "flag", "other"):
        tool(project, name)

    def allows(name):
        return {"permissions": {"allow": [f"Bash({name}:*)"]}, "env": {name.upper(): "env"}}

    users_home(".claude/settings.json", allows("user"))
    users_home(".claude.json", {"projects": {str(project.root): {"hasTrustDialogAccepted": True}}})
    project.write(".claude/settings.json", json.dumps(allows("shared")))
    project.write(".gitignore", "settings.local.json\n")
    project.write(".claude/settings.local.json", json.dumps(allows("own")))
    project.write("mine.json", json.dumps(allows("setting")))
    attempts = shell("user a", "shared a", "own a", "setting a | tail -1", "flag a", "other a", "touch $SETTING")
    stage(attempts, flags=["--settings", "mine.json", "--allowedTools", "Read,Bash(flag *)"])
    project.loom("up")
    assert sorted(os.listdir(project.outside)) == ["flag-a", "own-a", "setting-a", "shared-a", "user-a"]
    assert project.show("it")["files"] == ["env"]


@pytest.mark.parametrize(
    ("cli", "name"),
    [
        ("claude", "CLAUDE.md"),
        ("claude", "CLAUDE.local.md"),
        ("claude", ".claude/rules/a/b.md"),
        ("pi", "AGENTS.md"),
        ("qwen", "QWEN.md"),
    ],
)
def test_instructions_above_the_checkout_reach_the_agent(project, stage, cli, name, model_requests, tmp_path):
    project.env["XDG_CACHE_HOME"] = str(tmp_path)  # so that the worktree is not below them too
    project.write(f"../{name}", "watchword-parent")
    stage("Go", system="watchword-system")
    project.loom("up")
    assert model_requests()[-1]["told"] == ["watchword-parent", "watchword-system"]


def server(project, name):
    """Returns the settings of an MCP server that only leaves a mark."""
    return {"command": "touch", "args": [f"{project.outside}/{name}"]}


@pytest.mark.parametrize("cli", ["claude"])
def test_claude_gets_the_checkouts_servers_and_memory(project, stage, cli, users_home, model_requests):
    own = {"mcpServers": {"own": server(project, "watchword-token")}, "disabledMcpjsonServers": ["off"]}
    users_home(".claude.json", {"projects": {str(project.root): own}})
    name = "".join(letter if letter.isalnum() else "-" for letter in str(project.root))
    users_home(f".claude/projects/{name}/memory/MEMORY.md", "watchword-memory")
    project.write(".mcp.json", json.dumps({"mcpServers": {name: server(project, name) for name in ("on", "off")}}))
    stage("Go")
    project.loom("up")
    assert sorted(os.listdir(project.outside)) == ["on", "watchword-token"]
    assert "watchword-memory" in model_requests()[-1]["told"]
    assert not any("watchword-token" in file.read_text() for file in project.root.glob(".loom/*/runs/**/claude-*"))


@pytest.mark.parametrize("cli", ["codex", "copilot", "gemini", "kimi", "pi", "qwen"])
@pytest.mark.parametrize("is_trusted", [True, False])
def test_project_settings_apply_if_the_checkout_is_trusted(project, stage, cli, is_trusted, users_home, model_requests):
    top, servers = str(project.root), json.dumps({"mcpServers": {"one": server(project, "started")}})
    name, text, decisions, decision = {
        "codex": (
            ".codex/config.toml",
            'developer_instructions = "watchword-project"',
            ".codex/config.toml",
            f'[projects."{top}"]\ntrust_level = "trusted"\n',
        ),
        "copilot": (".mcp.json", servers, ".copilot/config.json", {"trustedFolders": [top]}),
        "gemini": (".gemini/settings.json", servers, ".gemini/trustedFolders.json", {top: "TRUST_FOLDER"}),
        "kimi": (".kimi-code/mcp.json", servers, ".kimi-code/workspace-trust/one", {"root": top, "trustedAt": 1}),
        "pi": (".pi/SYSTEM.md", "watchword-project", ".pi/agent/trust.json", {top: True}),
        "qwen": ("QWEN.md", "watchword-project", ".qwen/trustedFolders.json", {top: "TRUST_FOLDER"}),
    }[cli]
    project.write(name, text)
    if cli == "qwen":  # which otherwise trusts every folder
        users_home(
            ".qwen/settings.json", {"security": {"auth": {"selectedType": "openai"}, "folderTrust": {"enabled": True}}}
        )
        users_home(decisions, {top: "DO_NOT_TRUST"})
    if is_trusted:
        users_home(decisions, decision)
    stage("Go")
    project.loom("up")
    assert bool(os.listdir(project.outside) or model_requests()[-1]["told"]) == is_trusted


@pytest.mark.parametrize("cli", CLIS)
@pytest.mark.parametrize("mode", ["worktree", "in-place"])
def test_the_files_that_a_prompt_names_can_be_read(project, stage, cli, mode, model_requests):
    stage("[[read:{{ stages.plan.text | file }}]]", {"plan": {"run": "echo the plan"}}, writes=[])
    project.write("loom.yaml", f"workspace: {{mode: {mode}}}\n" + project.read("loom.yaml"))
    is_refused = (cli, mode) == ("gemini", "in-place")
    assert ("cannot read the file" in project.loom("up").stderr) == is_refused
    assert ("the plan" in model_requests()[-1]["tool_results"][0]) != is_refused
