"""Computes the monthly bill by class and by system, and the savings, without reading a container."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from coldfold_jobs.engines.base import Engine
from coldfold_jobs.gc.mark import MarkedRange, MarkInputs, load_mark_inputs, mark_containers
from coldfold_jobs.gc.plan import (
    GcDecisions,
    KeptGarbage,
    choose_gc_actions,
    measure_containers,
    summarize_decisions,
)
from coldfold_jobs.gc.remap import Remap
from coldfold_placement.rates import compute_rates, compute_restore_cost
from coldfold_storage.arrays import Floats
from coldfold_storage.commits import Commit, read_at_newest_commit
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import DAYS_PER_MONTH, Policy
from coldfold_storage.repository import Repository
from coldfold_storage.state import RepositoryState, read_state


class StorageCost(msgspec.Struct):
    """A number of stored bytes and their monthly price."""

    size_bytes: int = 0
    monthly_cost_usd: float = msgspec.field(default=0.0, name="monthly_dollars")


class ClassCost(StorageCost, kw_only=True):
    storage_class: str
    containers: int


class SystemCost(StorageCost, kw_only=True):
    """One system's share. The cost of a block is divided equally among the snapshots that reference it."""

    system: str
    snapshots: int
    source_bytes: int


class CostReport(msgspec.Struct):
    """The result of `coldfold costs`."""

    monthly_cost_usd: float = msgspec.field(name="monthly_dollars")
    """Storage of containers and metadata."""
    expected_restore_monthly_cost_usd: float = msgspec.field(name="expected_restore_monthly_dollars")
    """Requests and retrieval at the snapshots' stated restore rates, without egress."""
    classes: list[ClassCost]
    metadata: StorageCost
    systems: list[SystemCost]
    garbage: list[KeptGarbage]
    pending_deletion_bytes: int = msgspec.field(name="condemned_bytes")
    """Scheduled for deletion, and still in the grace period."""
    saved_by_dedup: StorageCost
    """Compared with storing every snapshot in full, compressed, in the hottest class."""
    monthly_placement_savings_usd: float = msgspec.field(name="saved_by_placement_monthly_dollars")
    """Compared with the same containers in the hottest class, expected restores included."""
    freed_by_forgetting: StorageCost | None = None


class _RangeCosts(NamedTuple):
    decisions: GcDecisions
    live: Floats
    """The live bytes and their monthly cost in USD, like each column of `shares`."""
    shares: Floats
    """A column for each snapshot in `MarkInputs.roots`."""
    undeduplicated_bytes: float
    restore_cost_usd: float
    hot_restore_cost_usd: float


def compute_costs(repository: Repository, engine: Engine, forget_ids: Collection[str] = ()) -> CostReport:
    """Price the newest commit, and what forgetting the snapshots in `forget_ids` would free."""

    def read_costs(commit: Commit) -> CostReport:
        state, now = read_state(repository.store, commit), repository.runtime.now()

        def mark_ranges(state: RepositoryState) -> tuple[MarkInputs, list[_RangeCosts]]:
            mark_inputs = load_mark_inputs(repository, state, now)
            price_range = partial(_compute_range_costs, now, commit.next_container_id, len(mark_inputs.roots))
            return mark_inputs, mark_containers(repository, engine, mark_inputs, Remap(), price_range)

        mark_inputs, ranges = mark_ranges(state)
        report = _build_report(repository.config.policy, state, mark_inputs, ranges)
        if forget_ids:
            _, remaining = mark_ranges(state.copy_without_snapshots(forget_ids))
            before, after = (np.sum([costs.live for costs in marked], 0) for marked in (ranges, remaining))
            freed = before - after
            report.freed_by_forgetting = StorageCost(round(freed[0]), max(float(freed[1]), 0.0))
        return report

    return read_at_newest_commit(repository.store, read_costs)


def _get_byte_month_prices(policy: Policy) -> Floats:
    return np.array([storage_class.byte_day * DAYS_PER_MONTH for storage_class in policy.classes])


def _compute_range_costs(
    now: float, next_container_id: int, root_count: int, repository: Repository, marked: MarkedRange
) -> _RangeCosts:
    policy, usage = repository.config.policy, measure_containers(repository, marked, exact=True)
    (starts, ends, demand), uses, stored = marked.segments, marked.uses, usage.stored_bytes
    tiers = marked.containers.tiers[marked.rows]
    amounts = np.stack([stored, stored * _get_byte_month_prices(policy)[tiers]])
    cumulative = np.pad((amounts / demand.references).cumsum(axis=1), ((0, 0), (1, 0)))
    use_amounts = cumulative[:, uses.ends] - cumulative[:, uses.starts]
    restore_prices = compute_restore_cost(policy, stored / (ends - starts))
    restores = restore_prices * stored * demand.restores_per_day * DAYS_PER_MONTH
    return _RangeCosts(
        decisions=choose_gc_actions(policy, now, next_container_id, marked, usage),
        live=amounts.sum(axis=1),
        shares=np.array([np.bincount(uses.snapshots, row, root_count) for row in use_amounts], np.float64),
        undeduplicated_bytes=float((stored * demand.references).sum()),
        restore_cost_usd=float(restores[tiers, np.arange(len(tiers))].sum()),
        hot_restore_cost_usd=float(restores[0].sum()),
    )


def _build_report(
    policy: Policy, state: RepositoryState, mark_inputs: MarkInputs, ranges: list[_RangeCosts]
) -> CostReport:
    containers, byte_month = mark_inputs.containers, _get_byte_month_prices(policy)
    hot_price = float(byte_month[0])
    billed = np.maximum(containers.sizes_bytes, compute_rates(policy).minimum_bytes.take(containers.tiers))
    classes = [
        ClassCost(
            int(containers.sizes_bytes[mask].sum()),
            float(billed[mask].sum() * byte_month[tier]),
            storage_class=storage_class.name,
            containers=int(mask.sum()),
        )
        for tier, storage_class in enumerate(policy.classes)
        for mask in [containers.tiers == tier]
    ]
    storage_cost_usd = sum(costs.monthly_cost_usd for costs in classes)
    metadata_bytes = (
        sum(file.size_bytes for table in state.get_tables().values() for file in table.files)
        + sum(sum(snapshot.manifest.listing_bytes) for snapshot in state.snapshots.values())
        + int(containers.slot_counts.sum()) * SLOT_ENTRY_BYTES
    )
    metadata_price = float(_get_byte_month_prices(policy.metadata_policy)[0])
    metadata = StorageCost(metadata_bytes, metadata_bytes * metadata_price)
    summary = summarize_decisions(policy, [costs.decisions for costs in ranges])
    garbage_cost_usd = storage_cost_usd - sum(costs.live[1] for costs in ranges)
    if summary.bytes_freed:
        kept_cost_usd = sum(garbage.monthly_cost_usd for garbage in summary.garbage_kept)
        cost_usd = float(max(garbage_cost_usd - kept_cost_usd, 0.0))
        summary.garbage_kept.append(KeptGarbage("the next gc frees it", "any", summary.bytes_freed, cost_usd))
    deduplicated_bytes = round(sum(costs.undeduplicated_bytes - costs.live[0] for costs in ranges))
    restore_cost_usd = sum(costs.restore_cost_usd for costs in ranges)
    hot_restore_cost_usd = sum(costs.hot_restore_cost_usd for costs in ranges)
    all_hot_cost_usd = int(containers.sizes_bytes.sum()) * hot_price + hot_restore_cost_usd
    return CostReport(
        monthly_cost_usd=storage_cost_usd + metadata.monthly_cost_usd,
        expected_restore_monthly_cost_usd=restore_cost_usd,
        classes=classes,
        metadata=metadata,
        systems=_compute_system_costs(mark_inputs, np.sum([costs.shares for costs in ranges], 0)),
        garbage=summary.garbage_kept,
        pending_deletion_bytes=sum(entry.size_bytes for entry in state.pending_deletions),
        saved_by_dedup=StorageCost(deduplicated_bytes, deduplicated_bytes * hot_price),
        monthly_placement_savings_usd=all_hot_cost_usd - storage_cost_usd - restore_cost_usd,
    )


def _compute_system_costs(mark_inputs: MarkInputs, shares: Floats) -> list[SystemCost]:
    indexes_by_system: dict[str, list[int]] = defaultdict(list)
    for index, snapshot in enumerate(mark_inputs.roots):
        indexes_by_system[snapshot.system].append(index)
    return [
        SystemCost(
            round(shares[0, indexes].sum()),
            float(shares[1, indexes].sum()),
            system=system,
            snapshots=len(indexes),
            source_bytes=sum(mark_inputs.roots[index].manifest.size_bytes for index in indexes),
        )
        for system, indexes in sorted(indexes_by_system.items())
    ]
