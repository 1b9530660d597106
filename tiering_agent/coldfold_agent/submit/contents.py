"""Represents a scanned path and its content: blocks, grouped into segments of bounded length."""

import errno
import os
from collections.abc import Iterable, Iterator

from msgspec import Struct

from coldfold_agent.chunking import Block
from coldfold_agent.listing.entries import SEGMENT_BLOCKS, Origin, compute_digest
from coldfold_agent.sealing import compute_sealed_size

type Xattrs = tuple[tuple[bytes, bytes], ...]
type FileSignature = tuple[int, int, int, int]
"""The `stat` fields that change when a file is written; see `get_file_signature`."""

FINGERPRINT_BYTES = 32
_SAMPLE_THRESHOLD = 3
"""A block is sampled for its compression ratio if the first byte of its fingerprint is below this."""
_UINT64_MASK = (1 << 64) - 1


class Segment(Struct, array_like=True, gc=False):
    """Up to SEGMENT_BLOCKS consecutive blocks of a file. A negative length is a run of zeros."""

    offset: int = 0
    lengths: tuple[int, ...] = ()
    fingerprints: bytes = b""
    digest: bytes = b""
    sampled_bytes: int = 0
    sealed_bytes: int = 0
    """The size of the sampled blocks in a container."""


NO_CONTENT = Segment()


class ScanItem(Struct, gc=False):
    """A scanned path. A file with several segments becomes one item for each."""

    path: bytes
    stat_result: os.stat_result
    origin: Origin = "found"
    segment: Segment | None = None
    """None until the file is read or found in a cache."""
    size_bytes: int = 0
    xattrs: Xattrs = ()
    signature: FileSignature | None = None
    """Set if the same signature at a later scan proves that the content is the same."""
    link_target: bytes = b""
    was_read: bool = False
    source: bytes | None = None
    """The nearest source above it. None if it is a source or an ancestor of one."""


def get_file_signature(stat_result: os.stat_result) -> FileSignature:
    """Return the size, mtime, ctime and inode. The device is left out, because a reboot may renumber it."""
    mtime_ns, ctime_ns = stat_result.st_mtime_ns & _UINT64_MASK, stat_result.st_ctime_ns & _UINT64_MASK
    return stat_result.st_size, mtime_ns, ctime_ns, stat_result.st_ino


def iter_segments(blocks: Iterable[Block]) -> Iterator[Segment]:
    """Group `blocks` into at least one segment, merging adjacent runs of zeros."""
    start = sampled_bytes = sealed_bytes = 0
    lengths: list[int] = []
    fingerprints: list[bytes] = []
    for offset, length, fingerprint, data in blocks:
        if not fingerprint and lengths and lengths[-1] < 0:
            lengths[-1] -= length
            continue
        if len(lengths) == SEGMENT_BLOCKS:
            packed = b"".join(fingerprints)
            yield Segment(start, tuple(lengths), packed, compute_digest(packed), sampled_bytes, sealed_bytes)
            start, sampled_bytes, sealed_bytes, lengths, fingerprints = offset, 0, 0, [], []
        lengths.append(length if fingerprint else -length)
        fingerprints.append(fingerprint)
        if fingerprint and fingerprint[0] < _SAMPLE_THRESHOLD:
            sampled_bytes += length
            sealed_bytes += compute_sealed_size(data)
    packed = b"".join(fingerprints)
    yield Segment(start, tuple(lengths), packed, compute_digest(packed), sampled_bytes, sealed_bytes)


def split_into_blocks(segment: Segment, data: bytes) -> list[Block]:
    """Return the blocks, without runs of zeros, of a file that has `data` and only one `segment`."""
    blocks: list[Block] = []
    offset, view = 0, memoryview(data)
    for length in segment.lengths:
        if length > 0:
            start = len(blocks) * FINGERPRINT_BYTES
            fingerprint = segment.fingerprints[start : start + FINGERPRINT_BYTES]
            blocks.append(Block(offset, length, fingerprint, view[offset : offset + length]))
        offset += abs(length)
    return blocks


def read_xattrs(file: bytes | int, follow_symlink: bool = True) -> Xattrs:
    """Return the sorted extended attributes of a path or descriptor; () if they are unsupported."""
    try:
        names = os.listxattr(file, follow_symlinks=follow_symlink)
    except OSError as error:
        if error.errno in (errno.ENOTSUP, errno.ENOSYS):
            return ()
        raise
    if not names:
        return ()
    xattrs = []
    for name in sorted(names):
        try:
            xattrs.append((os.fsencode(name), os.getxattr(file, name, follow_symlinks=follow_symlink)))
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise
    return tuple(xattrs)
