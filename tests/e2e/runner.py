"""A stand-in for GitHub's runner: its files, its reading of a log, and its way with a composite action."""

import re
import subprocess
from pathlib import Path

import yaml

from tests.e2e.project import PATIENCE

TOP = Path(__file__).parents[2]
ACTION = yaml.safe_load((TOP / "action.yml").read_text())
FILES = ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STATE")


def commands(log):
    """`::` counts after white space, a lone CR ends a line, and `##[` counts anywhere."""
    lines = [line.lstrip() for line in re.split(r"\r\n|\r|\n", log.removeprefix("\ufeff"))]
    return [line for line in lines if line.startswith("::") or "##[" in line]


class Runner:
    def __init__(self, project):
        self.project = project
        self.temp = project.home / "runner"
        self.temp.mkdir()
        project.env |= {name: str(self.temp / name) for name in FILES}
        project.env |= {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(project.root), "RUNNER_TEMP": str(self.temp)}
        project.env["GITHUB_ACTION_PATH"] = str(TOP)
        for name in FILES:
            (self.temp / name).touch()

    def read(self, name):
        return (self.temp / name).read_text()

    def outputs(self):
        found = re.findall(r"(\w+)<<(\S+)\n(.*?)\n\2\n", self.read("GITHUB_OUTPUT"), re.DOTALL)
        return {name: value for name, _, value in found}

    def start(self, step, inputs):
        env = {name: self._value(text, inputs) for name, text in step.get("env", {}).items()}
        (script := self.temp / "step.sh").write_text(step["run"])
        path = ":".join([*self.read("GITHUB_PATH").split(), self.project.env["PATH"]])
        return subprocess.Popen(
            ["bash", "--noprofile", "--norc", "-e", "-o", "pipefail", script],
            cwd=self.project.root,
            env=self.project.env | env | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def use_action(self, inputs):
        """Returns the first failing step's exit code, the action's outputs and the log."""
        inputs, code, log = {"install": "false", **inputs}, 0, ""
        for step in ACTION["runs"]["steps"]:
            terms = step.get("if", "always() && success()").split(" && ")
            if all(self._holds(term, inputs, code) for term in terms) and (not code or "always()" in terms):
                process = self.start(step, inputs)
                log += process.communicate(timeout=PATIENCE)[0]
                code = code or process.returncode
        return code, {name: self._value(one["value"], inputs) for name, one in ACTION["outputs"].items()}, log

    def _holds(self, term, inputs, code):
        if term.endswith("()"):
            return term == "always()" or not code
        name, operator, literal = term.split()
        return (self._value(f"${{{{ {name} }}}}", inputs) == literal.strip("'")) == (operator == "==")

    def _value(self, text, inputs):
        context, name = re.fullmatch(r"\$\{\{ (inputs|steps\.up\.outputs)\.(\w+) \}\}", text).groups()
        if context == "inputs":
            return str(inputs.get(name, ACTION["inputs"][name].get("default", "")))
        return self.outputs().get(name, "")
