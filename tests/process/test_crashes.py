import resource
import signal
import sys
import time

import pytest
import trio

from loomfile.process.jobs import probe
from tests.process.support import (
    AWAIT_STRAY,
    STRAYS,
    Bench,
    is_gone,
    linux_only,
    on_bench,
    until,
)


@on_bench
async def test_jobs_outlive_the_engine_and_are_taken_over(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    finishing = await bench.start("./idle finishing; exit 7")
    stopped = await bench.start(["./idle", "stopped"])
    late = await bench.start(["./idle", "late"], timeout=0.3)
    bound = await bench.start(["./idle", "bound"], stop_with_engine=True)
    bench.keeper.close()
    heir = bench.new_keeper()
    assert (await heir.wait(bound)).cause == "stopped"
    assert (await heir.wait(late)).cause == "timeout"
    assert (await heir.stop(stopped)).cause == "stopped"
    assert probe(finishing) is None
    bench.release()
    assert (await heir.wait(finishing))[:2] == (7, "exit")
    await until(lambda: is_gone(keeper.pid))


@pytest.mark.parametrize("engine_dies", [False, True])
@on_bench
async def test_companions_last_as_long_as_their_job(bench: Bench, engine_dies: bool) -> None:
    service = await bench.start(["./idle", "service"], stop_with_engine=True)
    loose = await bench.start(["./idle", "loose"], stop_with_engine=True)
    folder = await bench.start(["./idle", "job"], companions=[service])
    await bench.process("service")
    job = await bench.process("job")
    if engine_dies:
        bench.keeper.close()
        await bench.keeper.wait(loose)
    assert probe(service) is None
    job.terminate()
    await bench.keeper.wait(folder)
    assert probe(service).cause == "stopped"  # type: ignore[union-attr]
    assert bench.is_gone("service")


@on_bench
async def test_a_killed_engine_leaves_its_job_but_not_its_pipes(bench: Bench) -> None:
    job = bench.job(["./idle", "job"])
    engine = (
        "import os, trio; from pathlib import PosixPath\n"
        "from loomfile.process.runner import Keeper, ProcessSpec\n"
        f"keeper = Keeper(os.environ); trio.run(keeper.start, {job!r}); os.kill(os.getpid(), 9)"
    )
    done = await trio.run_process([sys.executable, "-c", engine], capture_stdout=True, check=False)
    assert done.returncode == -signal.SIGKILL
    await bench.process("job")
    bench.release()
    assert (await bench.keeper.wait(job.folder))[:2] == (0, "exit")


@pytest.mark.parametrize("engine_dies", [False, True])
@on_bench
async def test_a_killed_keepers_jobs_are_lost_and_swept(bench: Bench, engine_dies: bool) -> None:
    keeper = await bench.keeper_process()
    service = await bench.start(["./idle", "service"], stop_with_engine=True)
    folder = await bench.start(STRAYS["double fork"] + AWAIT_STRAY + "./idle job", companions=[service])
    await bench.process("job")
    await bench.process("service")
    if engine_dies:
        bench.keeper.close()
        bench.keeper = bench.new_keeper()
    keeper.kill()
    assert (await bench.keeper.wait(folder)).cause == "lost"
    assert bench.is_gone("job") and bench.is_gone("stray")
    await until(lambda: bench.is_gone("service"))
    assert (await bench.keeper_process()).pid != keeper.pid


@on_bench
async def test_a_keeper_that_died_unnoticed_is_replaced(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    keeper.kill()
    while not is_gone(keeper.pid):
        time.sleep(0.01)  # blocks, so that `serve` cannot notice
    assert (await bench.run("true"))[:2] == (0, "exit")


@on_bench
async def test_a_job_that_its_keeper_never_saw_is_unstarted(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    keeper.suspend()
    try:
        folder = await bench.start("true")
        assert probe(folder) is None
    finally:
        keeper.kill()
    assert (await bench.keeper.wait(folder)).cause == "unstarted"
    assert (await bench.keeper.stop(bench.root / "nowhere")).cause == "unstarted"


@linux_only
@on_bench
async def test_an_end_is_recorded_once_the_disk_has_room(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    folder = await bench.start("./idle job; exit 5")
    await bench.process("job")
    room = (folder / "status").stat().st_size + 3
    before = resource.prlimit(keeper.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        bench.release()
        end = await bench.keeper.wait(folder)
        assert (end.code, probe(folder)) == (5, None)
        # Naming a companion makes this job's status too long to take the line that says it started.
        unrecordable = await bench.start("touch ran", companions=[folder])
        assert (await bench.keeper.wait(unrecordable)).cause == "unstarted"
        assert not (bench.root / "ran").exists()
        bench.keeper.close()
    finally:
        resource.prlimit(keeper.pid, resource.RLIMIT_FSIZE, before)
    assert await bench.new_keeper().wait(folder) == end
