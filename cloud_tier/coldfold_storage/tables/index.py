"""A run of the fingerprint index: one bucket's entries, sorted by fingerprint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from coldfold_storage.arrays import FINGERPRINT_DTYPE, Fingerprints, Ints, Mask, Tiers, pack_column
from coldfold_storage.state import TableFile
from coldfold_storage.store.base import Store
from coldfold_storage.tables.parquet import encode_parquet, read_table_file, write_table_file

SCHEMA = pa.schema(
    [
        pa.field("fingerprint", pa.binary(32), nullable=False),
        pa.field("address", pa.int64(), nullable=False),
        pa.field("tier", pa.int32(), nullable=False),
    ]
)
_DTYPES = ("V32", "<i8", "<i4")


class IndexEntries(NamedTuple):
    """Index entries as columns: each maps a fingerprint to an address and its tier."""

    fingerprints: Fingerprints
    addresses: Ints
    tiers: Tiers

    @classmethod
    def concatenate(cls, runs: Sequence[IndexEntries]) -> IndexEntries:
        """Return the entries of all `runs`, without sorting them."""
        return cls(*map(np.concatenate, zip(NO_ENTRIES, *runs, strict=True)))

    def take(self, rows: Ints) -> IndexEntries:
        """Return a copy of the entries at the indexes `rows`."""
        return IndexEntries._make(column.take(rows) for column in self)

    def filter(self, mask: Mask) -> IndexEntries:
        """Return the entries where `mask` is true, without a copy if that is all of them."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def slice_rows(self, start: int, end: int) -> IndexEntries:
        """Return a view of the rows from `start` up to `end`."""
        return IndexEntries._make(column[start:end] for column in self)


NO_ENTRIES = IndexEntries(np.empty(0, FINGERPRINT_DTYPE), np.empty(0, np.int64), np.empty(0, np.int8))


def write_index_run(store: Store, key: str, bucket: int, entries: IndexEntries) -> TableFile:
    """Write `entries`, which must be sorted by fingerprint, as a table file of `bucket`."""
    row_count = len(entries.addresses)
    columns = [
        pa.Array.from_buffers(field.type, row_count, [None, pa.py_buffer(pack_column(column, dtype))])
        for field, column, dtype in zip(SCHEMA, entries, _DTYPES, strict=True)
    ]
    # Fingerprints and addresses in fingerprint order are incompressible.
    data = encode_parquet(
        pa.table(columns, schema=SCHEMA),
        compression="none",
        use_dictionary=["tier"],
        write_statistics=False,
        row_group_size=max(row_count, 1),
        write_batch_size=1 << 14,
    )
    return write_table_file(store, key, data, row_count, bucket)


def read_index_run(store: Store, file: TableFile) -> IndexEntries:
    """Read and verify one table file of the index."""
    table = read_table_file(store, file, SCHEMA).combine_chunks()
    fingerprints, addresses, tiers = (
        np.frombuffer(column.chunk(0).buffers()[1], dtype, file.row_count)
        for column, dtype in zip(table.select(SCHEMA.names).columns, _DTYPES, strict=True)
    )
    return IndexEntries(fingerprints, addresses, tiers.astype(np.int8))
