"""With nowhere to write, loom says so, reports no success, and goes on later without paying again."""

import subprocess

import pytest

from tests.e2e.project import LOOM
from tests.e2e.test_takeover import HOLD
from tests.process.small_disk import small_disk  # noqa: F401

pytestmark = pytest.mark.slow

PIPELINE = f"""
    stages:
      first: {{cli: fake, prompt: hi}}
      long: {{needs: first, cli: fake, prompt: "[[sh:{HOLD}; echo work >> work.txt; seq LINES]]"}}
      last: {{needs: long, run: "cat work.txt; printf %s {{{{ stages.long.text }}}} | wc -l | tr -d ' '"}}
"""


@pytest.fixture
def disk(either, small_disk):  # noqa: F811
    """Holds the project's `.loom`, for loom and its stages alone: the test sees it at `disk.path`."""
    state = either.root / ".loom"
    state.mkdir()
    subprocess.run([*small_disk.enter, "mount", "--bind", small_disk.mount_point, state], check=True)
    return small_disk


def up(project, disk):
    command = [*disk.enter, f"--wdns={project.root}", LOOM, "up"]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=project.env, **options)


def fails(engine, words):
    out, err = engine.communicate(timeout=60)
    assert (engine.returncode, out) == (1, ""), err
    assert words in err and "Traceback" not in err


@pytest.mark.parametrize(("either", "lines"), [("worktree", 100_000), ("in-place", 2000)], indirect=["either"])
def test_a_disk_that_fills_under_an_agent(either, disk, lines):
    either.pipeline(PIPELINE.replace("LINES", str(lines)))
    engine = up(either, disk)
    try:
        either.wait_for("began")
        disk.fill()
    finally:
        (either.outside / "go").touch()
    fails(engine, "No space left on device")
    either.loom("check", code=1)
    fails(up(either, disk), "No space left on device")
    disk.free()
    out, err = up(either, disk).communicate(timeout=60)
    assert out == f"work\n{lines}\n", err
    assert either.new_calls() == ["first", "long"]


def test_a_read_only_state_folder(either, disk):
    def remount(how):
        subprocess.run([*disk.enter, "mount", "-o", f"remount,bind,{how}", either.root / ".loom"], check=True)

    either.pipeline("stages: {a: {cli: fake, prompt: one}}")
    for prompt in ("one", "two"):
        either.edit("one", prompt)
        remount("ro")
        fails(up(either, disk), "Read-only file system")
        assert either.new_calls() == []
        remount("rw")
        assert up(either, disk).communicate(timeout=60)[0] == "done\n"
        assert either.new_calls() == ["a"]
