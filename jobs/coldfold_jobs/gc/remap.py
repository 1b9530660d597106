"""Describes where runs of slots have moved, and applies the moves to recipes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from coldfold_storage.addresses import MISSING_ADDRESS
from coldfold_storage.arrays import Ints, Mask, pack_column
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import ProcessedRecipe

_FAR = 1 << 62
"""Greater than every address."""


class Moves(NamedTuple):
    """Disjoint runs of `counts` slots, each with its old and new first address."""

    old_starts: Ints
    new_starts: Ints
    counts: Ints

    @classmethod
    def concatenate(cls, moves: Sequence[Moves]) -> Moves:
        """Sort `moves` by old address, and merge runs that are adjacent both before and after the move."""
        old, new, counts = map(np.concatenate, zip(NO_MOVES, *moves, strict=True))
        order = np.argsort(old)
        old, new, counts = old[order], new[order], counts[order]
        run_starts = np.flatnonzero(_mark_run_starts(old, counts) | _mark_run_starts(new, counts))
        return cls(old[run_starts], new[run_starts], np.add.reduceat(counts, run_starts))


NO_MOVES = Moves(*np.empty((3, 0), np.int64))


def _mark_run_starts(starts: Ints, counts: Ints) -> Mask:
    is_start: Mask = starts != np.append(-_FAR, starts + counts)[:-1]
    return is_start


class Remap:
    """A mapping of addresses, built from moves that are sorted by old address."""

    def __init__(self, moves: Moves = NO_MOVES) -> None:
        self._moved = Intervals(moves.old_starts, moves.old_starts + moves.counts)
        bounds = np.unique(np.concatenate([[-_FAR, _FAR * 2 - 1], self._moved.starts, self._moved.ends]))
        self._spans = Intervals(bounds[:-1], bounds[1:])
        self._shifts = np.zeros(len(bounds) - 1, np.int64)
        self._shifts[np.searchsorted(bounds, moves.old_starts)] = moves.new_starts - moves.old_starts

    def __bool__(self) -> bool:
        return bool(self._moved)

    def apply_to_recipe(self, recipe: ProcessedRecipe) -> ProcessedRecipe:
        """Return `recipe` with the new addresses, or the same object if none of its blocks moved."""
        if not self or not recipe.get_stored_addresses() & self._moved:
            return recipe
        # Missing blocks go far below every address, where nothing moves.
        addresses = np.where(recipe.extent_starts == MISSING_ADDRESS, -_FAR, recipe.extent_starts)
        _, span_indexes, starts, ends = self._spans.clip(addresses, addresses + recipe.extent_lengths)
        addresses, counts = starts + self._shifts[span_indexes], ends - starts
        run_starts = np.flatnonzero(_mark_run_starts(addresses, counts) | (addresses < 0))
        return replace(
            recipe,
            address_column=pack_column(np.maximum(addresses[run_starts], MISSING_ADDRESS), "<i8"),
            count_column=pack_column(np.add.reduceat(counts, run_starts), "<u4"),
        )
