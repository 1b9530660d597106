"""Parses durations, dates and sizes from user input."""

import re
from datetime import datetime, timedelta

from coldfold_common.errors import UsageError

DAY_SECONDS = 86_400.0
MAX_DURATION_SECONDS = 1000 * 365.25 * DAY_SECONDS

# Months and years are rounded up, so that "1y" never ends before the same date next year.
_UNIT_SECONDS = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1.0),
        ("min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", DAY_SECONDS),
        ("w wk wks week weeks", 7 * DAY_SECONDS),
        ("mo month months", 31 * DAY_SECONDS),
        ("y yr yrs year years", 366 * DAY_SECONDS),
    )
    for name in names.split()
}
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,18})?)"
_TERM = rf"{_NUMBER}\s*([a-z]+)\s*"
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%Y/%m/%d", "%Y-%m-%d")


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "36h", "30 days" or "1y6mo"."""
    normalized = text.strip().lower()
    if normalized == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_TERM})+", normalized):
        raise UsageError(
            f"{text!r} is not a duration: write a number and a unit, such as 36h, 30d, 6mo or 1y"
        )
    seconds = 0.0
    for amount, unit in re.findall(_TERM, normalized):
        if unit == "m":
            raise UsageError(f"{text!r} could mean minutes or months: write {amount}min or {amount}mo")
        if unit not in _UNIT_SECONDS:
            raise UsageError(f"{text!r} has the unknown unit {unit!r}: use s, min, h, d, w, mo or y")
        seconds += float(amount) * _UNIT_SECONDS[unit]
    if seconds > MAX_DURATION_SECONDS:
        raise UsageError(f"{text!r} is longer than the limit of 1,000 years")
    return seconds


def parse_keep(text: str, now: float) -> float | None:
    """Return the expiry timestamp for a duration from `now` or for a date, or None for "forever"."""
    normalized = text.strip()
    if normalized.lower() == "forever":
        return None
    if re.fullmatch(f"0|(?:{_TERM})+", normalized.lower()):
        if not (seconds := parse_duration(normalized)):
            raise UsageError(f"{text!r} would expire the snapshot at once: give a longer time, or 'forever'")
        return now + seconds
    try:
        timestamp = parse_date(normalized)
    except UsageError as error:
        raise UsageError(f"{error}; or give a duration, such as 30d") from error
    if ":" not in normalized:
        timestamp += timedelta(days=1)  # A date is kept to its end.
    if timestamp.timestamp() <= now:
        raise UsageError(f"{text!r} is in the past")
    return timestamp.timestamp()


def parse_date(text: str) -> datetime:
    """Parse a date, in local time unless it has an offset. An ambiguous one (03/04/2031) is refused."""
    normalized = " ".join(text.replace(",", " ").split())
    for date_format in (None, *_NAMED_MONTH_FORMATS):
        try:
            timestamp = (
                datetime.strptime(normalized, date_format)
                if date_format
                else datetime.fromisoformat(normalized.upper())
            )
        except ValueError:
            continue
        if not 1970 <= timestamp.year <= 3000:
            raise UsageError(f"{text!r} is not between the years 1970 and 3000")
        return timestamp
    raise UsageError(f"{text!r} is not a clear date: write it as year-month-day, such as 2031-12-31")


def parse_size(text: str) -> int:
    """Return the bytes in "16MiB" or "2.5 TB". As in cloud billing, every unit is a power of 1,024."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtpe])(?:i?b|i)?|b|bytes)?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size: write a number and a unit, such as 16MiB or 2.5TiB")
    return round(float(match[1]) * (1 << 10 * " kmgtpe".index(match[2] or " ")))


def parse_bandwidth(limit: str | None) -> int | None:
    """Return bytes a second, or None for no limit. A bare number is refused: restic reads it as KiB."""
    if limit is None:
        return None
    if limit.strip().replace(".", "").isdigit():
        raise UsageError(f"the bandwidth limit {limit!r} needs a unit, such as 500KiB or 10MiB (a second)")
    return parse_size(limit.strip().lower().removesuffix("/s"))
