import pytest

from loomfile.cache.timings import without_timings


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("=== 1 failed, 2 passed in 0.32s ===", "=== 1 failed, 2 passed in 11.07s ==="),
        ("1 failed in 65.20s (0:01:05)", "1 failed in 71.02s (0:01:11)"),
        ("Ran 3 tests in 0.001s", "Ran 3 tests in 0.120s"),
        ("--- FAIL: TestCart (0.00s)\nFAIL\tshop/cart\t0.004s", "--- FAIL: TestCart (0.02s)\nFAIL\tshop/cart\t0.310s"),
        ("  ✓ adds (3 ms)\nTime:        1.2 s", "  ✓ adds (11 ms)\nTime:        0.98 s"),
        ("test result: FAILED. 1 failed; finished in 0.01s", "test result: FAILED. 1 failed; finished in 2.50s"),
        ("# duration_ms 41.27", "# duration_ms 52.1"),
        (f"{' 1 passed in 9.98s ':=^80}", f"{' 1 passed in 10.02s ':=^80}"),
        ("1 failed in 59.20s", "1 failed in 61.02s (0:01:01)"),
        ("\x1b[31m1 failed\x1b[0m in 0.32s", "\x1b[31m1 failed\x1b[0m in 0.41s"),
        ("1/1 Test #1: a ....***Failed    9.98 sec", "1/1 Test #1: a ....***Failed   10.02 sec"),
        ("BUILD FAILED in 3s", "BUILD FAILED in 1m 4s"),
        (
            "Finished in 0.01 seconds (files took 0.1 seconds)",
            "Finished in 0.3 seconds (files took 0.2 seconds)",
        ),
        ("  2 passing (8ms)", "  2 passing (1s)"),
        ("self = <Cart object at 0x7f01a2b3c4d0>", "self = <Cart object at 0x7fe9d8c7b6a0>"),
        ("real\t0m1.204s", "real\t0m0.998s"),
    ],
)
def test_two_runs_of_a_tool_read_alike(first, second):
    assert without_timings(first) == without_timings(second)


@pytest.mark.parametrize(
    "text",
    [
        "Set the timeout to 30s.",
        "Retry after 5 minutes.",
        "assert 0.32 == 0.33",
        "app.py:12:40: unused",
        "Meet at 10:30",
        "session timeout (30s)",
        "Downtime start time: 02:00",
        "Failed logins must unlock after 5 minutes",
        "token duration = 15m",
        "Duration: 30m",
        "price per user: 9.99",
        "The job must be done in 30s.",
    ],
)
def test_a_duration_that_says_something_counts(text):
    assert without_timings(text) == text
