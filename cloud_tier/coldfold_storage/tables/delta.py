"""The Delta log of a table, written after the commit that pins its version.

Jobs never read it. Only a run that has published writes an entry, so a fenced run cannot. Each entry comes
with a checkpoint, so later versions are readable even if a crash left out an entry.
"""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from coldfold_storage import layout
from coldfold_storage.state import TableFile, TableState
from coldfold_storage.tables.parquet import encode_parquet

_DELTA_TYPES = {
    pa.binary(32): "binary",
    pa.bool_(): "boolean",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.float64(): "double",
    pa.string(): "string",
    pa.timestamp("us", "UTC"): "timestamp",
    pa.list_(pa.string()): {"type": "array", "elementType": "string", "containsNull": True},
}
_TEXT_MAP = pa.map_(pa.string(), pa.string())
_CHECKPOINT = pa.schema(
    {
        "protocol": pa.struct({"minReaderVersion": pa.int32(), "minWriterVersion": pa.int32()}),
        "metaData": pa.struct(
            {
                "id": pa.string(),
                "name": pa.string(),
                "format": pa.struct({"provider": pa.string(), "options": _TEXT_MAP}),
                "schemaString": pa.string(),
                "partitionColumns": pa.list_(pa.string()),
                "configuration": _TEXT_MAP,
            }
        ),
        "add": pa.struct(
            {
                "path": pa.string(),
                "partitionValues": _TEXT_MAP,
                "size": pa.int64(),
                "modificationTime": pa.int64(),
                "dataChange": pa.bool_(),
                "stats": pa.string(),
            }
        ),
    }
)


def make_log_keys(name: str, version: int) -> tuple[str, str]:
    """Return the keys of the log entry and of the checkpoint for one version of the table `name`."""
    stem = f"{layout.make_table_prefix(name)}_delta_log/{version:020d}"
    return f"{stem}.json", f"{stem}.checkpoint.parquet"


def parse_log_version(key: str) -> int | None:
    """Return the version in the key of a log entry or checkpoint, or None."""
    match = re.search(r"/_delta_log/([0-9]{20})\.", key)
    return int(match[1]) if match else None


def build_log_objects(
    repository_id: str,
    name: str,
    schema: pa.Schema,
    table: TableState,
    previous_files: Sequence[TableFile],
    time: float,
) -> dict[str, bytes | memoryview]:
    """Return, by key, the log entry and the checkpoint that replace `previous_files` with `table.files`."""
    milliseconds = int(time * 1000)

    def make_action(kind: str, file: TableFile, **fields: object) -> dict[str, Any]:
        path = file.key.removeprefix(layout.make_table_prefix(name))
        return {kind: {"path": path, "dataChange": True, **fields}}

    def make_add_action(file: TableFile) -> dict[str, Any]:
        stats = json.dumps({"numRecords": file.row_count})
        return make_action(
            "add", file, partitionValues={}, size=file.size_bytes, modificationTime=milliseconds, stats=stats
        )

    table_actions = _make_table_actions(repository_id, name, schema)
    old, new = set(previous_files), set(table.files)
    removed_files = [file for file in previous_files if file not in new]
    entry = [
        {"commitInfo": {"timestamp": milliseconds, "operation": "WRITE", "engineInfo": "coldfold"}},
        *table_actions,
        *(make_action("remove", file, deletionTimestamp=milliseconds) for file in removed_files),
        *(make_add_action(file) for file in table.files if file not in old),
    ]
    checkpoint = pa.Table.from_pylist([*table_actions, *map(make_add_action, table.files)], _CHECKPOINT)
    entry_key, checkpoint_key = make_log_keys(name, table.version)
    entry_text = "".join(f"{json.dumps(line)}\n" for line in entry)
    return {entry_key: entry_text.encode(), checkpoint_key: encode_parquet(checkpoint)}


def _make_table_actions(repository_id: str, name: str, schema: pa.Schema) -> list[dict[str, Any]]:
    fields = [
        {"name": f.name, "type": _DELTA_TYPES[f.type], "nullable": True, "metadata": {}} for f in schema
    ]
    metadata = {
        "id": str(uuid.uuid5(uuid.NAMESPACE_OID, f"{repository_id}/{name}")),
        "name": name,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {},
    }
    return [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}, {"metaData": metadata}]
