"""Upload plans, with which BatchDedup requests blocks from an agent, and the agent's receipts."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from coldfold_storage.addresses import MAX_SLOTS, from_extents, to_extents
from coldfold_storage.arrays import (
    FINGERPRINT_DTYPE,
    Fingerprints,
    Ints,
    Tiers,
    check_same_length,
    compute_offsets,
    pack_column,
    unpack_column,
)
from coldfold_storage.containers import SlotTable
from coldfold_storage.envelope import StoredStruct
from coldfold_storage.intervals import Intervals
from coldfold_storage.snapshots import Ranges, Snapshot


class PlannedContainer(NamedTuple):
    """One container of an `UploadPlan`."""

    container_id: int
    tier: int
    positions: Ints
    """For each slot, its block's position in the recipe part. They ascend."""
    fingerprints: Fingerprints

    def find_mismatch(self, table: SlotTable, uploader: str) -> str:
        """Describe the first difference between `table` and this plan, or return ""."""
        actual = (table.uploader, table.tier, len(table.fingerprints))
        expected = (uploader, self.tier, len(self.fingerprints))
        if actual != expected:
            return f"uploader, tier and slot count {actual}, expected {expected}"
        if table.fingerprints.tobytes() == self.fingerprints.tobytes():
            return ""
        slot = np.flatnonzero(table.fingerprints != self.fingerprints)[0]
        actual_hex, expected_hex = (c.fingerprints[slot].tobytes().hex() for c in (table, self))
        return f"fingerprint {actual_hex} in slot {slot}, expected {expected_hex}"


class UploadPlan(StoredStruct):
    """Containers with consecutive ids, filled from one recipe part. A run is consecutive positions in it."""

    first_container: int
    slot_count_column: memoryview
    tier_column: memoryview
    run_position_column: memoryview
    run_count_column: memoryview
    fingerprint_column: memoryview

    @classmethod
    def from_columns(
        cls,
        first_container: int,
        slot_counts: Ints,
        tiers: Tiers,
        positions: Ints,
        fingerprints: Fingerprints,
    ) -> Self:
        """Build a plan. `slot_counts` and `tiers` have a row for each container, the others for each slot."""
        run_positions, run_counts = to_extents(positions)
        return cls(
            first_container,
            pack_column(slot_counts, "<u4"),
            pack_column(tiers, np.int8),
            pack_column(run_positions, "<u4"),
            pack_column(run_counts, "<u4"),
            pack_column(fingerprints, FINGERPRINT_DTYPE),
        )

    def iter_containers(self) -> Iterator[PlannedContainer]:
        """Yield the containers in id order."""
        slot_counts = unpack_column(self.slot_count_column, "<u4")
        fingerprints = unpack_column(self.fingerprint_column, FINGERPRINT_DTYPE)
        positions = from_extents(
            unpack_column(self.run_position_column, "<u4").astype(np.int64),
            unpack_column(self.run_count_column, "<u4").astype(np.int64),
        )
        columns = (compute_offsets(slot_counts), slot_counts, unpack_column(self.tier_column, np.int8))
        for index, (start, count, tier) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            slots = slice(start, start + count)
            yield PlannedContainer(self.first_container + index, tier, positions[slots], fingerprints[slots])

    def __post_init__(self) -> None:
        slot_counts = unpack_column(self.slot_count_column, "<u4")
        run_counts = unpack_column(self.run_count_column, "<u4")
        check_same_length(slot_counts, unpack_column(self.tier_column, np.int8))
        check_same_length(run_counts, unpack_column(self.run_position_column, "<u4"))
        block_count = len(unpack_column(self.fingerprint_column, FINGERPRINT_DTYPE))
        if not slot_counts.sum() == run_counts.sum() == block_count:
            raise ValueError(
                f"{slot_counts.sum()} slots and {run_counts.sum()} positions for {block_count} fingerprints"
            )
        if (slot_counts > MAX_SLOTS).any():
            raise ValueError(f"a container has {slot_counts.max()} slots, expected at most {MAX_SLOTS}")


class UploadedContainer(msgspec.Struct):
    """One container in a `Receipt`."""

    container_id: int = msgspec.field(name="container")
    slot_table: bytes
    """`SlotTable.encoded`. If every slot is empty, the container itself is not written."""


class Receipt(StoredStruct):
    """Reports uploaded containers. It is written after them, under any new key below the system's prefix."""

    max_bytes: ClassVar[int] = 32 << 20

    containers: list[UploadedContainer] = msgspec.field(name="deliveries")
    active_snapshots: list[str] = []
    """A heartbeat: containers of these snapshots are in transit."""
    released: Ranges = []
    """Containers whose blocks are to be planned again. The same agent may be asked for them."""


def get_suppliable_containers(snapshot: Snapshot) -> Intervals:
    """Return the containers that `snapshot` awaits for at least one block that its own agent can upload."""
    return Intervals.union(
        Intervals.from_ranges(p.awaited_containers) - Intervals.from_ranges(p.fallback_containers)
        for p in snapshot.parts
    )
