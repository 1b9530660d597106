import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coldfold_storage import intervals
from coldfold_storage.intervals import Intervals

RANGES = st.lists(
    st.tuples(st.integers(0, 200), st.integers(1, 40)).map(lambda r: (r[0], r[0] + r[1])), max_size=8
)


def list_members(ranges):
    return {point for start, end in ranges for point in range(start, end)}


@given(RANGES, RANGES)
def test_intervals_behave_as_sets(left, right):
    a, b = Intervals.from_ranges(left), Intervals.from_ranges(right)
    assert (a | b).to_points().tolist() == sorted(list_members(left) | list_members(right))
    assert (a & b).to_points().tolist() == sorted(list_members(left) & list_members(right))
    assert (a - b).to_points().tolist() == sorted(list_members(left) - list_members(right))


@given(RANGES, st.sampled_from([4, 32, 512, 1 << 18]))
def test_membership_is_independent_of_the_grid_size(ranges, cell_count):
    points = np.arange(-70, 400)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "_CELL_COUNT", cell_count)
        assert points[Intervals.from_ranges(ranges).contains(points)].tolist() == sorted(list_members(ranges))
