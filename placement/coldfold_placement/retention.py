"""Calendar policies: a new snapshot's expiry and restore rate, and what `forget` keeps."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from msgspec import Struct

from coldfold_common.errors import UsageError
from coldfold_common.units import DAY_SECONDS, MAX_DURATION_SECONDS

SERIES_RESTORES_PER_YEAR = 1.0
"""The default restore rate of a series."""


class _CalendarLevel(NamedTuple):
    name: str
    days: int
    period: Callable[[datetime], object]


_LEVELS = (
    _CalendarLevel("daily", 1, datetime.toordinal),
    _CalendarLevel("weekly", 7, lambda date: date.isocalendar()[:2]),
    _CalendarLevel("monthly", 31, lambda date: (date.year, date.month)),
    _CalendarLevel("yearly", 366, lambda date: date.year),
)


class RetentionCalendar(Struct, frozen=True):
    """For how many days, weeks, months and years one snapshot per period is kept."""

    daily: int = 0
    weekly: int = 0
    monthly: int = 0
    yearly: int = 0

    def __post_init__(self) -> None:
        for level in _LEVELS:
            if not 0 <= getattr(self, level.name) * level.days * DAY_SECONDS <= MAX_DURATION_SECONDS:
                raise UsageError(f"the {level.name} count must be at least 0 and span less than 1,000 years")


class RetentionTerms(NamedTuple):
    """The expiry time and the restore rate that a calendar assigns to a new snapshot."""

    expires: float
    restores_per_year: float
    level: str | None
    """The longest period that the snapshot represents, or None if every period already has a snapshot."""


def parse_calendar(text: str) -> RetentionCalendar:
    """Parse text such as "daily=7,weekly=4". At least one count must be above zero."""
    counts: dict[str, int] = {}
    for term in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(",; ")):
        match = re.fullmatch(r"(daily|weekly|monthly|yearly)=([0-9]{1,9})", term)
        if not match:
            raise UsageError(f"{term!r} is not part of a calendar such as daily=7,weekly=4,monthly=12")
        if match[1] in counts:
            raise UsageError(f"the calendar {text!r} gives {match[1]} twice")
        counts[match[1]] = int(match[2])
    if not any(counts.values()):
        raise UsageError(f"the calendar {text!r} would keep nothing")
    return RetentionCalendar(**counts)


def estimate_restores_per_year(earlier_snapshots: int) -> float:
    """Return a snapshot's fraction of its series' rate. Fixed rates would sum until old data looked hot."""
    return SERIES_RESTORES_PER_YEAR / (earlier_snapshots + 1)


def compute_retention_terms(
    calendar: RetentionCalendar,
    now: float,
    earlier: Sequence[tuple[float, float | None]],
    restores_per_year: float | None = None,
    zone: tzinfo | None = None,
) -> RetentionTerms:
    """Assign a snapshot created at `now` to the longest calendar period that has no snapshot yet.

    `earlier` contains (created, expires) of the series' restorable snapshots.
    `restores_per_year` is the rate of the snapshots that are kept shortest. Most restores are of recent
    snapshots, so one that is kept ten times as long gets a tenth of the rate.
    """
    today = datetime.fromtimestamp(now, zone)
    lifetimes = [(level, getattr(calendar, level.name) * level.days * DAY_SECONDS) for level in _LEVELS]
    keep_seconds, level_name = 0.0, None
    for level, seconds in lifetimes:
        has_snapshot = any(
            (expires is None or expires - created > seconds - 1)
            and level.period(datetime.fromtimestamp(created, zone)) == level.period(today)
            for created, expires in reversed(earlier)
            if now - created <= (level.days + 1) * DAY_SECONDS
        )
        if seconds > keep_seconds and not has_snapshot:
            keep_seconds, level_name = seconds, level.name
    keep_seconds = max(keep_seconds, DAY_SECONDS)
    min_seconds, count = min((s, getattr(calendar, level.name)) for level, s in lifetimes if s)
    if restores_per_year is None:
        restores_per_year = SERIES_RESTORES_PER_YEAR / count
    restores_per_year *= min(min_seconds / keep_seconds, 1.0)
    return RetentionTerms(now + keep_seconds, restores_per_year, level_name)


def select_kept(
    created: Sequence[float],
    calendar: RetentionCalendar,
    last: int = 0,
    within_seconds: float = 0.0,
    zone: tzinfo | None = None,
) -> list[list[str]]:
    """Return the rules that keep each snapshot of one series, oldest first. No rule means forget it.

    As in restic, a period keeps its newest snapshot, only periods with a snapshot count, and `within`
    is measured from the newest snapshot, so a system that stopped backing up loses nothing more.
    """
    if last < 0:
        raise UsageError(f"--keep-last is {last}; it must be at least 0")
    if not (last or within_seconds or calendar != RetentionCalendar()):
        raise UsageError("this policy would forget every snapshot; give at least one --keep rule above 0")
    newest_first = range(len(created))[::-1]
    reasons: list[list[str]] = [[] for _ in created]
    for rank, index in enumerate(newest_first):
        if rank < last:
            reasons[index].append("last")
        if within_seconds and created[-1] - created[index] <= within_seconds:
            reasons[index].append("within")
    for level in _LEVELS:
        periods: set[object] = set()
        for index in newest_first:
            period = level.period(datetime.fromtimestamp(created[index], zone))
            if period not in periods and len(periods) < getattr(calendar, level.name):
                periods.add(period)
                reasons[index].append(level.name)
    return reasons
