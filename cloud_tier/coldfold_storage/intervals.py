"""Sets of addresses or container ids, as sorted half-open intervals."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from coldfold_storage.addresses import get_container_id, get_first_address
from coldfold_storage.arrays import Ints, Mask, expand_ranges
from coldfold_storage.snapshots import Ranges

_CELL_COUNT = 1 << 18
_MAX_INT64 = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Intervals:
    """An immutable set of integers. `starts` and `ends` are sorted, and the intervals never touch."""

    starts: Ints
    ends: Ints

    @classmethod
    def from_bounds(cls, starts: Ints, ends: Ints) -> Intervals:
        """Build the set from intervals in any order, which may touch or overlap."""
        starts, ends = np.sort(starts), np.sort(ends)
        is_gap = np.ones(len(starts) + 1, np.bool_)
        is_gap[1:-1] = starts[1:] > ends[:-1]
        return cls(starts[is_gap[:-1]], ends[is_gap[1:]])

    @classmethod
    def from_ranges(cls, *lists: Iterable[tuple[int, int]]) -> Intervals:
        """Build the set from any number of lists of (start, end) pairs."""
        return cls.from_bounds(*np.array(list(chain(*lists)), np.int64).reshape(-1, 2).T)

    @classmethod
    def from_points(cls, points: ArrayLike) -> Intervals:
        """Build the set from its members, in any order."""
        starts = np.asarray(points, np.int64)
        return cls.from_bounds(starts, starts + 1)

    @classmethod
    def union(cls, sets: Iterable[Intervals]) -> Intervals:
        """Return the union of all `sets`."""
        pairs = [(intervals.starts, intervals.ends) for intervals in sets]
        return cls.from_bounds(*map(np.concatenate, zip(np.empty((2, 0), np.int64), *pairs, strict=True)))

    def __bool__(self) -> bool:
        return len(self.starts) > 0

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals.from_bounds(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __and__(self, other: Intervals) -> Intervals:
        """Return the intersection, in time proportional to the size of the left operand."""
        _, _, starts, ends = other.clip(self.starts, self.ends)
        return Intervals(starts, ends)

    def __sub__(self, other: Intervals) -> Intervals:
        return self & Intervals(np.append(-_MAX_INT64, other.ends), np.append(other.starts, _MAX_INT64))

    def clip(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Intersect the given intervals with this set.

        Return, for each overlap: the index in `starts`, the index in `self.starts`, its start and its end.
        """
        first, last = self._find_overlapping(starts, ends)
        given_indexes = np.repeat(np.arange(len(starts)), last - first)
        member_indexes = expand_ranges(first, last - first)
        return (
            given_indexes,
            member_indexes,
            np.maximum(starts[given_indexes], self.starts[member_indexes]),
            np.minimum(ends[given_indexes], self.ends[member_indexes]),
        )

    def overlaps(self, starts: Ints, ends: Ints) -> Mask:
        """Return a mask of the given intervals that overlap this set."""
        first, last = self._find_overlapping(starts, ends)
        return first < last

    def contains(self, points: Ints) -> Mask:
        """Return a mask of the `points` that are members."""
        if not self:
            return np.zeros(len(points), np.bool_)
        if len(points) < _CELL_COUNT // 4:
            return self._search_points(points)
        shift, touched, covered = self._cells
        cells = ((points - self.starts[0]) >> shift).clip(-1, len(touched) - 1)
        inside: Mask = covered.take(cells)
        undecided = np.flatnonzero(touched.take(cells) != inside)
        inside[undecided] = self._search_points(points[undecided])
        return inside

    @cached_property
    def _cells(self) -> tuple[int, Mask, Mask]:
        """Return a grid over the set: log2 of the cell width, and masks of the nonempty and the full cells.

        The last cell is empty. For unsorted points, a grid lookup is ten times faster than a binary search.
        """
        origin = self.starts[0]
        shift = (int(self.ends[-1] - origin) // _CELL_COUNT).bit_length()
        cell_starts = origin + (np.arange((int(self.ends[-1] - origin) >> shift) + 2) << shift)
        cell_ends = cell_starts + (1 << shift)
        first, last = self._find_overlapping(cell_starts, cell_ends)
        covered = self._search_points(cell_starts) & (self.ends.take(first, mode="clip") >= cell_ends)
        return shift, first < last, covered

    def _search_points(self, points: Ints) -> Mask:
        previous = np.searchsorted(self.starts, points, "right") - 1
        inside: Mask = (previous >= 0) & (points < self.ends[previous])
        return inside

    def _find_overlapping(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        return np.searchsorted(self.ends, starts, "right"), np.searchsorted(self.starts, ends, "left")

    def count_points(self) -> int:
        """Return the number of members."""
        return int((self.ends - self.starts).sum())

    def to_points(self) -> Ints:
        """Return the members in ascending order."""
        return expand_ranges(self.starts, self.ends - self.starts)

    def to_ranges(self) -> Ranges:
        """Return the (start, end) pairs, as stored objects record them."""
        return list(zip(self.starts.tolist(), self.ends.tolist(), strict=True))

    def to_addresses(self) -> Intervals:
        """Map a set of container ids to all addresses in those containers."""
        return Intervals(get_first_address(self.starts), get_first_address(self.ends))

    def to_container_ids(self) -> Intervals:
        """Map a set of addresses to the ids of their containers."""
        return Intervals.from_bounds(get_container_id(self.starts), get_container_id(self.ends - 1) + 1)
