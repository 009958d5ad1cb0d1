"""Through a random history of daily use, no line of the user's is lost and every success passes in a fresh clone.

The developer also revises and edits agents' results, and undoes that. An edit costs no call, and neither does an undo.

SEEDS=100 tries more seeds, and SEEDS=40-41 repeats one.
"""

import os
import random
import shutil
import subprocess

import pytest

from tests.e2e.clones import clone_of

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("SEEDS", "2").split("-")))
DAYS = 6
SOURCES = ["src/a.txt", "src/b.txt"]

# Passes, outages aside, if every module that a file uses exists and no file rules out the target.
CHECK = r"""
test ! -e "$OUT/outage"
for module in $(cat src/* | sed -n 's/^use //p'); do test -e "src/$module.mod"; done
if cat src/* | grep -qx "never ${TARGET:-}"; then exit 1; fi
"""
# What an agent may do with a ticket. Some of it is careless, and some passes only by itself.
DEEDS = {
    "appends": "echo {name} >> src/{side}.txt",
    "adds a module": "touch src/{name}.mod; echo use {name} >> src/{side}.txt",
    "uses the core": "touch src/core.mod; echo use core > src/{name}.txt",
    "drops the core if unused": "grep -qrx 'use core' src || rm -f src/core.mod; echo {name} > src/{name}.txt",
    "relies on an ignored file": "touch src/local-{name}.mod; echo use local-{name} > src/{name}.txt",
    "breaks production": "echo never production > src/{name}.txt",
    "resets": "git checkout -q .; echo {name} > src/{name}.txt",
    "cleans": "git clean -fdq; echo {name} > src/{name}.txt",
    "commits": "echo {name} > src/{name}.txt; git add -A; git commit -qm {name}",
}
WEIGHTS = [4, 3, 3, 3, 1, 1, 1, 1, 1]
SHAPES = {
    "branches": """
        stages:
          a-ticket: {run: cat $OUT/a}
          b-ticket: {run: cat $OUT/b}
          a: {<<: *agent, prompt: "{{ stages.a-ticket.text }}"}
          b: {<<: *agent, prompt: "{{ stages.b-ticket.text }}"}
    """,
    "items": """
        stages:
          tickets: {run: cat $OUT/a $OUT/b}
          work: {<<: *agent, for_each: stages.tickets.text | lines, prompt: "{{ item }}"}
          list: {needs: work, run: ls src}
    """,
    "a loop with an approval": """
        stages:
          tickets: {run: cat $OUT/a $OUT/b}
          loop:
            until: round == 2
            stages:
              work: {<<: *agent, prompt: "{{ (stages.tickets.text | lines)[round - 1] }}"}
          ok: {needs: loop, approve: Go}
    """,
}
AGENTS = {"branches": ["a", "b"], "items": ["work[0]", "work[1]"], "a loop with an approval": ["loop.work"]}


class Developer:
    def __init__(self, project, chance):
        self.project, self.chance = project, chance
        self.story = []
        self.lines = set()  # all that the developer has typed, or has committed of the agents' work
        self.target = "staging"
        self.failed_with = set()  # the targets with which the last run has failed
        self.tickets = 0
        self.shape = chance.choice(list(SHAPES))
        agent = "        x-agent: &agent {cli: fake, rounds: 1, verify: bash -e check.sh}"
        project.pipeline(agent + SHAPES[self.shape])
        project.write("check.sh", CHECK)
        project.write(".gitignore", "local-*\n")
        for name in (*SOURCES, "src/core.mod"):
            project.write(name, "first\n" + ".\n" * 5 if name in SOURCES else "")
        project.commit()
        self.take_tickets()

    def loom(self, *arguments, codes=(0,)):
        done = self.project.loom(*arguments, code=None, env={"TARGET": self.target})
        self.story.append(f"loom {' '.join(map(str, arguments))}: {done.returncode}")
        assert done.returncode in codes, f"{self.told}\n{done.stderr}"
        assert self.lines <= self.lines_now(), self.told
        return done

    @property
    def told(self):
        return "\n".join([self.shape, *self.story])

    def lines_now(self):
        return {line for file in (self.project.root / "src").glob("*.txt") for line in file.read_text().splitlines()}

    def take_tickets(self):
        self.tickets += 1
        for side in "ab":
            [deed] = self.chance.choices(list(DEEDS), WEIGHTS)
            self.story.append(f"{side} {deed}")
            script = DEEDS[deed].format(name=f"{side}{self.tickets}", side=side)
            (self.project.outside / side).write_text(f"[[sh:{script}]]\n")

    def edit(self):
        line = f"mine {len(self.story)}"
        file = self.project.root / self.chance.choice([*SOURCES, f"src/notes-{len(self.story)}.txt"])
        file.write_text(f"{line}\n{file.read_text() if file.exists() else ''}")
        self.lines.add(line)

    def commit(self):
        self.project.commit()
        self.lines |= self.lines_now()

    def change_target(self):
        self.target = "production" if self.target == "staging" else "staging"

    def work_on_after_a_failure(self):
        """The checks fail for an outside reason, and the checkout changes before the run goes on."""
        self.take_tickets()
        (outage := self.project.outside / "outage").touch()
        self.up()
        outage.unlink()
        self.chance.choice([self.edit, self.commit])()
        self.edit()

    def clean(self):
        self.loom("clean")
        self.project.git("gc", "-q", "--prune=now")

    def move_to_a_new_clone(self):
        """The run is carried there, and costs no call."""
        self.commit()
        code = self.up()
        self.loom("export", archive := self.project.home / "run.zip")
        old, self.project = self.project, clone_of(self.project, "next", "--no-local")
        shutil.copytree(old.outside, self.project.outside, dirs_exist_ok=True)
        self.loom("import", archive)
        if code == 0:
            self.loom("up", *self.yes)
            assert self.project.calls() == [], self.told

    @property
    def yes(self):
        return ["--approve=ok"] if "approval" in self.shape else []

    def up(self):
        """A failed run may go on with its own tickets and finished scripts, so its success is followed by a new run."""
        continued, self.failed_with = self.failed_with, self.failed_with | {self.target}
        code = self.loom("up", *self.yes, codes=(0, 1)).returncode
        if code:
            return code
        if self.failed_with == {self.target}:
            self.check_the_result_in_a_fresh_clone()
        self.failed_with = set()
        return self.up() if continued else code

    def step_in(self):
        """Revises or edits one agent's result in a run that has succeeded, and may undo that."""
        stage, name = self.chance.choice(AGENTS[self.shape]), f"step-{len(self.story)}"
        before, by_hand, breaks = self.result(), self.chance.random() < 0.6, self.chance.random() < 0.25
        script = f"echo {'use missing' if breaks else name} > src/{name}.txt"
        self.project.new_calls()
        if by_hand:
            done = self.loom("edit", stage, *self.yes, "--", "bash", "-c", script, codes=[int(breaks)])
        else:  # the stand-in does its ticket once more, which may fail or conflict
            done = self.loom("revise", stage, *self.yes, "-m", f"[[sh:{script}]]", codes=[1] if breaks else [0, 1])
        assert self.project.new_calls() == ([] if by_hand else [stage]), self.told
        if done.returncode == 0:
            assert self.result()[f"{name}.txt"] == f"{name}\n", self.told
            self.check_the_result_in_a_fresh_clone()
        if done.returncode or self.chance.random() < 0.3:
            self.loom("revise", stage, "--undo", *self.yes)
            assert (self.result(), self.project.new_calls()) == (before, []), self.told
        else:
            self.check_that_up_changes_nothing()

    def check_that_up_changes_nothing(self):
        before = self.result()
        self.project.new_calls()
        self.up()
        assert (self.result(), self.project.new_calls()) == (before, []), self.told

    def fresh_clone(self):
        """The checkout's files with `loom diff` applied, less all that git ignores."""
        project, fresh = self.project, self.project.home / f"fresh-{len(self.story)}"
        shutil.copytree(project.root, fresh, ignore=shutil.ignore_patterns(".git", ".loom"))
        self.run_in(
            fresh, "git init -q; git apply --allow-empty; git add -A; git clean -fdxq", self.loom("diff").stdout
        )
        return fresh

    def result(self):
        return {file.name: file.read_text() for file in (self.fresh_clone() / "src").iterdir()}

    def run_in(self, folder, script, stdin=""):
        env = self.project.env | {"TARGET": self.target}
        done = subprocess.run(["bash", "-ec", script], input=stdin, cwd=folder, env=env, text=True, capture_output=True)
        assert done.returncode == 0, f"{self.told}\n{done.stderr}"

    def check_the_result_in_a_fresh_clone(self):
        self.run_in(self.fresh_clone(), "bash -e check.sh")

    def apply(self):
        """Returns whether the checkout now has the result."""
        before, shown = self.lines_now(), self.project.json("diff")["files"]
        done = self.loom("apply", "--json", codes=(0, 1))
        if done.returncode:
            assert self.lines_now() == before, self.told
        elif shown:
            assert all(name in done.stdout for name in shown), self.told
            if self.chance.random() < 0.2:
                self.loom("apply", "--undo")
                assert self.lines_now() == before, self.told
                return False
        return done.returncode == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_and_every_success_is_true(project, seed):
    chance = random.Random(seed)
    developer = Developer(project, chance)
    between_runs = [
        *[developer.take_tickets] * 4,
        *[developer.edit, developer.commit, developer.work_on_after_a_failure] * 2,
        *[developer.change_target, developer.clean, developer.move_to_a_new_clone],
    ]
    for _ in range(DAYS):
        if developer.up() == 0:
            developer.check_that_up_changes_nothing()
            for _ in range(chance.choice([0, 1, 1, 2])):
                developer.step_in()
            if has_edited := chance.random() < 0.3:
                developer.edit()
            if developer.apply() and not has_edited and chance.random() < 0.4:
                developer.step_in()
                developer.apply()
        for step in chance.sample(between_runs, 2):
            developer.story.append(step.__name__)
            step()
