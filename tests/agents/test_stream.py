import json

import pytest

from loomfile.agents.registry import builtin
from loomfile.agents.stream import classify, one_line, since
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from tests.agents.recordings import activity, line, lines, read, replay

both = pytest.mark.parametrize("cli", ["claude", "codex"])
VERDICT = {"type": "object", "properties": {"verdict": {"type": "string"}, "note": {"type": "string"}}}


def claude_says(*blocks, **fields):
    return line({"type": "assistant", "message": {"content": list(blocks)}, **fields})


def codex_item(kind, **fields):
    return line({"type": "item.completed", "item": {"type": kind, **fields}})


@both
def test_a_reply_has_text_session_and_usage(cli):
    reply = replay(cli, "reply")
    assert (reply.failure, reply.text, reply.denied) == (None, "Hello", ())
    assert reply.session
    assert reply.usage == reply.totals == Usage(100, 20, 0, 0.0008 if cli == "claude" else None)


def test_claude_names_its_model_and_version():
    reply = replay("claude", "reply")
    assert (reply.model, reply.version) == ("claude-opus-5-6", "2.1.358")


def test_claudes_input_tokens_include_the_cache_and_every_model():
    *start, end = lines("claude", "reply")
    used = {"inputTokens": 1, "cacheReadInputTokens": 20, "cacheCreationInputTokens": 300, "outputTokens": 4}
    result = json.loads(end) | {"modelUsage": {"a": used, "b": used}}
    assert read("claude", [*start, line(result)]).usage[:3] == (642, 8, 40)


@both
def test_a_resumed_call_counts_only_its_own_usage(cli):
    first = replay(cli, "reply")
    second = replay(cli, "resume", earlier=first.totals)
    assert second.usage == first.usage
    assert second.totals == first.usage.plus(first.usage)


@both
def test_a_call_that_reported_nothing_keeps_the_earlier_totals(cli):
    reply = read(cli, lines(cli, "resume")[:1], 1, earlier=Usage(100, 20))
    assert (reply.usage, reply.totals) == (Usage(), Usage(100, 20))


def test_totals_that_started_again_are_not_negative():
    assert since(Usage(500, 50, None, 1.0), Usage(100, 20)) == Usage(100, 20)


@pytest.mark.parametrize(
    ("cli", "case", "exit_code", "words"),
    [
        ("claude", "max-turns", 1, "maximum number of turns"),
        ("claude", "interrupted", 0, ""),
        ("claude", "reply", 143, "code 143"),
        ("codex", "not-a-repo", 1, "--skip-git-repo-check"),
    ],
)
def test_other_failures_give_the_clis_words(cli, case, exit_code, words):
    reply = replay(cli, case, exit_code)
    assert reply.failure is Reason.EXIT
    assert words in reply.error


def test_claude_has_not_succeeded_unless_the_model_spoke():
    init, _, result = lines("claude", "reply")
    idle = json.dumps(json.loads(result) | {"num_turns": 0}).encode()
    assert "without asking the model" in read("claude", [init, idle]).error


def test_claudes_result_alone_is_a_reply():
    usage = {"input_tokens": 10, "output_tokens": 5}
    result = {"type": "result", "subtype": "success", "result": "hello", "session_id": "s", "usage": usage}
    reply = read("claude", [json.dumps(result).encode()])
    assert (reply.failure, reply.text, reply.session, reply.usage.tokens) == (None, "hello", "s", 15)


@both
def test_a_bad_key_is_hopeless_at_the_second_refusal(cli):
    reader, retries = builtin(cli).reader(Usage()), 0
    for each in lines(cli, "auth-error"):
        retries += sum(seen.startswith("retrying") for seen in reader.feed(each))
        if reader.retries_in_vain:
            break
    reply = reader.finish(143, "")
    assert (retries, reply.failure) == (2, Reason.AUTH)
    assert "login" in reply.hint


@both
@pytest.mark.parametrize("case", ["retry-then-ok", "server-error"])
def test_other_retries_are_left_to_the_cli(cli, case):
    reader = builtin(cli).reader(Usage())
    for each in lines(cli, case):
        reader.feed(each)
        assert not reader.retries_in_vain
    assert (reader.finish(0, "").failure is None) == (case == "retry-then-ok")


def test_an_unknown_session_is_lost():
    result = {"type": "result", "is_error": True, "errors": ["No conversation found with session ID: x"]}
    stderr = "Error: thread/resume: thread/resume failed: no rollout found for thread id x (code -32600)"
    for reply in read("claude", [line(result)], 1), read("codex", [], 1, stderr):
        assert (reply.failure, reply.session_lost, reply.session) == (Reason.EXIT, True, None)


def test_a_call_to_a_withheld_tool_is_a_denial():
    content = "<tool_use_error>Error: No such tool available: Bash. Bash is disabled</tool_use_error>"
    refusal = line({"type": "user", "message": {"content": [{"content": content, "is_error": True}]}})
    reply = read("claude", [refusal, *lines("claude", "reply")])
    assert (reply.denied, reply.edits_denied) == (("Bash",), False)


def test_codex_reports_a_rejected_patch_only_on_stderr():
    stderr = "ERROR codex_core::tools::router: error=patch rejected: writing is blocked by read-only sandbox\n"
    assert read("codex", lines("codex", "reply"), stderr=stderr).edits_denied


def test_a_failed_command_is_no_denial_but_an_unapproved_tool_is():
    failed = codex_item("command_execution", command="false", status="failed")
    error = {"message": "MCP tool call requires approval, but approval policy is never"}
    refused = codex_item("mcp_tool_call", server="db", tool="put", status="failed", error=error)
    assert read("codex", [failed, refused, *lines("codex", "reply")]).denied == ("db.put",)


def test_activity_names_tools_and_words():
    assert activity("claude", "write-denied") == ["Write hello.txt", "denied: Write", "Done"]
    assert activity("codex", "tool-shell")[1:] == ["Run printf %s hi > /repo/hello.txt", "Done"]
    assert one_line("a\x1b[2J\n b" + "c" * 999) == "a b" + "c" * 156 + "…"


@both
def test_a_typed_answer_without_prose_is_also_the_text(cli):
    reply = replay(cli, "structured", schema=VERDICT)
    assert reply.structured == json.loads(reply.text) == {"verdict": "pass"}


def test_claude_keeps_the_prose_before_a_typed_answer():
    init, *rest = lines("claude", "structured")
    turns = [
        claude_says({"type": "text", "text": "Let me look."}, {"type": "tool_use", "name": "Read"}),
        claude_says({"type": "text", "text": "It is sound."}),
        claude_says({"type": "text", "text": "A subagent's aside."}, parent_tool_use_id="1"),
    ]
    assert read("claude", [init, *turns, *rest]).text == "It is sound."


def test_claude_keeps_the_prose_before_its_reminder():
    reply = replay("claude", "structured-missing")
    assert (reply.failure, reply.structured, reply.text) == (None, None, "no json\n\nOK")


def test_codex_keeps_the_prose_and_drops_filler_nulls():
    answer = '{"verdict": "pass", "note": null}'
    stream = [
        codex_item("agent_message", text="It is sound."),
        codex_item("agent_message", text=answer),
        line({"type": "turn.completed"}),
    ]
    assert read("codex", stream, schema=VERDICT)[:2] == ("It is sound.", {"verdict": "pass"})
    assert read("codex", stream)[:2] == (answer, None)


@pytest.mark.parametrize(
    ("message", "status", "reason"),
    [
        ("Not logged in · Please run /login", None, Reason.AUTH),
        ("Missing environment variable: `OPENAI_API_KEY`.", None, Reason.AUTH),
        ("Credit balance is too low", 400, Reason.QUOTA),
        ("You've hit your usage limit.", None, Reason.QUOTA),
        ("unexpected status 503", None, Reason.SERVER),
        ("stream disconnected before completion", None, Reason.SERVER),
        ("Prompt is too long", 400, Reason.EXIT),
        ("syntax error at line 401, url: http://localhost:500", None, Reason.EXIT),
    ],
)
def test_failures_are_sorted_by_status_and_words(message, status, reason):
    assert classify(message, status) is reason
