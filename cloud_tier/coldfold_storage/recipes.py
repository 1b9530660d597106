"""One part of a snapshot's recipe: fingerprints as the agent submits them, extents once processed."""

from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from coldfold_storage import layout
from coldfold_storage.addresses import (
    MAX_SLOTS,
    MISSING_ADDRESS,
    from_extents,
    get_container_id,
    get_slot_index,
    to_extents,
)
from coldfold_storage.arrays import (
    FINGERPRINT_DTYPE,
    NO_BYTES,
    Fingerprints,
    Ints,
    Mask,
    check_same_length,
    pack_column,
    unpack_column,
)
from coldfold_storage.config import MAX_PART_BLOCKS
from coldfold_storage.envelope import StoredStruct, make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.snapshots import PartState, SubmittedPart
from coldfold_storage.store.base import Store

SIZE_UNIT_BYTES = 512
"""Jobs see block sizes only in these units: exact sizes would help to recognise known files."""

SizeUnits = NDArray[np.uint16]


def to_size_units(sizes_bytes: ArrayLike) -> SizeUnits:
    """Round sizes up to units of SIZE_UNIT_BYTES."""
    return (-(-np.asarray(sizes_bytes, np.int64) // SIZE_UNIT_BYTES)).astype(np.uint16)


def sum_size_units(units: SizeUnits) -> int:
    """Return the total of `units` in bytes."""
    return int(units.sum(dtype=np.int64)) * SIZE_UNIT_BYTES


class UnprocessedRecipe(StoredStruct):
    """The fingerprint and rounded size of each block of a part, as its agent submits them."""

    fingerprint_column: memoryview
    size_column: memoryview

    @classmethod
    def from_blocks(cls, fingerprints: Fingerprints, units: SizeUnits) -> Self:
        """Build the recipe from one row for each block."""
        return cls(pack_column(fingerprints, FINGERPRINT_DTYPE), pack_column(units, "<u2"))

    @classmethod
    def read_part(cls, store: Store, part: SubmittedPart) -> Self:
        """Read the recipe, and verify that its totals are those of `part`."""
        recipe = cls.read(store, part.key)
        block_count, size_bytes = len(recipe.units), sum_size_units(recipe.units)
        if (block_count, size_bytes) != (part.block_count, part.size_bytes):
            raise make_corruption_error(
                part.key,
                f"it has {block_count} blocks of {size_bytes} bytes, "
                f"expected {part.block_count} blocks of {part.size_bytes} bytes",
            )
        return recipe

    @property
    def fingerprints(self) -> Fingerprints:
        return unpack_column(self.fingerprint_column, FINGERPRINT_DTYPE)

    @property
    def units(self) -> SizeUnits:
        return unpack_column(self.size_column, "<u2")

    def __post_init__(self) -> None:
        check_same_length(self.fingerprints, self.units)


class RequestedBlocks(NamedTuple):
    """Blocks of a part that lost their address, kept until the snapshot is ready."""

    positions: Ints
    fingerprints: Fingerprints
    units: SizeUnits
    unavailable_at_source: Mask
    """The snapshot's own agent cannot supply the block."""

    def take(self, rows: Ints | Mask) -> RequestedBlocks:
        """Return the given `rows`."""
        return RequestedBlocks._make(column[rows] for column in self)

    def concatenate(self, other: RequestedBlocks) -> RequestedBlocks:
        """Return these rows followed by those of `other`."""
        return RequestedBlocks._make(map(np.append, self, other, strict=True))


class ProcessedRecipe(StoredStruct):
    """The addresses of a part's blocks, as extents, and the blocks that must be requested again."""

    compressed: ClassVar[bool] = True

    address_column: memoryview
    count_column: memoryview
    requested_position_column: memoryview = msgspec.field(default=NO_BYTES, name="wanted_position_column")
    requested_fingerprint_column: memoryview = msgspec.field(
        default=NO_BYTES, name="wanted_fingerprint_column"
    )
    requested_size_column: memoryview = msgspec.field(default=NO_BYTES, name="wanted_size_column")
    requested_unavailable_column: memoryview = msgspec.field(default=NO_BYTES, name="wanted_declined_column")

    @classmethod
    def from_addresses(cls, addresses: Ints, requested: RequestedBlocks | None = None) -> Self:
        """Build the recipe from one address for each block."""
        starts, lengths = to_extents(addresses)
        requested_columns = map(pack_column, requested or (), ("<u4", "V32", "<u2", "?"), strict=False)
        return cls(pack_column(starts, "<i8"), pack_column(lengths, "<u4"), *requested_columns)

    @classmethod
    def read_part(cls, store: Store, key: str, block_count: int) -> Self:
        """Read the recipe, and verify that it has `block_count` blocks."""
        recipe = cls.read(store, key)
        if (actual_count := recipe.extent_lengths.sum()) != block_count:
            raise make_corruption_error(key, f"it has {actual_count} blocks, expected {block_count}")
        return recipe

    def write(self, store: Store, key: str) -> None:
        """Write the recipe and its copy: no other object records which blocks make up a snapshot."""
        data = self.encode(key)
        store.create(key, data)
        store.create(layout.make_recipe_copy_key(key), data)

    @property
    def extent_starts(self) -> Ints:
        """The first address of each extent, or MISSING_ADDRESS."""
        return unpack_column(self.address_column, "<i8").astype(np.int64)

    @property
    def extent_lengths(self) -> Ints:
        return unpack_column(self.count_column, "<u4").astype(np.int64)

    @property
    def requested(self) -> RequestedBlocks:
        return RequestedBlocks(
            unpack_column(self.requested_position_column, "<u4").astype(np.int64),
            unpack_column(self.requested_fingerprint_column, FINGERPRINT_DTYPE),
            unpack_column(self.requested_size_column, "<u2"),
            unpack_column(self.requested_unavailable_column, np.uint8) != 0,
        )

    def expand_addresses(self) -> Ints:
        """Return one address for each block of the part."""
        return from_extents(self.extent_starts, self.extent_lengths)

    def get_confirmed_addresses(self, part: PartState) -> Ints:
        """Return one address for each block, with MISSING_ADDRESS for those in unconfirmed containers."""
        addresses = self.expand_addresses()
        if part.awaited_containers:
            awaited = Intervals.from_ranges(part.awaited_containers).to_addresses()
            addresses[awaited.contains(addresses)] = MISSING_ADDRESS
        return addresses

    def get_stored_addresses(self) -> Intervals:
        """Return the set of the addresses that the recipe references."""
        starts = self.extent_starts
        is_stored = starts != MISSING_ADDRESS
        return Intervals.from_bounds(starts[is_stored], (starts + self.extent_lengths)[is_stored])

    def __post_init__(self) -> None:
        starts, lengths, requested = self.extent_starts, self.extent_lengths, self.requested
        check_same_length(starts, lengths)
        check_same_length(*requested)
        if (block_count := lengths.sum()) > MAX_PART_BLOCKS:
            raise ValueError(f"it has {block_count} blocks, expected at most {MAX_PART_BLOCKS}")
        if (requested.positions >= block_count).any():
            raise ValueError(
                f"it requests block {requested.positions.max()}, expected one below {block_count}"
            )
        leaves_container = (starts != MISSING_ADDRESS) & (get_slot_index(starts) + lengths > MAX_SLOTS)
        for row in np.flatnonzero(leaves_container | (starts < MISSING_ADDRESS) | (lengths == 0))[:1]:
            raise ValueError(
                f"extent {row} has {lengths[row]} slots from address {starts[row]}, "
                "expected at least one slot, all in one container"
            )


def write_part(store: Store, key: str, recipe: ProcessedRecipe, pending: Intervals) -> PartState:
    """Write `recipe` and return the state of its part. `pending` are the ids of unconfirmed containers."""
    starts, requested = recipe.extent_starts, recipe.requested
    awaited = Intervals.from_points(get_container_id(starts[starts != MISSING_ADDRESS])) & pending
    missing_count = int(recipe.extent_lengths[starts == MISSING_ADDRESS].sum())
    if not awaited and not missing_count:
        recipe = ProcessedRecipe(recipe.address_column, recipe.count_column)
    recipe.write(store, key)
    requestable_count, fallback = 0, Intervals.from_ranges()
    if missing_count:
        missing = filter_missing_blocks(recipe.expand_addresses(), requested)
        requestable_count = int(np.count_nonzero(~missing.unavailable_at_source))
    if awaited and requested.unavailable_at_source.any():
        suppliable = np.delete(
            recipe.expand_addresses(), requested.positions[requested.unavailable_at_source]
        )
        fallback = awaited - Intervals.from_points(np.unique(get_container_id(suppliable)))
    return PartState(
        key=key,
        awaited_containers=awaited.to_ranges(),
        missing_count=missing_count,
        requestable_count=requestable_count,
        requested_count=len(recipe.requested.positions),
        fallback_containers=fallback.to_ranges(),
    )


def filter_missing_blocks(addresses: Ints, requested: RequestedBlocks) -> RequestedBlocks:
    """Return the `requested` blocks that still have no address in `addresses`."""
    return requested.take(addresses[requested.positions] == MISSING_ADDRESS)
