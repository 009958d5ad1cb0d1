"""A stand-in agent CLI. It logs each call, and acts on the markers in its prompt.

[[say:TEXT]]       add a line to the reply; with none the reply is "done"
[[sh:SCRIPT]]      run bash; its stdout joins the reply, and its failure is the agent's
[[2:say:TEXT]]     the same, only in this stage's second call; likewise [[3:sh:...]]
"""

import json
import os
import re
import subprocess
import sys

prompt = sys.stdin.buffer.read().decode(errors="surrogateescape")
stage, log = os.environ["LOOM_STAGE"], os.environ["FAKE_AGENT_CALLS"]
with open(log, "a+") as file:
    file.seek(0)
    number = 1 + sum(json.loads(line)["stage"] == stage for line in file if line.endswith("\n"))
    file.write(json.dumps({"stage": stage, "prompt": prompt, "argv": sys.argv[1:], "cwd": os.getcwd()}) + "\n")

markers = re.findall(r"\[\[(?:(\d+):)?(say|sh):(.*?)\]\](?!\])", prompt, re.DOTALL)
for only, kind, value in markers:
    if only and int(only) != number:
        continue
    if kind == "say":
        print(value, flush=True)
    elif code := subprocess.call(["bash", "-ec", value]):
        sys.exit(code)
if not any(kind == "say" for _, kind, _ in markers):
    print("done")
