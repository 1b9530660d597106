"""Computes the lower bound on the cost, using full knowledge of every block's future.

Each block is stored alone in its cheapest class and deleted by the first GC after its last reference. There
is no garbage and no grace period, and restores read whole containers. Blocks never migrate, so a policy that
migrates them can, rarely, cost less.
"""

import numpy as np

from coldfold_placement.demand import Demand, merge_demand_ranges
from coldfold_placement.rates import compute_rates
from coldfold_placement.tiers import find_cheapest_tiers
from coldfold_simulator.billing import Bill, CostMeter, get_next_gc_day
from coldfold_simulator.layout import SimulatedContainers
from coldfold_simulator.workload import BackupWorkload, sum_active_by_day
from coldfold_storage.arrays import Floats, Numbers, find_group_starts
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import GB, Policy


def compute_lower_bound(workload: BackupWorkload, policy: Policy) -> Bill:
    day_count, rates = workload.day_count, compute_rates(policy)
    group, first, end = workload.references
    restores = workload.count_restores(0, day_count)
    deletion_day = get_next_gc_day(policy, workload.removal_day).clip(max=day_count)
    # The merge takes the maximum of `keep_days` and the sum of `restores`. The other fields are unused.
    snapshot_demand = Demand(np.ones(len(restores), np.int64), restores, deletion_day, restores, deletion_day)
    demand = merge_demand_ranges(snapshot_demand, first, end)

    # Merge overlapping references into lifetimes. A block that is deleted and reappears has several.
    start_day, group_offset = workload.snapshots.day[first], group * (day_count + 1.0)
    max_end = np.maximum.accumulate(group_offset + demand.keep_days)
    starts_lifetime = np.append(True, (group_offset + start_day)[1:] > max_end[:-1])
    lifetime_index = np.cumsum(starts_lifetime) - 1
    starts = find_group_starts(lifetime_index)
    start_day, end_day = start_day[starts], np.maximum.reduceat(demand.keep_days, starts)
    block_count = workload.groups.block_count[group[starts]] * workload.scale
    size_bytes = block_count * workload.groups.block_bytes[group[starts]]
    read_bytes = size_bytes - block_count * SLOT_ENTRY_BYTES

    penalty_days = (start_day + rates.minimum_days - end_day).clip(0) * (end_day < day_count)
    request_cost = rates.get_cost / policy.container_bytes
    tier = find_cheapest_tiers(
        (rates.write_cost + rates.byte_day * (end_day - start_day + penalty_days)) * size_bytes
        + (rates.retrieval_cost + request_cost) * np.add.reduceat(demand.restores, starts) * read_bytes
    )

    def sum_restored(per_byte: Numbers | float) -> Floats:
        amounts = (read_bytes * per_byte)[lifetime_index]
        return workload.sum_restores_by_day(workload.sum_references_by_snapshot(amounts))

    meter = CostMeter(workload, policy)
    storage_cost = size_bytes * rates.byte_day.take(tier)
    container_count = size_bytes / policy.container_bytes
    meter.costs["storage"] += sum_active_by_day(day_count, start_day, end_day, storage_cost)
    meter.costs["put"] += workload.sum_by_day(start_day, size_bytes * rates.write_cost.take(tier))
    meter.costs["get"] += sum_restored(request_cost.take(tier))
    meter.costs["retrieval"] += sum_restored(rates.retrieval_cost.take(tier))
    meter.costs["egress"] += sum_restored(policy.prices.egress_per_gb / GB)
    fees = storage_cost * penalty_days[tier, np.arange(len(tier))]
    meter.costs["early_deletion"] += workload.sum_by_day(end_day, fees)
    meter.counts.deleted_empty = float(container_count[end_day < day_count].sum())
    meter.counts.remaining = float(container_count[end_day == day_count].sum())
    meter.uploaded_bytes = float(size_bytes.sum())
    written = SimulatedContainers(tier, start_day, size_bytes, block_count, container_count)
    return meter.build_bill(written, end_day)
