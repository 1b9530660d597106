import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from coldfold_placement.packing import compute_max_containers, pack_blocks
from coldfold_placement.policy import make_policy
from coldfold_storage.addresses import MAX_SLOTS

POLICY = make_policy(container_bytes=4096)


@given(st.lists(st.integers(0, 10_000), min_size=1, max_size=200))
def test_pack_assigns_every_block_within_size_limit(sizes):
    starts = pack_blocks(POLICY, np.array(sizes))
    assert starts[0] == 0 and (np.diff(starts, append=len(sizes)) > 0).all()
    assert len(starts) <= compute_max_containers(POLICY, len(sizes), sum(sizes))
    assert np.add.reduceat(sizes, starts).max() <= 4096 + max(sizes)


def test_container_sizes_are_balanced():
    assert pack_blocks(POLICY, np.full(42, 100)).tolist() == [0, 21]


def test_tiny_blocks_do_not_overflow_the_slots():
    policy, count = make_policy(), 200_000
    starts = pack_blocks(policy, np.ones(count, np.uint32))
    assert np.diff(starts, append=count).max() == MAX_SLOTS
    assert len(starts) <= compute_max_containers(policy, count, count)
