"""Converts a trace's snapshots to a workload, in bounded memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coldfold_common.errors import UsageError
from coldfold_common.units import parse_size
from coldfold_simulator.scenario import (
    MAX_SOURCES,
    MAX_YEARS,
    CostScenario,
    SourceSpec,
    normalize_source_name,
)
from coldfold_simulator.schedule import plan_snapshots
from coldfold_simulator.traces.fsl import read_fsl
from coldfold_simulator.traces.sampling import Hashes, TracedSnapshot, TraceSampler, mix_bits
from coldfold_simulator.traces.tables import read_table
from coldfold_simulator.workload import BackupWorkload, BlockGroups, GroupLifetimes, take_rows
from coldfold_storage.arrays import Floats, Integers, find_group_starts
from coldfold_storage.containers import SLOT_ENTRY_BYTES
from coldfold_storage.policy import DAYS_PER_YEAR

MAX_LIFETIMES = 500_000
MAX_CONTAINERS = 50_000
_OPEN_END_DAY = 1 << 30


class _BlockLifetimes(NamedTuple):
    """One row for each lifetime of a block in a source, sorted by start."""

    hashes: Hashes
    stored_bytes: Floats
    source: Integers
    start_day: Integers
    end_day: Integers


def load_trace_workload(path: Path, scenario: CostScenario) -> BackupWorkload:
    sampler = TraceSampler()
    tracked, days_by_source = _track_blocks(path, _read_snapshots(path, sampler), sampler)
    day_count = max(map(max, days_by_source.values())) + 1
    groups, lifetimes = _group_blocks(tracked._replace(end_day=tracked.end_day.clip(max=day_count)))
    # Expand each sampled block, so that a container spans as much of a file as a real container does.
    container_count = (groups.block_count * groups.block_bytes).sum() / parse_size(scenario.container_size)
    expansion = int(np.clip(MAX_CONTAINERS / container_count, 1, sampler.divisor))
    sources = _match_sources(path, scenario, list(days_by_source))
    snapshots = plan_snapshots(sources, days_by_source.values())
    groups = groups._replace(block_count=groups.block_count * expansion)
    file_counts = tuple(source.file_count for source in sources)
    return BackupWorkload(day_count, groups, lifetimes, snapshots, sampler.divisor / expansion, file_counts)


def _read_snapshots(path: Path, sampler: TraceSampler) -> Iterator[TracedSnapshot]:
    if not path.exists():
        raise UsageError(f"the trace {path} does not exist")
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
        return read_fsl(sorted(files), sampler)
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".parquet")):
        return read_table(path, sampler)
    return read_fsl([path], sampler)


def _track_blocks(
    path: Path, snapshots: Iterable[TracedSnapshot], sampler: TraceSampler
) -> tuple[_BlockLifetimes, dict[str, list[int]]]:
    """Return the lifetimes of the sampled blocks, and the snapshot days of each source."""
    empty = np.zeros(0, np.int64)
    tracked = _BlockLifetimes(np.zeros(0, np.uint64), np.zeros(0), empty, empty, empty)
    days_by_source: dict[str, list[int]] = {}
    first_day = None
    for name, snapshot_date, hashes, stored_bytes in snapshots:
        first_day = first_day or snapshot_date
        day = (snapshot_date - first_day).days
        days_by_source.setdefault(name, []).append(day)
        if len(days_by_source) > MAX_SOURCES or day > MAX_YEARS * DAYS_PER_YEAR:
            limits = f"{MAX_SOURCES} sources or {MAX_YEARS} years"
            raise UsageError(f"{path}: snapshot {name} of {snapshot_date} exceeds the limit of {limits}")
        source = list(days_by_source).index(name)
        open_rows = np.flatnonzero((tracked.source == source) & (tracked.end_day == _OPEN_END_DAY))
        distinct, first_indexes = np.unique(hashes, return_index=True)
        _, retained, existing = np.intersect1d(
            tracked.hashes[open_rows], distinct, assume_unique=True, return_indices=True
        )
        tracked.end_day[np.delete(open_rows, retained)] = day
        new_rows = np.sort(np.delete(first_indexes, existing))
        constants = (np.full(len(new_rows), value) for value in (source, day, _OPEN_END_DAY))
        added = (hashes[new_rows], stored_bytes[new_rows], *constants)
        tracked = _BlockLifetimes._make(map(np.append, tracked, added, strict=False))
        while np.count_nonzero(mask := sampler.select_hashes(tracked.hashes)) > MAX_LIFETIMES:
            sampler.halve_rate()
        tracked = tracked if mask.all() else take_rows(tracked, mask)
    if not len(tracked.hashes):
        raise UsageError(f"{path} contains no blocks")
    return tracked, days_by_source


def _group_blocks(tracked: _BlockLifetimes) -> tuple[BlockGroups, GroupLifetimes]:
    """Merge adjacent blocks with identical lifetimes into block groups."""
    _, first_row, block = np.unique(tracked.hashes, return_index=True, return_inverse=True)
    history_hash = np.zeros(len(first_row), np.uint64)
    lifetime_keys = tracked.source << 40 | tracked.start_day << 20 | tracked.end_day
    np.add.at(history_hash, block, mix_bits(lifetime_keys.astype(np.uint64)))
    order = np.argsort(first_row)
    starts = find_group_starts(history_hash[order])
    block_count = np.diff(starts, append=len(order))
    group_bytes = np.add.reduceat(tracked.stored_bytes[first_row[order]], starts)
    group_by_first_block = np.full(len(order), -1)
    group_by_first_block[order[starts]] = np.arange(len(starts))
    group = group_by_first_block[block]
    _, _, source, start_day, end_day = take_rows(tracked, group >= 0)
    lifetimes = GroupLifetimes(group[group >= 0], source, start_day, end_day)
    return BlockGroups(block_count, group_bytes / block_count + SLOT_ENTRY_BYTES), lifetimes


def _match_sources(path: Path, scenario: CostScenario, names: list[str]) -> list[SourceSpec]:
    """Return the settings for each of `names`. An unnamed source provides the defaults."""
    by_name = {normalize_source_name(source.name): source for source in scenario.sources}
    if unknown := sorted(by_name.keys() - {"", *names}):
        raise UsageError(f"{path} has no source {unknown[0]!r}; it has {', '.join(names)}")
    return [by_name.get(name) or by_name.get("") or SourceSpec() for name in names]
