"""Partitions a sequence of blocks into containers."""

import numpy as np

from coldfold_common.errors import ColdfoldError
from coldfold_storage.addresses import MAX_SLOTS
from coldfold_storage.arrays import Integers, Numbers
from coldfold_storage.policy import Policy

CONTAINERS_PER_REWRITE_TASK = 8
"""BatchGC packs the live blocks for this many new containers at a time, in memory."""


def count_containers(policy: Policy, total_bytes: Numbers) -> Integers:
    counts: Integers = np.ceil(total_bytes / policy.container_bytes).astype(np.int64).clip(1)
    return counts


def pack_blocks(policy: Policy, stored_bytes: Integers) -> Integers:
    """Return the index of each container's first block. Sizes are balanced, so that none is undersized."""
    if not len(stored_bytes):
        return np.zeros(0, np.int64)
    ends = np.cumsum(stored_bytes, dtype=np.int64)
    count = int(count_containers(policy, ends[-1:])[0])
    cut_offsets = (np.arange(1, count) * (ends[-1] / count)).astype(np.int64)
    starts = np.unique(np.append(np.searchsorted(ends, cut_offsets, side="right"), 0))
    slot_counts = np.diff(starts, append=len(ends))
    overfull = slot_counts > MAX_SLOTS
    splits = [
        np.arange(start, start + length, MAX_SLOTS)
        for start, length in zip(starts[overfull], slot_counts[overfull], strict=True)
    ]
    return np.unique(np.concatenate([starts, *splits])) if splits else starts


def compute_max_containers(policy: Policy, block_count: int, total_bytes: int) -> int:
    """Return an upper bound on the number of containers that one call of `pack_blocks` produces."""
    return total_bytes // policy.container_bytes + block_count // MAX_SLOTS + 1


def count_ids_to_reserve(policy: Policy, block_count: int, size_bytes: int) -> int:
    """Return an upper bound on the containers that the blocks fill, however they are split into classes.

    Ids are reserved before tasks start, so that a retried task assigns the same addresses.
    """
    return compute_max_containers(policy, block_count, size_bytes) + len(policy.classes)


def take_container_ids(reserved_ids: range, count: int, task_name: str) -> range:
    """Return the first `count` of `reserved_ids`. Raise ColdfoldError if there are fewer."""
    if count > len(reserved_ids):
        raise ColdfoldError(f"{task_name} needs {count} container ids, but {len(reserved_ids)} were reserved")
    return reserved_ids[:count]
