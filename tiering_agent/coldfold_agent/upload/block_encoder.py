"""Produces the sealed blocks of an upload task from the spool or the source files."""

from collections.abc import Sequence
from typing import NamedTuple

from coldfold_agent.blocks import BlockSealer, open_block
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.entries import Omission, format_path
from coldfold_agent.listing.locations import BlockLocation
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.spool import Spool
from coldfold_agent.upload.sources import EncodeRequest, EncodeResult, SourceFile, encode_source_blocks
from coldfold_common.errors import DamageError, TransientError
from coldfold_storage.plans import PlannedContainer


class UploadTask(NamedTuple):
    """Consecutive slots of one container. Without `locations`, the container is already in the store."""

    snapshot_id: str
    container: PlannedContainer
    first_slot: int = 0
    locations: Sequence[BlockLocation | None] = ()
    spool: Spool | None = None
    size_bytes: int = 0


def encode_blocks(
    keys: UnlockedKeys, executor: TaskExecutor, task: UploadTask
) -> tuple[UploadTask, EncodeResult]:
    """Return `task` and its sealed blocks, from the spool or else from the source files. Thread-safe."""
    fingerprints: list[bytes] = task.container.fingerprints[task.first_slot :][: len(task.locations)].tolist()
    spooled_blocks: dict[int, bytes] = {}
    stream_omissions: list[Omission] = []
    files: dict[bytes, SourceFile] = {}
    for index, location in enumerate(task.locations):
        if task.spool and (block := _read_spooled_block(keys, task.spool, fingerprints[index])):
            spooled_blocks[index] = block
        elif location:
            entry, offset, length = location
            if entry.origin == "stream":
                stream_omissions = [Omission(entry.path, "the stream's spool does not hold all of it")]
                continue
            if entry.path not in files:
                mtime, is_named = (entry.mtime_seconds, entry.mtime_nanoseconds), entry.origin == "named"
                files[entry.path] = SourceFile(entry.path, is_named, entry.size_bytes, mtime, [])
            files[entry.path].blocks.append((index, offset, length))
    sealer = BlockSealer.from_keys(keys, len(fingerprints))
    request = EncodeRequest([*files.values()], fingerprints, keys.secrets.fingerprint, sealer)
    in_worker = executor.should_use_worker(len(files))
    result = executor.run(encode_source_blocks, request, in_worker=in_worker)
    if in_worker and (result.changed or result.transient_error):
        # A worker's failure must not invalidate a slot: a path such as /dev/fd/9 differs between processes.
        result = encode_source_blocks(request)
    if error := result.transient_error:
        raise TransientError(f"cannot read {format_path(error.path)}: {error.reason}; try again")
    result.blocks |= spooled_blocks
    result.changed[:0] = stream_omissions
    return task, result


def _read_spooled_block(keys: UnlockedKeys, spool: Spool, fingerprint: bytes) -> bytes:
    """Return the sealed block, or b"" if the spool lacks it or its copy is corrupt."""
    stored = spool.get(fingerprint) or b""
    try:
        open_block(keys, fingerprint, stored)
    except DamageError:
        return b""
    return stored
