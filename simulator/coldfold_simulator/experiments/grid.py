"""Evaluates the default policy on a grid of workloads on all three clouds, excluding egress."""

from itertools import product
from statistics import fmean

from msgspec import Struct, field
from msgspec.structs import replace

from coldfold_placement.policy import PROVIDERS
from coldfold_simulator.comparison import POLICY_VARIANTS, PolicyVariant, restrict_to_tier, simulate_variant
from coldfold_simulator.experiments.cases import GC_PERIODS, READ_SCALES, make_scenario, scale_paper_rates
from coldfold_simulator.generator import build_workload
from coldfold_simulator.parallel import ProgressCallback, map_in_processes
from coldfold_simulator.scenario import PAPER_RETENTIONS, CostScenario
from coldfold_storage.policy import Policy

SINGLE_SOURCE_RATES = (0.01, 0.3, 1.0, 5.0, 30.0)
RATE_ERROR_FACTOR = 10.0


class GridCase(Struct):
    provider: str
    keep: str
    gc_period: str
    daily_change_percent: float
    skewed: bool
    restores_per_year: list[float | None]
    costs_usd: dict[str, float] = field(name="dollars")


class CostDifference(Struct):
    name: str
    mean_percent: float
    worst_percent: float


class GridReport(Struct):
    measures: list[CostDifference]
    cases: list[GridCase]


def run_grid(years: float, seed: int, process_count: int, report_progress: ProgressCallback) -> GridReport:
    """Simulate each combination of retention, GC period and restore rates, cycling clouds and changes."""
    rate_sets = [scale_paper_rates(scale) for scale in READ_SCALES] + [[rate] for rate in SINGLE_SOURCE_RATES]
    scenarios = []
    for index, (keep, period, rates) in enumerate(product(PAPER_RETENTIONS, GC_PERIODS, rate_sets)):
        scenario = make_scenario(keep, period, index, rates, seed * 1000 + index)
        scenarios.append(replace(scenario, years=years, provider=PROVIDERS[index % len(PROVIDERS)]))
    cases = map_in_processes(_simulate_case, scenarios, process_count, report_progress)

    def compare_costs(name: str, variant: str, baseline: str, provider: str | None = None) -> CostDifference:
        selected = [grid_case.costs_usd for grid_case in cases if provider in (None, grid_case.provider)]
        percents = [100 * (costs[variant] / costs[baseline] - 1) for costs in selected]
        return CostDifference(name, round(fmean(percents), 2), round(max(percents), 2))

    measures = [
        compare_costs("Coldfold over the lower bound", "coldfold", "lower-bound"),
        *(
            compare_costs(f"Coldfold over the lower bound, {cloud}", "coldfold", "lower-bound", cloud)
            for cloud in PROVIDERS
        ),
        compare_costs("The paper's policy over the lower bound", "paper", "lower-bound"),
        compare_costs("Coldfold over the paper's policy", "coldfold", "paper"),
        compare_costs("Coldfold over the best single class", "coldfold", "best-single-class"),
        compare_costs("The paper's policy over the best single class", "paper", "best-single-class"),
        compare_costs("Restore rates stated 10 times too low, over true ones", "rates-too-low", "coldfold"),
        compare_costs("Restore rates stated 10 times too high, over true ones", "rates-too-high", "coldfold"),
    ]
    return GridReport(measures, cases)


def _simulate_case(scenario: CostScenario) -> GridCase:
    workload, policy, source = build_workload(scenario), scenario.build_policy(), scenario.sources[0]

    def simulate_cost(variant: PolicyVariant, policy: Policy = policy, rate_factor: float = 1.0) -> float:
        return simulate_variant(workload, rate_factor, (variant, policy)).cost_without_egress_usd

    costs: dict[str, float] = {variant: simulate_cost(variant) for variant in POLICY_VARIANTS}
    middle_tiers = range(1, len(policy.classes) - 1)
    middle_costs = (simulate_cost("coldfold", restrict_to_tier(policy, tier)) for tier in middle_tiers)
    costs["best-single-class"] = min(costs["hot-only"], costs["cold-only"], *middle_costs)
    costs["rates-too-low"] = simulate_cost("coldfold", rate_factor=1 / RATE_ERROR_FACTOR)
    costs["rates-too-high"] = simulate_cost("coldfold", rate_factor=RATE_ERROR_FACTOR)
    rates = [source.restores_per_year for source in scenario.sources]
    return GridCase(
        provider=policy.prices.provider,
        keep=source.keep,
        gc_period=scenario.gc_period,
        daily_change_percent=source.daily_change_percent,
        skewed=source.skewed,
        restores_per_year=rates,
        costs_usd=costs,
    )
