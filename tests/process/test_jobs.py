import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import trio

from loomfile.model.errors import LoomError
from loomfile.process import marks, runner
from loomfile.process.jobs import End, probe
from tests.process.support import (
    Bench,
    is_locked,
    on_bench,
)


@on_bench
async def test_a_job_gets_its_input_and_leaves_its_output(bench: Bench, platform: None) -> None:
    (bench.root / "input").write_text("in\n")
    script = "cat; echo $BASE $BOTH; printenv PWD; echo err >&2; exit 3"
    done = await bench.run(script, stdin=bench.root / "input", env={"BOTH": "own é"})
    assert done == (3, "exit", f"in\nbase own é\n{bench.root}\n", "err\n")
    assert await bench.run("cat; echo a; echo b >&2; echo c", merge_stderr=True) == (
        0,
        "exit",
        "a\nb\nc\n",
        "",
    )
    assert (await bench.run("kill -USR1 $$"))[:2] == (128 + signal.SIGUSR1, "exit")


@on_bench
async def test_the_program_is_found_on_the_jobs_path(bench: Bench, platform: None) -> None:
    (bench.root / "bin").mkdir()
    (bench.root / "bin/tool").write_text("#!/bin/sh\necho found\n")
    (bench.root / "bin/tool").chmod(0o755)
    assert (await bench.run(["tool"], env={"PATH": "bin"}))[2] == "found\n"
    assert (await bench.run(["bin/tool"]))[2] == "found\n"
    assert (await bench.run(["tool"]))[0] == 127


@pytest.mark.parametrize(
    ("argv", "fields", "code", "message"),
    [
        (["no-such-program"], {}, 127, "no-such-program: command not found"),
        (["./alive"], {}, 126, "Permission denied"),
        (["true"], {"cwd": Path("/no/such/folder")}, 126, "/no/such/folder"),
        (["true"], {"stdin": Path("/no/such/file")}, 126, "/no/such/file"),
        (["true", "a\0b"], {}, 126, "null"),
        (["true", "x" * 3_000_000], {}, 126, "too long"),
        ([], {}, 126, "empty"),
    ],
    ids=range(7),
)
@on_bench
async def test_a_job_that_cannot_start_says_why(
    bench: Bench, argv: list[str], fields: dict[str, Any], code: int, message: str
) -> None:
    done = await bench.run(argv, **fields)
    assert done[:2] == (code, "exit")
    assert message in done[3]
    assert (await bench.run("true"))[0] == 0


@on_bench
async def test_a_job_has_its_own_session_and_default_signals(bench: Bench, platform: None) -> None:
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    bench.keeper.prestart()
    signal.signal(signal.SIGHUP, previous)
    for number in (signal.SIGHUP, signal.SIGPIPE):
        assert (await bench.run(f"kill -{number:d} $$"))[0] == 128 + number
    await bench.start(["./idle", "job"])
    pid = (await bench.process("job")).pid
    assert os.getsid(pid) == pid


@on_bench
async def test_locks_are_held_until_the_end_and_not_inherited(bench: Bench) -> None:
    lock = bench.root / "lock"
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        folder = await bench.start(["./idle", "job"], hold=[file.fileno()])
    opened = {Path(file.path).name for file in (await bench.process("job")).open_files()}
    assert not opened & {"lock", "status"}
    assert is_locked(lock)
    assert probe(folder) is None
    await bench.keeper.stop(folder)
    assert not is_locked(lock)


@on_bench
async def test_cancelling_a_wait_leaves_the_job_running(bench: Bench) -> None:
    folder = await bench.start(["./idle", "job"])
    with trio.move_on_after(0.05):
        await bench.keeper.wait(folder)
    bench.release()
    assert (await bench.keeper.wait(folder))[:2] == (0, "exit")


@on_bench
async def test_many_jobs_at_once_each_get_their_own_end(bench: Bench) -> None:
    folders = [await bench.start(f"exit {code}", env={"PAD": "x" * 20_000}) for code in range(200)]
    assert [(await bench.keeper.wait(folder)).code for folder in folders] == list(range(200))
    assert (await bench.keeper_process()).num_fds() < 12


@on_bench
async def test_a_folder_serves_one_job_at_a_time(bench: Bench, monkeypatch: pytest.MonkeyPatch) -> None:
    job = bench.job("echo first; ./idle job")
    await bench.keeper.start(job)
    with monkeypatch.context() as patch, pytest.raises(LoomError, match="already running"):
        patch.setattr(runner, "_LOCK_TRIES", 1)
        await bench.keeper.start(job)
    await bench.new_keeper().stop(job.folder)
    await bench.keeper.start(job._replace(argv=["bash", "-c", "sleep 0.2; echo second"]))
    assert (await bench.keeper.wait(job.folder))[:2] == (0, "exit")
    assert (job.folder / "stdout").read_text() == "second\n"


@on_bench
async def test_a_job_may_delete_its_own_folder(bench: Bench) -> None:
    assert (await bench.keeper.wait(await bench.start("rm -r job0")))[:2] == (0, "exit")


@on_bench
async def test_an_outer_looms_marker_is_kept(bench: Bench, monkeypatch: pytest.MonkeyPatch) -> None:
    outer = marks.variable_for("outer")
    monkeypatch.setenv(marks.VARIABLE, outer)
    assert (await bench.run(["printenv", marks.VARIABLE]))[2].split()[:-1] == outer.split()


@on_bench
async def test_the_environment_stays_off_the_disk(bench: Bench) -> None:
    await bench.run("true", env={"TOKEN": "hunter2"})
    assert not any(b"hunter2" in path.read_bytes() for path in bench.root.glob("job*/*"))


def test_a_status_file_cut_anywhere_is_no_success(tmp_path: Path) -> None:
    whole = b"job 1a\nstarted\nended 0 exit 1.500000\n"
    for size in range(len(whole)):
        (tmp_path / "status").write_bytes(whole[:size])
        end = probe(tmp_path)
        assert end and end.code and end.cause == ("lost" if b"started\n" in whole[:size] else "unstarted")
    (tmp_path / "status").write_bytes(whole)
    assert probe(tmp_path) == End(0, "exit", 1.5)


@pytest.mark.parametrize(("module", "heavy"), [("jobs", "trio psutil"), ("keeper", "trio psutil typing re")])
def test_slow_imports_are_put_off(module: str, heavy: str) -> None:
    code = f"import sys; sys.path += sys.argv[1:]; import loomfile.process.{module}; print(*sys.modules)"
    root = str(Path(runner.__file__).parents[2])
    loaded = subprocess.check_output([sys.executable, "-ISc", code, root, *sys.path], text=True)
    assert not set(loaded.split()) & set(heavy.split())
