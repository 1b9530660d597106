"""A policy's unit prices in US dollars, as columns with one row for each tier."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from coldfold_placement.charges import estimate_compute_cost, estimate_read_cost, estimate_write_cost
from coldfold_storage.arrays import Floats, Numbers
from coldfold_storage.policy import Policy

BLOCKS_PER_READ = 128
"""The number of adjacent blocks that a restore is assumed to read with one GET."""
REWRITTEN_BYTES_PER_CORE_SECOND = 200e6
GRACE_DAYS = 1.0
"""A rewritten container and its replacement are both billed until the grace period ends."""


class TierRates(NamedTuple):
    write_cost: Floats
    """The cost of a container's PUT, divided by the container size."""
    byte_day: Floats
    minimum_days: Floats
    minimum_bytes: Floats
    get_cost: Floats
    retrieval_cost: Floats
    """Excludes egress, which is the same for every class."""
    move_cost: Floats
    """The cost for BatchGC to read and process one byte."""


@lru_cache(maxsize=64)
def compute_rates(policy: Policy) -> TierRates:
    cpu_cost = estimate_compute_cost(policy, 1 / REWRITTEN_BYTES_PER_CORE_SECOND)
    rows = [
        (
            estimate_write_cost(policy, tier) / policy.container_bytes,
            storage_class.byte_day,
            storage_class.minimum_days,
            storage_class.minimum_bytes,
            estimate_read_cost(policy, tier, 1, 0, egress=False),
            estimate_read_cost(policy, tier, 0, 1, egress=False),
            estimate_read_cost(policy, tier, 0, 1, policy.gc_pays_egress) + cpu_cost,
        )
        for tier, storage_class in enumerate(policy.classes)
    ]
    return TierRates._make(np.array(rows).T[:, :, np.newaxis])


def compute_restore_cost(policy: Policy, block_bytes: Numbers | float) -> Floats:
    """Return the cost of restoring one byte, with a row for each tier and a column for each block size."""
    rates = compute_rates(policy)
    read_bytes = np.clip(np.multiply(block_bytes, BLOCKS_PER_READ, dtype=float), 1, policy.container_bytes)
    cost_usd: Floats = rates.retrieval_cost + rates.get_cost / read_bytes
    return cost_usd
