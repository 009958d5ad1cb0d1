"""Reads the time at which a usage limit ends from a CLI's error message."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

# Only a limit that "resets", or a usage limit. "Try again in 2s" after a burst of requests is a matter for a retry.
_AFTER = re.compile(
    r"(?:resets? (?:in|after)|usage limit.*try again in) ~?((?:[\d.]+ ?[dhms][a-z]*(?:,| and)? ?)+)", re.I | re.S
)
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|[dhms])", re.I)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
# Codex: "try again at 7:22 PM", "… at Jan 7th, 2027 12:55 AM". Claude: "resets 7pm (UTC)", "resets Jan 7, 7pm (UTC)".
_AT = re.compile(
    r"(?:try again at|resets(?: at)?) (?:(?P<month>[a-z]{3}) (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?:(?P<year>\d{4}),? )?)?"
    r"(?:at )?(?P<hour>\d\d?)(?::(?P<minute>\d\d))?\s?(?P<half>[ap])m\b(?: \((?P<zone>[\w/+-]+)\))?",
    re.I,
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def reset_time(message: str, now: float) -> float | None:
    """Returns the Unix time that the message gives, if any. `now` is when the CLI said it."""
    if found := _AFTER.search(message):
        amounts = [float(amount) * _SECONDS[unit.lower()] for amount, unit in _AMOUNT.findall(found[1])]
        return now + sum(amounts) if amounts else None
    if found := _AT.search(message):
        with suppress(ValueError, KeyError, OSError, OverflowError):  # no such date or zone
            return _time_of_day(found, now)
    return None


def _time_of_day(found: re.Match[str], now: float) -> float:
    """Returns the end of the minute that is named, since the CLIs leave out the seconds. The default zone is local."""
    today = datetime.fromtimestamp(now, ZoneInfo(found["zone"]) if found["zone"] else None)
    hour = int(found["hour"]) % 12 + (12 if found["half"].lower() == "p" else 0)
    named = today.replace(hour=hour, minute=int(found["minute"] or 0), second=0, microsecond=0)
    if found["month"]:
        month = _MONTHS.index(found["month"].lower()) + 1
        year = int(found["year"] or today.year + (month < today.month))
        named = named.replace(year=year, month=month, day=int(found["day"]))
    elif today - named > timedelta(hours=1):  # less may be a clock that is off
        named += timedelta(days=1)
    return named.timestamp() + 60
