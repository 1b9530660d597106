"""Reads a file without accepting torn content, and defines the task that reads a batch of small files.

One pass is enough if the file's signature is reliable and is the same before and after it. Otherwise two
passes must return the same content, and the file is not cached.
"""

import ctypes
import os
import time
from collections.abc import Callable, Sized
from contextlib import closing, suppress

from msgspec import Struct

from coldfold_agent.chunking import Chunker, ChunkerParameters, FileTruncatedError, read_fully
from coldfold_agent.paths import open_with_readahead
from coldfold_agent.submit.contents import (
    FileSignature,
    Segment,
    Xattrs,
    get_file_signature,
    iter_segments,
    read_xattrs,
)
from coldfold_storage.runtime import Runtime

SMALL_FILE_BYTES = 8 << 20
"""A file up to this size is read into memory by one thread."""
_DIRTY_WINDOW_NS = 24 * 3600 * 10**9
"""How long after its ctime a file may have dirty pages. The kernel's default is about 35 seconds."""
_MIN_IDLE_NS = 50 * 10**6
"""A file with an active writer is accepted only if its content is constant for this long."""
_POLL_INTERVAL_NS = 5 * 10**6
_TMPFS, _RAMFS, _HUGETLBFS, _OVERLAYFS = 0x01021994, 0x858458F6, 0x958458F6, 0x794C7630
MEMORY_FILE_SYSTEMS = frozenset((_TMPFS, _RAMFS, _HUGETLBFS))
_SYNC_FILE_RANGE_WRITE_AND_WAIT = 7

_libc = ctypes.CDLL(None)
_libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class FileToRead(Struct, array_like=True, gc=False):
    """A regular file, as it was last seen by `stat`."""

    path: bytes
    follow_symlink: bool
    signature: FileSignature
    device: int
    is_recent: bool
    """It changed so recently that another write could leave the same timestamps."""
    is_staged: bool


class ReadFilesRequest(Struct):
    """The argument of `read_small_files`."""

    files: list[FileToRead]
    chunker_parameters: ChunkerParameters
    start_ns: int


class SmallFileContent(Struct, array_like=True, gc=False):
    """The result for one file. `staged_data` is its content if it `is_staged`, and otherwise empty."""

    segment: Segment
    size_bytes: int
    xattrs: Xattrs
    is_cacheable: bool
    staged_data: bytes


def read_small_files(request: ReadFilesRequest) -> list[SmallFileContent | None]:
    """Read and chunk `request.files`; a task for `TaskExecutor`.

    The result is None for a file that is unreadable, has changed or needs more than one segment.
    """
    chunker, reader = Chunker(request.chunker_parameters, Runtime()), ConsistentReader(request.start_ns)
    file_ranges = [(file.path, file.follow_symlink, 0, file.signature[0] or 1) for file in request.files]
    contents: list[SmallFileContent | None] = [None] * len(file_ranges)
    with closing(open_with_readahead(file_ranges)) as opened_files:
        for index, (file, get_descriptor) in enumerate(zip(request.files, opened_files, strict=True)):
            try:
                result = reader.read(get_descriptor(), file, read_small_file)
            except OSError:
                continue
            if result:
                data, xattrs, is_cacheable = result
                segment, *more_segments = iter_segments(chunker.chunk_bytes(data))
                if not more_segments:
                    staged_data = data if file.is_staged else b""
                    contents[index] = SmallFileContent(segment, len(data), xattrs, is_cacheable, staged_data)
    return contents


def read_small_file(descriptor: int, size_bytes: int) -> bytes:
    """Read up to `size_bytes`; if that is 0, to the end, because files in /proc report a size of 0."""
    if not size_bytes and not os.pread(descriptor, 1, 0):
        return b""
    data = read_fully(descriptor, size_bytes or SMALL_FILE_BYTES + 1, 0)
    if len(data) > SMALL_FILE_BYTES:
        raise FileTruncatedError
    return data


class ConsistentReader:
    """Reads files for a submit that began at `start_ns`, by the file system's clock. Thread-safe."""

    def __init__(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self._file_system_types: dict[int, int] = {}

    def read[Content: Sized](
        self, descriptor: int, file: FileToRead, read_pass: Callable[[int, int], Content], attempt: int = 0
    ) -> tuple[Content, Xattrs, bool] | None:
        """Return (content, xattrs, whether `file.signature` identifies them), or None if torn.

        `read_pass(descriptor, size_bytes)` reads the file once, and its results must compare by content.
        After `attempt` 0, a growing file, such as a log, is accepted up to the size in its signature.
        """
        size_bytes, _, ctime_ns, _ = file.signature
        tracks_writes = self._write_protect(descriptor, file.device, ctime_ns)
        content, xattrs = read_pass(descriptor, size_bytes), read_xattrs(descriptor)
        after = os.fstat(descriptor)
        if get_file_signature(after) == file.signature:
            if tracks_writes and not file.is_recent and len(content) == size_bytes:
                return content, xattrs, True
        elif not attempt or after.st_size <= size_bytes:
            return None
        # An active writer may only be descheduled, so it gets time to continue before the second pass.
        if attempt or self._start_ns < after.st_ctime_ns < time.time_ns():
            idle_ns = max(0, time.time_ns() - after.st_ctime_ns) if tracks_writes else 0
            _wait_for_writer(descriptor, after.st_size, _MIN_IDLE_NS - idle_ns)
        second_content, final = read_pass(descriptor, size_bytes), os.fstat(descriptor)
        is_unchanged_or_appended = get_file_signature(final) == file.signature or final.st_size > size_bytes
        is_consistent = is_unchanged_or_appended and second_content == content
        return (second_content, xattrs, False) if is_consistent else None

    def _write_protect(self, descriptor: int, device: int, ctime_ns: int) -> bool:
        """Write back the file's dirty pages, and return True if every later write will update its ctime.

        A write through `mmap` updates the timestamps only at a page fault, and a dirty page takes no fault
        until writeback write-protects it. File systems in memory have no writeback.
        """
        file_system_type = self._file_system_types.get(device)
        if file_system_type is None:
            file_system_type = self._file_system_types[device] = _get_file_system_type(descriptor)
        if file_system_type in MEMORY_FILE_SYSTEMS:
            return False
        if ctime_ns < self._start_ns - _DIRTY_WINDOW_NS:
            return True
        if file_system_type != _OVERLAYFS:
            # Unlike fdatasync, this commits no journal and flushes no device cache.
            return not _libc.sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE_AND_WAIT)
        with suppress(OSError):
            # The pages belong to the underlying file, which sync_file_range does not reach.
            os.fdatasync(descriptor)
            return True
        return False


def _get_file_system_type(descriptor: int) -> int:
    """Return `f_type`, the first field of `struct statfs`, which `os.statvfs` lacks; 0 on failure."""
    statfs = (ctypes.c_ulong * 64)()
    return 0 if _libc.fstatfs(descriptor, statfs) else int(statfs[0]) & 0xFFFFFFFF


def _wait_for_writer(descriptor: int, size_bytes: int, duration_ns: int) -> None:
    """Sleep for `duration_ns`. Raise FileTruncatedError if the file shrinks, which a log does not."""
    for _ in range(0, duration_ns, _POLL_INTERVAL_NS):
        time.sleep(_POLL_INTERVAL_NS / 10**9)
        previous_size_bytes, size_bytes = size_bytes, os.fstat(descriptor).st_size
        if size_bytes < previous_size_bytes:
            raise FileTruncatedError
