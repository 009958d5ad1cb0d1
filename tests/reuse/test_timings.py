import pytest

from loomfile.reuse.timings import without_timings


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
    ],
)
def test_a_duration_that_says_something_counts(text):
    assert without_timings(text) == text
