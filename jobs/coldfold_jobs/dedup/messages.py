"""The context that BatchDedup's stages share, and the messages that they exchange.

The blocks of a batch are numbered consecutively as rows, in order of owner priority. A row index is
relative to its group of parts unless it is called a batch row.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldfold_jobs.index import IndexView
from coldfold_placement.demand import Demand
from coldfold_storage.arrays import Fingerprints, Ints, Mask
from coldfold_storage.intervals import Intervals
from coldfold_storage.policy import Policy
from coldfold_storage.recipes import ProcessedRecipe, SizeUnits, UnprocessedRecipe, filter_missing_blocks
from coldfold_storage.snapshots import PartState, Ranges, SubmittedPart
from coldfold_storage.store.base import Store

Rows = NDArray[np.uint32]
ReferenceCodes = NDArray[np.integer[Any]]
"""Twice the referencing snapshot's index in the batch, plus one if its source cannot supply the block."""


class PartBlocks(NamedTuple):
    """The blocks of a part that need an address."""

    positions: Ints | None
    """Their indexes in the part, or None if they are all of its blocks."""
    fingerprints: Fingerprints
    units: SizeUnits
    unavailable_at_source: Mask | None


class PartTask(NamedTuple):
    """A new recipe part, or the missing blocks of one that was planned before."""

    snapshot_index: int
    part_index: int
    submitted: SubmittedPart
    processed_key: str | None
    rows: slice
    container_ids: range = range(0)
    """Reserved for its new blocks."""

    def read_blocks(self, store: Store) -> PartBlocks:
        """Read the blocks that need an address from the part's recipe."""
        if self.processed_key is None:
            submitted = UnprocessedRecipe.read_part(store, self.submitted)
            return PartBlocks(None, submitted.fingerprints, submitted.units, None)
        recipe = ProcessedRecipe.read_part(store, self.processed_key, self.submitted.block_count)
        return PartBlocks(*filter_missing_blocks(recipe.expand_addresses(), recipe.requested))


@dataclass(frozen=True)
class DedupBatch:
    """The context of all four stages."""

    run_number: int
    policy: Policy
    index: IndexView
    pending: Intervals
    """Containers that are not confirmed, those of this batch included."""

    groups: list[list[PartTask]]
    """One task handles each, so that many small parts cost no more than a large one."""
    group_first_rows: Ints

    demand: Demand
    """Indexed by snapshot, like `mean_stored_bytes` and `allows_hotter_copies`."""
    mean_stored_bytes: NDArray[np.float64]
    """Used for each of the snapshot's blocks, so that a file is not split between classes by block size."""
    allows_hotter_copies: Mask
    """False when a snapshot is replanned, because the cause may be a hotter copy that was never uploaded."""

    def find_groups(self, rows: Ints) -> Ints:
        """Return the group of each of the batch rows `rows`."""
        return np.searchsorted(self.group_first_rows, rows, "right") - 1


class LookupRequest(NamedTuple):
    """Group to bucket: sorted fingerprints, each once for each snapshot that references it."""

    group: int
    fingerprints: Fingerprints
    rows: Rows
    reference_codes: ReferenceCodes


class RepeatedRows(NamedTuple):
    """A group to itself: rows that were not looked up, because they equal one of `lookup_rows`."""

    group: int
    rows: Rows
    lookup_rows: Rows


class LookupResult(NamedTuple):
    """Bucket to group: for each requested row an address, MISSING_ADDRESS or a new block's code."""

    bucket: int
    rows: Rows
    values: Ints


class DuplicateReferences(NamedTuple):
    """Bucket to the owners' group: other snapshots' rows that need the address of a new block."""

    owner_rows: Rows
    batch_rows: Ints


class AddressPatch(NamedTuple):
    """The owners' group to the duplicates' group: the addresses assigned to new blocks."""

    rows: Rows
    addresses: Ints


class UnpatchedExtents(NamedTuple):
    """A group to itself: the extents of its rows, without addresses for duplicates and repeated rows."""

    starts: Ints
    lengths: Ints


class WrittenPlan(NamedTuple):
    """To the driver: a part's upload plan. `copy_count` of its blocks are hotter copies of stored ones."""

    snapshot_index: int
    part_index: int
    key: str
    containers: Ranges
    block_count: int
    copy_count: int
    size_bytes: int


class WrittenRecipe(NamedTuple):
    """To the driver: a part's processed recipe."""

    snapshot_index: int
    part_index: int
    state: PartState


class UnreadablePart(NamedTuple):
    """To the driver: a recipe part is missing or corrupt."""

    snapshot_index: int
    error: str


def encode_new_blocks(tiers: NDArray[np.int8], *, is_copy: bool) -> Ints:
    """Encode the tiers of blocks to upload as values below MISSING_ADDRESS, to share the address column."""
    return -2 - is_copy - 2 * tiers.astype(np.int64)


def decode_new_blocks(codes: Ints) -> tuple[NDArray[np.int8], int]:
    """Return the tiers that `codes` encode, and the number of hotter copies among them."""
    flags = (-2 - codes).astype(np.uint8)
    return (flags >> 1).view(np.int8), int(np.count_nonzero(flags & 1))
