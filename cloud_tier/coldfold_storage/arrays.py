"""Array types, and NumPy helpers for fixed-width columns."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[np.int64]
Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Numbers = NDArray[Any]
Tiers = NDArray[np.int8]
Mask = NDArray[np.bool_]
Fingerprints = NDArray[np.void]
"""One 32-byte element for each block; `bytes(fingerprints[i])` is the fingerprint."""

FINGERPRINT_DTYPE = np.dtype("V32")
NO_BYTES = memoryview(b"")


def pack_column(values: Any, dtype: DTypeLike) -> memoryview:
    """Return `values` as the bytes of a column of `dtype`."""
    return np.ascontiguousarray(values, dtype).view(np.uint8).data


def unpack_column(column: memoryview, dtype: DTypeLike) -> NDArray[Any]:
    """Return a view of `column`. Raise ValueError if its length is not a multiple of the element size."""
    return np.frombuffer(column, dtype)


def check_same_length(*columns: NDArray[Any]) -> None:
    """Raise ValueError unless all `columns` have the same length."""
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"its columns have the lengths {list(map(len, columns))}, expected all equal")


def compute_offsets(counts: NDArray[Any]) -> Ints:
    """Return the start offset of each of the consecutive runs whose lengths are `counts`."""
    ends = np.cumsum(counts, dtype=np.int64)
    return ends - counts.astype(np.int64, copy=False)


def expand_ranges(starts: NDArray[Any], counts: NDArray[Any]) -> Ints:
    """Return the concatenation of `range(start, start + count)` for each pair."""
    values: Ints = np.repeat(starts - compute_offsets(counts), counts)
    values += np.arange(len(values))
    return values


def mark_group_starts(values: NDArray[Any]) -> Mask:
    """Return a mask of the elements that differ from their predecessor, including the first."""
    changed = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=changed[1:])
    return changed


def find_group_starts(values: NDArray[Any]) -> Ints:
    """Return the index at which each run of equal values begins."""
    return np.flatnonzero(mark_group_starts(values))
