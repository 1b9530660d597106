"""Coalesces byte ranges into as few ranged GET requests as a gap limit allows."""

from itertools import pairwise

import numpy as np

from coldfold_storage.arrays import Ints, mark_group_starts


def coalesce_ranges(
    starts: Ints,
    ends: Ints,
    max_gap_bytes: int | Ints,
    *,
    object_ids: Ints | None = None,
    window_bytes: int | None = None,
) -> list[slice]:
    """Return one slice of `starts` and `ends` for each request, in order.

    A range joins the request of the previous range if it begins at most `max_gap_bytes` after that one's
    end, has the same object id, and starts in the same aligned window of `window_bytes`.
    """
    gaps = starts - np.roll(ends, 1)
    begins_request = (gaps < 0) | (gaps > max_gap_bytes)
    begins_request[:1] = True
    if object_ids is not None:
        begins_request |= mark_group_starts(object_ids)
    if window_bytes:
        begins_request |= mark_group_starts(starts // window_bytes)
    bounds = [*np.flatnonzero(begins_request).tolist(), len(starts)]
    return [slice(first, end) for first, end in pairwise(bounds)]
