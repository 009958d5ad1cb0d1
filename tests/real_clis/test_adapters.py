"""What the adapters assume of the real CLIs, where a pipeline is a clumsy way to find out."""

import os
import subprocess

import pytest

from loomfile.agents.adapter import Call
from loomfile.agents.registry import builtin
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from tests.real_clis.conftest import CLIS


@pytest.fixture
def ask(cli, tmp_path):
    def ask(prompt, **settings):
        call = Call(prompt, tmp_path, tmp_path)._replace(**settings)
        launch, reader = builtin(cli).launch(call), builtin(cli).reader(Usage())
        for name, text in launch.files.items():
            (tmp_path / name).write_text(text)
        options = {"cwd": tmp_path, "env": {**os.environ, **launch.env}, "capture_output": True}
        done = subprocess.run(["timeout", "90", *launch.argv], input=launch.stdin.encode(), **options)
        for line in done.stdout.splitlines():
            reader.feed(line)
        return reader.finish(done.returncode, done.stderr.decode())

    return ask


@pytest.mark.parametrize("cli", ["claude"])
@pytest.mark.parametrize(
    "command",
    [
        "python3 check.py *.py | tail -1",
        'python3 -c "print(1, 2)" && python3 check.py "(a) b"',
        'python3 check.py "$HOME" $(echo a)',
        "python3 check.py 'a\\.b' 2>&1\npython3 -V",
    ],
)
def test_claudes_rules_fit_awkward_verify_commands(ask, tmp_path, command):
    (tmp_path / "check.py").write_text("open('ran', 'w')")
    assert ask(f"[[shell:{command}]]", commands=(command,)).denied == ()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("cli", CLIS)
def test_an_unknown_session_is_lost(ask):
    assert ask("Go on", session="27cc2dc8-3af5-4bb4-b579-4a9c3635319e").session_lost


@pytest.mark.parametrize("cli", ["claude", "gemini", "copilot", "kimi", "pi", "qwen"])
def test_a_cli_that_was_never_logged_in_says_so(ask, tmp_path, monkeypatch):
    """Codex and OpenCode turn to their vendors' servers instead."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_MODEL")) or name == "COPILOT_OFFLINE":
            monkeypatch.delenv(name)
    reply = ask("Hello")
    assert reply.failure is Reason.AUTH, reply.error


@pytest.mark.parametrize(("cli", "state"), [("claude", True), ("codex", None)])
def test_the_login_probe_calls_no_model(cli, state, model_requests):
    adapter = builtin(cli)
    done = subprocess.run(["timeout", "90", cli, *adapter.login_probe], capture_output=True, text=True)
    assert adapter.logged_in(done.returncode, done.stdout) is state
    assert model_requests() == []
