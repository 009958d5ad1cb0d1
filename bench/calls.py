"""Counts the agent calls that loom makes when things go wrong, beside the fewest that each situation needs.

The stand-in agent speaks as Claude Code does. Given none of its earlier files it writes half of the work and meets the
situation's trouble, so a call that starts from nothing never finishes.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from projects import repository, write_loom

LOOM = str(Path(sys.executable).with_name("loom"))
MOST_RUNS = 4
AGENT = r"""#!/bin/bash
[ "$1" != --version ] || exit 0
cat >/dev/null; echo "$LOOM_STAGE" >> "$MARKS/calls"
say() { echo '{"type": "assistant", "message": {"id": "m'$RANDOM'", "content": [{"type": "text", "text": "ok"}],' \
  '"usage": {"input_tokens": 1, "output_tokens": '${1:-1}'}}}'; }
done_() { say; echo '{"type": "result", "subtype": "success", "result": "ok"}'; }
fail() { echo '{"type": "result", "is_error": true, "api_error_status": '$1', "result": "'$1'"}'; exit 1; }
limit() {
  echo '{"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": '$(($(date +%s) + 3))'}}'
  fail 429
}
hang() { touch "$MARKS/began"; sleep ${1:-30}; }
echo '{"type": "system", "subtype": "init", "session_id": "s"}'
if [ ! -e "half-$LOOM_STAGE" ]; then touch "half-$LOOM_STAGE"; say; eval "$TROUBLE"; fi
done_
"""


class Situation:
    """A repository with a pipeline whose agents meet `trouble`."""

    def __init__(self, top, trouble="", stages=None, **keys):
        self.marks = top / f"marks-{time.time_ns()}"
        self.marks.mkdir()
        (self.marks / "calls").touch()
        (self.marks / "agent").write_text(AGENT)
        (self.marks / "agent").chmod(0o755)
        self.stages = stages or {"work": {"prompt": "Work."}}
        self.top_keys = {
            "clis": {"agent": {"like": "claude", "command": [str(self.marks / "agent")]}},
            "defaults": {"cli": "agent", "sandbox": False, **keys},
            "env": {"MARKS": str(self.marks), "TROUBLE": trouble},
        }
        self.folder = self.marks / "repository"
        self.configure()
        repository(self.folder, 3)

    def configure(self, **keys):
        write_loom(self.folder, self.stages, **self.top_keys, **keys)
        return self

    def loom(self, *arguments):
        return subprocess.run([LOOM, *arguments], cwd=self.folder, capture_output=True, check=False).returncode

    def finish(self, *arguments):
        """Runs `loom up` until it succeeds, and returns the calls."""
        succeeded = any(self.loom("up", *arguments) == 0 for _ in range(MOST_RUNS))
        return self.calls if succeeded else f"over {self.calls}"

    @property
    def calls(self):
        return len((self.marks / "calls").read_text().splitlines())

    def interrupted(self, how):
        with subprocess.Popen([LOOM, "up"], cwd=self.folder, stderr=subprocess.DEVNULL) as engine:
            while not (self.marks / "began").exists() and engine.poll() is None:
                time.sleep(0.01)
            how(self, psutil.Process(engine.pid))
        return self

    def commit(self, name):
        (self.folder / name).write_text("changed\n")
        identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
        for arguments in (["add", name], [*identity, "commit", "-qm", name]):
            subprocess.run(["git", *arguments], cwd=self.folder, check=True)


def _reboot(situation, engine):
    for process in (engine, *engine.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _rename(situation, engine):
    engine.kill()
    situation.folder = situation.folder.rename(situation.folder.with_name("renamed"))


def _budget(top):
    situation = Situation(top, "say 100; hang").configure(budget={"tokens": 50})
    situation.loom("up")
    return situation.configure().finish()


def _moved_checkout(top):
    stages = {"plan": {"prompt": "Plan."}, "work": {"needs": "plan", "prompt": "Work."}}
    situation = Situation(top, "", stages | {"test": {"needs": "work", "run": "test -e README"}})
    situation.loom("up")
    situation.commit("README")
    return situation.finish()


def _swap_file(top):
    situation = Situation(top)
    situation.loom("up")
    (situation.folder / ".loom.yaml.swp").write_text("swap")
    return situation.finish()


def _idle_loop(top):
    loop = {"until": "false", "rounds": 10, "stages": {"work": {"prompt": "Work."}}}
    situation = Situation(top, "rm half-*", {"loop": loop})
    situation.loom("up")
    return situation.calls


def _missing_dependencies(top):
    situation = Situation(top, verify="test -d node_modules")
    (situation.folder / ".gitignore").write_text("node_modules/\n")
    (situation.folder / "node_modules/left-pad").mkdir(parents=True)
    (situation.folder / "node_modules/left-pad/index.js").touch()
    situation.loom("up")
    return situation.configure(workspace={"setup": "mkdir node_modules; touch node_modules/x"}).finish()


def _fan_out_at_a_limit(top):
    once = '[ -e "$MARKS/met" ] || { touch "$MARKS/met"; limit; }'
    return Situation(top, once, {"work": {"prompt": "Work.", "for_each": "range(10)"}}).finish("-j1")


def rows(top):
    """Yields each situation, the calls made, and the fewest needed."""
    os.environ.pop("CI", None)

    def stopped(how, trouble="hang"):
        return Situation(top, trouble).interrupted(how).finish()

    yield "A timeout", Situation(top, "hang", timeout=2).finish(), 2
    yield "A server error", Situation(top, "fail 529", retry={"times": 1, "delay": 0}).finish(), 2
    yield "A usage limit", Situation(top, "limit").finish(), 2
    yield "A usage limit, in a fan-out of 10 at `-j 1`", _fan_out_at_a_limit(top), 11
    yield "A silent call", Situation(top, "hang", idle_timeout=1).finish(), 2
    yield "A spent budget, then a larger one", _budget(top), 2
    yield "Ctrl-C", stopped(lambda _, engine: engine.send_signal(signal.SIGINT)), 2
    yield "`loom down`", stopped(lambda situation, _: situation.loom("down")), 2
    yield "A reboot", stopped(_reboot), 2
    yield "A dead engine, and a renamed repository", stopped(_rename, "hang 1"), 1
    yield "An agent that lingers after its answer", Situation(top, "done_; hang").finish(), 1
    yield "Two agents, a failed test, and a commit that mends it", _moved_checkout(top), 2
    yield "An editor's swap file", _swap_file(top), 1
    yield "A loop of 10 rounds that gets nowhere", _idle_loop(top), 3
    yield "A worktree without `node_modules`, then a `setup`", _missing_dependencies(top), 1
