from collections import Counter
from datetime import UTC, datetime

import pytest

from coldfold_common.errors import UsageError
from coldfold_placement.retention import (
    RetentionCalendar,
    compute_retention_terms,
    parse_calendar,
    select_kept,
)

DAY = 86_400
MONDAY = datetime(2029, 1, 1, 3, tzinfo=UTC).timestamp()
CALENDAR = RetentionCalendar(daily=7, weekly=4, monthly=12, yearly=5)


def compute_levels(days, calendar=CALENDAR):
    earlier, levels = [], {}
    for day in days:
        terms = compute_retention_terms(calendar, MONDAY + day * DAY, earlier, zone=UTC)
        earlier.append((MONDAY + day * DAY, terms.expires))
        levels[day] = terms.level
    return levels


def test_the_first_snapshot_of_a_period_represents_it():
    levels = compute_levels(range(366))
    assert [levels[day] for day in (0, 1, 7, 31, 365)] == ["yearly", "daily", "weekly", "monthly", "yearly"]
    assert Counter(levels.values())["monthly"] == 11


def test_a_missed_day_does_not_lose_the_week_or_the_month():
    assert compute_levels([0, 9, 10, 33]) == {0: "yearly", 9: "weekly", 10: "daily", 33: "monthly"}


def test_a_second_snapshot_in_a_day_is_kept_for_a_day():
    terms = compute_retention_terms(CALENDAR, MONDAY + 60, [(MONDAY, None)], zone=UTC)
    assert (terms.level, terms.expires) == (None, MONDAY + 60 + DAY)


def test_a_short_lived_snapshot_does_not_represent_the_year():
    assert (
        compute_retention_terms(CALENDAR, MONDAY + 60, [(MONDAY, MONDAY + DAY)], zone=UTC).level == "yearly"
    )


def test_longer_kept_snapshots_get_lower_rates():
    terms = compute_retention_terms(RetentionCalendar(daily=7, weekly=4), MONDAY, [], 2.0, UTC)
    assert (terms.expires, terms.restores_per_year) == (MONDAY + 28 * DAY, 0.5)


def test_forget_keeps_the_newest_of_each_period_that_has_one():
    days = [0, 6, 7, 8, 8.5, 40]
    reasons = select_kept(
        [MONDAY + day * DAY for day in days], RetentionCalendar(daily=2, weekly=3), last=1, zone=UTC
    )
    assert reasons == [[], ["weekly"], [], [], ["daily", "weekly"], ["last", "daily", "weekly"]]


def test_within_counts_from_the_newest_snapshot():
    assert select_kept([0, 2 * DAY, 3 * DAY], RetentionCalendar(), within_seconds=DAY) == [
        [],
        ["within"],
        ["within"],
    ]


def test_a_policy_that_keeps_nothing_is_refused():
    with pytest.raises(UsageError, match="every snapshot"):
        select_kept([0.0], RetentionCalendar())


def test_calendar_syntax_variants_are_parsed():
    assert parse_calendar(" Daily = 7, weekly=4; MONTHLY=12 yearly=5,") == CALENDAR


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("daily=0", "nothing"),
        ("hourly=3", "hourly"),
        ("daily=1,daily=2", "twice"),
        ("yearly=5000", "1,000"),
        ("", "such as"),
    ],
)
def test_invalid_calendars_are_rejected(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_calendar(text)
