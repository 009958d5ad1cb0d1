"""Stands in for `cursor-agent`, as Cursor's documentation and users' reports describe it.

Words in the prompt choose what it does: WRITE, SHELL, and the faults LINGER, CUT, ERROR, LOGGED-OUT and LIMIT.
"""

import argparse
import json
import os
import re
import sys
import time
import uuid
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--version", action="version", version="2026.11.19-0a1b2c3")
for switch in ("--print", "--trust", "--force", "--approve-mcps"):
    parser.add_argument(switch, action="store_true")
parser.add_argument("--output-format", choices=["stream-json"], required=True)
parser.add_argument("--mode", choices=["plan", "ask"])
parser.add_argument("--model", default="auto")
parser.add_argument("--resume", type=uuid.UUID)
parser.add_argument("prompt")  # stdin is not read
options = parser.parse_args()
session, prompt = str(options.resume or uuid.uuid4()), options.prompt
if named := re.search(r"the file (/.+\.md), and", prompt):
    prompt = Path(named[1]).read_text()
with open(os.environ["FAKE_AGENT_CALLS"], "a") as log:
    print(json.dumps({"prompt": prompt, "session": session, "model": options.model, "pid": os.getpid()}), file=log)


def emit(kind, **fields):
    print(json.dumps({"type": kind, **fields, "session_id": session}), flush=True)


def say(text):
    emit("assistant", message={"role": "assistant", "content": [{"type": "text", "text": text}]})


def call(tool, arguments, allowed, file):
    emit("tool_call", subtype="started", call_id="1", tool_call={"toolCallId": "1", tool: {"args": arguments}})
    if allowed:
        Path(file).write_text("x")
    result = {"success" if allowed else "rejected": {}}
    emit("tool_call", subtype="completed", call_id="1", tool_call={tool: {"args": arguments, "result": result}})


if not (options.trust or options.force):
    sys.exit("Workspace Trust Required")
if "LOGGED-OUT" in prompt:
    sys.exit("Error: Authentication required. Please run 'agent login' first, or set CURSOR_API_KEY.")
emit("system", subtype="init", cwd=os.getcwd(), model=options.model, apiKeySource="env", permissionMode="default")
emit("user", message={"role": "user", "content": [{"type": "text", "text": prompt}]})
if "LIMIT" in prompt:
    sys.exit("Error: You've hit your usage limit")
emit("thinking", subtype="delta", text="Hmm")
say("Let me look.")
if "WRITE" in prompt:
    call("writeToolCall", {"path": "written"}, options.mode != "ask", "written")
if "SHELL" in prompt:
    call("shellToolCall", {"command": "touch ran"}, options.force, "ran")
say("Done")
if "CUT" not in prompt:
    usage = {"inputTokens": 70, "outputTokens": 20, "cacheReadTokens": 25, "cacheWriteTokens": 5}
    emit("result", subtype="success", is_error="ERROR" in prompt, result="Let me look.Done", usage=usage)
if "LINGER" in prompt:
    time.sleep(300)
