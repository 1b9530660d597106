"""Computes a bill, itemized by month, from container operations and from metadata and compute overheads."""

from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct, field

from coldfold_placement.charges import compute_max_gap_bytes, estimate_compute_cost, estimate_write_cost
from coldfold_placement.rates import GRACE_DAYS, REWRITTEN_BYTES_PER_CORE_SECOND, compute_rates
from coldfold_placement.rewrites import GcAction
from coldfold_simulator.layout import GroupSegments, SimulatedContainers
from coldfold_simulator.workload import BackupWorkload, concatenate_rows, sum_active_by_day, take_rows
from coldfold_storage.arrays import Floats, Numbers, Tiers, find_group_starts
from coldfold_storage.config import DEFAULT_PART_BLOCKS
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import DAYS_PER_MONTH, GB, Policy

BillItem = Literal[
    "storage", "put", "get", "retrieval", "egress", "early_deletion", "minimum_size", "metadata", "compute"
]
ITEMS: tuple[BillItem, ...] = get_args(BillItem)


class ContainerCounts(Struct):
    written: dict[str, float] = {}
    """The number written to each class, including rewrites."""
    rewritten: float = 0.0
    deleted_empty: float = 0.0
    remaining: float = field(default=0.0, name="left")


class Bill(Struct):
    cost_usd: float = field(name="dollars")
    cost_without_egress_usd: float = field(name="dollars_without_egress")
    items: dict[BillItem, float]
    months: list[dict[BillItem, float]]
    stored_bytes: dict[str, list[float]]
    """The size of each class at the end of each month."""
    containers: ContainerCounts
    uploaded_bytes: float


INDEX_ENTRY_BYTES = 41
LISTING_BYTES_PER_BLOCK = 2
LISTING_BYTES_PER_FILE = 50
BYTES_PER_SNAPSHOT = 1_200
"""A snapshot's manifest, extents and table rows."""
SMALL_FILES_BYTES = 230_000
"""The repository state, and the newest files and logs of the tables."""
COMMIT_BYTES_PER_DAY = 1_000
BLOCKS_PER_CORE_SECOND = 1e6
CORE_SECONDS_PER_RUN = 1.0


class RequestCounts(NamedTuple):
    put: float = 0
    get: float = 0
    lists: float = 0

    def compute_cost(self, policy: Policy) -> float:
        hot, list_per_1000 = policy.prices.classes[0], policy.prices.list_per_1000
        return (self.put * hot.put_per_1000 + self.get * hot.get_per_1000 + self.lists * list_per_1000) / 1000


# Metadata requests of the real commands. tests/simulator/test_against_product.py checks their total cost.
PER_SNAPSHOT = RequestCounts(put=4, get=11, lists=6)
PER_RECIPE_PART = RequestCounts(put=3, get=3)
PER_DAY_WITH_BACKUPS = RequestCounts(put=28, get=10, lists=6)
PER_GC = RequestCounts(put=14, get=25, lists=12)
PER_RESTORE = RequestCounts(get=6, lists=2)
PER_CONTAINER_WRITTEN = RequestCounts(put=1, get=1)
PER_CONTAINER_AT_GC = RequestCounts(lists=2 / 1000)
PER_SLOT_TABLE_READ = RequestCounts(get=1)


def round_gc_period(policy: Policy) -> int:
    return max(round(policy.gc_period_days), 1)


def get_next_gc_day(policy: Policy, days: Floats) -> Floats:
    return np.ceil(days / round_gc_period(policy)) * round_gc_period(policy)


class CostMeter:
    """Accumulates each day's charges, as a provider would bill them."""

    def __init__(self, workload: BackupWorkload, policy: Policy) -> None:
        self._workload, self._policy, self._rates = workload, policy, compute_rates(policy)
        self.costs = {item: np.zeros(workload.day_count) for item in ITEMS}
        self.counts = ContainerCounts()
        self.uploaded_bytes = 0.0
        self._deleted: list[SimulatedContainers] = []
        self._deletion_days: list[Floats] = []
        self._restored_bytes = workload.sum_restores_by_day(workload.snapshot_bytes)

    def charge_restores(
        self, days: range, segments: GroupSegments, containers: SimulatedContainers, restores: Floats
    ) -> None:
        """Charge the restores on `days`. `restores` is the expected number of reads of each segment."""
        weights = self._restored_bytes[days]
        if not restores.any() or not weights.any():
            return
        weights = weights / weights.sum()
        # Of two adjacent segments, one is nearly always in every snapshot that contains the other. So the
        # number of GETs that start at a segment is its read count minus that of the preceding segment.
        is_adjacent = segments.slot == np.append(-1, (segments.slot + segments.block_count)[:-1])
        preceding_reads = np.append(0, restores[:-1]) * is_adjacent
        starts = find_group_starts(segments.container)
        preceding_reads[starts] = 0
        container = segments.container[starts]
        tier, object_count = containers.tier[container], containers.object_count[container]
        scale, policy = self._workload.scale, self._policy
        container_reads = np.maximum.reduceat(restores, starts)
        extra_gets = np.add.reduceat((restores - preceding_reads).clip(0), starts) - container_reads
        get_count = container_reads * object_count + extra_gets * scale
        block_bytes = self._workload.groups.block_bytes.take(segments.group) - SLOT_ENTRY_BYTES
        size_bytes = np.add.reduceat(restores * segments.block_count * block_bytes, starts) * scale
        table_reads = (container_reads * object_count).sum()
        self.costs["get"][days] += weights * (get_count * self._rates.get_cost.take(tier)).sum()
        self.costs["retrieval"][days] += weights * (size_bytes * self._rates.retrieval_cost.take(tier)).sum()
        self.costs["egress"][days] += weights * size_bytes.sum() * policy.prices.egress_per_gb / GB
        self.costs["metadata"][days] += weights * table_reads * PER_SLOT_TABLE_READ.compute_cost(policy)

    def charge_gc(
        self,
        day: int,
        containers: SimulatedContainers,
        action: Tiers,
        live_slots: Numbers,
        moved: GroupSegments,
    ) -> None:
        """Charge one BatchGC run. `action` and `live_slots` have an entry for each container."""
        policy, object_count = self._policy, containers.object_count
        rewritten_count = object_count[action == GcAction.REWRITE].sum()
        self.counts.rewritten += float(rewritten_count)
        self.counts.deleted_empty += float(object_count[action == GcAction.DELETE].sum())
        self._deleted.append(take_rows(containers, action != GcAction.KEEP))
        self._deletion_days.append(np.full(len(self._deleted[-1].day), day + GRACE_DAYS))

        is_partly_live = (live_slots > 0) & (live_slots < containers.slot_count)
        table_reads = object_count[is_partly_live].sum() + rewritten_count
        self.costs["metadata"][day] += table_reads * PER_SLOT_TABLE_READ.compute_cost(policy)
        self.costs["metadata"][day] += object_count.sum() * PER_CONTAINER_AT_GC.compute_cost(policy)
        if len(moved.group):
            self._charge_rewrite_reads(day, containers, moved)

    def _charge_rewrite_reads(self, day: int, containers: SimulatedContainers, moved: GroupSegments) -> None:
        policy, scale, container = self._policy, self._workload.scale, moved.container
        tier, pays_egress = containers.tier[container], policy.gc_pays_egress
        slot_bytes = containers.size_bytes[container] / containers.slot_count[container] - SLOT_ENTRY_BYTES
        gaps = (moved.slot - np.append(0, (moved.slot + moved.block_count)[:-1])) * slot_bytes
        max_gaps = [compute_max_gap_bytes(policy, index, pays_egress) for index in range(len(policy.classes))]
        is_first = np.diff(container, prepend=-1) > 0
        coalesced = ~is_first & (gaps <= np.take(max_gaps, tier))
        get_count = np.where(is_first, containers.object_count[container], scale * ~coalesced)
        size_bytes = (moved.block_count * slot_bytes + gaps * coalesced) * scale
        core_seconds = size_bytes.sum() / REWRITTEN_BYTES_PER_CORE_SECOND
        self.costs["get"][day] += (get_count * self._rates.get_cost.take(tier)).sum()
        self.costs["retrieval"][day] += (size_bytes * self._rates.retrieval_cost.take(tier)).sum()
        self.costs["egress"][day] += pays_egress * size_bytes.sum() * policy.prices.egress_per_gb / GB
        self.costs["compute"][day] += estimate_compute_cost(policy, core_seconds)

    def charge_containers(self, remaining: SimulatedContainers) -> Bill:
        """Charge storage and PUTs for all deleted and `remaining` containers, and return the bill."""
        workload, policy, rates = self._workload, self._policy, self._rates
        tier, start_day, size_bytes, slot_count, object_count = concatenate_rows(remaining, *self._deleted)
        size_bytes = size_bytes * workload.scale
        end_day = np.concatenate([np.full(len(remaining.day), np.inf), *self._deletion_days])
        sum_stored = partial(sum_active_by_day, workload.day_count, start_day, end_day)
        billed_bytes = np.maximum(size_bytes, object_count * rates.minimum_bytes.take(tier))
        byte_day = rates.byte_day.take(tier)
        penalty_days = (start_day + rates.minimum_days.take(tier) - end_day).clip(0)
        put_cost = np.take([estimate_write_cost(policy, index) for index in range(len(policy.classes))], tier)
        self.costs["storage"] += sum_stored(size_bytes * byte_day)
        self.costs["minimum_size"] += sum_stored((billed_bytes - size_bytes) * byte_day)
        self.costs["early_deletion"] += workload.sum_by_day(end_day, billed_bytes * byte_day * penalty_days)
        self.costs["put"] += workload.sum_by_day(start_day, object_count * put_cost)
        self.counts.remaining = float(remaining.object_count.sum())
        written = SimulatedContainers(tier, start_day, size_bytes, slot_count * workload.scale, object_count)
        return self.build_bill(written, end_day)

    def build_bill(self, written: SimulatedContainers, end_day: Floats) -> Bill:
        """Add the overheads and total the charges. `written` is at real scale, and deleted on `end_day`."""
        tier, start_day, size_bytes, slot_count, object_count = written
        workload, policy = self._workload, self._policy
        sum_stored = partial(sum_active_by_day, workload.day_count, start_day, end_day)
        write_cost = PER_CONTAINER_WRITTEN.compute_cost(policy)
        self.costs["metadata"] += workload.sum_by_day(start_day, object_count) * write_cost
        self._charge_overheads(sum_stored(slot_count))

        month = (np.arange(workload.day_count) / DAYS_PER_MONTH).astype(int)
        last_days = np.flatnonzero(np.diff(month, append=-1))
        monthly = {item: np.bincount(month, self.costs[item]).clip(0) for item in ITEMS}
        items = {item: float(costs.sum()) for item, costs in monthly.items()}
        stored_bytes = {}
        for index, name in enumerate(policy.class_names):
            self.counts.written[name] = float(object_count[tier == index].sum())
            stored_bytes[name] = sum_stored(size_bytes * (tier == index))[last_days].round().clip(0).tolist()
        return Bill(
            cost_usd=sum(items.values()),
            cost_without_egress_usd=sum(items.values()) - items["egress"],
            items=items,
            months=[{item: float(monthly[item][index]) for item in ITEMS} for index in range(len(last_days))],
            stored_bytes=stored_bytes,
            containers=self.counts,
            uploaded_bytes=self.uploaded_bytes,
        )

    def _charge_overheads(self, slot_count: Floats) -> None:
        """Charge the metadata and compute that do not depend on placement, given each day's stored slots."""
        workload, policy, snapshots = self._workload, self._policy, self._workload.snapshots
        block_count = workload.snapshot_block_count * workload.scale
        part_count = np.ceil(block_count / DEFAULT_PART_BLOCKS)
        file_count = np.array(workload.file_counts)[snapshots.source] if workload.file_counts else 0
        listing_bytes = block_count * LISTING_BYTES_PER_BLOCK + file_count * LISTING_BYTES_PER_FILE
        days = np.arange(workload.day_count)
        has_backup, has_gc = np.isin(days, snapshots.day), (days % round_gc_period(policy) == 0) & (days > 0)

        end_day = get_next_gc_day(policy, workload.removal_day) + 1
        size_bytes = sum_active_by_day(len(days), snapshots.day, end_day, listing_bytes + BYTES_PER_SNAPSHOT)
        size_bytes += slot_count * (SLOT_ENTRY_BYTES + INDEX_ENTRY_BYTES * (1 + has_gc))
        size_bytes += SMALL_FILES_BYTES + COMMIT_BYTES_PER_DAY * np.cumsum(has_backup)
        snapshot_cost = PER_SNAPSHOT.compute_cost(policy) + part_count * PER_RECIPE_PART.compute_cost(policy)
        self.costs["metadata"] += (
            size_bytes * policy.prices.classes[0].byte_day
            + workload.sum_by_day(snapshots.day, snapshot_cost)
            + has_backup * PER_DAY_WITH_BACKUPS.compute_cost(policy)
            + has_gc * PER_GC.compute_cost(policy)
            + workload.sum_restores_by_day(np.ones(len(block_count))) * PER_RESTORE.compute_cost(policy)
        )
        read_bytes = workload.sum_restores_by_day(listing_bytes + block_count * SLOT_ENTRY_BYTES)
        self.costs["egress"] += read_bytes * policy.prices.egress_per_gb / GB
        job_count = 2 * has_backup + has_gc
        processed_blocks = workload.sum_by_day(snapshots.day, block_count) + has_gc * slot_count
        core_seconds = job_count * CORE_SECONDS_PER_RUN + processed_blocks / BLOCKS_PER_CORE_SECOND
        self.costs["compute"] += core_seconds * estimate_compute_cost(policy, 1)
