"""The container format: a slot table followed by the stored blocks. The table also has a hot copy."""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.addresses import MAX_SLOTS
from coldfold_storage.arrays import (
    FINGERPRINT_DTYPE,
    Fingerprints,
    Ints,
    check_same_length,
    pack_column,
    unpack_column,
)
from coldfold_storage.envelope import StoredStruct, compute_checksum, make_corruption_error
from coldfold_storage.store.base import Bytes, Store

MAX_STORED_BLOCK_BYTES = 32 << 20
SLOT_ENTRY_BYTES = 44
"""The size of one slot's entry: a fingerprint, a size and a checksum."""
_TABLE_LENGTH = struct.Struct("<I")


class _StoredSlotTable(StoredStruct):
    max_bytes: ClassVar[int] = 4 << 20

    uploader: Annotated[str, msgspec.Meta(pattern=rf"{layout.SYSTEM_PATTERN}|^{layout.GC_UPLOADER}\Z")]
    tier: Annotated[int, msgspec.Meta(ge=0, le=127)]
    fingerprint_column: memoryview
    size_column: memoryview
    checksum_column: memoryview

    def __post_init__(self) -> None:
        sizes = unpack_column(self.size_column, "<u4")
        check_same_length(
            unpack_column(self.fingerprint_column, FINGERPRINT_DTYPE),
            sizes,
            unpack_column(self.checksum_column, "<u8"),
        )
        if not 0 < len(sizes) <= MAX_SLOTS:
            raise ValueError(f"it has {len(sizes)} slots, expected 1 to {MAX_SLOTS}")
        if sizes.max() > MAX_STORED_BLOCK_BYTES:
            raise ValueError(f"a slot has {sizes.max()} bytes, expected at most {MAX_STORED_BLOCK_BYTES}")


@dataclass(frozen=True)
class SlotTable:
    """The fingerprint, stored size and checksum of each block in a container."""

    container_id: int
    uploader: str
    tier: int
    """The container's class, as an index into the policy's classes."""
    fingerprints: Fingerprints
    sizes: Ints
    """Stored bytes; 0 where the uploader could not fill the slot."""
    checksums: NDArray[np.uint64]
    offsets: Ints
    """The start offset of each slot in the container, followed by the container's size."""
    encoded: Bytes

    @classmethod
    def decode(cls, container_id: int, encoded: Bytes) -> Self:
        """Verify and decode the table of `container_id`. Raise DamageError if it is corrupt or another's."""
        stored = _StoredSlotTable.decode(layout.make_slot_table_key(container_id), encoded)
        sizes = unpack_column(stored.size_column, "<u4").astype(np.int64)
        return cls(
            container_id=container_id,
            uploader=stored.uploader,
            tier=stored.tier,
            fingerprints=unpack_column(stored.fingerprint_column, FINGERPRINT_DTYPE),
            sizes=sizes,
            checksums=unpack_column(stored.checksum_column, "<u8"),
            offsets=np.concatenate(([_TABLE_LENGTH.size + len(encoded)], sizes)).cumsum(),
            encoded=encoded,
        )

    @property
    def container_key(self) -> str:
        return layout.make_container_key(self.uploader, self.container_id)

    @property
    def container_bytes(self) -> int:
        return int(self.offsets[-1])

    @property
    def header(self) -> bytes:
        """The bytes before the first block: the table's length, and the table."""
        return _TABLE_LENGTH.pack(len(self.encoded)) + self.encoded

    def is_intact(self, slot: int, stored_block: Bytes) -> bool:
        """Return True if `stored_block` has the checksum of `slot`."""
        return compute_checksum(stored_block) == int(self.checksums[slot])


def build_container(
    container_id: int, uploader: str, tier: int, fingerprints: Fingerprints, stored_blocks: Sequence[Bytes]
) -> tuple[SlotTable, bytes]:
    """Return the slot table and the bytes of a container. An empty block marks its slot as unfilled."""
    encoded = _StoredSlotTable(
        uploader,
        tier,
        pack_column(fingerprints, FINGERPRINT_DTYPE),
        pack_column(list(map(len, stored_blocks)), "<u4"),
        pack_column(list(map(compute_checksum, stored_blocks)), "<u8"),
    ).encode(layout.make_slot_table_key(container_id))
    table = SlotTable.decode(container_id, encoded)
    return table, b"".join((table.header, *stored_blocks))


def read_slot_table(store: Store, container_id: int) -> SlotTable:
    """Read the hot copy of the table, which exists once the container is confirmed."""
    return SlotTable.decode(
        container_id, store.get(layout.make_slot_table_key(container_id), 0, _StoredSlotTable.max_bytes)
    )


def read_embedded_slot_table(store: Store, uploader: str, container_id: int) -> SlotTable:
    """Read the table from the start of the container, which may be in a cold class."""
    key = layout.make_container_key(uploader, container_id)
    prefix = store.get(key, 0, _TABLE_LENGTH.size)
    length = _TABLE_LENGTH.unpack(prefix)[0] if len(prefix) == _TABLE_LENGTH.size else 0
    if not 0 < length <= _StoredSlotTable.max_bytes:
        raise make_corruption_error(
            key, f"its slot table has {length} bytes, expected 1 to {_StoredSlotTable.max_bytes}"
        )
    try:
        return SlotTable.decode(container_id, store.get(key, _TABLE_LENGTH.size, _TABLE_LENGTH.size + length))
    except DamageError as error:
        raise make_corruption_error(
            key, f"its slot table is unreadable: {str(error).partition(': ')[2]}"
        ) from error


def read_any_slot_table(store: Store, container_id: int, uploaders: Iterable[str]) -> SlotTable:
    """Read the hot copy of a slot table, or else the embedded one under the first of `uploaders` with it.

    `uploaders` is iterated only if the hot copy is unreadable. If no copy is, the hot copy's error is raised.
    """
    try:
        return read_slot_table(store, container_id)
    except DamageError:
        for uploader in uploaders:
            with suppress(DamageError):
                return read_embedded_slot_table(store, uploader, container_id)
        raise
