"""Defines the task that reads planned blocks from their source files, verifies them and seals them."""

import os
import stat
import threading
from contextlib import closing, nullcontext

from msgspec import Struct

from coldfold_agent.blocks import BlockSealer
from coldfold_agent.chunking import read_fully
from coldfold_agent.listing.entries import Omission
from coldfold_agent.paths import is_transient_error, open_with_readahead
from coldfold_agent.processes import MIN_FILES_PER_TASK
from coldfold_agent.sealing import compute_fingerprint

_small_file_lock = threading.Lock()
"""Serializes reads of many small files, which contend for the interpreter lock. Sealing stays parallel."""


class SourceFile(Struct, array_like=True, gc=False):
    """A file as the listing describes it, and the blocks to read from it."""

    path: bytes
    follow_symlink: bool
    size_bytes: int
    mtime: tuple[int, int]
    """Seconds and nanoseconds."""
    blocks: list[tuple[int, int, int]]
    """Each block's index in `EncodeRequest.fingerprints`, and its offset and length in the file."""


class EncodeRequest(Struct):
    """The argument of `encode_source_blocks`."""

    files: list[SourceFile]
    fingerprints: list[bytes]
    fingerprint_key: bytes
    sealer: BlockSealer


class EncodeResult(Struct):
    """The sealed `blocks` by index, and an omission for each block that has `changed` or is unreadable."""

    blocks: dict[int, bytes] = {}
    changed: list[Omission] = []
    cache_is_stale: bool = False
    """A file has different content but the same size and mtime."""
    transient_error: Omission | None = None
    """An error that does not depend on the files, and so must not invalidate a slot."""


def encode_source_blocks(request: EncodeRequest) -> EncodeResult:
    """Seal the requested blocks that still have their fingerprints; a task for `TaskExecutor`."""
    with _small_file_lock if len(request.files) > MIN_FILES_PER_TASK else nullcontext():
        result = _read_blocks(request)
    fingerprints = [request.fingerprints[index] for index in result.blocks]
    blocks = request.sealer.seal(fingerprints, [*result.blocks.values()])
    result.blocks = dict(zip(result.blocks, blocks, strict=True))
    return result


def _read_blocks(request: EncodeRequest) -> EncodeResult:
    result, fingerprints, key = EncodeResult(), request.fingerprints, request.fingerprint_key
    file_ranges = [(b"/" + file.path, file.follow_symlink, *file.blocks[0][1:]) for file in request.files]
    with closing(open_with_readahead(file_ranges)) as opened_files:
        for file, get_descriptor in zip(request.files, opened_files, strict=True):
            try:
                descriptor = get_descriptor()
                for index, offset, length in file.blocks:
                    block = read_fully(descriptor, length, offset)
                    if compute_fingerprint(block, key) == fingerprints[index]:
                        result.blocks[index] = block
                    else:
                        result.changed.append(Omission(file.path, "it changed after it was submitted"))
                        result.cache_is_stale |= _has_same_metadata(file, os.fstat(descriptor))
            except OSError as error:
                if is_transient_error(error):
                    return EncodeResult(transient_error=Omission(file.path, str(error.strerror)))
                result.changed.append(Omission(file.path, str(error.strerror)))
    return result


def _has_same_metadata(file: SourceFile, stat_result: os.stat_result) -> bool:
    mtime = divmod(stat_result.st_mtime_ns, 10**9)
    return stat.S_ISREG(stat_result.st_mode) and (stat_result.st_size, mtime) == (file.size_bytes, file.mtime)
