"""Sorts, buckets and matches fingerprints. Their first 8 bytes find candidates, and all 32 confirm them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldfold_storage.arrays import Fingerprints, Ints, Mask, expand_ranges, find_group_starts

Keys = NDArray[np.uint64]


def get_leading_words(fingerprints: Fingerprints) -> Keys:
    """Return the first 8 bytes of each fingerprint as an integer that sorts in the same order."""
    return fingerprints.view(">u8")[::4].astype(np.uint64)


def compare_fingerprints(left: Fingerprints, right: Fingerprints) -> Mask:
    """Return a mask of the rows in which `left` equals `right`."""
    words_equal = left.view(np.uint64) == right.view(np.uint64)
    is_equal: Mask = words_equal.view(np.uint32) == 0x01010101
    return is_equal


class SortedFingerprints(NamedTuple):
    """The result of a stable sort."""

    order: Ints
    fingerprints: Fingerprints
    is_first: Mask
    """True for the first of each run of equal fingerprints."""


def sort_fingerprints(fingerprints: Fingerprints, shared_bits: int = 0) -> SortedFingerprints:
    """Sort `fingerprints`, whose first `shared_bits` bits must be equal."""
    # The row index goes in the key's low bits, because sorting integers is much faster than argsort.
    row_bits = np.uint64(len(fingerprints).bit_length())
    row_mask = (np.uint64(1) << row_bits) - np.uint64(1)
    keys = get_leading_words(fingerprints)
    keys <<= np.uint64(shared_bits)
    keys &= ~row_mask
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    order = (keys & row_mask).view(np.int64)
    keys >>= row_bits
    ordered = fingerprints.take(order)

    tied = np.flatnonzero(keys[1:] == keys[:-1])
    repeats = compare_fingerprints(ordered.take(tied), ordered.take(tied + 1))
    if not repeats.all():
        shared = np.unique(keys[tied[~repeats]])
        starts = np.searchsorted(keys, shared)
        rows = expand_ranges(starts, np.searchsorted(keys, shared, "right") - starts)
        refined = rows[np.lexsort(ordered[rows].view(">u8").reshape(-1, 4).T[::-1])]
        order[rows], ordered[rows] = order[refined], ordered[refined]
        repeats = compare_fingerprints(ordered.take(tied), ordered.take(tied + 1))
    is_first = np.ones(len(keys), np.bool_)
    is_first[tied[repeats] + 1] = False
    return SortedFingerprints(order, ordered, is_first)


def iter_bucket_slices(sorted_fingerprints: Fingerprints, bits: int) -> Iterator[tuple[int, slice]]:
    """Yield each bucket that has any of `sorted_fingerprints`, with their slice."""
    buckets = get_leading_words(sorted_fingerprints) >> np.uint64(64 - bits)
    for start, end in pairwise([*find_group_starts(buckets).tolist(), len(buckets)]):
        yield int(buckets[start]), slice(start, end)


def find_matches(
    requested: Fingerprints, requested_keys: Keys, stored: Fingerprints
) -> Iterator[tuple[Ints, Ints]]:
    """Yield the rows at which two sorted arrays are equal, in rounds that have each requested row once."""
    if not len(stored):
        return
    keys = get_leading_words(stored)
    stored_rows = np.searchsorted(keys, requested_keys)
    rows = np.flatnonzero(keys.take(stored_rows, mode="clip") == requested_keys)
    stored_rows = stored_rows[rows]
    while len(rows):
        is_equal = compare_fingerprints(requested.take(rows), stored.take(stored_rows))
        yield (rows, stored_rows) if is_equal.all() else (rows[is_equal], stored_rows[is_equal])
        next_rows = stored_rows + 1
        has_next = (keys.take(next_rows, mode="clip") == keys[stored_rows]) & (next_rows < len(keys))
        rows, stored_rows = rows[has_next], next_rows[has_next]
