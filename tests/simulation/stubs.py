"""Stubs for the parts of the product that a seed cannot control, or that no job depends on."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pyarrow as pa

from coldfold_agent.submit.consistent_reads import ConsistentReader
from coldfold_agent.submit.reading import SourceReader
from coldfold_agent.upload import upload
from coldfold_storage.tables import delta, snapshots
from coldfold_storage.tables.parquet import encode_parquet


@contextmanager
def apply_stubs():
    with (
        # These two read the file system's clock, which no seed controls. Without the lock, uploads race.
        patch.object(SourceReader, "_is_recent", lambda *_: False),
        patch.object(upload, "acquire_upload_lock", lambda _: nullcontext(False)),
        # The sources are on tmpfs, where nothing would be cached.
        patch.object(ConsistentReader, "_write_protect", lambda *_: True),
        # Only users' queries read these two, and encoding them took a quarter of the time.
        patch.object(delta, "build_log_objects", _build_log_objects),
        patch.object(snapshots, "encode_snapshots", _encode_snapshots),
    ):
        yield


def _build_log_objects(_repository_id, name, _schema, table, *_):
    return dict.fromkeys(
        delta.make_log_keys(name, table.version), " ".join(f.key for f in table.files).encode()
    )


def _encode_snapshots(all_snapshots):
    rows = pa.array(
        [
            f"{snapshot.id} {snapshot.state} {snapshot.forgotten_at} {snapshot.held}"
            for snapshot in all_snapshots
        ],
        pa.string(),
    )
    return encode_parquet(pa.table([rows], ["row"]), compression="none", use_dictionary=False)
