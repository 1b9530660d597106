"""Validates the options of `coldfold simulate` and runs the requested simulation."""

from pathlib import Path
from typing import NamedTuple

from coldfold_common.errors import UsageError
from coldfold_simulator.comparison import Comparison, compare_policies, optimize_settings
from coldfold_simulator.experiments.grid import GridReport, run_grid
from coldfold_simulator.experiments.paper import PaperReport, run_paper
from coldfold_simulator.generator import build_workload
from coldfold_simulator.parallel import ProgressCallback
from coldfold_simulator.scenario import CostScenario, apply_overrides, load_scenario

SimulationResult = Comparison | PaperReport | GridReport
_KEYS_DEFINED_BY_TRACE = {
    "years",
    "seed",
    "size",
    "compression",
    "daily_change_percent",
    "daily_delete_percent",
    "daily_growth_percent",
}


class SimulationRequest(NamedTuple):
    scenario: str | None
    settings: dict[str, object]
    source_settings: dict[str, object]
    optimize: bool = False
    paper: bool = False
    grid: bool = False


def run_simulation(
    request: SimulationRequest, process_count: int, report_progress: ProgressCallback
) -> SimulationResult:
    base = load_scenario(request.scenario) if request.scenario else CostScenario()
    scenario = apply_overrides(base, request.settings, request.source_settings)
    overrides = request.settings | request.source_settings
    option_names = {name for name, value in overrides.items() if value is not None}
    option_names |= {name for name in ("scenario", "optimize", "paper", "grid") if getattr(request, name)}
    if request.paper:
        if unsupported := option_names - {"paper", "years", "trace"}:
            raise UsageError(f"--paper takes only --years and --trace, but {min(unsupported)} is set")
        trace = Path(scenario.trace) if scenario.trace else None
        return run_paper(scenario.years, trace, process_count, report_progress)
    if request.grid:
        if unsupported := option_names - {"grid", "years", "seed"}:
            raise UsageError(f"--grid takes only --years and --seed, but {min(unsupported)} is set")
        return run_grid(scenario.years, scenario.seed, process_count, report_progress)
    if scenario.trace and (ignored := option_names & _KEYS_DEFINED_BY_TRACE):
        raise UsageError(f"{min(ignored)} cannot be set: trace {scenario.trace} determines it")
    policy = scenario.build_policy()
    workload = build_workload(scenario)
    comparison = compare_policies(scenario, policy, workload, process_count)
    if request.optimize:
        comparison.recommendation = optimize_settings(scenario, policy, workload, process_count)
    return comparison
