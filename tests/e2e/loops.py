"""What the tests of closed loops share."""

from tests.e2e.project import until

HOLD = '#!/bin/sh\ntouch "$OUT/held"\nuntil [ -e "$OUT/go" ] || [ ! -d "$OUT" ]; do sleep 0.02; done\n'


def crash(project, *arguments):
    """Kill `loom up` once a stage has called `hold`, and then let that stage go on without it."""
    (project.bin / "hold").write_text(HOLD)
    (project.bin / "hold").chmod(0o755)
    engine = project.start("up", *arguments)
    until(lambda: (project.outside / "held").exists() or engine.poll() is not None, "a stage to call `hold`")
    assert engine.poll() is None, engine.log.read_text()
    engine.kill()
    engine.wait()
    (project.outside / "go").touch()


def prompts(project, stage):
    return [call["prompt"] for call in project.calls() if call["stage"] == stage]


def endings(project, *arguments):
    """Each stage's reason, or its status where it has none."""
    stages = project.json("status", *arguments)["stages"]
    return {name: stage["reason"] or stage["status"] for name, stage in stages.items()}


def marks(project, name):
    """The words that stages have appended to $OUT/name."""
    return (project.outside / name).read_text().split()
