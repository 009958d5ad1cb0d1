from pathlib import Path

import pytest

from loomfile.agents.adapter import Call
from loomfile.agents.custom import MAX_REPLY_BYTES, Custom
from loomfile.model.status import Reason
from loomfile.model.usage import Usage

CALL = Call("Do it", Path("/work"), Path("/scratch"), system="Be brief", flags=("--yes",))
PROMPT = "Be brief\n\nDo it"


def custom(*uses):
    def render(call, prompt_file):
        named = call._asdict() | {"prompt_file": str(prompt_file)}
        return ("mine", *(named[name] for name in uses))

    return Custom(render, frozenset(uses), "mine")


def reply_to(lines, exit_code=0, stderr=""):
    reader = custom().reader(Usage())
    for line in lines:
        reader.feed(line)
    return reader.finish(exit_code, stderr)


def test_the_prompt_is_on_stdin_unless_the_command_takes_it():
    assert custom().launch(CALL)[:2] == (("mine", "--yes"), PROMPT)
    assert custom("prompt").launch(CALL)[:2] == (("mine", PROMPT, "--yes"), "")


def test_the_prompt_file_is_written_where_the_command_looks():
    launch = custom("prompt_file").launch(CALL)
    assert {str(CALL.scratch / name): text for name, text in launch.files.items()} == {launch.argv[1]: PROMPT}
    assert launch.stdin == ""


def test_settings_that_the_command_ignores_are_objections():
    settings = {"model": "m", "effort": "high", "permissions": "full", "system": "s", "flags": ["-x"]}
    assert [key for key, _ in custom().objections(settings)] == ["model", "effort", "permissions"]
    assert [key for key, _ in custom("model", "permissions").objections(settings)] == ["effort"]
    assert custom().objections({"permissions": "read-only"}) == []


@pytest.mark.parametrize(
    ("lines", "text"),
    [([], ""), ([b" a\r\n", b"\n", b"\xff \n", b"\n"], " a\r\n\n\udcff "), ([b"a\n", b"b"], "a\nb")],
)
def test_stdout_is_the_reply_less_its_final_newlines(lines, text):
    reply = reply_to(lines)
    assert (reply.text, reply.failure, reply.session) == (text, None, None)


def test_a_reply_over_the_limit_fails():
    assert reply_to([b"x" * MAX_REPLY_BYTES]).failure is None
    reply = reply_to([b"x" * MAX_REPLY_BYTES, b"\n"])
    assert (reply.failure, reply.text, reply.error) == (Reason.EXIT, "", "mine printed more than 16 MiB")


@pytest.mark.parametrize(
    ("stderr", "reason"),
    [("fixing the rate limit\nboom", Reason.EXIT), ("starting\nError: invalid API key\n", Reason.AUTH)],
)
def test_a_failure_is_sorted_by_the_last_line_of_stderr(stderr, reason):
    reply = reply_to([b"unauthorized\n"], 3, stderr)
    assert reply.failure is reason
    assert reply.error == f"mine exited with code 3\n{stderr.strip()}"
