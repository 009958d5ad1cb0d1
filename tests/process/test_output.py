import errno
import resource

import pytest

from loomfile.process.jobs import probe
from tests.process.support import Bench, linux_only, on_bench, until


@on_bench
async def test_reopening_the_output_loses_nothing(bench: Bench, platform: None) -> None:
    script = "echo a; echo b >/dev/stdout; echo c >&2; echo d >/dev/stderr; echo e | tee /dev/stderr"
    assert await bench.run(script) == (0, "exit", "a\nb\ne\n", "c\nd\ne\n")
    assert await bench.run(script, merge_stderr=True) == (0, "exit", "a\nb\nc\nd\ne\ne\n", "")


@on_bench
async def test_direct_stdout_is_the_file_itself(bench: Bench) -> None:
    script = "test -f /dev/stdout && echo a; echo b >&2; echo c >/dev/stderr"
    assert await bench.run(script, direct_stdout=True) == (0, "exit", "a\n", "b\nc\n")
    assert (await bench.run("echo a; echo b >&2", direct_stdout=True, merge_stderr=True))[2] == "a\nb\n"


@on_bench
async def test_a_flood_arrives_whole_and_is_not_kept_in_memory(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    folder = await bench.start("head -c 100000000 /dev/zero; seq 200000 >&2")
    assert (await bench.keeper.wait(folder))[:2] == (0, "exit")
    assert (folder / "stdout").stat().st_size == 100_000_000
    assert (folder / "stderr").read_text().split() == [str(n) for n in range(1, 200_001)]
    assert keeper.memory_info().rss < 50_000_000
    (folder / "stdout").unlink()


@on_bench
async def test_output_is_relayed_with_no_engine(bench: Bench) -> None:
    folder = await bench.start("./idle job; seq 200000")
    await bench.process("job")
    bench.keeper.close()
    bench.release()
    assert (await bench.new_keeper().wait(folder))[:2] == (0, "exit")
    assert (folder / "stdout").read_text().endswith("\n200000\n")


@linux_only
@on_bench
async def test_an_outsider_with_the_pipe_does_not_hold_the_end_up(bench: Bench) -> None:
    folder = await bench.start("./idle job; echo last")
    with open(f"/proc/{(await bench.process('job')).pid}/fd/1", "w"):
        bench.release()
        assert (await bench.keeper.wait(folder))[:2] == (0, "exit")
    assert (folder / "stdout").read_text() == "last\n"


@pytest.mark.parametrize("then", ["room", "stop"])
@pytest.mark.parametrize("size", [20_000, 500_000], ids=["ended", "blocked"])
@on_bench
async def test_a_full_disk_holds_a_job_up(bench: Bench, small_disk, size: int, then: str) -> None:
    folder = small_disk.path / "job"
    folder.mkdir()
    await bench.keeper.start(bench.job(f"./idle job; head -c {size} /dev/zero")._replace(folder=folder))
    await bench.process("job")
    small_disk.fill()
    bench.release()
    with pytest.raises(OSError, match="stdout") as caught:
        await bench.keeper.wait(folder)
    assert (caught.value.errno, probe(folder)) == (errno.ENOSPC, None)
    if then == "stop":
        assert (await bench.keeper.stop(folder)).cause == "stopped"
    else:
        small_disk.free()
        await until(lambda: probe(folder))
        assert (await bench.new_keeper().wait(folder))[:2] == (0, "exit")
        assert (folder / "stdout").stat().st_size == size


@linux_only
@on_bench
async def test_output_that_can_never_be_written_is_no_success(bench: Bench) -> None:
    keeper = await bench.keeper_process()
    resource.prlimit(keeper.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    folder = await bench.start("seq 1000")
    with pytest.raises(OSError, match="too large"):
        await bench.keeper.wait(folder)
    assert (await bench.new_keeper().wait(folder)).cause == "stopped"


@on_bench
async def test_a_low_limit_on_open_files_binds_the_jobs_and_not_their_number(bench: Bench) -> None:
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, usual[1]))
    try:
        bench.keeper.prestart()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    folders = [await bench.start(["sleep", "60"], stop_with_engine=True) for _ in range(40)]
    assert await bench.run("ulimit -n") == (0, "exit", "128\n", "")
    assert all(probe(folder) is None for folder in folders)
