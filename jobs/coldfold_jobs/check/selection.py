"""Selects the data that a check reads, and estimates the cost before the first read.

A `DataSubset` is a fixed fraction, chosen by the calendar. A `ScrubRange` is the next part of the rotating
scrub, whose pass reads in id order every container that existed when the pass began. Its cursor moves only
past containers that were read, so a missed or interrupted run delays the pass and skips nothing.
"""

import math
import re
from bisect import bisect_right
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from coldfold_common.errors import UsageError
from coldfold_jobs.check.findings import Inspection
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobInputs, JobRun, run_job
from coldfold_placement.charges import estimate_read_cost
from coldfold_storage import layout
from coldfold_storage.arrays import Ints, Mask
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import Policy
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import DAY
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import RepositoryState, ScrubCursor
from coldfold_storage.store.metered import OperationUsage
from coldfold_storage.tables.containers import ContainerColumns

RotationPeriod = Literal["day", "week", "month"]
MAX_SUBSET_PARTS = 10_000
BUDGET_PERIOD_SECONDS = 30 * DAY
"""The period of a scrub budget, the minimum duration of a pass, and the maximum time a budget accrues."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday, and weeks start on Monday."""
_NO_CONTAINERS = ContainerColumns.from_rows([])
_NO_READS = OperationUsage()


class ReadCost(msgspec.Struct):
    """The estimated volume and cost of reading containers and their metadata."""

    containers: int = 0
    size_bytes: int = 0
    cold_bytes: int = 0
    cost_usd: float = msgspec.field(default=0.0, name="dollars")
    """For requests and retrieval."""
    egress_cost_usd: float = msgspec.field(default=0.0, name="egress_dollars")
    """The additional cost of reading from outside the bucket's region."""


class DataSubset(NamedTuple):
    """Part `part` (from 1) of `part_count` disjoint, equal parts of the containers and listings."""

    part: int = 1
    part_count: int = 1

    @classmethod
    def parse(cls, text: str, part: int | None, period: RotationPeriod, now: float) -> DataSubset:
        """Parse the value of --share. Without `part`, each `period` selects the next part."""
        match = re.fullmatch(r"\s*1\s*/\s*([0-9]{1,5})\s*", text)
        if not match or not 1 <= (part_count := int(match[1])) <= MAX_SUBSET_PARTS:
            raise UsageError(
                f"--share {text!r}: write 1/N, such as 1/12 (N up to {MAX_SUBSET_PARTS:,}); "
                "--part selects the part"
            )
        if part is not None and not 1 <= part <= part_count:
            raise UsageError(f"--part is {part}; with --share {text} it must be from 1 to {part_count}")
        date, days = datetime.fromtimestamp(now, UTC), int(now // DAY)
        week, month = (days + _EPOCH_WEEKDAY) // 7, date.year * 12 + date.month - 1
        return cls(part or {"day": days, "week": week, "month": month}[period] % part_count + 1, part_count)

    def contains(self, ids: Ints) -> Mask:
        """Return which container ids are in this part. They are hashed, since they have regular strides."""
        hashes = ids.view(np.uint64) * _HASH_MULTIPLIER >> np.uint64(32)
        is_selected: Mask = hashes * np.uint64(self.part_count) >> np.uint64(32) == self.part - 1
        return is_selected

    def contains_snapshot(self, snapshot_id: str) -> bool:
        """Return True if the snapshot's listing is in this part."""
        return int(snapshot_id, 16) % self.part_count == self.part - 1


ALL_DATA = DataSubset()


class ScrubBudget(NamedTuple):
    """The limits of the rotating scrub."""

    usd_per_period: float
    """For requests, retrieval and egress, by the repository's price list."""
    max_bytes_per_run: int
    in_region: bool = False
    """True if reads cost no egress."""


class ScrubRange(NamedTuple):
    """The container ids from `start_id` to before `end_id`, which one run of the rotating scrub reads."""

    start_id: int
    end_id: int
    pass_end_id: int
    pass_days: int | None
    """The estimated duration of a whole pass at the rate of this run. None if the range is empty."""

    @property
    def is_empty(self) -> bool:
        return self.start_id == self.end_id

    def contains(self, ids: Ints) -> Mask:
        """Return which container ids are in this range."""
        return (self.start_id <= ids) & (ids < self.end_id)


class ReadPlan(NamedTuple):
    """The containers to read, the snapshots whose listings to read, and the cost."""

    containers: ContainerColumns
    snapshots: list[Snapshot]
    cost: ReadCost


def plan_data_read(
    policy: Policy, inspection: Inspection, selection: DataSubset | ScrubRange, *, with_key: bool
) -> ReadPlan:
    """Plan to read `selection` and the listings of snapshots with faults, except what is known to be lost."""
    stored, findings = inspection.containers, inspection.findings
    unreferenced_ids = [
        container_id
        for container_id in findings.without_slot_table.to_points().tolist()
        if layout.make_slot_table_key(container_id) not in findings.damage
    ]
    is_skipped = findings.missing_containers.contains(stored.ids) | np.isin(stored.ids, unreferenced_ids)
    containers = stored.select(selection.contains(stored.ids) & ~is_skipped)
    snapshots = [
        snapshot
        for snapshot in inspection.state.snapshots.values()
        if snapshot.faults or (isinstance(selection, DataSubset) and selection.contains_snapshot(snapshot.id))
    ]
    listing_sizes = [size for snapshot in snapshots for size in snapshot.manifest.listing_bytes]
    metadata_reads = OperationUsage(len(listing_sizes), sum(listing_sizes))
    if with_key:
        # Each listing is read a second time, with the slot tables that its recipe references.
        block_count = sum(snapshot.manifest.block_count for snapshot in snapshots)
        table_count = block_count * len(stored.ids) // max(int(stored.slot_counts.sum()), 1)
        metadata_reads += metadata_reads + OperationUsage(table_count, SLOT_ENTRY_BYTES * block_count)
    cost = estimate_check_cost(policy, containers, metadata_reads=metadata_reads)
    return ReadPlan(containers, snapshots, cost)


def estimate_check_cost(
    policy: Policy,
    full_reads: ContainerColumns,
    header_reads: ContainerColumns = _NO_CONTAINERS,
    metadata_reads: OperationUsage = _NO_READS,
) -> ReadCost:
    """Estimate the cost of reading `full_reads` entirely, and the embedded slot tables of `header_reads`.

    A full read requests the container and its hot slot table. A header read requests a length and the table.
    """
    cost = ReadCost(containers=len(full_reads.ids) + len(header_reads.ids))
    tiers = np.append(full_reads.tiers, header_reads.tiers)
    header_bytes = np.minimum(header_reads.slot_counts * SLOT_ENTRY_BYTES, header_reads.sizes_bytes)
    sizes_bytes = np.append(full_reads.sizes_bytes, header_bytes)
    hot_bytes = metadata_reads.size_bytes + int(full_reads.slot_counts.sum()) * SLOT_ENTRY_BYTES
    reads = [(policy.metadata_policy, 0, metadata_reads.requests + len(full_reads.ids), hot_bytes)]
    for tier in np.unique(tiers).tolist():
        request_count = int((tiers == tier).sum() + (header_reads.tiers == tier).sum())
        reads.append((policy, tier, request_count, int(sizes_bytes[tiers == tier].sum())))
    for prices, tier, request_count, size_bytes in reads:
        in_region_usd = estimate_read_cost(prices, tier, request_count, size_bytes, egress=False)
        remote_usd = estimate_read_cost(prices, tier, request_count, size_bytes, egress=True)
        cost.size_bytes += size_bytes
        cost.cold_bytes += size_bytes if tier else 0
        cost.cost_usd += in_region_usd
        cost.egress_cost_usd += remote_usd - in_region_usd
    return cost


def select_scrub_range(
    policy: Policy, state: RepositoryState, containers: ContainerColumns, budget: ScrubBudget, now: float
) -> ScrubRange:
    """Return the next containers of the pass that the budget accrued since the last run pays for."""
    start_id, pass_end_id = state.scrub_cursor.next_id, state.scrub_cursor.pass_end_id
    if not ScrubRange(start_id, pass_end_id, 0, None).contains(containers.ids).any():
        start_id, pass_end_id = 0, int(containers.ids.max(initial=-1)) + 1
    remaining = containers.select(slice(*np.searchsorted(containers.ids, [start_id, pass_end_id])))

    def get_cost_usd(selected: ContainerColumns) -> float:
        cost = estimate_check_cost(policy, selected)
        return cost.cost_usd + (0.0 if budget.in_region else cost.egress_cost_usd)

    elapsed_periods = state.get_seconds_since_scrub(now) / BUDGET_PERIOD_SECONDS
    accrued_periods = min(elapsed_periods, 1.0)
    total_bytes = int(containers.sizes_bytes.sum())
    # The fraction that is due is rounded up to a whole container, and the hard limits down.
    end_offsets = np.cumsum(remaining.sizes_bytes)
    due_count = int((end_offsets - remaining.sizes_bytes < total_bytes * accrued_periods).sum())
    max_count = min(due_count, max(int((end_offsets <= budget.max_bytes_per_run).sum()), 1))
    # A budget below the price of one container accrues until it pays for one.
    allowance_usd = max(
        budget.usd_per_period * accrued_periods,
        min(budget.usd_per_period * elapsed_periods, get_cost_usd(remaining.select(slice(1)))),
    )
    count = bisect_right(
        range(1, max_count + 1), allowance_usd, key=lambda n: get_cost_usd(remaining.select(slice(n)))
    )
    if not count:
        return ScrubRange(start_id, start_id, pass_end_id, None)
    pass_periods = max(
        1.0,
        get_cost_usd(containers) / budget.usd_per_period,
        elapsed_periods * total_bytes / budget.max_bytes_per_run,
    )
    end_id = int(remaining.ids[count - 1]) + 1
    return ScrubRange(start_id, end_id, pass_end_id, math.ceil(pass_periods * BUDGET_PERIOD_SECONDS / DAY))


def spend_scrub_budget(repository: Repository, cursor: ScrubCursor, wait_seconds: float) -> bool:
    """Record the start of a scrub run. Return False if another run has started since `cursor` was read.

    Call it before the reads, so that neither concurrent nor interrupted runs exceed the budget.
    """

    def is_unchanged(job: JobRun | JobInputs) -> bool:
        return job.state.scrub_cursor == cursor

    def record_start(run: JobRun) -> bool:
        if can_start := is_unchanged(run):
            run.state.start_scrub(run.now)
        return can_start

    return bool(run_job(repository, JobReport("check"), record_start, wait_seconds, is_unchanged))


def advance_scrub_cursor(repository: Repository, verified: ScrubRange, wait_seconds: float) -> None:
    """Record that `verified` has been read. Its findings must have been recorded first."""

    def record_end(run: JobRun) -> None:
        run.state.advance_scrub(verified.end_id, verified.pass_end_id)

    run_job(repository, JobReport("check"), record_end, wait_seconds)
