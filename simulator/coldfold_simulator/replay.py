"""Replays a workload against a model of BatchDedup, restores and BatchGC, one GC period at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from coldfold_common.units import DAY_SECONDS
from coldfold_placement.demand import Demand, build_demand, merge_demand_groups, merge_demand_ranges
from coldfold_placement.forecast import SnapshotStatistics, forecast_demand
from coldfold_placement.packing import CONTAINERS_PER_REWRITE_TASK
from coldfold_placement.rewrites import GcAction, LiveRuns, RewriteCandidates, plan_rewrites
from coldfold_placement.tiers import (
    SurvivingCopy,
    choose_hotter_copy_tiers,
    choose_surviving_copy,
    choose_tiers,
)
from coldfold_simulator.billing import Bill, CostMeter, round_gc_period
from coldfold_simulator.layout import GroupSegments, SimulatedContainers, fill_containers
from coldfold_simulator.workload import BackupWorkload, concatenate_ranges, concatenate_rows, take_rows
from coldfold_storage.arrays import Floats, Integers, Mask, compute_offsets, find_group_starts
from coldfold_storage.policy import Policy


def replay_workload(workload: BackupWorkload, policy: Policy, stated_rate_factor: float = 1.0) -> Bill:
    """Return the bill. The jobs see the true restore rates multiplied by `stated_rate_factor`."""
    period = round_gc_period(policy)
    repository = _SimulatedRepository(workload, policy, stated_rate_factor)
    previous_gc_day = -1
    for day in [*range(period, workload.day_count, period), workload.day_count]:
        repository.run_dedup(range(previous_gc_day + 1, min(day + 1, workload.day_count)))
        repository.run_restores(range(max(previous_gc_day, 0), day))
        if day < workload.day_count:
            repository.run_gc(day)
        previous_gc_day = day
    return repository.meter.charge_containers(repository.containers)


class _SimulatedRepository:
    def __init__(self, workload: BackupWorkload, policy: Policy, stated_rate_factor: float) -> None:
        self.workload, self.policy = workload, policy
        self.forecaster = _DemandForecaster(workload, policy, stated_rate_factor)
        self.meter = CostMeter(workload, policy)
        empty = np.zeros(0, np.int64)
        self.segments = GroupSegments._make([empty] * len(GroupSegments._fields))
        self.containers = SimulatedContainers(empty, empty, np.zeros(0), empty, np.zeros(0))
        # Blocks that GC has removed and that a later snapshot references again.
        self.deleted_segments = self.segments

        self.initial_demand = self.forecaster.forecast_at_dedup(round_gc_period(policy))
        self.block_bytes = workload.snapshot_bytes / workload.snapshot_block_count.clip(1)
        self.hot_copies = _HotCopyPlanner(workload, policy, self.initial_demand, self.block_bytes)
        self.addresses = compute_offsets(workload.groups.block_count)
        group, first, _ = workload.references
        reference_day = workload.snapshots.day[first]
        self.last_reference_day = np.zeros(len(self.addresses), np.int64)
        np.maximum.at(self.last_reference_day, group, reference_day)
        earliest = find_group_starts(group)
        earliest = earliest[np.argsort(reference_day[earliest], kind="stable")]
        self.new_groups, self.new_group_days = group[earliest], reference_day[earliest]

    def run_dedup(self, days: range) -> None:
        """Simulate one BatchDedup batch for each of `days`."""
        workload = self.workload
        group = self.new_groups[slice(*np.searchsorted(self.new_group_days, [days.start, days.stop]))]
        zeros = np.zeros(len(group), np.int64)
        new_segments = GroupSegments(
            group=group,
            address=self.addresses[group],
            block_count=workload.groups.block_count[group],
            container=zeros,
            slot=zeros,
            start_day=zeros,
            end_day=zeros + workload.day_count,
        )
        self._upload_segments(concatenate_rows(self.deleted_segments, new_segments), days)
        if len(self.policy.classes) > 1:
            rows, snapshot, tier = self.hot_copies.find_copies(self.segments, self.containers, days)
            day = workload.snapshots.day[snapshot]
            copies = take_rows(self.segments, rows)._replace(start_day=day)
            self.segments.end_day[rows] = day
            self._write_segments(copies, snapshot, tier, day, rewritten=False)

    def _upload_segments(self, missing: GroupSegments, days: range) -> None:
        segment, snapshot, _ = missing.find_references(self.workload)
        day = self.workload.snapshots.day[snapshot]
        in_period = (day >= days.start) & (day < days.stop)
        segment, snapshot, day = segment[in_period], snapshot[in_period], day[in_period]
        starts = find_group_starts(segment)
        in_batch = day == np.repeat(day[starts], np.diff(starts, append=len(day)))
        demand = merge_demand_groups(
            self.initial_demand.take(snapshot[in_batch]), find_group_starts(segment[in_batch])
        )
        uploader = snapshot[starts]
        tier = choose_tiers(self.policy, demand, self.block_bytes[uploader])
        uploads = take_rows(missing, segment[starts])
        self._write_segments(uploads, uploader, tier, day[starts], rewritten=False)
        self.deleted_segments = take_rows(missing, np.bincount(segment, minlength=len(missing.group)) == 0)

    def _write_segments(
        self, segments: GroupSegments, batch: Integers, tier: Integers, day: Integers, rewritten: bool
    ) -> None:
        if len(batch):
            segments, containers = fill_containers(self.workload, self.policy, segments, batch, tier, day)
            if not rewritten:
                self.meter.uploaded_bytes += float(containers.size_bytes.sum()) * self.workload.scale
            segments = segments._replace(container=segments.container + len(self.containers.tier))
            self.segments = concatenate_rows(self.segments, segments)
            self.containers = concatenate_rows(self.containers, containers)

    def run_restores(self, days: range) -> None:
        prefix_sums = np.append(0, np.cumsum(self.workload.count_restores(days.start, days.stop)))
        segment, first, end = self.segments.find_references(self.workload)
        restores = prefix_sums.take(end) - prefix_sums.take(first)
        if len(segment) > len(self.segments.group):
            restores = np.bincount(segment, restores)
        self.meter.charge_restores(days, self.segments, self.containers, restores)

    def run_gc(self, day: int) -> None:
        workload = self.workload
        live_snapshots = (workload.snapshots.day <= day) & (workload.removal_day > day)
        rank = np.append(0, np.cumsum(live_snapshots))
        forecasts = self.forecaster.forecast_at_gc(day, live_snapshots)

        def mark_live(segments: GroupSegments) -> tuple[Mask, Demand]:
            segment, first, end = segments.find_references(workload)
            first, end = rank.take(first), rank.take(end)
            nonempty = np.flatnonzero(end > first)
            live = np.zeros(len(segments.group), bool)
            live[segment[nonempty]] = True
            demand = merge_demand_ranges(forecasts, first[nonempty], end[nonempty])
            return live, merge_demand_groups(demand, find_group_starts(segment[nonempty]))

        segments = self._drop_redundant_copies(mark_live)
        live, demand = mark_live(segments)
        rows = np.flatnonzero(live)
        containers, container = self.containers, segments.container[rows]
        run_bytes, run_blocks = segments.get_stored_bytes(workload)[rows], segments.block_count[rows]
        # Request and minimum-size fees depend on the size of the real containers.
        scale = workload.scale / containers.object_count
        age_days = (day - containers.day).astype(float)
        candidates = RewriteCandidates(containers.tier, age_days, containers.size_bytes * scale)
        runs = LiveRuns(container, run_bytes * scale[container], run_blocks * scale[container], demand)
        plan = plan_rewrites(self.policy, candidates, runs)
        keep_container = plan.action == GcAction.KEEP
        is_moved = ~keep_container[container]
        moved = take_rows(segments, rows[is_moved])
        live_slots = np.bincount(container, run_blocks, len(scale))
        self.meter.charge_gc(day, containers, plan.action, live_slots, moved)

        # A dead slot can be referenced again until its container is deleted.
        has_copies = (segments.start_day > 0) | (segments.end_day < workload.day_count)
        is_reusable = (self.last_reference_day.take(segments.group) > day) | has_copies
        is_retained = keep_container.take(segments.container)
        deleted = take_rows(segments, is_reusable & ~live & ~is_retained)
        self.deleted_segments = concatenate_rows(self.deleted_segments, deleted)
        segments = take_rows(segments, is_retained & (live | is_reusable))
        self.segments = segments._replace(container=(np.cumsum(keep_container) - 1).take(segments.container))
        self.containers = take_rows(containers, keep_container)
        task_bytes = CONTAINERS_PER_REWRITE_TASK * self.policy.container_bytes
        live_bytes = np.bincount(container[is_moved], run_bytes[is_moved])
        task = (np.cumsum(live_bytes) // task_bytes).astype(np.int64).take(moved.container)
        self._write_segments(moved, task, plan.target_tier[is_moved], np.full(len(task), day), rewritten=True)

    def _drop_redundant_copies(
        self, mark_live: Callable[[GroupSegments], tuple[Mask, Demand]]
    ) -> GroupSegments:
        """Drop the copies that BatchGC would drop. `mark_live` returns a mask and its rows' demand."""
        workload, segments, containers = self.workload, self.segments, self.containers
        superseded = segments.end_day < workload.day_count
        if not superseded.any():
            return segments
        has_copies = np.zeros(len(workload.groups.block_count), bool)
        has_copies[segments.group[superseded]] = True
        segments = _align_copies(segments, np.flatnonzero(has_copies[segments.group]))
        rows = np.flatnonzero(has_copies[segments.group])
        rows = rows[np.lexsort((segments.start_day[rows], segments.address[rows]))]
        # Of three copies, the two oldest are compared in this GC and the third in the next.
        oldest = find_group_starts(segments.address[rows])
        oldest = oldest[np.diff(oldest, append=len(rows)) > 1]
        cold, hot = rows[oldest], rows[oldest + 1]

        cold_live, cold_demand = mark_live(take_rows(segments, cold))
        hot_live, hot_demand = mark_live(take_rows(segments, hot))
        both_live = cold_live & hot_live
        survivor = np.where(cold_live, SurvivingCopy.COLD, SurvivingCopy.HOT)
        survivor[both_live] = choose_surviving_copy(
            self.policy,
            containers.tier[segments.container[hot[both_live]]],
            hot_demand.take(both_live[hot_live]),
            containers.tier[segments.container[cold[both_live]]],
            cold_demand.take(both_live[cold_live]),
            workload.groups.block_bytes[segments.group[hot[both_live]]],
        )
        keep_hot, keep_cold = survivor == SurvivingCopy.HOT, survivor == SurvivingCopy.COLD
        segments.start_day[hot[keep_hot]] = segments.start_day[cold[keep_hot]]
        segments.end_day[cold[keep_cold]] = segments.end_day[hot[keep_cold]]
        kept = np.ones(len(segments.group), bool)
        kept[cold[keep_hot]] = kept[hot[keep_cold]] = False
        return take_rows(segments, kept)


class _DemandForecaster:
    """Forecasts each snapshot's demand from the information that the jobs would have."""

    def __init__(self, workload: BackupWorkload, policy: Policy, stated_rate_factor: float) -> None:
        self._workload, self._policy = workload, policy
        snapshots = workload.snapshots
        self._source = snapshots.source.tolist()
        columns = (
            snapshots.day * DAY_SECONDS,
            np.where(np.isinf(snapshots.expires), np.array(None), snapshots.expires * DAY_SECONDS),
            snapshots.restores_per_year * stated_rate_factor,
            workload.snapshot_block_count.astype(int),
            workload.new_block_count.astype(int),
        )
        self._statistics = list(
            map(SnapshotStatistics, *(column.tolist() for column in columns), strict=True)
        )

    def forecast_at_dedup(self, gc_period_days: int) -> Demand:
        """Return one row for each snapshot, forecast on the day of its creation."""
        needs_history = len(self._policy.classes) > 1 and self._policy.heuristic == "history"
        removal_day = self._workload.removal_day.tolist()
        forecasts = []
        rows: list[int] = []
        for index, day in enumerate(self._workload.snapshots.day.tolist()):
            last_gc_day = (day - 1) // gc_period_days * gc_period_days
            source = self._source[index]
            rows = [row for row in rows if self._source[row] == source and removal_day[row] > last_gc_day]
            history = [self._statistics[row] for row in rows]
            snapshot = self._statistics[index]._replace(new_block_count=None)
            forecasts.append(forecast_demand(self._policy, snapshot.created, snapshot, history))
            if needs_history:
                rows.append(index)
        return build_demand(forecasts)

    def forecast_at_gc(self, day: int, live: Mask) -> Demand:
        """Return one row for each `live` snapshot, forecast on `day`."""
        series: dict[int, list[SnapshotStatistics]] = {}
        for index in np.flatnonzero(live).tolist():
            series.setdefault(self._source[index], []).append(self._statistics[index])
        forecast = partial(forecast_demand, self._policy, day * DAY_SECONDS)
        return build_demand([forecast(row, history) for history in series.values() for row in history])


class _HotCopyPlanner:
    """Finds the segments of which BatchDedup writes a second copy in a hotter tier."""

    def __init__(self, workload: BackupWorkload, policy: Policy, demand: Demand, block_bytes: Floats) -> None:
        self._workload = workload
        self._last_reference_day = np.zeros(len(workload.groups.block_count), np.int64)
        group, _, end = workload.references
        np.maximum.at(self._last_reference_day, group, workload.snapshots.day[end - 1])
        snapshot_count, tiers = len(block_bytes), np.arange(len(policy.classes))
        choose_copy_tiers = partial(choose_hotter_copy_tiers, policy, demand, block_bytes)
        self._target_tier = np.stack([choose_copy_tiers(np.full(snapshot_count, tier)) for tier in tiers])
        makes_copy = self._target_tier < tiers[:, np.newaxis]
        copying_index = np.where(makes_copy, np.arange(snapshot_count), snapshot_count)
        copying_index = np.append(copying_index, np.full((len(tiers), 1), snapshot_count), axis=1)
        # For each tier and snapshot index, the next snapshot that would copy a block out of that tier.
        self._next_copy = np.minimum.accumulate(copying_index[:, ::-1], axis=1)[:, ::-1]
        self._copies_by_day = workload.sum_by_day(workload.snapshots.day, makes_copy.any(axis=0))

    def find_copies(
        self, segments: GroupSegments, containers: SimulatedContainers, days: range
    ) -> tuple[Integers, Integers, Integers]:
        """Return the segment rows copied on `days`, the copying snapshots, and the tiers."""
        workload = self._workload
        tier = containers.tier.take(segments.container)
        has_copies = self._copies_by_day[days.start : days.stop].any()
        is_candidate = has_copies and self._last_reference_day.take(segments.group) >= days.start
        rows = np.flatnonzero((tier > 0) & (segments.end_day == workload.day_count) & is_candidate)
        segment, first, end = take_rows(segments, rows).find_references(workload)
        nonempty = end > first
        row, first, end = rows[segment[nonempty]], first[nonempty], end[nonempty]
        source = workload.snapshots.source[first]
        from_day = np.maximum(containers.day[segments.container[row]] + 1, days.start)
        snapshot = self._next_copy[tier[row], np.maximum(first, workload.next_snapshot[source, from_day])]
        copied = snapshot < np.minimum(end, workload.next_snapshot[source, days.stop])
        row, snapshot = row[copied], snapshot[copied]
        order = np.lexsort((workload.snapshots.day[snapshot], row))
        earliest = order[find_group_starts(row[order])]
        return row[earliest], snapshot[earliest], self._target_tier[tier[row[earliest]], snapshot[earliest]]


def _align_copies(segments: GroupSegments, rows: Integers) -> GroupSegments:
    """Split `rows` so that all copies of the same blocks have the same boundaries."""
    address, block_count = segments.address[rows], segments.block_count[rows]
    boundaries = np.unique(address)
    first = np.searchsorted(boundaries, address, side="right")
    counts = np.searchsorted(boundaries, address + block_count) - first
    inner_boundaries = boundaries[np.repeat(first, counts) + concatenate_ranges(counts)]
    position = compute_offsets(segments.block_count)[rows]
    split_points = inner_boundaries + np.repeat(position - address, counts)
    return segments.split_at(split_points)[0] if len(split_points) else segments
