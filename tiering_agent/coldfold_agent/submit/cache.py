"""Caches the segments of a snapshot's files in listing order, so that the next scan skips unchanged files.

The cache records only content. BatchDedup decides whether the repository has a block.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import xxhash
from msgspec import Struct, msgpack

from coldfold_agent.listing.entries import Omission, make_path_sort_key
from coldfold_agent.progress import Progress
from coldfold_agent.submit.contents import FileSignature, ScanItem, Segment, Xattrs, get_file_signature

_FORMAT = 2
"""Seeds the checksum, so that other formats are ignored. Format 1 missed writes through `mmap`."""
_CHECKSUM_BYTES = 16
_BATCH_BYTES = 256 << 10
_LENGTH_PREFIX = struct.Struct("<I")


class _CacheRow(Struct, array_like=True, gc=False):
    path: bytes
    signature: FileSignature | None
    xattrs: Xattrs
    segment: Segment


class CacheWriter:
    """Writes the cache at `path`. A write error, such as a full disk, discards it and fails nothing."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        self._temporary_path: Path | None = path.with_suffix(".new")
        self._checksum = xxhash.xxh3_128(seed=_FORMAT)
        self._rows: list[_CacheRow] = []
        self._batch_bytes = 0

    def add(self, item: ScanItem, segment: Segment) -> None:
        """Append `segment` of `item`. Items must arrive in listing order."""
        self._rows.append(_CacheRow(item.path, item.signature, item.xattrs, segment))
        self._batch_bytes += 128 + len(item.path) + len(segment.fingerprints)
        if self._batch_bytes >= _BATCH_BYTES:
            self._flush_batch()

    def finish(self) -> None:
        """Append the checksum and rename the cache to its final path."""
        self._flush_batch()
        self._append(self._checksum.digest())
        if self._temporary_path:
            self._temporary_path.rename(self._path)

    def _flush_batch(self) -> None:
        batch, self._rows, self._batch_bytes = encode_batch(self._rows), [], 0
        self._checksum.update(batch)
        self._append(batch)

    def _append(self, data: bytes) -> None:
        if self._temporary_path:
            try:
                with self._temporary_path.open("ab") as file:
                    file.write(data)
            except OSError as error:
                self._progress.warn(f"warning: cannot write the cache {self._path}: {error.strerror}")
                self._temporary_path.unlink(missing_ok=True)
                self._temporary_path = None


class FileCache:
    """Reads the cache at `path` until `stack` closes. A missing or corrupt cache reads as empty."""

    def __init__(self, path: Path | None, stack: ExitStack) -> None:
        self._file: IO[bytes] | None = None
        with suppress(OSError):
            if path and _has_valid_checksum(file := stack.enter_context(path.open("rb"))):
                self._file = file

    def iter_rows(self) -> Iterator[_CacheRow]:
        """Yield one row for each segment, in listing order."""
        if self._file is None:
            return iter(())
        return read_rows(self._file, os.fstat(self._file.fileno()).st_size - _CHECKSUM_BYTES, list[_CacheRow])

    def apply(
        self, items: Iterable[ScanItem | Omission], must_read: Callable[[ScanItem], bool] | None = None
    ) -> Iterator[ScanItem | Omission]:
        """Yield `items`, giving unchanged files their cached segments unless `must_read` returns True."""
        rows = self.iter_rows()
        row = next(rows, None)
        for item in items:
            if row is None or isinstance(item, Omission) or item.segment is not None:
                yield item
                continue
            path, stat_result = item.path, item.stat_result
            if row.path != path:
                sort_key = make_path_sort_key(path)
                while row is not None and make_path_sort_key(row.path) < sort_key:
                    row = next(rows, None)
            is_unchanged = row and row.path == path and row.signature == get_file_signature(stat_result)
            if not is_unchanged or (must_read and must_read(item)):
                yield item
                continue
            size_bytes = stat_result.st_size
            while row is not None and row.path == path:
                yield ScanItem(
                    path, stat_result, item.origin, row.segment, size_bytes, row.xattrs, row.signature
                )
                row = next(rows, None)


def encode_batch(rows: list[Any]) -> bytes:
    """Encode `rows` as one length-prefixed MessagePack array."""
    encoded = msgpack.encode(rows)
    return _LENGTH_PREFIX.pack(len(encoded)) + encoded


def read_rows[Row](file: IO[bytes], end_offset: int, batch_type: type[list[Row]]) -> Iterator[Row]:
    """Yield the rows of the batches in `file` before `end_offset`, decoding one batch at a time."""
    decoder, offset = msgpack.Decoder(batch_type), 0
    while offset < end_offset:
        file.seek(offset)
        (length,) = _LENGTH_PREFIX.unpack(file.read(_LENGTH_PREFIX.size))
        offset += _LENGTH_PREFIX.size + length
        yield from decoder.decode(file.read(length))


def _has_valid_checksum(file: IO[bytes]) -> bool:
    checksum = xxhash.xxh3_128(seed=_FORMAT)
    remaining_bytes = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    while remaining_bytes > 0 and (data := file.read(min(remaining_bytes, 1 << 20))):
        checksum.update(data)
        remaining_bytes -= len(data)
    return file.read() == checksum.digest()
