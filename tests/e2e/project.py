"""A scratch project, driven through the real `loom` command."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from tests.e2e import warm

LOOM = str(Path(sys.executable).with_name("loom"))
PATIENCE = 60  # only ever waited out by a test that is failing
FAKE_AGENT = """
clis:
  fake: {command: [fake-agent]}
"""


def tools_folder(folder):
    """Links to the system's tools but for agent CLIs, so that no test can reach a real one."""
    agents = {"claude", "codex", "gemini", "copilot", "kimi", "opencode", "pi", "qwen", "agent", "cursor-agent"}
    folder.mkdir()
    homes = [Path(shutil.which(tool)).parent for tool in ("git", "bash")] + [Path("/usr/bin"), Path("/bin")]
    for home in [Path(sys.executable).parent, *homes]:
        for tool in home.iterdir():
            if tool.name not in agents and not tool.name.startswith("python") and not (folder / tool.name).is_symlink():
                (folder / tool.name).symlink_to(tool)
    agent = Path(__file__).with_name("fake_agent.py")
    for name, arguments in {"python": "", "python3": "", "fake-agent": f"-I -S '{agent}'"}.items():
        (folder / name).write_text(f"#!/bin/sh\nexec '{sys.executable}' {arguments} \"$@\"\n")
        (folder / name).chmod(0o755)
    return folder


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Project:
    def __init__(self, home, tools, *, git=True):
        self.home = home
        self.root = home / "project"
        self.outside = home / "outside"  # $OUT in every stage: for marks that no snapshot sees
        self.bin = home / "bin"  # first on PATH
        for folder in (self.root, self.outside, self.bin):
            folder.mkdir(parents=True)
        (home / ".gitconfig").write_text(
            "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
        )
        self.env = {
            "PATH": f"{self.bin}{os.pathsep}{tools}",
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "USER": "tester",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(home.parent),
            "OUT": str(self.outside),
            "FAKE_AGENT_CALLS": str(home / "calls.jsonl"),
        }
        self._started = []
        self._calls_seen = 0
        self.write("README.md", "hello\n")
        if git:
            self.git("init", "-q")
            self.commit()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        return (self.root / name).read_text()

    def edit(self, old, new, name="loom.yaml"):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def pipeline(self, text, name="loom.yaml"):
        """Write a pipeline file, in which `cli: fake` is the stand-in agent."""
        text = textwrap.dedent(text)
        return self.write(name, text + (FAKE_AGENT if "fake" in text and "clis:" not in text else ""))

    def git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.root, env=self.env, text=True).strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "work", "--allow-empty")

    def loom(self, *arguments, code=0, cwd=None, env=None, real=False):
        """Run a command to its end. `code=None` takes any exit code; `real` starts a new Python, not a fork."""
        argv = [LOOM, *map(str, arguments)]
        done = warm.run(argv, cwd=cwd or self.root, env=self.env | (env or {}), timeout=PATIENCE, real=real)
        assert not re.search("^Traceback", done.stderr, re.MULTILINE)  # a stage's own has a prefix
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *arguments):
        """In the background. Its output goes to the file `process.log`."""
        log = self.home / f"engine-{len(self._started)}.log"
        with log.open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
            process = subprocess.Popen([LOOM, *map(str, arguments)], cwd=self.root, env=self.env, **options)
        process.log = log
        self._started.append(process)
        return process

    def json(self, *arguments, **options):
        return json.loads(self.loom(*arguments, "--json", **options).stdout)

    def statuses(self, *arguments):
        return {name: stage["status"] for name, stage in self.json("status", *arguments)["stages"].items()}

    def show(self, stage, *arguments):
        return self.json("show", stage, *arguments)

    def actions(self, *arguments):
        return {name: stage["action"] for name, stage in self.json("plan", *arguments)["stages"].items()}

    def calls(self):
        log = self.home / "calls.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def new_calls(self):
        """The stages that the stand-in agent was called for since the last look, sorted."""
        calls = self.calls()
        new, self._calls_seen = calls[self._calls_seen :], len(calls)
        return sorted(call["stage"] for call in new)

    def wait_for(self, mark):
        """Until a stage has made the file $OUT/mark."""
        until((self.outside / mark).exists, mark)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        if self._started:
            self.loom("down", code=None)
