"""What holds for all the built-in CLIs, on their recorded streams and their launches."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from loomfile.agents.adapter import Call
from loomfile.agents.custom import Custom
from loomfile.agents.registry import Renamed, builtin
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from tests.agents.recordings import RECORDED, STREAMS, activity, line, lines, read, replay

recorded = pytest.mark.parametrize("cli", RECORDED)
every = pytest.mark.parametrize("cli", [*RECORDED, "cursor"])
CALL = Call("Do it", Path("/work"), Path("/scratch"))


def launch(cli, **settings):
    return builtin(cli).launch(CALL._replace(**settings))


@recorded
def test_a_reply(cli):
    reply = replay(cli, "tool-write")
    assert (reply.failure, reply.text, reply.denied) == (None, "Done", ())
    assert reply.session
    assert reply.usage[:2] == ((None, None) if cli in ("kimi", "copilot") else (200, 40))
    assert any("hello.txt" in seen for seen in activity(cli, "tool-write"))


@recorded
def test_a_denied_edit_is_reported_though_the_cli_exits_0(cli):
    reply = replay(cli, "write-denied")
    assert (reply.failure, reply.edits_denied, len(reply.denied)) == (None, True, 1)
    assert "hello.txt" in reply.denied[0]


@recorded
@pytest.mark.parametrize(
    ("case", "status", "reason"),
    [("auth-error", 401, Reason.AUTH), ("rate-limit", 429, Reason.QUOTA), ("server-error", 500, Reason.SERVER)],
)
def test_api_failures_are_sorted(cli, case, status, reason):
    reply = replay(cli, case, {"gemini": status % 256, "pi": 0}.get(cli, 1))
    assert (reply.failure, reply.text) == (reason, "")
    assert reply.error and reply.hint
    assert replay(cli, case, 0).failure


@pytest.mark.parametrize(
    ("cli", "case", "exit_code", "words"),
    [
        ("gemini", "max-turns", 53, "max session turns"),
        ("gemini", "untrusted", 55, "trusted"),
        ("kimi", "max-turns", 1, "maxSteps=1"),
        ("qwen", "max-turns", 53, "max session turns"),
        ("opencode", "ended-by-refusal", 0, "before it finished"),
    ],
)
def test_other_failures_give_the_clis_words(cli, case, exit_code, words):
    reply = replay(cli, case, exit_code)
    assert reply.failure is Reason.EXIT
    assert words in reply.error


@pytest.mark.parametrize("cli", ["claude", "copilot", "kimi", "pi", "qwen", "gemini"])
def test_a_rate_limit_is_left_for_loom_to_retry(cli):
    reader, retries = builtin(cli).reader(Usage()), 0
    told = [b"Attempt 1 failed with status 429. Retrying with backoff...\n"] * 9 if cli == "gemini" else None
    for each in told or lines(cli, "rate-limit"):
        retries += len(reader.feed_side_file(each) if told else reader.feed(each))
        if reader.retries_in_vain:
            break
    assert (retries, reader.finish(-15, "").failure) == (1 if cli == "qwen" else 3, Reason.QUOTA)


def test_a_rate_limit_gets_longer_once_there_is_work_to_lose():
    reader = builtin("kimi").reader(Usage())
    reader.feed(line({"role": "assistant", "content": "Half done"}))
    verdicts = [reader.feed(each) and reader.retries_in_vain for each in lines("kimi", "rate-limit")[1:7]]
    assert verdicts == [False] * 5 + [True]
    reader.feed(line({"role": "assistant", "content": "Done"}))
    assert not reader.retries_in_vain


@pytest.mark.parametrize(("cli", "file"), [("gemini", "rate-limit.stderr"), ("opencode", "retries.stderr")])
def test_retries_that_the_stream_omits_are_overheard(cli, file):
    reader = builtin(cli).reader(Usage())
    seen = [seen for each in (STREAMS / cli / file).read_bytes().splitlines() for seen in reader.feed_side_file(each)]
    assert seen
    assert all(re.match("retrying: .*429", each) for each in seen)


def test_pi_succeeds_after_a_retry():
    assert replay("pi", "retry-then-ok")[:1] == ("Hello",)
    assert replay("pi", "retry-then-ok").failure is None


@pytest.mark.parametrize(("cli", "spent"), [("qwen", 100), ("gemini", 200), ("pi", 200), ("opencode", 200)])
def test_only_cumulative_usage_has_the_earlier_share_taken_off(cli, spent):
    assert replay(cli, "tool-write", earlier=Usage(100, 20)).usage.input_tokens == spent


def test_copilots_usage_comes_from_a_file_and_is_cumulative():
    reader = builtin("copilot").reader(Usage(400, 80))
    assert f"--usage-output-file=/scratch/{reader.side_file}" in launch("copilot").argv
    for each in (STREAMS / "copilot/resume-usage.json").read_bytes().splitlines(keepends=True):
        reader.feed_side_file(each)
    assert reader.finish(0, "").usage[:2] == (200, 40)


def test_gemini_joins_the_pieces_after_the_last_tool():
    init, *_, result = lines("gemini", "reply")
    a, b, c = (line({"type": "message", "role": "assistant", "content": text}) for text in "abc")
    assert read("gemini", [init, a, line({"type": "tool_use"}), b, c, result]).text == "bc"


def test_gemini_has_failed_if_it_broke_off_a_loop():
    *start, result = lines("gemini", "reply")
    loop = line({"type": "error", "severity": "warning", "message": "Loop detected, stopping execution"})
    assert read("gemini", [*start, loop, result]).failure is Reason.EXIT


@every
def test_the_system_prompt_is_delivered_whatever_its_size(cli):
    for system in ("Be \udcff brief", "é" * 70_000):
        started = launch(cli, system=system)
        assert max(len(word.encode()) for word in started.argv) < 1000
        assert system.replace("\udcff", "\ufffd") in "".join([*started.argv, started.stdin, *started.files.values()])


@pytest.mark.parametrize("cli", ["gemini", "qwen"])
def test_mentions_are_escaped_and_the_model_is_told(cli):
    assert launch(cli, prompt="a @ b").stdin == "a @ b"
    assert launch(cli, prompt="/x @a").stdin.startswith("Your task:\n\n/x \\@a\n\n(Backslashes")


@every
def test_flags_that_break_the_stream_or_contradict_a_key_are_refused(cli):
    for flag, words in {"--help": "could not read", "--model=x": "`model`", "word": "flags start"}.items():
        [(key, why)] = builtin(cli).objections({"flags": [flag]})
        assert key == "flags" and words in why
    assert builtin(cli).objections({"model": "m", "system": "s", "permissions": "full", "flags": ["--debug"]}) == []
    assert bool(builtin(cli).objections({"effort": "high"})) == (cli in ("cursor", "gemini"))


@pytest.mark.parametrize("permissions", ["read-only", "edit", "full"])
def test_gemini_can_never_approve_its_own_plan(permissions):
    [policy] = launch("gemini", permissions=permissions, commands=('a "😀" 2>&1',)).files.values()
    first, *others = tomllib.loads(policy)["rule"]
    assert (first["decision"], first["toolName"]) == ("deny", ["enter_plan_mode", "exit_plan_mode"])
    assert [rule["commandPrefix"] for rule in others if rule["decision"] == "allow"] == (
        [['a "😀"']] if permissions == "edit" else []
    )


def test_copilot_is_allowed_the_programs_of_verify():
    argv = launch("copilot", commands=('A=1 pytest -k "(a)" && git diff --check', "./check; $X y")).argv
    assert re.findall(r"shell\((.*?)\)", " ".join(argv)) == ["pytest", "git diff", "./check"]


def test_opencode_is_told_its_folder_and_denied_the_shell():
    started = launch("opencode", commands=("make",))
    assert "--dir=/work" in started.argv
    rules = json.loads(started.env["OPENCODE_CONFIG_CONTENT"])["agent"]["loom"]["permission"]
    assert list(rules["bash"].items()) == [("*", "deny"), ("make *", "allow")]


@recorded
def test_the_tested_version_is_the_one_pinned_and_documented(cli):
    adapter, root = builtin(cli), Path(__file__).parents[2]
    assert f"{adapter.install.split()[-1]}@{adapter.tested}\n" in (root / "tests/real_clis/with-real-clis").read_text()
    assert f"| `{cli}` | {adapter.tested} |" in (root / "docs/agents.md").read_text()


@pytest.mark.parametrize(
    ("cli", "exit_code", "stdout", "state"),
    [
        ("claude", 1, '{"loggedIn": false}', False),
        ("cursor", 0, '{"isAuthenticated": false}', False),
        ("cursor", 0, '{"isAuthenticated": true}', True),
        ("cursor", 2, "unknown option", None),
        ("codex", 0, "", True),
        ("codex", 1, "", None),
        ("gemini", 0, "", None),
    ],
)
def test_the_login_state(cli, exit_code, stdout, state):
    assert builtin(cli).logged_in(exit_code, stdout) is state


def test_the_users_own_clis_have_facts_too():
    renamed, own = Renamed(builtin("codex"), ("npx", "codex")), Custom(lambda *_: (), frozenset(), "mine")
    assert (renamed.login_probe, renamed.logged_in(0, "")) == (("codex", "login", "status"), True)
    assert Renamed(builtin("pi"), ("x", "y")).login_probe is None
    assert (own.tested, own.login_probe, own.logged_in(0, "")) == (None, None, None)
    assert "mine" in own.install
