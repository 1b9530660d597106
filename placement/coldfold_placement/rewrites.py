"""Decides which containers BatchGC deletes, rewrites or keeps (formula 1 of the InftyDedup paper)."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from coldfold_placement.demand import Demand
from coldfold_placement.rates import GRACE_DAYS, compute_rates, compute_restore_cost
from coldfold_placement.tiers import (
    apply_reference_heuristic,
    compute_planned_cost,
    estimate_garbage_days,
    find_cheapest_tiers,
    get_lifetime_days,
    select_tier,
)
from coldfold_storage.arrays import Floats, Integers, Mask, Numbers, Tiers
from coldfold_storage.policy import DAYS_PER_MONTH, Policy

MIN_GARBAGE_RATIO = 0.02
DELAYS_IN_GC_PERIODS = (1, 2, 4, 8, 16, 32)


class GcAction(IntEnum):
    KEEP = 0
    DELETE = 1
    REWRITE = 2


class KeepReason(IntEnum):
    """Why a container keeps its garbage."""

    NONE = 0
    STRATEGY = 1
    BELOW_THRESHOLD = 2
    MINIMUM_DURATION = 3
    UNPROFITABLE = 4
    CHEAPER_LATER = 5

    @property
    def text(self) -> str:
        return (
            "no garbage is kept",
            "the GC strategy deletes only empty containers",
            "it is under 2% of its container",
            "its class bills a minimum duration, which is not over yet",
            "rewriting would cost more than it saves",
            "rewriting later costs less, once more of the container has expired",
        )[self]


class RewriteCandidates(NamedTuple):
    tier: Integers
    age_days: Floats
    size_bytes: Numbers
    """The size of all slots, live and dead, in the same measure as `LiveRuns.stored_bytes`."""


class LiveRuns(NamedTuple):
    """Live runs of slots, in any order."""

    container: Integers
    stored_bytes: Numbers
    block_count: Numbers
    demand: Demand


class RewritePlan(NamedTuple):
    action: Tiers
    reason: Tiers
    cost_usd: Floats
    """The immediate cost: requests, retrieval and early deletion."""
    savings_usd: Floats
    """The gross saving over the remaining lifetime that the container would have had."""
    target_tier: Tiers
    """One entry for each run. The other fields have one for each container."""


def compute_payback_ratio(rewrite_cost: Floats, days: Floats | float, daily_saving: Floats) -> Floats:
    """Evaluate formula 1. A result below 1 means that the rewrite recovers its cost within `days`."""
    saving = days * daily_saving
    ratio: Floats = np.divide(rewrite_cost, saving, out=np.full(len(saving), np.inf), where=saving > 0)
    return ratio


def plan_rewrites(policy: Policy, containers: RewriteCandidates, runs: LiveRuns) -> RewritePlan:
    """Choose an action for each container and a target tier for each live run."""
    costs = _RewriteCosts(policy, containers, runs)
    if policy.gc_strategy == "payback":
        saving = costs.daily_saving * policy.payback_days
        is_profitable = compute_payback_ratio(costs.rewrite_cost, policy.payback_days, costs.daily_saving) < 1
        if policy.payback_live_ratio is not None:
            is_profitable = costs.live_bytes < policy.payback_live_ratio * containers.size_bytes
    else:
        saving = costs.compute_saving_until_expiry()
        is_profitable = (saving > costs.rewrite_cost) | (costs.has_free_requests & (costs.garbage_bytes > 0))
    is_migrating = costs.migrated_bytes > 0
    below_threshold = (costs.garbage_bytes < MIN_GARBAGE_RATIO * containers.size_bytes) & ~is_migrating
    should_rewrite = is_profitable & ~costs.is_empty & ~below_threshold & (policy.gc_strategy != "empty")
    if policy.gc_strategy == "expiry" and policy.heuristic == "history":
        should_rewrite &= costs.has_free_requests | ~costs.is_cheaper_later(should_rewrite)
    reasons = {  # The first that applies is reported.
        KeepReason.NONE: costs.is_empty | should_rewrite | (costs.garbage_bytes <= 0),
        KeepReason.STRATEGY: np.full(len(should_rewrite), policy.gc_strategy == "empty"),
        KeepReason.BELOW_THRESHOLD: below_threshold,
        KeepReason.MINIMUM_DURATION: costs.min_days_left > 0,
        KeepReason.CHEAPER_LATER: is_profitable,
    }
    # An empty container would be billed indefinitely. Report at least one month of storage as the saving.
    deletion_saving = costs.daily_cost * np.maximum(costs.min_days_left, DAYS_PER_MONTH)
    deletion_cost = costs.daily_cost * costs.min_days_left
    return RewritePlan(
        action=(GcAction.DELETE * costs.is_empty + GcAction.REWRITE * should_rewrite).astype(np.int8),
        reason=np.select(list(reasons.values()), list(reasons), KeepReason.UNPROFITABLE).astype(np.int8),
        cost_usd=np.select([costs.is_empty, should_rewrite], [deletion_cost, costs.rewrite_cost]),
        savings_usd=np.select([costs.is_empty, should_rewrite], [deletion_saving, saving]),
        target_tier=np.where(should_rewrite[runs.container], costs.target_tier, costs.tier).astype(np.int8),
    )


class _RewriteCosts:
    """The costs and savings of rewriting each container now, in US dollars."""

    def __init__(self, policy: Policy, containers: RewriteCandidates, runs: LiveRuns) -> None:
        self.policy, self.containers, self.runs = policy, containers, runs
        rates = compute_rates(policy)
        run_count = np.bincount(runs.container, minlength=len(containers.tier))
        self.is_empty = run_count == 0
        self.live_bytes = self.sum_live(1.0)
        self.garbage_bytes = containers.size_bytes - self.live_bytes
        self.byte_day = rates.byte_day.take(containers.tier)
        billed_bytes = np.maximum(containers.size_bytes, rates.minimum_bytes.take(containers.tier))
        self.daily_cost = self.byte_day * billed_bytes
        self.min_days_left = (rates.minimum_days.take(containers.tier) - containers.age_days).clip(0)
        request_costs = rates.write_cost + rates.retrieval_cost + rates.get_cost
        self.has_free_requests = request_costs.take(containers.tier) == 0

        # These arrays have one entry for each run.
        self.tier = containers.tier[runs.container]
        self.demand = apply_reference_heuristic(policy, runs.demand)
        restore_cost = compute_restore_cost(policy, runs.stored_bytes / np.maximum(runs.block_count, 1))
        planned_cost = compute_planned_cost(policy, self.demand, restore_cost)
        self.target_tier = find_cheapest_tiers(planned_cost)
        self.planned_cost = planned_cost.min(axis=0)
        self.restore_cost = select_tier(restore_cost, self.tier)
        self.write_cost = rates.write_cost.take(self.target_tier)
        self.move_cost = rates.move_cost.take(self.tier)

        self.migrated_bytes = self.sum_live(self.target_tier != self.tier)
        get_cost, read_cost = rates.get_cost.take(containers.tier), rates.move_cost.take(containers.tier)
        full_read_cost = get_cost + containers.size_bytes * read_cost
        ranged_read_cost = run_count * get_cost + self.live_bytes * read_cost
        self.rewrite_cost = (
            np.minimum(full_read_cost, ranged_read_cost)
            + self.sum_live(self.write_cost)
            + self.daily_cost * np.maximum(self.min_days_left, GRACE_DAYS * ~self.has_free_requests)
        )
        restore_delta = select_tier(restore_cost, self.target_tier) - self.restore_cost
        new_daily_cost = rates.byte_day.take(self.target_tier) + restore_delta * self.demand.restores_per_day
        self.daily_saving = self.daily_cost - self.sum_live(new_daily_cost)

    def sum_live(self, per_byte: Numbers | float) -> Floats:
        """Sum a per-byte value over each container's live bytes."""
        weights = self.runs.stored_bytes * per_byte
        return np.bincount(self.runs.container, weights, len(self.containers.tier)).astype(float, copy=False)

    def compute_saving_until_expiry(self) -> Floats:
        """Return each container's gross saving from a rewrite, until its live blocks expire."""
        days = get_lifetime_days(self.policy, self.runs.demand)
        if self.policy.heuristic == "references":
            garbage_days = np.zeros(len(self.live_bytes))
            np.maximum.at(garbage_days, self.runs.container, days)
        else:
            # Use the mean lifetime: the container is due for another rewrite before the maximum is reached.
            garbage_days = self.sum_live(days) / self.live_bytes.clip(1)
        container = self.runs.container
        billed_days = get_lifetime_days(self.policy, self.demand)
        billed_days += select_tier(estimate_garbage_days(self.policy, self.demand), self.tier)
        storage_cost = self.byte_day[container] * np.maximum(billed_days, self.min_days_left[container])
        current_cost = storage_cost + self.restore_cost * self.demand.restores
        saving = self.sum_live(current_cost - self.planned_cost + self.write_cost)
        saving += self.garbage_bytes * self.byte_day * np.maximum(garbage_days, self.min_days_left)
        return saving

    def is_cheaper_later(self, candidates: Mask) -> Mask:
        """Return the `candidates` for which a delay costs less than moving the runs that expire during it."""
        rows = np.flatnonzero(candidates[self.runs.container])
        container, keep_days = self.runs.container[rows], self.demand.keep_days[rows]
        move_cost = self.runs.stored_bytes[rows] * (self.move_cost[rows] + self.write_cost[rows])
        is_cheaper = np.zeros(len(candidates), bool)
        for period_count in DELAYS_IN_GC_PERIODS:
            days = period_count * self.policy.gc_period_days
            avoided_cost = np.bincount(container, move_cost * (keep_days <= days), len(candidates))
            delay_cost = self.daily_saving * days - self.daily_cost * np.minimum(self.min_days_left, days)
            is_cheaper |= delay_cost < avoided_cost
        return is_cheaper
