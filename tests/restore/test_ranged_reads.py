import numpy as np
import pytest

from coldfold_storage.ranged_reads import coalesce_ranges

STARTS, ENDS = np.array([0, 10, 25, 100]), np.array([10, 20, 30, 110])


@pytest.mark.parametrize(
    ("options", "expected_starts"),
    [
        ({"max_gap_bytes": 4}, [[0, 10], [25], [100]]),
        ({"max_gap_bytes": 5}, [[0, 10, 25], [100]]),
        ({"max_gap_bytes": np.array([0, 0, 0, 70])}, [[0, 10], [25, 100]]),
        ({"max_gap_bytes": 70, "object_ids": np.array([1, 2, 2, 2])}, [[0], [10, 25, 100]]),
        ({"max_gap_bytes": 70, "window_bytes": 64}, [[0, 10, 25], [100]]),
    ],
)
def test_requests_end_at_large_gaps_objects_and_windows(options, expected_starts):
    requests = coalesce_ranges(STARTS, ENDS, **options)
    assert [STARTS[request].tolist() for request in requests] == expected_starts


def test_descending_ranges_are_not_coalesced():
    assert len(coalesce_ranges(STARTS[::-1], ENDS[::-1], 1000)) == 4


def test_no_ranges_need_no_request():
    assert coalesce_ranges(STARTS[:0], ENDS[:0], 0, object_ids=STARTS[:0], window_bytes=1) == []
