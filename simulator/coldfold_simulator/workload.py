"""The simulator's input: which blocks each source contains on each day, and its snapshots.

Adjacent blocks with identical lifetimes form one block group, which keeps years of backups small in memory.
Tables are named tuples of equally long arrays. All ranges are half-open.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from coldfold_storage.arrays import Floats, Integers, Mask, Numbers, expand_ranges, find_group_starts
from coldfold_storage.policy import DAYS_PER_YEAR


class BlockGroups(NamedTuple):
    """Block groups, in the order in which a backup first reads them."""

    block_count: Integers
    block_bytes: Floats
    """The stored size of one block, including its entry in the container's slot table."""


class GroupLifetimes(NamedTuple):
    """The days `[start_day, end_day)` on which a block group exists in a source."""

    group: Integers
    source: Integers
    start_day: Integers
    end_day: Integers


class SimulatedSnapshots(NamedTuple):
    """Snapshots, sorted by source and then day. A source has at most one a day."""

    source: Integers
    day: Integers
    expires: Floats
    """The expiry day, or infinity."""
    restores_per_year: Floats


class GroupReferences(NamedTuple):
    """The snapshot indexes `[first, end)` that reference a block group, sorted by group and first day."""

    group: Integers
    first: Integers
    end: Integers


def take_rows[Table: tuple[Numbers, ...]](table: Table, rows: Integers | Mask) -> Table:
    if rows.dtype == bool:
        rows = np.flatnonzero(rows)
    return type(table)(*(column.take(rows) for column in table))


def concatenate_rows[Table: tuple[Numbers, ...]](*tables: Table) -> Table:
    return type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))


def concatenate_ranges(counts: Integers) -> Integers:
    """Concatenate `range(count)` for each of `counts`."""
    return expand_ranges(np.zeros(len(counts), np.int64), counts)


def sum_active_by_day(day_count: int, start_day: Numbers, end_day: Numbers, amounts: Numbers) -> Floats:
    """Return each day's sum of the `amounts` whose range `[start_day, end_day)` contains that day."""
    increments, decrements = (
        np.bincount(np.ceil(np.minimum(boundary, day_count)).astype(int), amounts, day_count + 1)
        for boundary in (start_day, end_day)
    )
    return np.cumsum(increments - decrements, dtype=float)[:day_count].clip(0)


@dataclass(frozen=True)
class BackupWorkload:
    day_count: int
    groups: BlockGroups
    lifetimes: GroupLifetimes
    snapshots: SimulatedSnapshots
    scale: float = 1.0
    """The number of real blocks that one simulated block represents."""
    file_counts: tuple[int, ...] = ()
    """The number of files in each source, which determines the size of its listings."""

    @cached_property
    def next_snapshot(self) -> Integers:
        """For each source and day, the index of its first snapshot from that day on, or its end index."""
        width = self.day_count + 1
        keys = self.snapshots.source * width + self.snapshots.day
        source_count = int(max(self.snapshots.source.max(), self.lifetimes.source.max())) + 1
        return np.searchsorted(keys, np.arange(source_count * width)).reshape(source_count, width)

    @cached_property
    def references(self) -> GroupReferences:
        lifetimes = self.lifetimes
        first = self.next_snapshot[lifetimes.source, lifetimes.start_day.clip(max=self.day_count)]
        end = self.next_snapshot[lifetimes.source, lifetimes.end_day.clip(max=self.day_count)]
        rows = np.flatnonzero(end > first)
        rows = rows[np.lexsort((self.snapshots.day[first[rows]], lifetimes.group[rows]))]
        return GroupReferences(lifetimes.group[rows], first[rows], end[rows])

    @cached_property
    def reference_offsets(self) -> Integers:
        """Group `g` has the rows `[offsets[g], offsets[g + 1])` of `references`."""
        return np.searchsorted(self.references.group, np.arange(len(self.groups.block_count) + 1))

    @cached_property
    def removal_day(self) -> Floats:
        """The day on which each snapshot is removed. A source's newest snapshot never expires."""
        source, day = self.snapshots.source, self.snapshots.day
        successor_day = np.append(np.where(source[1:] == source[:-1], day[1:], np.inf), np.inf)
        removal_day: Floats = np.maximum(np.ceil(self.snapshots.expires), successor_day)
        return removal_day

    def sum_references_by_snapshot(self, amounts: Numbers) -> Floats:
        """Return each snapshot's sum of `amounts`, which has an entry for each row of `references`."""
        _, first, end = self.references
        count = len(self.snapshots.day) + 1
        deltas = np.bincount(first, amounts, count) - np.bincount(end, amounts, count)
        return np.cumsum(deltas, dtype=float)[:-1]

    @cached_property
    def snapshot_block_count(self) -> Floats:
        return self.sum_references_by_snapshot(self.groups.block_count[self.references.group])

    @cached_property
    def snapshot_bytes(self) -> Floats:
        group_bytes = self.groups.block_count * self.groups.block_bytes
        return self.sum_references_by_snapshot(group_bytes[self.references.group]).clip(0)

    @cached_property
    def new_block_count(self) -> Floats:
        """The number of blocks that each snapshot is the first to reference."""
        group, first, _ = self.references
        earliest = find_group_starts(group)
        block_count = self.groups.block_count[group[earliest]]
        return np.bincount(first[earliest], block_count, len(self.snapshots.day)).astype(float)

    def sum_by_day(self, days: Numbers, amounts: Numbers) -> Floats:
        """Sum `amounts` by the matching entry of `days`, ignoring days after the simulation."""
        days = days.clip(max=self.day_count).astype(int)
        return np.bincount(days, amounts, self.day_count + 1)[:-1].astype(float)

    def count_restores(self, start_day: float, end_day: float) -> Floats:
        """Return each snapshot's expected number of restores in `[start_day, end_day)`."""
        day_count = np.minimum(self.removal_day, end_day) - np.maximum(self.snapshots.day, start_day)
        restores: Floats = day_count.clip(0) * self.snapshots.restores_per_year / DAYS_PER_YEAR
        return restores

    def sum_restores_by_day(self, per_restore: Numbers) -> Floats:
        """Return each day's expected total, given the amount for one restore of each snapshot."""
        amounts = per_restore * self.snapshots.restores_per_year / DAYS_PER_YEAR
        return sum_active_by_day(self.day_count, self.snapshots.day, self.removal_day, amounts)
