"""What loom finds out about a CLI before it pays for a call: its sandbox, and what it would bill."""

import json

import pytest

# Speaks as Claude Code or as Codex does, after the name that it is given.
STAND_IN = """#!/bin/bash
case $1 in --version) echo 9.9.9; exit ;; auth | login) exit ;; sandbox) exec bwrap true ;; esac
fake-agent "$@" >/dev/null
cat "$OUT/events" 2>/dev/null
echo '{"type":"result","subtype":"success","result":"ok","num_turns":1}'
echo '{"type":"turn.completed","usage":{}}'
"""
REFUSAL = "bwrap: setting up uid map: Permission denied"


def install(project, name, script=STAND_IN):
    (project.bin / name).write_text(script)
    (project.bin / name).chmod(0o755)


@pytest.fixture(autouse=True)
def stand_ins(project):
    install(project, "claude")
    install(project, "codex")


@pytest.fixture
def no_namespaces(project):
    install(project, "bwrap", f"#!/bin/sh\necho '{REFUSAL}' >&2; exit 1\n")


@pytest.mark.parametrize(("cli", "way_out"), [("claude", "sandbox: false"), ("codex", "permissions: full")])
def test_a_sandbox_that_cannot_start_costs_nothing_and_the_cure_works(project, no_namespaces, cli, way_out):
    project.pipeline(f"stages: {{work: {{cli: {cli}, prompt: go}}}}")
    report = project.json("doctor", code=1)
    assert not report["guard"]
    for said in (project.loom("up", code=1).stderr, *report["problems"]):
        assert REFUSAL in said and "sysctl" in said and f"`{way_out}`" in said
    assert project.calls() == []

    project.edit("prompt: go", f"prompt: go, {way_out}")
    assert "without the guard" in project.loom("doctor").stdout
    project.loom("up")


def test_a_fallback_takes_over_from_a_sandbox_that_cannot_start(project, no_namespaces):
    project.pipeline("stages: {work: {cli: codex, prompt: go, fallback: fake}}")
    assert "sandbox cannot start" in project.loom("doctor").stdout
    assert "falling back to fake" in project.loom("up").stderr


def test_a_recorded_reply_needs_no_sandbox_and_outlasts_new_checks_and_rules(project):
    project.pipeline("stages: {work: {cli: claude, prompt: go, verify: test -e README.md}}")
    project.loom("up")
    assert "test -e README.md" in project.calls()[0]["prompt"]
    install(project, "bwrap", "#!/bin/sh\nexit 1\n")
    project.edit("test -e README.md", "test -s README.md, allow: [pnpm *]")
    project.loom("up")
    assert len(project.calls()) == 1


def test_the_user_can_switch_claudes_sandbox_off_for_the_machine(project, no_namespaces):
    project.write("../.claude/settings.json", '{"sandbox": {"enabled": false}}')
    project.pipeline("stages: {work: {cli: claude, prompt: go, verify: 'true', allow: [pnpm *]}}")
    project.loom("up")
    rules = [word.partition("=")[2] for word in project.calls()[0]["argv"] if word.startswith("--allowedTools=Bash")]
    assert rules == ["Bash(true)", "Bash(true *)", "Bash(pnpm *)"]


def failed_command(cli, command, output):
    if cli == "codex":
        item = {"type": "command_execution", "command": command, "aggregated_output": output, "status": "failed"}
        return [{"type": "item.completed", "item": item}]
    call = {"type": "tool_use", "id": "1", "name": "Bash", "input": {"command": command}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": f"Exit code 1\n{output}", "is_error": True}
    return [{"type": "assistant", "message": {"content": [call]}}, {"type": "user", "message": {"content": [result]}}]


@pytest.mark.parametrize("cli", ["claude", "codex"])
@pytest.mark.parametrize(
    ("command", "permissions", "code"), [("ls", "edit", 1), ("bwrap true", "edit", 0), ("./check", "full", 0)]
)
def test_a_sandbox_that_fails_only_in_the_call_fails_the_stage(project, cli, command, permissions, code):
    events = failed_command(cli, command, REFUSAL)
    (project.outside / "events").write_text("".join(json.dumps(event) + "\n" for event in events))
    project.pipeline(f"stages: {{work: {{cli: {cli}, prompt: go, permissions: {permissions}}}}}")
    assert ("sandbox cannot start" in project.loom("up", code=code).stderr) == bool(code)


def test_a_command_that_the_sandbox_blocked_suggests_allow(project):
    events = failed_command("claude", "gh pr view 7 --json title", "<sandbox_violations>\ndeny network-outbound")
    (project.outside / "events").write_text("".join(json.dumps(event) + "\n" for event in events))
    project.pipeline("stages: {work: {cli: claude, prompt: go}}")
    assert '`allow: ["gh pr view *"]`' in project.loom("up").stderr


@pytest.mark.parametrize("cli", ["codex", "fake"])
def test_a_cli_that_cannot_honour_allow_says_so(project, cli):
    project.pipeline(f"stages: {{work: {{cli: {cli}, prompt: go, allow: [pnpm *]}}}}")
    assert "`allow` has no effect" in project.loom("up").stderr


def test_allow_must_name_a_program(project):
    project.pipeline("stages: {work: {cli: claude, prompt: go, allow: ['*']}}")
    assert "must start with a program" in project.loom("validate", code=2).stderr


@pytest.mark.parametrize(
    ("top", "keys", "shell", "has_login", "source"),
    [
        ("", "", True, True, "your shell"),
        ("", "", True, False, None),
        ("env_file: [a.env, b.env]", "", False, False, "the env_file a.env"),
        ("env_file: a.env", "env: {ANTHROPIC_API_KEY: made-up-key-three}", True, True, "`env`"),
        ("env_file: a.env", "env: {ANTHROPIC_API_KEY: null}", True, True, None),
        ("env: {ANTHROPIC_API_KEY: null}", "", True, True, None),
    ],
)
def test_a_key_that_displaces_a_login_is_named_with_its_source(project, top, keys, shell, has_login, source):
    project.write(".gitignore", "*.env\n")
    project.write("a.env", "ANTHROPIC_API_KEY=made-up-key-one\n")
    project.write("b.env", "OTHER=1\n")
    project.env |= {"ANTHROPIC_API_KEY": "made-up-key-two"} if shell else {}
    project.write(
        "../.claude.json", json.dumps({"oauthAccount": {"emailAddress": "a@example.com"}} if has_login else {})
    )
    project.pipeline(f"{top}\nstages: {{work: {{cli: claude, prompt: go, {keys}}}}}")
    for said in (project.loom("doctor").stdout, project.loom("up").stderr):
        assert "made-up-key" not in said
        assert ("`env: {ANTHROPIC_API_KEY: null}`" in said) == bool(source)
        assert not source or f"from {source}," in said
