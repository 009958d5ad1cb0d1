"""SIGKILL the engine, keepers and agents at seeded random moments, again and again, until the pipeline is through."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from loomfile.state.events import parse_events
from loomfile.state.journal import RunState, last_run
from loomfile.state.log import Log, read_log
from loomfile.state.project import Project as ProjectState
from loomfile.state.store import JobStore
from tests.e2e.project import Project, until

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("SOAK_KILLS", "4"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
CHUNKS = max(2, KILLS // 20)
MODES = ("worktree", "in-place")

# Every process appends, so one that is repeated or lost shows in the files too. A `verify` that
# failed is not counted: a new engine may rightly try it again before it pays for a repair.
PIPELINE = """
    defaults: {cli: fake}
    stages:
      facts: {reads: [README.md], run: 'echo facts >> "$OUT/scripts"; cat README.md'}
      left: {needs: facts, reads: [README.md], prompt: "[[sh:sleep 0.1; echo left >> left.txt]] [[say:left]]"}
      right:
        needs: facts
        reads: [README.md]
        prompt: "[[sh:echo right >> right.txt]] [[say:right]]"
        verify: 'test $(wc -l < right.txt) -ge 2 && echo verified >> "$OUT/scripts"'
      each:
        needs: [left, right]
        for_each: "['a', 'b', 'c']"
        reads: [left.txt]
        prompt: "[[sh:echo {{ item }} >> item-{{ item }}.txt]] [[say:{{ item }}]]"
      loop:
        needs: each
        until: stages.count.text == '2'
        stages:
          step: {prompt: "[[sh:echo {{ round }} >> steps.txt]] [[say:step {{ round }}]]"}
          count: {needs: step, run: 'echo count >> "$OUT/scripts"; grep -c . steps.txt'}
      draft: {needs: loop, prompt: "[[sh:echo draft >> draft.txt; cat draft.txt]]"}
      gate: {needs: draft, approve: "Good?", revise: draft}
      ship: {needs: gate, run: 'echo ship >> "$OUT/scripts"; sleep 0.1; echo shipped >> ship.txt; cat *.txt'}
"""


def state_of(project):
    return last_run(ProjectState(project.root / "loom.yaml"))


def events_so_far(project):
    return sum(path.read_bytes().count(b"\n") for path in project.root.glob(".loom/loom/runs/*/journal.jsonl"))


def kill_soon(project, engine, chance):
    """Moments are counted in events, so that they spread over the run however slow the machine is."""
    goal = events_so_far(project) + chance.choice([0, *range(1, 45)])
    while engine.poll() is None and events_so_far(project) < goal:
        time.sleep(0.002)
    time.sleep(chance.choice([0, 0.005, 0.03, 0.3]) * chance.random())
    # The group holds the git commands that the engine is running, as when a CI job is killed.
    kill = chance.choice([os.kill, os.killpg])
    if engine.poll() is None:
        with suppress(ProcessLookupError):
            kill(engine.pid, signal.SIGKILL)


def see_through(project, chance=None, kills=0):
    """Returns how many times the engine was killed."""
    project.pipeline(PIPELINE)
    killed, answers = 0, [("reject", "-m", "once more"), ("approve",)]
    while True:
        engine = project.start("up")
        if killed < kills:
            kill_soon(project, engine, chance)
        code = engine.wait(120)
        assert code in (0, 3, -signal.SIGKILL), engine.log.read_text()
        killed += code == -signal.SIGKILL
        if code == 3:
            assert answers, "an answer was lost"
            project.loom(*answers.pop(0))
        elif code == 0:
            return killed


def processes_of(project):
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == str(project.home):
                found[process] = " ".join(process.cmdline())
    return found


def outcome(project):
    state = state_of(project)
    return {
        "calls": Counter((call["stage"], call["prompt"]) for call in project.calls()),
        "scripts": Counter((project.outside / "scripts").read_text().split()),
        "envelopes": {name: (stage.status, stage.result.id) for name, stage in state.stages.items()},
        "text": state.stages["ship"].result.text,
        "files": state.end.digest,
    }


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tools):
    made = {}

    def get(mode):
        if mode not in made:
            made[mode] = Project(tmp_path_factory.mktemp("calm").resolve(), tools, git=mode == "worktree")
            see_through(made[mode])
            assert len(made[mode].calls()) == 10
        return made[mode]

    return get


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_a_run_that_is_killed_again_and_again_ends_as_an_undisturbed_one(chunk, tmp_path, tools, undisturbed):
    mode, chance = MODES[chunk % 2], random.Random(f"{SEED} {chunk}")
    left, number = -(-KILLS // CHUNKS), 0
    while left:
        number += 1
        project = Project(tmp_path.resolve() / str(number), tools, git=mode == "worktree")
        try:
            left -= see_through(project, chance, left)
            assert outcome(project) == outcome(undisturbed(mode))
            until(lambda project=project: not processes_of(project), "every process to end")
        finally:
            project.close()


# A step is logged only once its file is there, so one that is logged twice was lost and paid for again.
STEPS = (
    'for n in 1 2 3 4; do f="$LOOM_STAGE-$n"; [ -e "$f" ] || { sleep 0.1; touch "$f"; echo "$f" >> $OUT/steps; }; done'
)
IN_STEPS = """
    defaults: {cli: fake}
    stages:
      plan: {prompt: "[[sh:bash steps.sh]]"}
      each: {needs: plan, for_each: [a, b], prompt: "[[sh:bash steps.sh]]", verify: ls plan-4}
      last: {needs: each, prompt: "[[sh:bash steps.sh]]"}
"""
VICTIMS = {"an agent": "fake_agent.py", "the keeper": "process.keeper", "all, as in a power cut": ""}


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_no_step_of_an_agent_is_done_twice_when_keepers_and_agents_are_killed(chunk, tmp_path, tools):
    chance, left, number = random.Random(f"{SEED} {chunk}"), -(-KILLS // CHUNKS), 0
    while left > 0:
        number += 1
        project = Project(tmp_path.resolve() / str(number), tools, git=MODES[chunk % 2] == "worktree")
        project.write("steps.sh", STEPS)
        project.pipeline(IN_STEPS)
        steps = project.outside / "steps"
        steps.touch()
        try:
            while True:
                engine, was_killed = project.start("up"), left > 0
                if was_killed:
                    left -= kill_one_of(project, engine, chance, steps)
                if not engine.wait(120):
                    break
                assert was_killed, engine.log.read_text()
            assert max(Counter(steps.read_text().split()).values()) == 1
            assert len(project.json("diff")["files"]) == 16
            until(lambda project=project: not processes_of(project), "every process to end")
        finally:
            project.close()


def kill_one_of(project, engine, chance, steps):
    """Returns how many kills that was."""
    goal = len(steps.read_text().split()) + chance.randint(0, 3)
    until(lambda: engine.poll() is not None or len(steps.read_text().split()) > goal)
    time.sleep(0.15 * chance.random())
    named = VICTIMS[chance.choice(list(VICTIMS))]
    victims = [process for process, command in processes_of(project).items() if named in command]
    for process in victims:
        with suppress(psutil.Error):
            process.kill()
    return int(bool(victims))


def test_the_logs_cut_at_every_byte_still_load(tmp_path, undisturbed):
    line = ProjectState(undisturbed("worktree").root / "loom.yaml")
    copy = tmp_path / "log.jsonl"
    for path, load in (
        (line.journal(line.current()), lambda: RunState("run", parse_events(read_log(copy)))),
        (line.results, None),
    ):
        load = load or (lambda: JobStore(copy))
        data, records = path.read_bytes(), read_log(path)
        copy.write_bytes(data)
        for size in range(len(data), -1, -1):
            # The short form takes the bytes around each record's end, and a sample of the rest.
            if KILLS >= 200 or size % 499 == 0 or b"\n" in data[max(0, size - 2) : size + 1]:
                os.truncate(copy, size)
                assert read_log(copy) == records[: max(0, data.count(b"\n", 0, size) - 1)]
                if b"\n" in data[max(0, size - 2) : size + 1]:
                    load()
        for size in (0, 5, len(data) // 2, len(data) - 1):
            copy.write_bytes(data[:size])
            before, log = read_log(copy), Log(copy)
            log.append({"next": 1})
            log.close()
            assert read_log(copy) == [*before, {"next": 1}]
