"""An address packs a container id and a slot index, so consecutive slots are consecutive integers."""

import numpy as np

from coldfold_storage.arrays import Ints, expand_ranges

SLOT_BITS = 16
MAX_SLOTS = (1 << SLOT_BITS) - 1
"""The last slot is never used, so no run of addresses crosses from one container into the next."""
MISSING_ADDRESS = -1
"""The address of a block that the repository does not have."""


def get_first_address[Number: (int, Ints)](container_id: Number) -> Number:
    """Return the address of slot 0 of a container."""
    return container_id << SLOT_BITS


def get_container_id[Number: (int, Ints)](address: Number) -> Number:
    """Return the id of the container that `address` lies in."""
    return address >> SLOT_BITS


def get_slot_index[Number: (int, Ints)](address: Number) -> Number:
    """Return the index of `address` within its container."""
    return address & MAX_SLOTS


def to_extents(addresses: Ints) -> tuple[Ints, Ints]:
    """Return the start and the length of each run of consecutive addresses, or of missing blocks."""
    previous = addresses[:-1]
    is_start = np.ones(len(addresses), np.bool_)
    np.not_equal(addresses[1:], previous + (previous != MISSING_ADDRESS), out=is_start[1:])
    starts = np.flatnonzero(is_start)
    return addresses[starts], np.diff(starts, append=len(addresses))


def from_extents(starts: Ints, lengths: Ints) -> Ints:
    """Return one address for each block of the extents. This reverses `to_extents`."""
    addresses = expand_ranges(starts, lengths)
    if (starts == MISSING_ADDRESS).any():
        addresses[np.repeat(starts == MISSING_ADDRESS, lengths)] = MISSING_ADDRESS
    return addresses
