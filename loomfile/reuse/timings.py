"""Taking the times that test runners and build tools print out of a text, for keys.

A duration counts as such a time only by the words around it: "set the timeout to 30s" is a task, and has to count.
"""

import re

_UNIT = r"(?:[nuµμm]?s|(?:milli)?sec(?:ond)?s?|m|min(?:ute)?s?|h)"
_AMOUNT = r"\d{1,9}(?:[.,]\d{1,12})?"
_DURATION = re.compile(
    rf"(?<![\w.,:])(?:(?:{_AMOUNT} ?{_UNIT}[, ]{{0,2}}(?=\d)){{0,2}}{_AMOUNT} ?{_UNIT}\b"
    rf"|\d{{1,2}}:\d\d(?::\d\d)?(?:\.\d{{1,9}})?(?![\d:])|\d{{1,9}}\.\d{{1,12}})"
)
_AFTER_LABEL = re.compile(r"(?:\b(?:took|elapsed|time|duration(?:_ms)?|real|user|sys)|\btime taken)[\"':= \t]+\Z", re.I)
_AFTER_VERDICT = re.compile(
    r"\b(?:passed|failed|skipped|errors?|warnings?|ran|done|finished|completed?|built|compiled|succeeded|successful"
    r"|successfully|checked|added|audited|installed|resolved|prepared|up to date|runs?)\b[^\n]*\b(?:in|after) +\Z",
    re.I,
)
_LOOK_BEHIND = 100


def without_timings(text: str) -> str:
    return _DURATION.sub(lambda found: "<time>" if _is_timing(found) else found[0], text)


def _is_timing(found: re.Match[str]) -> bool:
    before = found.string[max(0, found.start() - _LOOK_BEHIND) : found.start()].rpartition("\n")[2]
    before = re.sub(r"\x1b\[[\d;]*m", "", before)
    after = found.string[found.end() : found.end() + 12]
    if _AFTER_LABEL.search(before):
        return True
    if found[0].replace(".", "").isdigit():  # a number with no unit
        return False
    if _AFTER_VERDICT.search(before) or (before.endswith(("(", "[")) and after.startswith((")", "]"))):
        return True
    if ":" in found[0]:  # elsewhere that is a time of day, or a line and a column
        return False
    is_column = before.endswith("\t")  # go test
    is_slowest = not before and after.startswith((" call ", " setup ", " teardown "))  # pytest --durations
    is_test_line = bool(re.match(r"\s*[✓✔×✗✘❯]", before)) or bool(re.search(r"\b(?:Passed|PASS|FAIL)\W+\Z", before))
    is_phase = bool(re.match(r"\s*(?:Duration|Time|Finished in)\b", before))  # "Duration 1s (collect 20ms, ...)"
    return is_column or is_slowest or is_test_line or is_phase
