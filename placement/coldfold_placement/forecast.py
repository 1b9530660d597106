"""Forecasts the demand on a snapshot's blocks from the history of its series.

A block of the newest snapshot is probably still in the source, so future snapshots will reference it too. The
newest snapshot's forecast includes their demand. It assumes that the series continues with the same retention
periods, the same intervals and the same fraction of blocks replaced each day.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from coldfold_common.units import DAY_SECONDS
from coldfold_placement.demand import DemandForecast
from coldfold_storage.policy import DAYS_PER_YEAR, Policy

DEFAULT_DAILY_CHANGE_RATE = 0.01
RECENT_SNAPSHOT_COUNT = 7
NEW_SERIES_LIFETIME_FACTOR = 4
"""A series in which nothing has expired yet is assumed to continue for this many times its age."""


class SnapshotStatistics(NamedTuple):
    created: float
    """Seconds since the epoch, like `expires` and `now`."""
    expires: float | None
    """None if the snapshot is on hold or has no expiry."""
    restores_per_year: float
    block_count: int = 0
    new_block_count: int | None = None
    """None until BatchDedup has counted them."""


class _RetentionCohort(NamedTuple):
    """The snapshots of a series that have about the same retention, such as its daily snapshots."""

    days_to_next: float
    period_days: float
    keep_days: float
    restores_per_day: float


def forecast_demand(
    policy: Policy, now: float, snapshot: SnapshotStatistics, history: Sequence[SnapshotStatistics]
) -> DemandForecast:
    """Forecast the demand of `snapshot`. `history` is its series, oldest first, and may include it."""
    rate = snapshot.restores_per_year / DAYS_PER_YEAR
    keep_days = policy.horizon_days
    if snapshot.expires is not None:
        keep_days = max(snapshot.expires - now, 0.0) / DAY_SECONDS
    if policy.heuristic == "references" or (history and history[-1].created > snapshot.created):
        return DemandForecast(rate, keep_days, rate * keep_days)
    # The newest snapshot never expires. Assume a remaining lifetime of at least its current age.
    keep_days = max(keep_days, min((now - snapshot.created) / DAY_SECONDS, policy.horizon_days))
    series = [*(earlier for earlier in history if earlier.created < snapshot.created), snapshot]
    return _add_future_snapshots(policy, now, series, rate, keep_days)


def _add_future_snapshots(
    policy: Policy, now: float, series: list[SnapshotStatistics], rate: float, base_days: float
) -> DemandForecast:
    """Add the future snapshots of `series` to its newest, which has `rate` restores a day for `base_days`."""
    cohorts = sorted(_find_cohorts(policy, now, series))
    if not cohorts:
        return DemandForecast(rate, base_days, rate * base_days)
    age_days = (series[-1].created - series[0].created) / DAY_SECONDS
    is_new_series = age_days < min(cohort.keep_days for cohort in cohorts) / 2
    series_days = NEW_SERIES_LIFETIME_FACTOR * age_days if is_new_series else math.inf
    hazard_rate = _estimate_change_rate(series) + 1 / min(series_days, policy.horizon_days)
    keep_days = max_days = base_days
    restores = rate * base_days
    for cohort in cohorts:
        survival_probability = math.exp(-hazard_rate * cohort.days_to_next)
        snapshot_count = -1 / math.expm1(-hazard_rate * cohort.period_days)
        restores += survival_probability * snapshot_count * cohort.restores_per_day * cohort.keep_days
        days = cohort.days_to_next + (snapshot_count - 1) * cohort.period_days + cohort.keep_days
        keep_days += survival_probability * max(days - max_days, 0.0)
        max_days = max(max_days, days)
    return DemandForecast(rate, keep_days, restores, keep_days - base_days)


def _find_cohorts(policy: Policy, now: float, series: list[SnapshotStatistics]) -> list[_RetentionCohort]:
    newest_created = series[-1].created
    age_days = (newest_created - series[0].created) / DAY_SECONDS
    groups: dict[int, list[tuple[float, float, float]]] = {}
    # Skip the oldest snapshot: a first backup does not show how often its retention period recurs.
    for created, expires, restores_per_year, _, _ in series[1:]:
        if expires is None or expires > newest_created:
            days = policy.horizon_days if expires is None else (expires - created) / DAY_SECONDS
            groups.setdefault(round(math.log2(days)), []).append((created, days, restores_per_year))
    cohorts = []
    for group in groups.values():
        created, keep_days, restores_per_year = group[-1]
        period_days = min(keep_days, age_days) / len(group)
        if len(group) > 1:
            period_days = max((created - group[0][0]) / DAY_SECONDS / (len(group) - 1), period_days / 2)
        # The longer the cohort's next snapshot is overdue, the later it is expected.
        days_to_next = abs(period_days - (now - created) / DAY_SECONDS)
        restores_per_day = restores_per_year / DAYS_PER_YEAR
        cohorts.append(_RetentionCohort(days_to_next, period_days, keep_days, restores_per_day))
    return cohorts


def _estimate_change_rate(series: list[SnapshotStatistics]) -> float:
    """Estimate the daily rate (hazard rate) at which the source's blocks are replaced."""
    changes = [
        (current.new_block_count / current.block_count, (current.created - previous.created) / DAY_SECONDS)
        for previous, current in pairwise(series[-RECENT_SNAPSHOT_COUNT:])
        if current.new_block_count is not None and current.block_count
    ]
    days = sum(days for _, days in changes)
    if days <= 0:
        return DEFAULT_DAILY_CHANGE_RATE
    return sum(-math.log1p(-min(changed_ratio, 0.999)) for changed_ratio, _ in changes) / days
