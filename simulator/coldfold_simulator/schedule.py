"""Computes the day, expiry and restore rate of each source's snapshots."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np

from coldfold_common.units import DAY_SECONDS
from coldfold_placement.retention import compute_retention_terms, estimate_restores_per_year
from coldfold_simulator.scenario import SourceSpec, parse_retention
from coldfold_simulator.workload import SimulatedSnapshots

FIRST_DAY = datetime(2029, 1, 1, 12, tzinfo=UTC).timestamp()
"""A Monday, so that the first week, month and year begin together."""


def plan_snapshots(sources: Sequence[SourceSpec], backup_days: Iterable[Sequence[int]]) -> SimulatedSnapshots:
    """Plan each source's backups on its `backup_days`. A calendar skips a day that starts no period."""
    rows = [
        (index, *row)
        for index, (source, days) in enumerate(zip(sources, backup_days, strict=True))
        for row in _plan_source(tuple(days), source.keep, source.restores_per_year, source.same_rate_for_all)
    ]
    return SimulatedSnapshots._make(map(np.array, zip(*rows, strict=True)))


@lru_cache(maxsize=128)
def _plan_source(
    backup_days: tuple[int, ...], keep: str, restores_per_year: float | None, same_rate_for_all: bool
) -> list[tuple[int, float, float]]:
    """Return each snapshot's day, expiry and restore rate, as `submit` would set them."""
    retention, snapshots = parse_retention(keep), []
    live: list[tuple[float, float]] = []
    for day in backup_days:
        now = FIRST_DAY + day * DAY_SECONDS
        rate = restores_per_year
        live = [(created, expiry) for created, expiry in live if expiry > now]
        if isinstance(retention, float | int):
            expires = now + retention * DAY_SECONDS
            rate = estimate_restores_per_year(len(live)) if rate is None else rate
        else:
            terms = compute_retention_terms(retention, now, live, rate, UTC)
            if terms.level is None:
                continue
            expires = terms.expires
            rate = rate if rate is not None and same_rate_for_all else terms.restores_per_year
        live.append((now, expires))
        snapshots.append((day, (expires - FIRST_DAY) / DAY_SECONDS, float(rate)))
    return snapshots
