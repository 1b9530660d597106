"""Reproduces figures 9 to 20 of the InftyDedup paper with its prices and rules.

Costs exclude metadata and compute.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from coldfold_placement.policy import MIB, PROVIDERS, make_policy
from coldfold_simulator.billing import ITEMS, Bill, BillItem
from coldfold_simulator.comparison import apply_paper_rules
from coldfold_simulator.experiments.cases import GC_PERIODS, READ_SCALES, make_scenario, scale_paper_rates
from coldfold_simulator.generator import build_workload
from coldfold_simulator.parallel import ProgressCallback, map_in_processes
from coldfold_simulator.replay import replay_workload
from coldfold_simulator.scenario import PAPER_RETENTIONS, CostScenario, SourceSpec, parse_whole_days
from coldfold_simulator.workload import BackupWorkload
from coldfold_storage.policy import Policy

PAPER_STANDARD_GB_MONTH = 0.021
STORAGES = ("hot", "cold", "mixed")
STRATEGIES = ("onlyEmpty", "less25", "less50", "less75", "less99", "costBased")
CONTAINER_MIB = (1, 4, 16, 64)
EXPECTED_REFERENCES = (1, 3, 5, 10)
RATE_ERRORS = (0.1, 1.0, 10.0)
TRACE_RESTORES_PER_MONTH = (0.0001, 0.001, 0.01, 0.1, 1.0)


class PaperSetting(NamedTuple):
    storage: str = "mixed"
    strategy: str = "costBased"
    container_mib: int = 16
    references: int = 5
    rate_error: float = 1.0
    provider: str = "aws"


DEFAULT_SETTING = PaperSetting()


class PaperCase(NamedTuple):
    """The bills of one workload under several settings."""

    read_scale: float
    """The factor on the paper's restore rates, or for a trace the number of restores a month."""
    bills: dict[PaperSetting, Bill]
    backups_per_restore: float


class PaperRuns(NamedTuple):
    without_reads: list[PaperCase]
    with_reads: list[PaperCase]
    traced: list[PaperCase]


class _PaperTask(NamedTuple):
    workload: CostScenario | BackupWorkload
    gc_period_days: int
    read_scale: float
    settings: list[PaperSetting]


DATA_ITEMS: tuple[BillItem, ...] = tuple(item for item in ITEMS if item not in ("metadata", "compute"))

CostFunction = Callable[[Bill], float]
ComponentFunction = Callable[[Bill], Mapping[str, float]]
LabelledSettings = Mapping[str, PaperSetting]
CaseGroup = tuple[Sequence[PaperCase], LabelledSettings]
FigureRows = dict[str, dict[str, float]]


class PaperMetric(Struct):
    name: str
    paper: float
    measured: float
    measured_without_egress: float


class PaperFigure(Struct):
    number: int
    title: str
    stacked: bool
    """True if the columns are components of a total, False if they are the minimum, mean and maximum."""
    rows: FigureRows


class PaperReport(Struct):
    results: list[PaperMetric]
    figures: list[PaperFigure]


def make_paper_policy(setting: PaperSetting, gc_period_days: int = 7) -> Policy:
    policy = make_policy(
        setting.provider, container_bytes=setting.container_mib * MIB, gc_period_days=gc_period_days
    )
    hot, cold = policy.classes[:2]
    hot = replace(hot, gb_month=PAPER_STANDARD_GB_MONTH) if setting.provider == "aws" else hot
    classes = {"hot": (hot,), "cold": (cold,), "mixed": (hot, cold)}[setting.storage]
    policy = replace(apply_paper_rules(policy), classes=classes, expected_references=setting.references)
    if setting.strategy == "onlyEmpty":
        policy = replace(policy, gc_strategy="empty")
    elif setting.strategy.startswith("less"):
        policy = replace(policy, gc_strategy="payback", payback_live_ratio=int(setting.strategy[4:]) / 100)
    return policy


def run_paper(
    years: float, trace: Path | None, process_count: int, report_progress: ProgressCallback
) -> PaperReport:
    traced = list(_generate_trace_tasks(trace)) if trace else []
    tasks = [*_generate_tasks_with_reads(years), *_generate_tasks_without_reads(years)]
    cases = map_in_processes(_simulate_task, tasks + traced, process_count, report_progress)
    with_reads = [case for case in cases[: len(tasks)] if case.read_scale]
    runs = PaperRuns(_filter_cases(cases, 0.0), with_reads, cases[len(tasks) :])
    with_egress = _compute_metrics(runs, _get_data_cost)
    without_egress = _compute_metrics(runs, lambda bill: _get_data_cost(bill) - bill.items["egress"])
    results = [
        PaperMetric(name, paper, round(measured, 2), round(other[2], 2))
        for (name, paper, measured), other in zip(with_egress, without_egress, strict=True)
    ]
    return PaperReport(results, list(_build_figures(runs)))


def _make_task(
    scenario: CostScenario, years: float, read_scale: float, settings: list[PaperSetting]
) -> _PaperTask:
    # The paper's blocks are 8 KB, and its sizes are as stored.
    sources = tuple(replace(source, compression=1.0) for source in scenario.sources)
    scenario = replace(scenario, years=years, block_size="8KiB", sources=sources)
    gc_period_days = parse_whole_days(scenario.gc_period)
    return _PaperTask(scenario, gc_period_days, read_scale, list(dict.fromkeys(settings)))


def _generate_tasks_without_reads(years: float) -> Iterator[_PaperTask]:
    settings = [PaperSetting(storage, strategy) for storage, strategy in product(STORAGES, STRATEGIES)]
    for strategy in ("onlyEmpty", "costBased"):
        settings += [PaperSetting("mixed", strategy, mib) for mib in CONTAINER_MIB]
    settings += [PaperSetting("cold", container_mib=mib) for mib in CONTAINER_MIB]
    for index, (keep, period) in enumerate(product(PAPER_RETENTIONS, GC_PERIODS)):
        yield _make_task(make_scenario(keep, period, index, [0.0], seed=index), years, 0.0, settings)


def _generate_tasks_with_reads(years: float) -> Iterator[_PaperTask]:
    settings = [PaperSetting(strategy=strategy) for strategy in STRATEGIES]
    settings += [PaperSetting(storage, provider=name) for storage, name in product(STORAGES, PROVIDERS)]
    settings += [PaperSetting(references=count) for count in EXPECTED_REFERENCES]
    settings += [PaperSetting(rate_error=error) for error in RATE_ERRORS]
    for index, (keep, scale) in enumerate(product(PAPER_RETENTIONS, READ_SCALES)):
        # Each retention keeps its change profile and GC period, so that only the read scale varies.
        series = index // len(READ_SCALES)
        period = GC_PERIODS[(series + 1) % len(GC_PERIODS)]
        scenario = make_scenario(keep, period, series, scale_paper_rates(scale), seed=100 + series)
        yield _make_task(scenario, years, scale, settings)


def _generate_trace_tasks(trace: Path) -> Iterator[_PaperTask]:
    source = SourceSpec(restores_per_year=1, same_rate_for_all=True)
    workload = build_workload(CostScenario(trace=str(trace), sources=(source,)))
    settings = [PaperSetting(storage) for storage in STORAGES]
    for rate in TRACE_RESTORES_PER_MONTH:
        rates = workload.snapshots.restores_per_year * 12 * rate
        snapshots = workload.snapshots._replace(restores_per_year=rates)
        yield _PaperTask(dataclasses.replace(workload, snapshots=snapshots), 7, rate, settings)


def _simulate_task(task: _PaperTask) -> PaperCase:
    workload = build_workload(task.workload) if isinstance(task.workload, CostScenario) else task.workload
    bills = {}
    for setting in task.settings:
        policy = make_paper_policy(setting, task.gc_period_days)
        bills[setting] = replay_workload(workload, policy, setting.rate_error)
    restores = float(workload.count_restores(0, workload.day_count).sum())
    return PaperCase(task.read_scale, bills, len(workload.snapshots.day) / restores if restores else 0.0)


def _get_data_cost(bill: Bill) -> float:
    return sum(_get_data_items(bill).values())


def _filter_cases(cases: Sequence[PaperCase], read_scale: float) -> list[PaperCase]:
    return [case for case in cases if case.read_scale == read_scale]


def _compute_metrics(runs: PaperRuns, get_cost: CostFunction) -> Iterator[tuple[str, float, float]]:
    """Yield the name, the paper's value and the simulated value of each number in the paper's text."""
    without_reads, with_reads, traced = runs

    def compare_costs(
        cases: Sequence[PaperCase], setting: PaperSetting, baseline: PaperSetting = DEFAULT_SETTING
    ) -> list[float]:
        """Return, for each case, the percentage by which `setting` costs more than `baseline`."""
        return [100 * (get_cost(case.bills[setting]) / get_cost(case.bills[baseline]) - 1) for case in cases]

    def compute_saving(cases: Sequence[PaperCase], storage: str) -> list[float]:
        return [-percent for percent in compare_costs(cases, DEFAULT_SETTING, PaperSetting(storage))]

    hot, cold = make_paper_policy(DEFAULT_SETTING).classes
    yield "Prices: cold PUT over hot PUT", 4, cold.put_per_1000 / hot.put_per_1000
    yield "Prices: cold GET over hot GET", 25, cold.get_per_1000 / hot.get_per_1000
    yield "Prices: hot storage over cold storage", 5.25, hot.gb_month / cold.gb_month
    gets_per_gb = cold.retrieval_per_gb / cold.get_per_1000 * 1000
    yield "Prices: cold GETs that cost as much as retrieving a GB", 3000, gets_per_gb

    mean_excess, read_excess = [], []
    for strategy in STRATEGIES[:-1]:
        cold_excess = compare_costs(without_reads, PaperSetting("cold", strategy), PaperSetting("cold"))
        mean_excess.append(fmean(cold_excess + compare_costs(without_reads, PaperSetting("mixed", strategy))))
        read_excess.append(compare_costs(with_reads, PaperSetting("mixed", strategy)))
    yield "Fig. 9: best other GC strategy over costBased, cold and mixed (%)", 1.4, min(mean_excess)
    yield "Fig. 9: worst other GC strategy over costBased, cold and mixed (%)", 23, max(mean_excess)
    yield "Fig. 10: best other GC strategy over costBased, mean (%)", 2.2, min(map(fmean, read_excess))
    yield "Fig. 10: best other GC strategy over costBased, worst case (%)", 24, min(map(max, read_excess))

    by_size = {
        mib: fmean(compare_costs(without_reads, PaperSetting(container_mib=mib))) for mib in CONTAINER_MIB
    }
    yield "Fig. 12: cheapest container size (MB)", 16, min(by_size, key=by_size.__getitem__)
    yield "Fig. 12: 4 MB over 16 MB containers (%)", 4.5, by_size[4]
    yield "Fig. 12: 64 MB over 16 MB containers (%)", 2, by_size[64]
    small_container_bills = [case.bills[PaperSetting("cold", container_mib=1)] for case in without_reads]
    put_percent = max(100 * bill.items["put"] / get_cost(bill) for bill in small_container_bills)
    yield "Fig. 13: largest share of PUTs, cold, 1 MB containers (%)", 40, put_percent

    ratios = [case.backups_per_restore for case in _filter_cases(with_reads, 0.01)]
    yield "Backups for each restore at read scale 0.01, least", 70, min(ratios)
    yield "Backups for each restore at read scale 0.01, mean", 216, fmean(ratios)
    yield "Backups for each restore at read scale 0.01, most", 700, max(ratios)
    min_reads, *_, max_reads = (_filter_cases(with_reads, scale) for scale in READ_SCALES)
    yield "Fig. 14: mixed below cold with many reads (%)", 55, fmean(compute_saving(max_reads, "cold"))
    yield "Fig. 14: mixed below hot with hardly any reads (%)", 70, fmean(compute_saving(min_reads, "hot"))

    no_forecast = PaperSetting(references=1)
    excess = compare_costs(with_reads, no_forecast) + compare_costs(
        with_reads, no_forecast, PaperSetting(references=10)
    )
    yield "Fig. 17: no prediction over 5 or 10 expected references, mean (%)", 11, fmean(excess)
    yield "Fig. 17: no prediction over 5 or 10 expected references, worst case (%)", 289, max(excess)

    for storage, paper_value in (("hot", 61), ("cold", 30)):
        pairs = ((PaperSetting(storage, provider=name), PaperSetting(provider=name)) for name in PROVIDERS)
        percents = [fmean(compare_costs(with_reads, *pair)) for pair in pairs]
        yield f"Fig. 19: {storage} over mixed, three clouds (%)", paper_value, fmean(percents)

    if traced:
        savings = [max(compute_saving(traced[1:-1], storage)) for storage in STORAGES[:2]]
        yield "Fig. 20: mixed below one single class at middling read rates (%)", 26, min(savings)
        yield "Fig. 20: mixed below the other single class at middling read rates (%)", 44, max(savings)


def _summarize_costs(cases: Sequence[PaperCase], settings: LabelledSettings) -> FigureRows:
    """Normalize each case's costs by its cheapest setting, and return their minimum, mean and maximum."""
    costs = [[_get_data_cost(case.bills[setting]) for setting in settings.values()] for case in cases]
    columns = zip(*([cost / min(row) for cost in row] for row in costs), strict=True)
    return {
        label: {"least": min(column), "mean": fmean(column), "greatest": max(column)}
        for label, column in zip(settings, columns, strict=True)
    }


def _average_components(
    cases: Sequence[PaperCase], settings: LabelledSettings, get_components: ComponentFunction
) -> FigureRows:
    """Normalize each case's components by its lowest total, and average them over the cases."""
    rows: FigureRows = {label: {} for label in settings}
    for case in cases:
        min_total = min(sum(get_components(case.bills[setting]).values()) for setting in settings.values())
        for label, setting in settings.items():
            for name, amount in get_components(case.bills[setting]).items():
                rows[label][name] = rows[label].get(name, 0.0) + amount / min_total / len(cases)
    return rows


def _get_data_items(bill: Bill) -> dict[str, float]:
    return {item: bill.items[item] for item in DATA_ITEMS}


def _count_outcomes(bill: Bill) -> dict[str, float]:
    counts = bill.containers
    return {
        "rewritten": counts.rewritten,
        "deleted empty": counts.deleted_empty,
        "live at the end": counts.remaining,
    }


def _build_figures(runs: PaperRuns) -> Iterator[PaperFigure]:
    without_reads, with_reads, traced = runs

    def build_figure(
        number: int, title: str, *groups: CaseGroup, stack: ComponentFunction | None = None
    ) -> PaperFigure:
        """Normalize each of `groups` separately. With `stack`, split each bar into those components."""
        rows: FigureRows = {}
        for group in groups:
            rows |= _average_components(*group, stack) if stack else _summarize_costs(*group)
        return PaperFigure(number, title, stack is not None, rows)

    def label_storages(prefix: object, provider: str = "aws") -> LabelledSettings:
        return {f"{prefix}, {storage}": PaperSetting(storage, provider=provider) for storage in STORAGES}

    groups: list[CaseGroup] = [
        (without_reads, {f"{storage}, {name}": PaperSetting(storage, name) for name in STRATEGIES})
        for storage in STORAGES
    ]
    yield build_figure(9, "GC strategies without reads", *groups)
    settings = {strategy: PaperSetting(strategy=strategy) for strategy in STRATEGIES}
    yield build_figure(10, "GC strategies with reads", (with_reads, settings))
    yield build_figure(11, "What becomes of containers", (with_reads, settings), stack=_count_outcomes)
    pairs = product(("onlyEmpty", "costBased"), CONTAINER_MIB)
    settings = {f"{strategy}, {mib} MB": PaperSetting("mixed", strategy, mib) for strategy, mib in pairs}
    yield build_figure(12, "Container sizes", (without_reads, settings))
    group = without_reads, {f"{mib} MB": PaperSetting("cold", container_mib=mib) for mib in CONTAINER_MIB}
    yield build_figure(13, "Cost breakdown by container size, cold", group, stack=_get_data_items)
    by_scale = [(_filter_cases(with_reads, scale), label_storages(scale)) for scale in READ_SCALES]
    yield build_figure(14, "Storage types by read scale", *by_scale)
    groups = [(_filter_cases(with_reads, scale), {str(scale): DEFAULT_SETTING}) for scale in READ_SCALES]
    get_written = attrgetter("containers.written")
    yield build_figure(15, "Classes of new containers by read scale", *groups, stack=get_written)
    yield build_figure(16, "Cost breakdown by read scale", *by_scale, stack=_get_data_items)
    settings = {f"R = {count}": PaperSetting(references=count) for count in EXPECTED_REFERENCES}
    yield build_figure(17, "Expected references", (with_reads, settings))
    settings = {"hot": PaperSetting("hot"), "cold": PaperSetting("cold")}
    settings |= {f"mixed, rates × {factor:g}": PaperSetting(rate_error=factor) for factor in RATE_ERRORS}
    yield build_figure(18, "Wrong restore rates", (with_reads, settings))
    yield build_figure(19, "Three clouds", *((with_reads, label_storages(name, name)) for name in PROVIDERS))
    if traced:
        groups = [([case], label_storages(case.read_scale)) for case in traced]
        yield build_figure(20, "The trace, by restores a month", *groups, stack=_get_data_items)
