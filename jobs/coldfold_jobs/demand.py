"""Forecasts the restore demand of snapshots from the repository state, using `coldfold_placement`."""

from collections import defaultdict
from collections.abc import Sequence

from coldfold_placement.demand import Demand, build_demand
from coldfold_placement.forecast import SnapshotStatistics, forecast_demand
from coldfold_storage.policy import Policy
from coldfold_storage.snapshots import SeriesKey, Snapshot
from coldfold_storage.state import RepositoryState


def forecast_snapshot_demands(
    policy: Policy, state: RepositoryState, snapshots: Sequence[Snapshot], now: float
) -> Demand:
    """Forecast the lifetime and restore rate of each of `snapshots` from the history of its series."""
    series: dict[SeriesKey, list[SnapshotStatistics]] = defaultdict(list)
    for snapshot in sorted(state.snapshots.values(), key=lambda snapshot: snapshot.manifest.created):
        if snapshot.state != "failed":
            series[snapshot.series_key].append(_get_statistics(snapshot))
    forecasts = [forecast_demand(policy, now, _get_statistics(s), series[s.series_key]) for s in snapshots]
    return build_demand(forecasts)


def _get_statistics(snapshot: Snapshot) -> SnapshotStatistics:
    manifest = snapshot.manifest
    is_forgotten = snapshot.forgotten_at is not None
    return SnapshotStatistics(
        manifest.created,
        None if snapshot.held else snapshot.forgotten_at if is_forgotten else manifest.expires,
        0.0 if is_forgotten else manifest.restores_per_year,
        manifest.block_count,
        None if snapshot.state == "submitted" else snapshot.new_blocks,
    )
