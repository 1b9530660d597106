import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coldfold_placement.demand import DemandForecast, build_demand, merge_demand_groups, merge_demand_ranges
from coldfold_placement.forecast import SnapshotStatistics, forecast_demand
from coldfold_placement.policy import make_policy

DAY = 86_400
POLICY = make_policy("aws")


def make_daily_series(count, keep_days, new_block_count, interval_seconds=DAY):
    times = [index * interval_seconds for index in range(count)]
    return [SnapshotStatistics(time, time + keep_days * DAY, 365.25, 1000, new_block_count) for time in times]


def forecast_newest(series):
    return forecast_demand(POLICY, series[-1].created, series[-1], series)


def test_older_snapshot_forecast_excludes_future_snapshots():
    series = make_daily_series(7, 7, 10)
    assert forecast_demand(POLICY, 6 * DAY, series[2], series) == pytest.approx((1, 3, 3, 0))


def test_first_snapshot_forecast_uses_its_retention_and_restore_rate():
    assert forecast_newest(make_daily_series(1, 7, 1000)) == pytest.approx((1, 7, 7, 0))


def test_snapshot_without_expiry_uses_horizon_days():
    assert forecast_newest([SnapshotStatistics(0, None, 0)]).keep_days == POLICY.horizon_days


@pytest.mark.parametrize(("new_block_count", "later_snapshots"), [(100, 9), (500, 1)])
def test_newest_snapshot_forecast_follows_change_rate(new_block_count, later_snapshots):
    forecast = forecast_newest(make_daily_series(8, 7, new_block_count))
    assert forecast.keep_days == pytest.approx(7 + later_snapshots, rel=0.01)
    assert forecast.restores == pytest.approx(7 * (1 + later_snapshots), rel=0.01)


def test_a_burst_of_backups_is_not_projected_for_years():
    assert forecast_newest(make_daily_series(3, 365, 0, interval_seconds=1)).restores < 10 * 365


def test_inactive_system_extends_forecast_of_newest_snapshot():
    (last,) = series = make_daily_series(1, 7, 1000)
    assert forecast_demand(POLICY, 200 * DAY, last, series).keep_days == 200


SECONDS = st.floats(0, 1e9) | st.sampled_from([0.0, 1e-6, 1.0, DAY])


@given(
    st.lists(
        st.tuples(SECONDS, st.none() | SECONDS, st.integers(0, 9), st.none() | st.integers(0, 9)), min_size=1
    ),
    SECONDS,
)
def test_forecast_is_finite_for_any_history(rows, now):
    start = 1.8e9
    rows = sorted(rows, key=lambda row: row[0])
    series = [
        SnapshotStatistics(start + created, expires and start + expires, 1.0, block_count, new_block_count)
        for created, expires, block_count, new_block_count in rows
    ]
    assert all(
        math.isfinite(value) and value >= 0
        for value in forecast_demand(POLICY, start + now, series[-1], series)
    )


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 4), min_size=1, max_size=40), st.data())
def test_merge_ranges_matches_merge(rows, data):
    forecasts = [DemandForecast(*row) for row in rows]
    first = data.draw(st.integers(0, len(rows) - 1))
    end = data.draw(st.integers(first + 1, len(rows)))
    rates, days, restores, forecast_days = zip(*rows[first:end], strict=True)
    expected = [[end - first], [sum(rates)], [max(days)], [sum(restores)], [sum(forecast_days)]]
    assert (
        np.array(merge_demand_groups(build_demand(forecasts[first:end]), np.array([0]))).tolist() == expected
    )
    assert (
        np.array(merge_demand_ranges(build_demand(forecasts), np.array([first]), np.array([end]))).tolist()
        == expected
    )
