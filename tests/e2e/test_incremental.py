"""On random graphs under random edits, `up` must end as `up --force` does, and `plan` must keep its word.

A failed run that goes on with changed files keeps its replies, so there it is `up --restart` that must end so.

SEEDS=100 tries more seeds, and SEEDS=40-41 repeats one.
"""

import copy
import json
import os
import random
import shutil
from dataclasses import dataclass, field

import pytest
import yaml

from loomfile.state.journal import last_run
from loomfile.state.project import Project as ProjectState

pytestmark = pytest.mark.slow

# In worktrees, seed 16 has a gate ask again just as another stage after it starts.
SEEDS = range(*map(int, os.environ.get("SEEDS", "16-18").split("-")))
# Seeds 30 and 57 have a later round run a stage that the first reuses. In place, 84 overwrites a later round's file.
if "SEEDS" not in os.environ:
    SEEDS = [*SEEDS, 30, 57, 84]
EDITS = 3
SOURCES = [f"src/{name}.txt" for name in "abc"]
ITEMS = ["x", "y", "z"]


@dataclass
class Stage:
    """What it says and writes follows from its inputs, coarsely, so that some reruns give the same result."""

    name: str
    kind: str
    needs: list[str]
    salt: int = 0
    reads: list[str] | None = None
    writes: bool = False
    fails: bool = False
    tolerated: bool = False
    condition: str | None = None
    items: list[str] | None = None
    sequential: bool = False
    rounds: int = 0
    verify: int = 0
    handoff: int = 0
    inner: list["Stage"] = field(default_factory=list)


def invent(chance, prefix="s", depth=0):
    stages = []
    for number in range(chance.randint(2, 3) if depth else chance.randint(4, 6)):
        kinds = ["agent"] * 4 + ["shell"] * 3 + ["gate"] * bool(stages) + ["group"] * (2 - depth)
        needs = chance.sample([stage.name for stage in stages], min(len(stages), chance.choice([0, 1, 1, 2])))
        stage = Stage(f"{prefix}{number}", chance.choice(kinds), needs)
        stage.reads = chance.choice([None, [], chance.sample(SOURCES, 1), chance.sample(SOURCES, 2)])
        stage.writes = chance.random() < 0.6
        stage.tolerated = chance.random() < 0.25
        stage.fails = stage.tolerated and chance.random() < 0.6
        stage.verify = int(chance.random() < 0.25)
        if needs and chance.random() < 0.2:
            stage.condition = f"'1' not in (stages.{needs[0]}.text or '')"
        if stage.kind != "gate" and not depth and chance.random() < 0.25:
            stage.items, stage.sequential = chance.sample(ITEMS, 2), chance.random() < 0.4
        if stage.kind == "group":
            stage.inner, stage.rounds = invent(chance, f"{stage.name}i", depth + 1), chance.choice([0, 2])
        stages.append(stage)
    return stages


def walk(stages, prefix=""):
    for stage in stages:
        yield prefix + stage.name, stage, stages
        yield from walk(stage.inner, f"{prefix}{stage.name}.")


def spell(stages, in_place, item="", round_=""):
    return {stage.name: _spell(stage, stages, in_place, item, round_) for stage in stages}


def _spell(stage, siblings, in_place, item, round_):
    item = "{{ item }}" if stage.items is not None else item
    keys = {"needs": stage.needs or None, "if": stage.condition}
    if stage.kind == "gate":
        return {name: value for name, value in {**keys, "approve": f"Go on ({stage.salt})?"}.items() if value}
    keys["allow_failure"] = stage.tolerated or None
    if stage.items is not None:
        keys |= {"for_each": json.dumps(stage.items), "sequential": stage.sequential}
    if stage.kind == "group":
        keys["stages"] = spell(stage.inner, in_place, item, "{{ round }}" if stage.rounds else round_)
        keys |= {"until": f"round >= {stage.rounds}"} if stage.rounds else {}
        return {name: value for name, value in keys.items() if value is not None}

    own = f"out/{stage.name}-{item}.txt"
    plain = [s for s in siblings if s.name in stage.needs and s.kind in ("agent", "shell")]
    # In place nothing is rolled back, so a stage may look only at what has been settled before it.
    theirs = [f"out/{need.name}-{item}.txt" for need in plain if need.items is None and stage.items is None]
    read = [*stage.reads, *theirs] if stage.reads is not None else ["src/*", *(theirs if in_place else ["out/*"])]
    if stage.reads is not None:
        keys["reads"] = [*read, own]
    told = " ".join(f"{{{{ stages.{need.name}.handoff | string | length }}}}" for need in plain)
    told += "".join(f" {{{{ stages.{need.name}.text }}}}" for need in plain if need.items is None)
    script = f"n=$({{ echo {stage.salt} {item} {round_} {told}; cat {' '.join(read)} /dev/null 2>/dev/null || :; }}"
    script += " | cksum | cut -d' ' -f1); echo $((n % 3))"
    write = f"; mkdir -p out; echo $((n % 4)) {'>' if in_place else '>>'} {own}" * stage.writes
    fail = "; test $((n % 5)) = 0" * stage.fails
    # A failed agent goes on from its files, which a forced run would not have.
    script += fail + write if stage.kind == "agent" else write + fail
    keys["handoff"] = f"{{{{ text }}}} {'!' * stage.handoff}" if stage.handoff else None
    if stage.kind == "shell":
        keys["run"] = script
    else:
        keys |= {
            "cli": "fake",
            "prompt": f"[[sh:{script}]]",
            "verify": f"true {stage.verify}" if stage.verify else None,
        }
    return {name: value for name, value in keys.items() if value is not None}


def edit(chance, project, versions, in_place):
    """Changes the checkout or adds a version of the pipeline, and says how."""
    stages = copy.deepcopy(versions[-1])
    path, stage, siblings = chance.choice(list(walk(stages)))
    what = chance.choice(["salt", "source"] * 3 + ["undo", "commit", "items", "needs", "checks", "if", "fails", "none"])
    match what:
        case "salt":
            stage.salt += 1
        case "source":
            path = chance.choice(SOURCES)
            project.write(path, f"{chance.randrange(3)}\n")
            if chance.random() < 0.2:
                (project.root / path).unlink()
        case "undo":
            stages = chance.choice(versions)
        case "commit" if not in_place:
            project.commit()
        case "items":
            for _, fan, _ in walk(stages):
                fan.items = fan.items and chance.sample(ITEMS, chance.randint(1, 3))
        case "needs":
            earlier = [other.name for other in siblings[: siblings.index(stage)]]
            stage.needs, stage.condition = chance.sample(earlier, chance.randint(0, min(2, len(earlier)))), None
        case "checks":
            stage.verify, stage.handoff = chance.randrange(3), chance.randrange(3)
        case "if":
            stage.condition = None if stage.condition else "1 == 2"
        case "fails":
            stage.fails = not stage.fails
    versions.append(stages)
    return f"{what} {path}"


def ending(root, project_name, in_place):
    state = last_run(ProjectState(root / "loom.yaml", project_name))
    # In place a file that is written again as it was is no change, so the ids depend on what the folder held.
    fields = ("status", "reason", "text", "handoff") + (() if in_place else ("id", "parents"))
    stages = {name: {field: getattr(stage.result, field) for field in fields} for name, stage in state.stages.items()}
    return {"status": state.status, "files": state.end.digest, **stages}


def read_sources(project):
    return {path: project.read(path) for path in SOURCES if (project.root / path).exists()}


def up_as_planned(project, yeses, story, *options):
    """Returns the exit code, having checked that nothing ran which `plan` called reused, nor was paid if free."""
    plan = project.json("plan", *options)["stages"]
    done = project.loom("up", "--json", *yeses, *options, code=None)
    assert done.returncode in (0, 1), done.stderr
    events = [json.loads(line) for line in done.stdout.splitlines()]
    jobs = [event["work"] for event in events if event["event"] == "job"]
    ran = {job["stage"] for job in jobs} | {event["stage"] for event in events if event["event"] == "ask"}
    paid = {job["stage"] for job in jobs if job["kind"] == "agent"}

    def covers(name, stages):
        return any(f"{one}.".startswith((f"{name}.", f"{name}[")) for one in stages)

    assert not [name for name, one in plan.items() if one["action"] == "reuse" and covers(name, ran)], f"after {story}"
    assert not [name for name, one in plan.items() if one["calls_agent"] is False and covers(name, paid)], story
    return done.returncode


@pytest.mark.parametrize("seed", SEEDS)
def test_an_incremental_run_ends_as_a_forced_one(either, seed):
    project, in_place = either, not (either.root / ".git").exists()
    chance = random.Random(f"{seed} {in_place}")
    versions, story = [invent(chance)], []
    for source in SOURCES:
        project.write(source, "0\n")
    outages, has_failed = random.Random(f"outages {seed}"), False
    for step in range(EDITS + 1):
        sources = read_sources(project)
        story += [edit(chance, project, versions, in_place) for _ in range(chance.randint(1, 2) if step else 0)]
        has_kept = has_failed and sources != read_sources(project)
        outside = {"outside": {"run": f"exit {int(outages.random() < 0.5)}"}}
        stages = spell(versions[-1], in_place) | outside
        project.pipeline(yaml.safe_dump({"stages": stages}, sort_keys=False, width=1000))
        yeses = [f"--approve={path}" for path, stage, _ in walk(versions[-1]) if stage.kind == "gate"] * 12
        if has_kept:
            up_as_planned(project, yeses, story)
        twin = project.home / f"twin-{step}" if in_place else project.root
        if in_place:
            shutil.copytree(project.root, twin, ignore=shutil.ignore_patterns(".loom"))
        code = up_as_planned(project, yeses, story, *["--restart"] * has_kept)
        has_failed = code == 1

        if step:
            project.loom("up", "--force", "-p", "forced", *yeses, cwd=twin, code=code)
            assert ending(project.root, None, in_place) == ending(twin, "forced", in_place), f"after {story}"
