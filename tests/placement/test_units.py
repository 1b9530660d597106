from datetime import UTC, datetime

import pytest

from coldfold_common.errors import UsageError
from coldfold_common.units import parse_duration, parse_keep, parse_size

DAY = 86_400
NOW = datetime(2030, 6, 1, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "days"),
    [("36h", 1.5), (" 30 Days", 30), ("2w", 14), ("1.5d", 1.5), ("6mo", 186), ("1y 1d", 367)],
)
def test_durations(text, days):
    assert parse_duration(text) == days * DAY
    assert parse_keep(text, NOW) == NOW + days * DAY


def test_zero_is_a_duration_but_no_retention():
    assert parse_duration("0s") == 0
    with pytest.raises(UsageError, match="expire the snapshot at once"):
        parse_keep("0s", NOW)


@pytest.mark.parametrize(
    "text", ["2031-12-31", "31 Dec 2031", "December 31, 2031", "2031/12/31", "31-dec-2031"]
)
def test_a_date_is_kept_to_its_end(text):
    assert parse_keep(text, NOW) == datetime(2032, 1, 1).timestamp()


def test_a_time_and_forever():
    assert parse_keep("2030-06-01T02:00:00+01:00", NOW) == NOW + 3600
    assert parse_keep("Forever", NOW) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6m", "minutes or months"),
        ("30", "30d"),
        ("-1d", "30d"),
        ("3 fortnights", "unknown unit"),
        ("03/04/2031", "year-month-day"),
        ("2031-02-30", "year-month-day"),
        ("2020-01-01", "past"),
        ("9999-12-31", "3000"),
        ("5000y", "1,000 years"),
    ],
)
def test_ambiguous_values_are_rejected(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_keep(text, NOW)


def test_sizes():
    assert [parse_size(text) for text in ("512", "16MiB", "16 mb", "2.5T")] == [
        512,
        16 << 20,
        16 << 20,
        5 << 39,
    ]
    for text in ("1,5GB", "-1", "", "1e9", "16 MiB extra"):
        with pytest.raises(UsageError, match="not a size"):
            parse_size(text)
