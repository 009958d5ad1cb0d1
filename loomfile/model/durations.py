"""Durations and times as people write them: 90, 90s, 1h30m."""

import re
import time

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]+)?) ?"
DURATION = rf"{_AMOUNT}|({_AMOUNT}(ms|s|m|h|d) ?)+"
DURATION_HINT = "Write seconds, or units: 90, 90s, 10m, 1h30m."


def to_seconds(written: str) -> float | None:
    """Returns the duration in seconds, or None if the text is not one."""
    if not re.fullmatch(DURATION, written := written.strip()):
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT + "(ms|[smhd]?)", written))


def in_words(seconds: float) -> str:
    """Returns a duration as a pipeline file would have it."""
    return f"{seconds / 60:g}m" if seconds >= 60 and not seconds % 60 else f"{seconds:g}s"


def clock_time(moment: float) -> str:
    """Returns a Unix time as the local time, with the date unless that is today's."""
    is_today = time.localtime(moment)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M %Z" if is_today else "%Y-%m-%d %H:%M %Z", time.localtime(moment))
