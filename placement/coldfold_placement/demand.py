"""Demand: how long snapshots reference a block, and how often they are expected to restore it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coldfold_storage.arrays import Floats, Integers, Mask, Numbers


class DemandForecast(NamedTuple):
    """The demand that one snapshot puts on each of its blocks. The fields are those of `Demand`."""

    restores_per_day: float
    keep_days: float
    restores: float
    forecast_days: float = 0.0


class Demand(NamedTuple):
    """Demand as columns, with one row for each block or run of blocks."""

    references: Integers
    restores_per_day: Floats
    keep_days: Floats
    restores: Floats
    """Total expected restores. Less than rate × days, because the snapshots expire at different times."""
    forecast_days: Floats
    """The part of `keep_days` due to future snapshots. Its sum over series may exceed `keep_days`."""

    def take(self, rows: Integers | Mask | slice) -> Demand:
        return Demand._make(column[rows] for column in self)


def build_demand(forecasts: Sequence[DemandForecast]) -> Demand:
    """Return one row for each snapshot: the demand on a block that only this snapshot references."""
    columns = np.array(forecasts, np.float64).reshape(-1, len(DemandForecast._fields)).T.copy()
    return Demand(np.ones(len(forecasts), np.int64), *columns)


def merge_demand_groups(demand: Demand, group_starts: Integers) -> Demand:
    """Merge each group of adjacent rows, which must be non-empty and come from distinct snapshots."""
    if len(group_starts) == len(demand.references):
        return demand
    return Demand._make(
        (np.maximum if name == "keep_days" else np.add).reduceat(column, group_starts)
        for name, column in zip(Demand._fields, demand, strict=True)
    )


def combine_demands(first: Demand, second: Demand) -> Demand:
    """Merge two demands on the same blocks, row by row."""
    return Demand._make(
        (np.maximum if name == "keep_days" else np.add)(first_column, second_column)
        for name, first_column, second_column in zip(Demand._fields, first, second, strict=True)
    )


def merge_demand_ranges(demand: Demand, first: Integers, end: Integers) -> Demand:
    """Merge each non-empty row range `[first, end)` as `merge_demand_groups` does. Ranges may overlap."""
    level = np.log2(np.arange(len(demand.references) + 1).clip(1)).astype(np.intp)[end - first]

    def sum_ranges(column: Numbers) -> Floats:
        prefix_sums = np.concatenate([[0], np.cumsum(column)])
        totals: Floats = prefix_sums[end] - prefix_sums[first]
        return totals

    def max_ranges(column: Numbers) -> Floats:
        # Sparse table: row k holds the maximum of the 2^k values from each position on.
        table = np.tile(column, (max(len(column).bit_length(), 1), 1))
        for k in range(1, len(table)):
            half_width = 1 << (k - 1)
            table[k, :-half_width] = np.maximum(table[k - 1, :-half_width], table[k - 1, half_width:])
        row_offset = level * len(column)
        maxima: Floats = np.maximum(
            table.take(row_offset + first), table.take(row_offset + end - (1 << level))
        )
        return maxima

    return Demand._make(
        (max_ranges if name == "keep_days" else sum_ranges)(column)
        for name, column in zip(Demand._fields, demand, strict=True)
    )
