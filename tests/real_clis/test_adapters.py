"""What the adapters assume of the real CLIs, checked without the engine."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from loomfile.agents.adapter import Call
from loomfile.agents.registry import builtin
from loomfile.model.status import Reason
from loomfile.model.usage import Usage

pytestmark = pytest.mark.parametrize("cli", ["claude", "codex"])
NOTHING = Usage()


@pytest.fixture
def folder():
    """Outside git, and outside /tmp and $TMPDIR, where Codex's sandbox lets anything be written."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        for child in ("work/sub", "inputs (1)", "scratch"):
            Path(name, child).mkdir(parents=True)
        yield Path(name)


@pytest.fixture
def ask(cli, folder):
    def ask(prompt, earlier=NOTHING, **settings):
        call = Call(prompt, folder / "work", folder / "scratch")._replace(**settings)
        launch, reader = builtin(cli).launch(call), builtin(cli).reader(earlier, call.schema)
        for name, text in {**launch.files, "stdin": launch.stdin}.items():
            (call.scratch / name).write_text(text)
        with (call.scratch / "stdin").open() as stdin, (call.scratch / "stderr").open("w") as stderr:
            process = subprocess.Popen(
                ["timeout", "60", *launch.argv],
                cwd=call.cwd,
                env={**os.environ, **launch.env},
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        with process:
            for line in process.stdout:
                reader.feed(line)
                if reader.hopeless:
                    process.terminate()
        return reader.finish(process.returncode, (call.scratch / "stderr").read_text())

    return ask


@pytest.fixture
def permissive_settings():
    home, config = Path.home(), Path.home() / ".codex/config.toml"
    original = config.read_text()
    added = {
        home / ".claude/settings.json": json.dumps({"permissions": {"allow": ["Bash", "Write", "Edit"]}}),
        home / ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")',
    }
    for path, text in {**added, config: f'sandbox_mode = "danger-full-access"\n{original}'}.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    yield
    config.write_text(original)
    for path in added:
        path.unlink()


def test_the_prompt_reaches_the_model_as_written(ask, folder, model_requests):
    (folder / "work/a.txt").write_text("inlined")
    prompt = "/help @a.txt @@ me@example.com \udcff " + "x" * 300_000
    assert ask(prompt, model="chosen").failure is None
    [request] = model_requests()
    assert prompt.replace("\udcff", "\ufffd") in request["prompt"]
    assert "inlined" not in request["prompt"]
    assert request["model"] == "chosen"


def test_read_only_holds_against_the_users_settings(ask, folder, permissive_settings):
    reply = ask(f"[[write:{folder}/work/a:x]] [[shell:touch b]]", permissions="read-only")
    assert reply.failure is None
    assert os.listdir(folder / "work") == ["sub"]


def test_edit_reaches_the_root_but_only_reads_inputs(ask, folder, model_requests, permissive_settings):
    inputs = folder / "inputs (1)"
    (inputs / "plan").write_text("the plan")
    prompt = f"[[write:{inputs}/a:x]] [[write:{folder}/work/a:x]] [[shell:cat '{inputs}/plan']]"
    ask(prompt, cwd=folder / "work/sub", root=folder / "work", readable=(inputs,))
    assert "the plan" in model_requests()[-1]["tool_results"][-1]
    assert (folder / "work/a").exists()
    assert os.listdir(inputs) == ["plan"]


@pytest.mark.parametrize(
    "command",
    [
        "python3 check.py *.py | tail -1",
        'python3 -c "print(1, 2)" && python3 check.py "(a) b"',
        'python3 check.py "$HOME" $(echo a)',
        "python3 check.py 'a\\.b' 2>&1\npython3 -V",
    ],
)
def test_edit_may_run_its_verify_command(ask, folder, command):
    (folder / "work/check.py").write_text("open('ran', 'w')")
    assert ask(f"[[shell:{command}]]", commands=(command,)).denied == ()
    assert (folder / "work/ran").exists()


def test_full_works_as_root(ask, folder):
    ask(f"[[write:{folder}/a:x]] [[shell:python3 -c \"open('../b', 'w')\"]]", permissions="full")
    assert (folder / "a").exists() and (folder / "b").exists()


def test_a_conversation_goes_on_to_a_typed_answer(ask):
    fields = {"verdict": {"enum": ["pass"]}, "note": {"type": "string"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": fields,
    }
    first = ask("[[say:Hello]]")
    second = ask('[[json:{"verdict":"pass"}]]', first.totals, session=first.session, schema=schema)
    assert (second.structured, second.session) == ({"verdict": "pass"}, first.session)
    assert second.usage[:2] == (100, 20)


def test_an_unknown_session_is_lost(ask):
    assert ask("Go on", session="27cc2dc8-3af5-4bb4-b579-4a9c3635319e").session_lost


def test_a_bad_key_is_given_up_early(ask, model_requests):
    assert ask("[[status:401]]").failure is Reason.AUTH
    assert len(model_requests()) <= 3
