import pytest
import trio

from loomfile.process.jobs import probe
from tests.process.support import (
    AWAIT_STRAY,
    HIDDEN_STRAY,
    SETSID,
    STRAYS,
    Bench,
    linux_only,
    on_bench,
    until,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ending", ["exit", "stopped"])
@pytest.mark.parametrize("stray", STRAYS)
@on_bench
async def test_no_descendant_outlives_its_job(bench: Bench, platform: None, stray: str, ending: str) -> None:
    other = await bench.start(["./idle", "other"])
    folder = await bench.start(STRAYS[stray] + AWAIT_STRAY + ("./idle job" if ending == "stopped" else ""))
    if ending == "stopped":
        await bench.process("job")
        await bench.keeper.stop(folder)
    assert (await bench.keeper.wait(folder)).cause == ending
    assert bench.is_gone("stray")
    assert probe(other) is None


@linux_only
@on_bench
async def test_a_stray_with_no_trace_of_its_job_ends_with_that_job_only(bench: Bench) -> None:
    await bench.start(["./idle", "other"])
    owner = await bench.start(HIDDEN_STRAY + AWAIT_STRAY + "./idle job")
    await bench.process("job")
    await bench.run("sleep 60 &")
    assert not bench.is_gone("stray")
    await bench.keeper.stop(owner)
    assert bench.is_gone("stray")


@linux_only
@on_bench
async def test_a_stray_that_sheds_every_mark_ends_with_the_last_job(bench: Bench) -> None:
    await bench.run(f"ulimit -Sx unlimited; {HIDDEN_STRAY}{AWAIT_STRAY}")
    assert bench.is_gone("stray")


@on_bench
async def test_exiting_0_on_sigterm_is_no_success(bench: Bench) -> None:
    folder = await bench.start("trap 'sleep 0.1; echo tidied; exit 0' TERM; ./idle job & wait")
    await bench.process("job")
    assert (await bench.keeper.stop(folder))[:2] == (0, "stopped")
    assert (folder / "stdout").read_text() == "tidied\n"
    assert (await bench.run("trap 'exit 0' TERM; ./idle late & wait", timeout=0.3))[1] == "timeout"


@on_bench
async def test_what_ignores_sigterm_is_killed(bench: Bench) -> None:
    folder = await bench.start(f"trap '' TERM; {SETSID} ./idle stray & ./idle job")
    await bench.process("job")
    await bench.process("stray")
    assert (await bench.keeper.stop(folder))[:2] == (137, "stopped")
    assert bench.is_gone("job") and bench.is_gone("stray")


@on_bench
async def test_a_job_that_exited_before_the_stop_keeps_its_result(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    folder = await bench.start(["./idle", "job"])
    await bench.process("job")
    keeper.suspend()
    try:
        bench.release()
        await until(lambda: bench.is_gone("job"))
        with trio.move_on_after(0.01):
            await bench.keeper.stop(folder)
    finally:
        keeper.resume()
    assert (await bench.keeper.stop(folder))[:2] == (0, "exit")
