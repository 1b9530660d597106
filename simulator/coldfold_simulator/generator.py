"""Builds a scenario's workload. A large synthetic workload is sampled, and its bill is scaled up."""

import math
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coldfold_common.errors import UsageError
from coldfold_common.units import parse_size
from coldfold_simulator.scenario import CostScenario, parse_whole_days
from coldfold_simulator.schedule import plan_snapshots
from coldfold_simulator.workload import BackupWorkload, BlockGroups, GroupLifetimes, concatenate_rows
from coldfold_storage.arrays import Floats, Integers, Mask, compute_offsets
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import DAYS_PER_YEAR
lazy from coldfold_simulator.traces.loading import load_trace_workload

SKEWED_DATA_RATIO = 0.2
SKEWED_CHANGE_RATIO = 0.8
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
INITIAL_EXTENT_COUNT = 512
"""The initial data is split into extents, so that sources can share part of it even if it never changes."""


class ChangeModel(NamedTuple):
    block_count: int
    block_bytes: float
    change_per_day: float
    delete_per_day: float
    add_per_day: float
    """A fraction of the initial size. The other two rates are fractions of the current size."""
    max_run_blocks: int
    skewed: bool


@lru_cache(maxsize=8)
def _generate_groups(
    day_count: int, models: tuple[ChangeModel, ...], pool_ratios: tuple[float, ...], seed: int
) -> tuple[BlockGroups, GroupLifetimes]:
    """Generate each source's private block groups, and its part of the shared pool, if any."""
    groups, lifetimes, group_count = [], [], 0
    for model_index, model in enumerate(models):
        rng = np.random.default_rng([seed, model_index])
        address, block_count, start_day, end_day = _simulate_changes(day_count, model, rng)
        group = group_count + np.arange(len(address))
        source_masks = {model_index: np.ones(len(group), bool)}
        if pool_ratios and model_index == len(models) - 1:
            # Adjacent blocks belong to the same files, so they go to the same sources.
            extent_blocks = max(model.max_run_blocks, model.block_count // INITIAL_EXTENT_COUNT)
            position = address // extent_blocks * GOLDEN_RATIO % 1
            offsets = enumerate(np.cumsum(pool_ratios))
            source_masks = {index: (position - offset) % 1 < pool_ratios[index] for index, offset in offsets}
        for source, mask in source_masks.items():
            sources = np.full(mask.sum(), source)
            lifetimes.append(GroupLifetimes(group[mask], sources, start_day[mask], end_day[mask]))
        groups.append(BlockGroups(block_count, np.full(len(group), float(model.block_bytes))))
        group_count += len(group)
    return concatenate_rows(*groups), concatenate_rows(*lifetimes)


def _simulate_changes(day_count: int, model: ChangeModel, rng: np.random.Generator) -> tuple[Integers, ...]:
    """Change runs of blocks daily. Return each group's address (in write order), size, start and end day."""
    # The source's extents in file order: the offset and first address of each.
    total_blocks = model.block_count
    starts = np.unique(np.linspace(0, total_blocks, INITIAL_EXTENT_COUNT, endpoint=False, dtype=np.int64))
    addresses = starts.copy()
    write_pointers = [total_blocks]
    removed = []
    for day in range(1, day_count):
        changed = _draw_runs(total_blocks, model.change_per_day, model.max_run_blocks, model.skewed, rng)
        deleted = _draw_runs(total_blocks, model.delete_per_day, model.max_run_blocks, False, rng)
        next_address = write_pointers[-1]
        if len(changed[0]) or len(deleted[0]):
            boundaries = np.sort(np.concatenate([starts, *changed, *deleted]), kind="stable")
            is_distinct = np.append(boundaries[1:] != boundaries[:-1], True)
            boundaries = boundaries[is_distinct & (boundaries < total_blocks)]
            extent = np.searchsorted(starts, boundaries, side="right") - 1
            addresses = addresses[extent] + boundaries - starts[extent]
            block_count = np.diff(boundaries, append=total_blocks)
            is_deleted = _is_covered(boundaries, *deleted)
            is_changed = _is_covered(boundaries, *changed) & ~is_deleted
            rows = np.flatnonzero(is_deleted | is_changed)
            removed.append((addresses[rows], block_count[rows], np.full(len(rows), day)))
            changed_counts = block_count[is_changed]
            addresses[is_changed] = next_address + compute_offsets(changed_counts)
            next_address += int(changed_counts.sum())
            block_count[is_deleted] = 0
            starts_extent = ~is_deleted & ~(is_changed & np.append(False, is_changed[:-1]))
            starts = compute_offsets(block_count)[starts_extent]
            addresses, total_blocks = addresses[starts_extent], int(block_count.sum())
        if added_count := int(model.add_per_day * model.block_count + rng.random()):
            starts, addresses = np.append(starts, total_blocks), np.append(addresses, next_address)
            total_blocks, next_address = total_blocks + added_count, next_address + added_count
        write_pointers.append(next_address)
    removed.append((addresses, np.diff(starts, append=total_blocks), np.full(len(starts), day_count)))
    address, block_count, end_day = map(np.concatenate, zip(*removed, strict=True))
    order = np.argsort(address)
    start_day = np.searchsorted(write_pointers, address[order], "right")
    return address[order], block_count[order], start_day, end_day[order]


def _get_coverage_depth(ratio: float) -> float:
    """Return the total run length, relative to the data size, at which overlapping runs cover `ratio`."""
    return -math.log1p(-min(ratio, 0.9999))


def _draw_runs(
    block_count: int, ratio: float, max_length: int, skewed: bool, rng: np.random.Generator
) -> tuple[Integers, Integers]:
    """Return the starts and ends of random runs that cover `ratio` of `block_count` blocks on average."""
    if not ratio or not block_count:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    hot_blocks = round(block_count * SKEWED_DATA_RATIO) if skewed else 0
    hot_changes = min(ratio * block_count * SKEWED_CHANGE_RATIO, hot_blocks)
    starts, ends = [], []
    cold_changes = ratio * block_count - hot_changes
    for low, high, change_count in ((0, hot_blocks, hot_changes), (hot_blocks, block_count, cold_changes)):
        if high > low:
            # Runs may begin before the region, so that its first blocks change as often as the others.
            span, depth = high - low + max_length - 1, _get_coverage_depth(change_count / (high - low))
            draws: Floats = rng.random((2, int(depth * span / ((max_length + 1) / 2) + rng.random())))
            start = low - max_length + 1 + (draws[0] * span).astype(np.int64)
            starts.append(np.maximum(start, low))
            ends.append((start + 1 + (draws[1] * max_length).astype(np.int64)).clip(low, high))
    return np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))


def _is_covered(boundaries: Integers, starts: Integers, ends: Integers) -> Mask:
    covered: Mask = np.searchsorted(starts, boundaries, "right") > np.searchsorted(ends, boundaries, "right")
    return covered


# Run time and memory grow with the number of changed runs and of containers, so the sample limits both.
SAMPLE_RUNS_PER_DAY = 12
SAMPLE_RUNS_PER_DAY_AND_SOURCE = 3
SAMPLE_CONTAINERS = 30_000
MAX_RUNS = 2_000_000
MAX_CONTAINERS = 2_000_000


def build_workload(scenario: CostScenario) -> BackupWorkload:
    if scenario.trace:
        return load_trace_workload(Path(scenario.trace), scenario)
    day_count = round(scenario.years * DAYS_PER_YEAR)
    models, pool_ratios = _build_change_models(scenario)
    scale = _choose_scale(scenario, day_count, models)
    sampled = tuple(model._replace(block_count=max(round(model.block_count / scale), 1)) for model in models)
    groups, lifetimes = _generate_groups(day_count, sampled, pool_ratios, scenario.seed)
    backup_days = (range(0, day_count, parse_whole_days(source.backup_every)) for source in scenario.sources)
    snapshots = plan_snapshots(scenario.sources, backup_days)
    file_counts = tuple(source.file_count for source in scenario.sources)
    return BackupWorkload(day_count, groups, lifetimes, snapshots, scale, file_counts)


def _build_change_models(scenario: CostScenario) -> tuple[list[ChangeModel], tuple[float, ...]]:
    """Return a model for each source, then one for any shared pool, and each source's ratio of the pool."""
    block_bytes = parse_size(scenario.block_size)
    sources = scenario.sources
    models = [
        ChangeModel(
            block_count=max(parse_size(source.size) // block_bytes, 1),
            block_bytes=block_bytes / source.compression + SLOT_ENTRY_BYTES,
            change_per_day=source.daily_change_percent / 100,
            delete_per_day=source.daily_delete_percent / 100,
            add_per_day=(source.daily_delete_percent + source.daily_growth_percent) / 100,
            max_run_blocks=source.max_run_blocks,
            skewed=source.skewed,
        )
        for source in sources
    ]
    shared_counts, private_models = [], []
    for model, source in zip(models, sources, strict=True):
        shared_counts.append(round(model.block_count * source.shared_percent / 100))
        private_models.append(model._replace(block_count=model.block_count - shared_counts[-1]))
    if not any(shared_counts):
        return private_models, ()
    pool_blocks = parse_size(scenario.shared_size) // block_bytes if scenario.shared_size else 0
    pool_blocks = min(max(pool_blocks, *shared_counts), sum(shared_counts))
    # Shared data changes at the rates of the source with the most shared blocks.
    pool = models[shared_counts.index(max(shared_counts))]._replace(block_count=pool_blocks)
    return [*private_models, pool], tuple(count / pool_blocks for count in shared_counts)


def _choose_scale(scenario: CostScenario, day_count: int, models: list[ChangeModel]) -> float:
    """Return the number of real blocks that one simulated block represents."""
    block_count = sum(model.block_count for model in models)
    runs_per_day = sum(
        model.block_count
        * (1 + (model.add_per_day - model.delete_per_day) * day_count / 2)
        * (_get_coverage_depth(model.change_per_day) + _get_coverage_depth(model.delete_per_day))
        / ((model.max_run_blocks + 1) / 2)
        for model in models
    )
    written_bytes = sum(
        model.block_count * model.block_bytes * (1 + (model.change_per_day + model.add_per_day) * day_count)
        for model in models
    )
    container_count = written_bytes / max(min(parse_size(scenario.container_size), 16 << 20), 1)
    if scenario.sample_blocks is None:
        max_runs_per_day = max(SAMPLE_RUNS_PER_DAY, SAMPLE_RUNS_PER_DAY_AND_SOURCE * len(models))
        return max(runs_per_day / max_runs_per_day, container_count / SAMPLE_CONTAINERS, 1.0)
    scale = max(block_count / scenario.sample_blocks, 1.0)
    excess = max(runs_per_day * day_count / MAX_RUNS, container_count / MAX_CONTAINERS) / scale
    if excess > 1:
        max_blocks = int(min(block_count, scenario.sample_blocks) / excess)
        raise UsageError(
            f"`sample_blocks` is {scenario.sample_blocks:,}; for this scenario the limit is {max_blocks:,}"
        )
    return scale
