"""Chooses each block's cheapest tier and its second copies (formula 2 of the InftyDedup paper).

Cost tables are in US dollars per byte, with a row for each tier and a column for each row of the demand.
"""

from enum import IntEnum

import numpy as np

from coldfold_placement.demand import Demand, combine_demands
from coldfold_placement.rates import GRACE_DAYS, compute_rates, compute_restore_cost
from coldfold_storage.arrays import Floats, Integers, Numbers, Tiers
from coldfold_storage.policy import Policy

GARBAGE_LIFETIME_FACTOR = 0.75
"""The factor in `estimate_garbage_days`, tuned by simulation."""


class SurvivingCopy(IntEnum):
    BOTH = 0
    HOT = 1
    COLD = 2


def apply_reference_heuristic(policy: Policy, demand: Demand) -> Demand:
    """Scale `demand` by the expected future references. Under `history` it already includes them."""
    if policy.heuristic == "history":
        return demand
    factor = np.maximum(policy.expected_references - demand.references, 1)
    rate, days = demand.restores_per_day * factor, demand.keep_days * factor
    return demand._replace(restores_per_day=rate, keep_days=days, restores=rate * days)


def get_lifetime_days(policy: Policy, demand: Demand) -> Floats:
    """Return the days until deletion: the retention, plus half a GC period on average."""
    return demand.keep_days + policy.gc_period_days / 2


def get_active_days(policy: Policy, demand: Demand) -> Floats:
    """Return the days over which the expected restores occur at the current rate, plus half a GC period."""
    days: Floats = np.minimum(demand.restores / demand.restores_per_day.clip(1e-12), demand.keep_days)
    return days + policy.gc_period_days / 2


def estimate_garbage_days(policy: Policy, demand: Demand) -> Floats:
    """Estimate how long a block with a forecast lifetime remains as garbage in a partly live container."""
    rates = compute_rates(policy)
    rewrite_days = (rates.move_cost + rates.write_cost) / rates.byte_day.clip(1e-30)
    forecast_days = np.minimum(demand.forecast_days, demand.keep_days)
    days: Floats = GARBAGE_LIFETIME_FACTOR * np.minimum(forecast_days, rewrite_days)
    return days


def compute_lifetime_cost(policy: Policy, days: Floats, restores: Floats, restore_cost: Floats) -> Floats:
    """Evaluate formula 2: the cost of writing, storing and restoring one byte in each tier."""
    rates = compute_rates(policy)
    return rates.write_cost + rates.byte_day * np.maximum(days, rates.minimum_days) + restore_cost * restores


def compute_planned_cost(policy: Policy, demand: Demand, restore_cost: Floats) -> Floats:
    """Return the cost of writing a byte to each tier, allowing one migration after its last restore."""
    days = get_lifetime_days(policy, demand)
    billed_days = days + estimate_garbage_days(policy, demand)
    static_cost = compute_lifetime_cost(policy, billed_days, demand.restores, restore_cost)
    if policy.heuristic == "references" or policy.gc_strategy == "empty" or len(policy.classes) == 1:
        return static_cost
    rates, active_days = compute_rates(policy), get_active_days(policy, demand)
    cost_before = compute_lifetime_cost(policy, active_days + GRACE_DAYS, demand.restores, restore_cost)
    cost_after = rates.write_cost + rates.byte_day * np.maximum(days - active_days, rates.minimum_days)
    min_cost: Floats = np.minimum(static_cost, cost_before + rates.move_cost + cost_after.min(axis=0))
    return min_cost


def find_cheapest_tiers(costs: Floats) -> Tiers:
    """Return the first row with each column's minimum. `argmin` is ten times slower on so few rows."""
    tiers = np.zeros(costs.shape[1], np.int8)
    min_cost = costs[0]
    for tier in range(1, len(costs)):
        tiers[costs[tier] < min_cost] = tier
        min_cost = np.minimum(min_cost, costs[tier])
    return tiers


def select_tier(table: Floats, tier: Integers) -> Floats:
    """Return `table[tier[i], i]` for each i. A table with a single column is broadcast."""
    if table.shape[1] == 1:
        return table.take(tier)
    return table.take(tier.astype(np.intp) * len(tier) + np.arange(len(tier)))


def choose_tiers(policy: Policy, demand: Demand, block_bytes: Numbers | float) -> Tiers:
    """Return the tier with the lowest expected cost for each row of `demand`."""
    if len(policy.classes) == 1:
        return np.zeros(len(demand.references), np.int8)
    demand = apply_reference_heuristic(policy, demand)
    restore_cost = compute_restore_cost(policy, block_bytes)
    return find_cheapest_tiers(compute_planned_cost(policy, demand, restore_cost))


def choose_hotter_copy_tiers(
    policy: Policy, demand: Demand, block_bytes: Numbers | float, current_tier: Integers
) -> Tiers:
    """Return the tier for a second, hotter copy of each block, or `current_tier` if none is profitable.

    `demand` covers only the new references. The stored copy remains, so only restore costs are saved.
    """
    restore_cost = compute_restore_cost(policy, block_bytes)
    copy_cost = compute_planned_cost(policy, demand, restore_cost)
    cheapest_tier = find_cheapest_tiers(copy_cost)
    avoided_cost = select_tier(restore_cost, current_tier) * demand.restores
    is_profitable = (cheapest_tier < current_tier) & (copy_cost.min(axis=0) < avoided_cost)
    return np.where(is_profitable, cheapest_tier, current_tier).astype(np.int8)


def choose_surviving_copy(
    policy: Policy,
    hot_tier: Integers,
    hot_demand: Demand,
    cold_tier: Integers,
    cold_demand: Demand,
    block_bytes: Numbers | float,
) -> Tiers:
    """Choose which copies to keep, as a `SurvivingCopy` for each run that is stored twice."""
    rates, restore_cost = compute_rates(policy), compute_restore_cost(policy, block_bytes)
    hot_byte_day, cold_byte_day = (select_tier(rates.byte_day, tier) for tier in (hot_tier, cold_tier))
    hot_restore, cold_restore = select_tier(restore_cost, hot_tier), select_tier(restore_cost, cold_tier)
    combined = combine_demands(hot_demand, cold_demand)
    days, active_days = get_lifetime_days(policy, combined), get_active_days(policy, hot_demand)

    min_write_cost = rates.write_cost + rates.byte_day * rates.minimum_days
    demotion_cost = select_tier(rates.move_cost, hot_tier) + select_tier(min_write_cost, cold_tier)
    hot_then_cold_cost = hot_byte_day * active_days + demotion_cost + cold_byte_day * (days - active_days)
    hot_only_cost = np.minimum(hot_byte_day * days, hot_then_cold_cost) + hot_restore * combined.restores
    both_copies_cost = (
        hot_byte_day * active_days
        + cold_byte_day * days
        + hot_restore * hot_demand.restores
        + cold_restore * cold_demand.restores
    )
    # Any later GC can switch to the cold copy at no cost, so keep the hot copy while it is profitable.
    daily_saving = (cold_restore - hot_restore) * hot_demand.restores_per_day
    is_profitable = (hot_demand.keep_days > 0) & (daily_saving > hot_byte_day)
    cold_only_cost = np.where(is_profitable, np.inf, cold_byte_day * days + cold_restore * combined.restores)
    choice = find_cheapest_tiers(np.stack([hot_only_cost, cold_only_cost, both_copies_cost]))
    return np.array([SurvivingCopy.HOT, SurvivingCopy.COLD, SurvivingCopy.BOTH], np.int8).take(choice)
