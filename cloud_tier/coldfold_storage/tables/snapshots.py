"""The table of snapshots: a flat view of the repository state, for users' queries."""

from collections.abc import Callable, Collection

import pyarrow as pa

from coldfold_storage.snapshots import Snapshot
from coldfold_storage.tables.parquet import encode_parquet

_TIME = pa.timestamp("us", "UTC")


def _to_microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


_COLUMNS: dict[str, tuple[pa.DataType, Callable[[Snapshot], object]]] = {
    "id": (pa.string(), lambda s: s.id),
    "system": (pa.string(), lambda s: s.system),
    "series": (pa.string(), lambda s: s.manifest.series),
    "state": (pa.string(), lambda s: s.state),
    "tags": (pa.list_(pa.string()), lambda s: s.manifest.tags),
    "created": (_TIME, lambda s: _to_microseconds(s.manifest.created)),
    "expires": (_TIME, lambda s: _to_microseconds(s.manifest.expires)),
    "forgotten": (_TIME, lambda s: _to_microseconds(s.forgotten_at)),
    "held": (pa.bool_(), lambda s: s.held),
    "restores_per_year": (pa.float64(), lambda s: s.manifest.restores_per_year),
    "size_bytes": (pa.int64(), lambda s: s.manifest.size_bytes),
    "files": (pa.int64(), lambda s: s.manifest.file_count),
    "blocks": (pa.int64(), lambda s: s.manifest.block_count),
    "new_blocks": (pa.int64(), lambda s: s.new_blocks),
}
SCHEMA = pa.schema({name: kind for name, (kind, _) in _COLUMNS.items()})


def encode_snapshots(snapshots: Collection[Snapshot]) -> memoryview:
    """Return the table's one Parquet file."""
    return encode_parquet(
        pa.table([list(map(get, snapshots)) for _, get in _COLUMNS.values()], schema=SCHEMA)
    )
