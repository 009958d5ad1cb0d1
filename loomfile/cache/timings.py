"""Taking what test runners and build tools print anew each time out of a text, for keys.

A duration is dropped only from a line that has the shape of a tool's. "Set the timeout to 30s" is a task, and a doubt
costs a call rather than a stale reply.
"""

import re

_UNIT = r"(?:[nuµμm]?s|(?:milli)?sec(?:ond)?s?|m|min(?:ute)?s?|h)"
_AMOUNT = r"\d{1,9}(?:[.,]\d{1,12})?"
_TIME = rf"(?:{_AMOUNT} ?{_UNIT}[, ]{{0,2}}(?=\d)){{0,2}}{_AMOUNT} ?{_UNIT}\b"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d)?(?:\.\d{1,9})?"
_FRACTION = r"\d{1,9}\.\d{1,12}"
# People write whole seconds and minutes, and tools measure more finely.
_MEASURED = rf"(?:(?:\d+ ?m(?:in)? ?)?{_FRACTION} ?{_UNIT}\b|\d{{1,9}} ?[nuµμm]s\b|[\d:]{{4,8}}\.\d+)"
_VERDICT = r"(?:done|finished|completed?|built|compiled|succeeded|successful(?:ly)?|passed|failed|up to date)"
_TOOL_LINE = re.compile(
    "|".join(
        [
            rf"\b(?:\d+ (?:passed|failed|errors?|warnings?|skipped|deselected|x\w+ed)|no tests ran) in {_TIME}",
            rf"\b(?:ran|added|audited|installed|resolved|prepared|checked|formatted) \d+ \w+ in {_TIME}",
            rf"^\W*(?:build )?{_VERDICT}(?: successfully)? in {_TIME}",
            rf"\b(?:{_VERDICT}|target\(s\)|took|elapsed:?)(?: in| after)? +{_MEASURED}",
            rf"^\W*(?:total )?(?:test )?(?:time|duration|run ?time)(?: taken| elapsed| \(real\))?[:= \t]+{_MEASURED}",
            rf"^(?:real|user|sys)\s+(?:{_MEASURED}|{_FRACTION})$|^\W*duration_ms:? [\d.]+$|^ +start at +{_CLOCK}$",
            rf"^\s*(?:[✓✔×✕✖✗✘❯▶]|(?:--- )?(?-i:PASS|FAIL|SKIP)\b|\d+ passing\b).*[ (\[]{_TIME}[)\]]?$",
            rf"^\s*(?-i:PASS|FAIL) \[ *{_MEASURED}\]|^(?:ok|FAIL) *\t\S+\t{_MEASURED}",
            rf"^{_MEASURED} (?:call|setup|teardown) |^ *\d+/\d+ Test +#\d+: ",
        ]
    ),
    re.IGNORECASE,
)
_DURATION = re.compile(rf"(?<![\w.,:])(?:{_TIME}|{_CLOCK}(?![\d:])|{_FRACTION})")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PADDING = re.compile(r"={2,}| {2,}")  # its width follows that of the time
# Python's addresses of objects, and pytest's numbered folders.
_BY_CHANCE = re.compile(r"(?<= at 0x)[0-9a-f]{8,16}(?=>)|(?<=/pytest-)\d+(?=/)")
_LONGEST_LINE = 500


def without_timings(text: str) -> str:
    lines = _BY_CHANCE.sub("", text).split("\n")
    return "\n".join(_untimed(line) if _is_a_tools(line) else line for line in lines)


def _is_a_tools(line: str) -> bool:
    plain = _COLOUR.sub("", line).rstrip()
    return len(plain) <= _LONGEST_LINE and bool(_DURATION.search(plain) and _TOOL_LINE.search(plain))


def _untimed(line: str) -> str:
    line = _DURATION.sub("<time>", _COLOUR.sub("", line)).replace("<time> (<time>)", "<time>")
    return _PADDING.sub(lambda found: found[0][0], line)
