"""Writes and reads table files: Parquet, verified against the checksum in the repository state."""

import pyarrow as pa
import pyarrow.parquet as pq

from coldfold_storage.envelope import compute_checksum, make_corruption_error
from coldfold_storage.state import TableFile
from coldfold_storage.store.base import Bytes, Store


def encode_parquet(table: pa.Table, **options: object) -> memoryview:
    """Return `table` as a Parquet file. `options` are those of `pyarrow.parquet.write_table`."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **{"compression": "zstd", "store_schema": False, **options})
    return memoryview(sink.getvalue()).cast("B")


def write_table_file(store: Store, key: str, data: memoryview, row_count: int, bucket: int = 0) -> TableFile:
    """Create the object `key`, and return its entry for the repository state."""
    store.create(key, data)
    return TableFile(key, len(data), row_count, compute_checksum(data), bucket)


def read_table_file(store: Store, file: TableFile, schema: pa.Schema | None = None) -> pa.Table:
    """Read and verify `file`. With a `schema`, the table must have those columns, without nulls."""
    data = store.get(file.key, 0, file.size_bytes)
    try:
        if (checksum := compute_checksum(data)) != file.checksum:
            raise ValueError(f"its checksum is {checksum:016x}, expected {file.checksum:016x}")
        return _decode_parquet(data, file.row_count, schema)
    except (pa.ArrowException, OSError, ValueError) as error:
        # Arrow reports bad bytes as an OSError. A lack of memory is not damage.
        if isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())
        raise make_corruption_error(file.key, f"{cause}; `coldfold repair` rebuilds the table") from error


def _decode_parquet(data: Bytes, row_count: int, schema: pa.Schema | None) -> pa.Table:
    parquet = pq.ParquetFile(pa.BufferReader(pa.py_buffer(data)))
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    # Checked first, because reading allocates memory for all declared rows.
    if (declared_count := sum(abs(group.num_rows) for group in groups)) != row_count:
        raise ValueError(f"its footer declares {declared_count} rows, expected {row_count}")
    table = parquet.read(use_threads=False)
    if table.num_rows != row_count:
        raise ValueError(f"it has {table.num_rows} rows, expected {row_count}")
    for field in schema or ():
        if (index := table.schema.get_field_index(field.name)) < 0:
            raise ValueError(f"it has the columns {table.column_names}, expected one named {field.name}")
        if (column := table[index]).type != field.type or column.null_count:
            raise ValueError(
                f"column {field.name} is {column.type} with {column.null_count} nulls, "
                f"expected {field.type} with none"
            )
    table.validate(full=True)
    return table
