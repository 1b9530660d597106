"""Compares policy variants and providers for one scenario, and searches for its cheapest settings."""

import datetime
import shlex
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Literal, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from coldfold_placement.policy import MIB, PROVIDERS, load_provider_prices, select_enabled_classes
from coldfold_simulator.billing import Bill
from coldfold_simulator.lower_bound import compute_lower_bound
from coldfold_simulator.parallel import map_in_processes
from coldfold_simulator.replay import replay_workload
from coldfold_simulator.scenario import CostScenario
from coldfold_simulator.workload import BackupWorkload
from coldfold_storage.policy import Policy

PolicyVariant = Literal["hot-only", "cold-only", "paper", "coldfold", "lower-bound"]
POLICY_VARIANTS: tuple[PolicyVariant, ...] = get_args(PolicyVariant)
VariantPolicy = tuple[PolicyVariant, Policy]
_MIN_GROUP_DAYS_FOR_WORKERS = 1_000_000


def apply_paper_rules(policy: Policy) -> Policy:
    return replace(policy, heuristic="references", gc_strategy="expiry")


def restrict_to_tier(policy: Policy, tier: int) -> Policy:
    return replace(policy, classes=(policy.classes[tier],))


def simulate_variant(workload: BackupWorkload, rate_factor: float, entry: VariantPolicy) -> Bill:
    """Simulate one variant of a policy. Single-class variants keep its GC strategy, to isolate placement."""
    variant, policy = entry
    if variant == "lower-bound":
        return compute_lower_bound(workload, policy)
    if variant in ("hot-only", "cold-only"):
        policy = restrict_to_tier(policy, 0 if variant == "hot-only" else -1)
    return replay_workload(workload, apply_paper_rules(policy) if variant == "paper" else policy, rate_factor)


def _simulate_variants(
    scenario: CostScenario, workload: BackupWorkload, entries: Sequence[VariantPolicy], process_count: int
) -> list[Bill]:
    use_workers = len(workload.groups.block_count) * workload.day_count > _MIN_GROUP_DAYS_FOR_WORKERS
    task = partial(simulate_variant, workload, scenario.stated_rate_factor)
    return map_in_processes(task, entries, process_count if use_workers else 1)


CONTAINER_MIB = (4, 8, 16, 32, 64)
GC_SCHEDULES = {1: "0 3 * * *", 7: "0 3 * * 0", 15: "0 3 1,16 * *", 30: "0 3 1 * *", 91: "0 3 1 */3 *"}
"""The cron schedule for each period in days."""
MIN_SAVING_RATIO = 0.005
"""The relative saving required to change a setting. Smaller differences also occur between seeds."""
MAX_CLASS_SETS = 16


class EvaluatedSettings(Struct):
    classes: list[str]
    container_bytes: int
    gc_period_days: float
    cost_without_egress_usd: float = field(name="dollars_without_egress")


class Recommendation(Struct):
    best: EvaluatedSettings
    saving_usd: float = field(name="dollars_saved")
    """Relative to the scenario's settings."""
    init_flags: str
    helm_values: str
    tried: list[EvaluatedSettings]


def optimize_settings(
    scenario: CostScenario, policy: Policy, workload: BackupWorkload, process_count: int
) -> Recommendation:
    """Search the classes, then the container size, then the GC period for the lowest cost."""
    hottest, *colder = (candidate for candidate in policy.prices.classes if candidate.online)
    # Every set includes the hottest class, in case restores turn out to be frequent.
    class_sets = [(hottest, *subset) for count in range(4) for subset in combinations(colder, count)]
    values_by_field: dict[str, Sequence[object]] = {
        "classes": class_sets[:MAX_CLASS_SETS],
        "container_bytes": [mib * MIB for mib in CONTAINER_MIB],
        "gc_period_days": sorted(GC_SCHEDULES, reverse=True),
    }
    costs: dict[Policy, float] = {}
    scheduled_days = min(GC_SCHEDULES, key=lambda days: abs(days - policy.gc_period_days))
    best = replace(policy, gc_period_days=scheduled_days)
    for name, values in values_by_field.items():
        candidates = [best, *(replace(best, **{name: value}) for value in values)]
        untried = [option for option in dict.fromkeys([policy, *candidates]) if option not in costs]
        entries: list[VariantPolicy] = [("coldfold", option) for option in untried]
        bills = _simulate_variants(scenario, workload, entries, process_count)
        costs |= {option: bill.cost_without_egress_usd for option, bill in zip(untried, bills, strict=True)}
        # Among the nearly cheapest, prefer the current setting, then the simplest.
        limit = min(costs[candidate] for candidate in candidates) * (1 + MIN_SAVING_RATIO)
        best = next(candidate for candidate in candidates if costs[candidate] <= limit)

    def describe_policy(tried: Policy) -> EvaluatedSettings:
        return EvaluatedSettings(tried.class_names, tried.container_bytes, tried.gc_period_days, costs[tried])

    return Recommendation(
        best=describe_policy(best),
        saving_usd=costs[policy] - costs[best],
        init_flags=_format_init_flags(scenario, best),
        helm_values=f'jobs:\n  gc:\n    schedule: "{GC_SCHEDULES[round(best.gc_period_days)]}"\n',
        tried=list(map(describe_policy, costs)),
    )


def _format_init_flags(scenario: CostScenario, policy: Policy) -> str:
    size = policy.container_bytes
    flags = ["--prices", scenario.prices] if scenario.prices else ["--provider", policy.prices.provider]
    flags += ["--classes", ",".join(policy.class_names)]
    flags += ["--container-size", str(size) if size % MIB else f"{size // MIB}MiB"]
    flags += ["--gc-period", f"{policy.gc_period_days:g}d"]
    return shlex.join(flags + ["--gc-strategy", policy.gc_strategy] * (policy.gc_strategy != "expiry"))


class Comparison(Struct):
    name: str
    provider: str
    prices_dated: datetime.date
    classes: list[str]
    day_count: int = field(name="days")
    scale: float
    """The number of real blocks that one simulated block represents."""
    policies: dict[PolicyVariant, Bill]
    clouds: dict[str, Bill]
    """The bill under Coldfold's policy, by provider. Other providers use their default classes."""
    recommendation: Recommendation | None = None


def compare_policies(
    scenario: CostScenario, policy: Policy, workload: BackupWorkload, process_count: int
) -> Comparison:
    providers = [provider for provider in PROVIDERS if provider != policy.prices.provider]
    entries: list[VariantPolicy] = [(variant, policy) for variant in POLICY_VARIANTS]
    for prices in map(load_provider_prices, providers):
        entries.append(("coldfold", replace(policy, prices=prices, classes=select_enabled_classes(prices))))
    bills = _simulate_variants(scenario, workload, entries, process_count)
    policies = dict(zip(POLICY_VARIANTS, bills, strict=False))
    clouds = {policy.prices.provider: policies["coldfold"]}
    clouds |= zip(providers, bills[len(POLICY_VARIANTS) :], strict=True)
    return Comparison(
        name=scenario.name,
        provider=policy.prices.provider,
        prices_dated=policy.prices.date,
        classes=policy.class_names,
        day_count=workload.day_count,
        scale=workload.scale,
        policies=policies,
        clouds=clouds,
    )
