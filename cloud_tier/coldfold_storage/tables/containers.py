"""The table of confirmed containers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coldfold_storage import layout
from coldfold_storage.arrays import Floats, Ints, Mask, Tiers
from coldfold_storage.containers import SlotTable
from coldfold_storage.repository import Repository
from coldfold_storage.state import TableFile
from coldfold_storage.tables.parquet import encode_parquet, read_table_file, write_table_file

SCHEMA = pa.schema(
    {
        "container": pa.int64(),
        "uploader": pa.string(),
        "tier": pa.int32(),
        "storage_class": pa.string(),
        "created": pa.timestamp("us", "UTC"),
        "size_bytes": pa.int64(),
        "slots": pa.int64(),
    }
)
MAX_FILE_ROWS = 1 << 20


class ContainerRow(NamedTuple):
    """One confirmed container."""

    id: int
    uploader: str
    tier: int
    created: float
    size_bytes: int
    slot_count: int

    @classmethod
    def from_slot_table(cls, table: SlotTable, created: float) -> ContainerRow:
        """Build the row of the container that `table` describes."""
        return cls(
            table.container_id, table.uploader, table.tier, created, table.container_bytes, len(table.sizes)
        )


class ContainerColumns(NamedTuple):
    """The fields of `ContainerRow` as columns, sorted by id."""

    ids: Ints
    uploaders: NDArray[np.object_]
    tiers: Tiers
    created: Floats
    sizes_bytes: Ints
    slot_counts: Ints

    @classmethod
    def from_rows(cls, rows: Iterable[ContainerRow]) -> ContainerColumns:
        """Build the columns from rows in any order."""
        columns = list(zip(*sorted(rows), strict=True)) or [()] * len(cls._fields)
        dtypes = (np.int64, np.object_, np.int8, np.float64, np.int64, np.int64)
        return cls(*(np.array(column, dtype) for column, dtype in zip(columns, dtypes, strict=True)))

    @classmethod
    def concatenate(cls, tables: Iterable[ContainerColumns]) -> ContainerColumns:
        """Return the rows of all `tables`, sorted by id."""
        combined = cls(*map(np.concatenate, zip(cls.from_rows([]), *tables, strict=True)))
        return combined.select(np.argsort(combined.ids, kind="stable"))

    def select(self, rows: Mask | Ints | slice) -> ContainerColumns:
        """Return the given `rows`."""
        return ContainerColumns._make(column[rows] for column in self)

    def iter_rows(self) -> Iterator[ContainerRow]:
        """Yield the rows in id order, with Python scalars."""
        return map(ContainerRow._make, zip(*(column.tolist() for column in self), strict=True))

    def get_key(self, row: int) -> str:
        """Return the object key of the container at index `row`."""
        return layout.make_container_key(self.uploaders[row], int(self.ids[row]))


def write_containers(
    repository: Repository, run: int, containers: ContainerColumns, class_names: Sequence[str]
) -> tuple[TableFile, ...]:
    """Write `containers` as table files of `run`, each with at most MAX_FILE_ROWS rows."""
    files = []
    for start in range(0, len(containers.ids), MAX_FILE_ROWS):
        rows = containers.select(slice(start, start + MAX_FILE_ROWS))
        classes = np.array(class_names, np.object_)[rows.tiers]
        created = np.rint(rows.created * 1e6).astype(np.int64)
        table = pa.table(
            [rows.ids, rows.uploaders, rows.tiers, classes, created, rows.sizes_bytes, rows.slot_counts],
            schema=SCHEMA,
        )
        key = layout.make_table_file_key("containers", run, repository.runtime.generate_name())
        files.append(write_table_file(repository.store, key, encode_parquet(table), table.num_rows))
    return tuple(files)


def read_containers(repository: Repository, files: Iterable[TableFile]) -> ContainerColumns:
    """Read and concatenate the table `files`."""

    def read(file: TableFile) -> ContainerColumns:
        table = read_table_file(repository.store, file, SCHEMA)
        # Through a dictionary, so that millions of rows share a few strings.
        uploaders = table["uploader"].combine_chunks().dictionary_encode()
        return ContainerColumns(
            table["container"].to_numpy(),
            np.array(uploaders.dictionary.to_pylist(), np.object_)[uploaders.indices.to_numpy()],
            table["tier"].to_numpy().astype(np.int8),
            table["created"].to_numpy().astype(np.int64) / 1e6,
            table["size_bytes"].to_numpy(),
            table["slots"].to_numpy(),
        )

    return ContainerColumns.concatenate(repository.runtime.map(read, files))
