"""`loom chat`, at a real terminal, with a stand-in for Claude Code."""

import os
import signal

import pytest

from tests.e2e.project import until
from tests.e2e.test_live_view import Terminal
from tests.e2e.test_spending import install

pytestmark = pytest.mark.slow

# Headless it is the stand-in agent. At a terminal it runs each line in bash, where `say` adds to its transcript.
CLAUDE = r"""#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
mkdir -p ~/.claude/projects/one; transcript=~/.claude/projects/one/session.jsonl; touch $transcript
say() {
  turns=$(($(grep -c assistant $transcript) + 1))
  used='"modelUsage": {"m": {"inputTokens": 0, "outputTokens": '$((10 * turns))'}}'
  echo '{"type": "assistant", "message": {"id": "'$turns'", "content": [{"type": "text", "text": "'"$1"'"}]}}' >> $transcript
  echo '{"type": "cost-state", '$used'}' >> $transcript
}
if [ "$1" = --print ]; then
  echo '{"type": "system", "subtype": "init", "session_id": "session"}'
  reply=$(fake-agent) || exit 1
  say "$reply"
  echo '{"type": "result", "subtype": "success", "is_error": false, "result": "'"$reply"'", '$used'}'
else
  printf '%s\n' "$@" > "$OUT/argv"; echo $$ > "$OUT/pid"; echo ready
  while read -r line; do eval "$line"; done
fi
"""  # noqa: E501
PIPELINE = """
    stages:
      build:
        cli: claude
        sandbox: false
        env: {WORD: mended}
        prompt: "[[sh:echo nearly > f.txt]] [[say:Built.]]"
        verify: "! grep broken f.txt"
      after: {needs: build, run: "echo {{ stages.build.text }} $(cat f.txt)"}
"""


def built(project, pipeline=PIPELINE, code=0):
    install(project, "claude", CLAUDE)
    project.pipeline(pipeline)
    project.loom("up", code=code)
    project.new_calls()


def chat(project, line, stage="build"):
    terminal = Terminal(project, "chat", stage, "--plain")
    terminal.row("ready")
    terminal.process.sendline(line)
    return terminal


def said_in(terminal, code=0):
    assert terminal.finish() == code, terminal.raw.decode()
    return terminal.raw.decode()


def test_the_files_and_the_last_reply_become_the_result_and_last(either):
    built(either)
    said_in(chat(either, "echo $WORD > f.txt; say Looking.; say Chatted.; exit"))
    assert {"--resume=session", "--permission-mode=acceptEdits"} <= set((either.outside / "argv").read_text().split())
    either.loom("up")
    assert (either.new_calls(), either.show("after")["text"]) == ([], "Chatted. mended")


def test_its_turns_are_counted_once(project):
    built(project)
    said_in(chat(project, "say One.; say Two.; exit"))
    assert project.show("build")["usage"]["output_tokens"] == 30
    project.loom("revise", "build", "-m", "More.")
    assert project.show("build")["usage"]["output_tokens"] == 40
    assert project.json("status")["usage"]["output_tokens"] == 40


def test_it_can_be_undone(project):
    built(project)
    said_in(chat(project, "echo mine > f.txt; say Chatted.; exit"))
    project.loom("revise", "build", "--undo")
    assert (project.new_calls(), project.show("after")["text"]) == ([], "Built. nearly")


@pytest.mark.parametrize("code", [0, 1])
def test_leaving_at_once_changes_nothing(project, code):
    built(project)
    assert "nothing was changed" in said_in(chat(project, f"exit {code}"), code)
    assert "no revision to undo" in project.loom("revise", "build", "--undo", code=2).stderr


def test_a_failed_check_is_shown_and_calls_no_agent(project):
    built(project)
    assert "no agent was called" in said_in(chat(project, "echo broken > f.txt; say Chatted.; exit"), 1)
    assert project.new_calls() == []


def test_it_mends_a_stage_whose_call_failed(project):
    built(project, PIPELINE.replace("[[say:Built.]]", "[[sh:exit 1]]"), code=1)
    said_in(chat(project, "say Finished.; exit"))
    assert (project.new_calls(), project.show("after")["text"]) == ([], "Finished. nearly")


def test_outputs_stay_unless_the_last_reply_gives_new_ones(project):
    (project.outside / "reply").write_text('{\\"n\\": 1}')
    keys = 'cli: claude, sandbox: false, outputs: {n: integer, "note?": string}'
    built(project, f"stages: {{build: {{{keys}, prompt: '[[sh:cat $OUT/reply]][[say:]]'}}}}")
    assert "its outputs stay as they were" in said_in(chat(project, "say Chatted.; exit"))
    assert (project.show("build")["text"], project.show("build")["outputs"]["n"]) == ("Chatted.", 1)
    said_in(chat(project, r"""say '{\"n\": 2}'; exit"""))
    assert project.show("build")["outputs"]["n"] == 2


def test_the_checkout_is_read_only_to_it(project):
    built(project, PIPELINE.replace("sandbox: false", "permissions: full"))
    if not project.json("doctor", code=None)["guard"]:
        pytest.skip("the guard cannot start here")
    assert "Read-only file system" in said_in(chat(project, f"touch {project.root}/stray; exit 0"))
    assert not (project.root / "stray").exists()


def test_the_files_and_the_reply_outlast_a_killed_loom(project):
    built(project)
    terminal = chat(project, "echo mine > f.txt; say Chatted.; touch $OUT/said")
    project.wait_for("said")
    terminal.process.kill(signal.SIGKILL)
    terminal.process.close()
    until(lambda: not os.path.exists(f"/proc/{(project.outside / 'pid').read_text().strip()}/cwd"))
    assert "a chat with build was cut off" in project.loom("up").stderr
    assert (project.new_calls(), project.show("after")["text"]) == ([], "Chatted. mine")


def test_what_cannot_be_opened_is_refused(project):
    built(project, PIPELINE + "      own: {cli: fake, prompt: Go.}\n")
    assert "needs a terminal" in project.loom("chat", "build", code=2).stderr
    (project.home / ".claude/projects/one/session.jsonl").unlink()
    reasons = {"after": "is no agent", "own": "cannot open fake at a terminal", "build": "not have its conversation"}
    for stage, why in reasons.items():
        assert why in said_in(Terminal(project, "chat", stage), 2)
