import json
import tomllib
from pathlib import Path

import pytest

from loomfile.agents.adapter import Call
from loomfile.agents.registry import Renamed, builtin

every = pytest.mark.parametrize("cli", ["claude", "codex"])
CALL = Call("Do it", Path("/work"), Path("/scratch"))
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def launch(cli, **settings):
    return builtin(cli).launch(CALL._replace(**settings))


def values(flag, argv):
    return [word.removeprefix(f"{flag}=") for word in argv if word.startswith(f"{flag}=")]


@every
def test_the_prompt_goes_on_stdin_as_valid_unicode(cli):
    started = launch(cli, prompt="/help @a.txt \udcff", system="Be \udcff brief", model="m")
    sent = json.loads(started.stdin)["message"]["content"] if cli == "claude" else started.stdin
    assert sent == "/help @a.txt \ufffd"
    assert started.argv[0] == cli
    assert values("--model", started.argv) == ["m"]
    "".join([*started.argv, *started.files.values()]).encode()


@every
def test_the_root_is_added_only_above_cwd(cli):
    assert values("--add-dir", launch(cli, root=Path("/work")).argv) == []
    below = launch(cli, cwd=Path("/work/web"), root=Path("/work"), readable=(Path("/inputs"),))
    assert values("--add-dir", below.argv) == ["/work"]


@every
def test_a_schema_is_passed_only_if_the_cli_can_take_it(cli):
    assert any("-schema=" in word for word in launch(cli, schema=SCHEMA).argv)
    assert not any("-schema=" in word for word in launch(cli, schema=SCHEMA | {"if": {}}).argv)


def test_claude_read_only_has_no_tool_that_writes():
    argv = launch("claude", permissions="read-only", commands=("make",), readable=(Path("/in (1)"),)).argv
    assert values("--tools", argv) == ["Read,Grep,Glob,WebFetch,WebSearch"]
    assert values("--allowedTools", argv) == ["Read(//in ?1?/**)"]
    assert "--strict-mcp-config" in argv


@pytest.mark.parametrize(
    ("script", "patterns"),
    [
        ("pytest -q\n", ["pytest -q"]),
        ("a 2>&1 && b 'c;d' | e", ["a 2>&1 && b 'c;d' | e", "a 2>&1", "b 'c;d'", "e"]),
        ("echo ')' Bash, x", [r"echo '\)'*Bash*x"]),
        ("cat <<E\n*\n# no\nE", ["cat <<E\n*\n# no\nE", "cat <<E", "E"]),
    ],
)
def test_claude_may_run_the_verify_commands(script, patterns):
    rules = values("--allowedTools", launch("claude", commands=(script,), sandbox=False).argv)
    assert rules[::2] == [f"Bash({pattern})" for pattern in patterns]
    assert all(rule.endswith("*)") for rule in rules[1::2])


def test_claude_may_not_edit_a_readable_folder_unless_it_works_there():
    argv = launch("claude", readable=(Path("/inputs"), Path("/work"))).argv
    assert values("--disallowedTools", argv) == ["EnterWorktree", "Edit(//inputs/**)"]


@pytest.mark.parametrize(("user", "mode"), [(0, "acceptEdits"), (1000, "bypassPermissions")])
def test_claude_full_avoids_the_mode_that_root_is_refused(monkeypatch, user, mode):
    monkeypatch.setattr("os.geteuid", lambda: user)
    assert values("--permission-mode", launch("claude", permissions="full").argv) == [mode]


def test_codex_resumes_after_every_option():
    argv = launch("codex", session="abc", flags=("--image", "a.png"), permissions="read-only").argv
    assert argv[:5] == ("codex", "exec", "--image", "a.png", "--json")
    assert argv[-3:] == ("resume", "abc", "-")
    assert {"--sandbox=read-only", "--ignore-rules"} < set(argv)


def test_codex_settings_are_toml():
    system = 'a "b"\n\\ \x7f \x00 😀'
    config = tomllib.loads("\n".join(values("--config", launch("codex", system=system, effort="low").argv)))
    assert config == {
        "developer_instructions": system,
        "model_reasoning_effort": "low",
        "approval_policy": "never",
        "allow_login_shell": False,
    }


@pytest.mark.parametrize(
    ("cli", "settings", "words"),
    [
        ("claude", {"effort": "minimal"}, "low, medium"),
        ("claude", {"flags": ["--output-format=text"]}, "could not read"),
        ("claude", {"flags": ["--max-turns", "3", "--model", "opus"]}, "`model`"),
        ("claude", {"flags": ["--dangerously-skip-permissions"]}, "`permissions`"),
        ("claude", {"flags": ["--tools", "Bash"], "permissions": "read-only"}, "read-only"),
        ("claude", {"flags": ["update"]}, "flags start with"),
        ("codex", {"effort": "hgih"}, "high"),
        ("codex", {"flags": ["-sdanger-full-access"]}, "`permissions`"),
        ("codex", {"flags": ["-c", "sandbox_mode=x"]}, "`permissions`"),
        ("codex", {"flags": ["--config=model_reasoning_effort=low"]}, "`effort`"),
        ("codex", {"flags": ["--ephemeral"]}, "conversations"),
    ],
)
def test_objections(cli, settings, words):
    [(key, why)] = builtin(cli).objections(settings)
    assert key == next(iter(settings))
    assert words in why


@pytest.mark.parametrize(
    ("cli", "flags"),
    [("claude", ["--max-turns", "3", "--tools", "Bash"]), ("codex", ["-c", "model_provider=x", "--oss"])],
)
def test_ordinary_settings_are_accepted(cli, flags):
    settings = {"model": "m", "effort": "high", "system": "s", "permissions": "full", "flags": flags}
    assert builtin(cli).objections(settings) == builtin(cli).objections({}) == []


def test_renamed_replaces_only_the_executable():
    renamed = Renamed(builtin("claude"), ("npx", "my-claude"))
    original = launch("claude")
    assert renamed.executable == "npx"
    assert renamed.launch(CALL) == original._replace(argv=("npx", "my-claude", *original.argv[1:]))
    assert renamed.objections({"effort": "none"})
