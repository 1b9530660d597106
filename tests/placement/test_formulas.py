"""Tests formulas 1 and 2 against precomputed values on both sides of each break-even point.

Prices in cents per GB. Hot: 1 a day, 2 to write, 0 to restore. Cold: 0.2 a day, 8 to write, 30 to restore,
with a minimum duration of 90 days.
"""

import datetime

import numpy as np
import pytest
from msgspec.structs import replace

from coldfold_placement.demand import Demand
from coldfold_placement.policy import make_policy
from coldfold_placement.rates import compute_restore_cost
from coldfold_placement.rewrites import (
    GcAction,
    KeepReason,
    LiveRuns,
    RewriteCandidates,
    compute_payback_ratio,
    plan_rewrites,
)
from coldfold_placement.tiers import (
    SurvivingCopy,
    choose_hotter_copy_tiers,
    choose_surviving_copy,
    choose_tiers,
    compute_lifetime_cost,
)
from coldfold_storage.policy import DAYS_PER_MONTH, GB, Policy, PriceList, StorageClass

HOT, COLD = 0, 1
CLASSES = (
    StorageClass("hot", 0.01 * DAYS_PER_MONTH, put_per_1000=20),
    StorageClass("cold", 0.002 * DAYS_PER_MONTH, put_per_1000=80, retrieval_per_gb=0.3, minimum_days=90),
)
# Containers are 1 GB. With GC every two days, a block stays one day longer than it is kept.
POLICY = Policy(PriceList("test", datetime.date(2030, 1, 1), CLASSES), CLASSES, GB, gc_period_days=2)
PAPER = replace(POLICY, heuristic="references")


def make_demand(*rows):
    """Build a `Demand` from rows of (days, restores[, references[, days over which the restores occur]])."""
    padded_rows = [(*row, *(1, row[0])[len(row) - 2 :]) for row in rows]
    days, restores, references, active_days = np.array(padded_rows, float).T
    return Demand(references.astype(int), restores / active_days, days, restores, np.zeros(len(rows)))


def plan_container(policy, tier, age_days, *runs):
    """Plan one 1 GB container. Each run is its fraction of the container, then a row for `make_demand`."""
    sizes = np.array([run[0] * GB for run in runs])
    containers = RewriteCandidates(np.array([tier]), np.array([float(age_days)]), np.array([GB]))
    demand = make_demand(*(run[1:] for run in runs)) if runs else make_demand((1, 0)).take(slice(0))
    return plan_rewrites(policy, containers, LiveRuns(np.zeros(len(runs), int), sizes, sizes / 32768, demand))


def restrict_to_tier(policy, tier):
    return replace(policy, classes=(CLASSES[tier],))


@pytest.mark.parametrize(
    ("days", "restores", "hot_cents", "cold_cents"),
    [(10, 0, 2 + 10, 8 + 18), (200, 0, 2 + 200, 8 + 40), (200, 3, 2 + 200, 8 + 40 + 90)],
)
def test_lifetime_cost_follows_formula_2(days, restores, hot_cents, cold_cents):
    cost_usd = compute_lifetime_cost(
        POLICY, np.array([days]), np.array([restores]), compute_restore_cost(POLICY, 32768)
    )
    assert cost_usd[:, 0] * GB * 100 == pytest.approx([hot_cents, cold_cents])


def test_restore_cost_includes_amortized_get():
    classes = (replace(CLASSES[COLD], get_per_1000=1),)
    # 128 blocks of 8 KiB are 1 MiB, so a GB takes 1,024 requests of 0.1 cents.
    assert compute_restore_cost(replace(POLICY, classes=classes), 8192)[0, 0] * GB == pytest.approx(
        0.3 + 1.024
    )


@pytest.mark.parametrize(
    ("row", "tier"),
    [
        # 2 + stay = 8 + 18 at a stay of 24 days.
        ((22.9, 0), HOT),
        ((23.1, 0), COLD),
        # 2 + 200 = 8 + 40 + 30 × restores at 5.13 restores.
        ((199, 5.1), COLD),
        ((199, 5.2), HOT),
        # All restores fall in the first 30 days. Hot until then and cold afterwards is 2 + 31 + 8 + 0.2 × 970
        # = 235; cold throughout is 8 + 200 + 30 × restores: the same at 0.9 restores.
        ((999, 0.89, 1, 29), COLD),
        ((999, 0.91, 1, 29), HOT),
    ],
)
def test_the_class_changes_at_the_break_even_point(row, tier):
    assert choose_tiers(POLICY, make_demand(row), 32768).tolist() == [tier]


@pytest.mark.parametrize(
    ("row", "tier"),
    [
        # One reference of five: days are multiplied by 4, and the break-even of 23 becomes 5.75.
        ((5.7, 0, 1), HOT),
        ((5.8, 0, 1), COLD),
        ((11.4, 0, 3), HOT),
        ((11.6, 0, 3), COLD),
        ((22.9, 0, 9), HOT),
        ((23.1, 0, 9), COLD),
        # So is the rate: 49.75 days become 199, and the break-even of 5.13 restores becomes 0.321.
        ((49.75, 0.32, 1), COLD),
        ((49.75, 0.33, 1), HOT),
    ],
)
def test_reference_heuristic_scales_demand_by_missing_references(row, tier):
    assert choose_tiers(PAPER, make_demand(row), 32768).tolist() == [tier]


def test_forecast_lifetime_adds_garbage_days():
    # Hot, a rewrite costs 2 days, so the block lingers for 1.5: 2 + stay + 1.5 = 8 + 18 at 22.5 days.
    demand = make_demand((21.4, 0), (21.6, 0))._replace(forecast_days=np.full(2, 20.0))
    assert choose_tiers(POLICY, demand, 32768).tolist() == [HOT, COLD]


def test_hot_copy_requires_restore_savings_above_its_cost():
    # 2 + 28 = 30 × restores at one restore.
    tiers = choose_hotter_copy_tiers(
        POLICY, make_demand((27, 0.99), (27, 1.01), (999, 0)), 32768, np.array([COLD, COLD, HOT])
    )
    assert tiers.tolist() == [COLD, HOT, HOT]


@pytest.mark.parametrize(
    ("hot", "cold", "survivor"),
    [
        # The hot copy's storage cost of 1 a day is recovered at 1/30 restores a day.
        ((30, 0.99), (2000, 0), SurvivingCopy.COLD),
        ((30, 1.01), (2000, 0), SurvivingCopy.BOTH),
        # Beside it the cold copy costs 0.2 a day, and writing it again later 8 + 18: the same at 130 days.
        ((128, 20), (2000, 0), SurvivingCopy.BOTH),
        ((130, 20), (2000, 0), SurvivingCopy.HOT),
        ((30, 20), (10, 0), SurvivingCopy.HOT),
    ],
)
def test_gc_keeps_cheapest_combination_of_copies(hot, cold, survivor):
    survivors = choose_surviving_copy(
        POLICY, np.array([HOT]), make_demand(hot), np.array([COLD]), make_demand(cold), 32768
    )
    assert survivors.tolist() == [survivor]


def test_payback_ratio_follows_formula_1():
    assert compute_payback_ratio(np.array([6.0, 6.0]), 30, np.array([0.1, 0.0])).tolist() == [2.0, np.inf]


# Rewriting the live half of a cold container costs 15 + 4, and 0.2 for the day that both exist.
# The dead half costs 0.1 a day, so it pays after 192 days.
@pytest.mark.parametrize(("days", "action"), [(191, GcAction.KEEP), (193, GcAction.REWRITE)])
def test_payback_strategy_requires_break_even_within_payback_days(days, action):
    policy = replace(restrict_to_tier(POLICY, COLD), gc_strategy="payback", payback_days=days)
    assert plan_container(policy, 0, 100, (0.5, 5, 0)).action.tolist() == [action]


@pytest.mark.parametrize("policy", [POLICY, PAPER])
@pytest.mark.parametrize(("keep_days", "action"), [(190, GcAction.KEEP), (192, GcAction.REWRITE)])
def test_expiry_strategy_requires_break_even_before_expiry(policy, keep_days, action):
    assert plan_container(policy, COLD, 100, (0.5, keep_days, 0, 5)).action.tolist() == [action]


def test_plan_reports_cost_and_saving():
    plan = plan_container(POLICY, COLD, 100, (0.5, 999, 0))
    assert (plan.cost_usd[0], plan.savings_usd[0]) == pytest.approx((0.192, 1.0))


# At an age of 40 days, the other 50 are billed as a fee of 10, so the rewrite costs 29 and pays after 290.
@pytest.mark.parametrize(("days", "action"), [(289, GcAction.KEEP), (291, GcAction.REWRITE)])
def test_rewrite_cost_includes_early_deletion_fee(days, action):
    policy = replace(restrict_to_tier(POLICY, COLD), gc_strategy="payback", payback_days=days)
    assert plan_container(policy, 0, 40, (0.5, 5, 0)).action.tolist() == [action]


def test_garbage_is_kept_during_minimum_duration():
    plan = plan_container(POLICY, COLD, 40, (0.1, 999, 0))
    assert (plan.action[0], plan.reason[0]) == (GcAction.KEEP, KeepReason.MINIMUM_DURATION)


# Waiting 32 days costs 32 × 0.1 = 3.2, and avoids moving the run that expires meanwhile, at 38 a GB.
@pytest.mark.parametrize(("fraction", "reason"), [(0.08, KeepReason.NONE), (0.09, KeepReason.CHEAPER_LATER)])
def test_a_rewrite_waits_for_runs_that_are_about_to_expire(fraction, reason):
    assert plan_container(POLICY, COLD, 100, (0.5 - fraction, 999, 0), (fraction, 30, 0)).reason.tolist() == [
        reason
    ]


# Moving a hot GB costs 8 + 1, and then 18 for the minimum duration: as much as 27 days in place.
@pytest.mark.parametrize("policy", [POLICY, PAPER])
@pytest.mark.parametrize(("keep_days", "tier"), [(25.9, HOT), (26.1, COLD)])
def test_fully_live_container_migrates_when_profitable(policy, keep_days, tier):
    assert plan_container(policy, HOT, 5, (1.0, keep_days, 0, 5)).target_tier.tolist() == [tier]


def test_target_tier_is_chosen_per_run():
    assert plan_container(POLICY, HOT, 5, (0.5, 999, 0), (0.2, 999, 500)).target_tier.tolist() == [COLD, HOT]


def test_rewrite_cost_includes_egress_outside_region():
    policy = replace(POLICY, prices=replace(POLICY.prices, egress_per_gb=2.0), gc_pays_egress=True)
    assert plan_container(policy, COLD, 100, (0.5, 999, 0)).action.tolist() == [GcAction.KEEP]


@pytest.mark.parametrize("strategy", ["empty", "payback", "expiry"])
def test_an_empty_container_is_always_deleted(strategy):
    plan = plan_container(replace(POLICY, gc_strategy=strategy), COLD, 40)
    assert (plan.action[0], plan.cost_usd[0]) == (GcAction.DELETE, pytest.approx(0.10))


def test_the_empty_strategy_rewrites_nothing():
    plan = plan_container(replace(POLICY, gc_strategy="empty"), HOT, 5, (0.01, 999, 0))
    assert (plan.action[0], plan.reason[0]) == (GcAction.KEEP, KeepReason.STRATEGY)


@pytest.mark.parametrize("keep_days", [0.001, 999])
@pytest.mark.parametrize(("live_ratio", "action"), [(0.985, GcAction.KEEP), (0.975, GcAction.REWRITE)])
def test_self_hosted_store_keeps_at_most_2_percent_garbage(keep_days, live_ratio, action):
    assert plan_container(make_policy(), 0, 0, (live_ratio, keep_days, 0)).action.tolist() == [action]
