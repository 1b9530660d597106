"""The task function of a restore: decrypts and verifies blocks, and writes them to partial files.

It runs inline or in a worker process, so this module imports nothing that accesses the repository.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from coldfold_agent.blocks import DecryptionKeys, open_block
from coldfold_agent.listing.entries import Entry
from coldfold_agent.restore.metadata import InheritedMetadata, apply_metadata
from coldfold_agent.restore.request import FATAL_ERRNOS, PathError, RestoreTracker
from coldfold_agent.restore.target import DirectoryCursor, make_partial_name, make_proc_path, open_at
from coldfold_common.errors import DamageError
from coldfold_storage.store.base import Bytes
lazy from coldfold_agent.chunking import find_next_data

_CREATE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL
_PAGE_BYTES = 4096
_ZERO_PAGE = bytes(_PAGE_BYTES)
_MAX_WRITE_BYTES = 1 << 20
_MAX_WRITE_BUFFERS = 512


class RestoreTask(Struct, array_like=True, omit_defaults=True, gc=False):
    """A listing entry to restore."""

    entry: Entry
    replaced_inode: int | None = None
    """The inode that has the entry's name at the target, and may be replaced."""
    partial_inode: int | None = None
    """The inode of the partial file that an interrupted restore left."""


class TargetRange(Struct, array_like=True, gc=False):
    """All or part of a task: its rows in a batch and its bytes in the file."""

    task: RestoreTask
    start_row: int
    end_row: int
    start_offset: int
    end_offset: int
    descriptor: int | None = None
    """The open partial file, if the file has several ranges. Valid only in the main process."""

    @property
    def rows(self) -> range:
        return range(self.start_row, self.end_row)


@dataclass
class BlockReader:
    """Returns the verified plaintext of a batch's blocks, by row."""

    keys: DecryptionKeys
    fingerprints: list[bytes]
    lengths: list[int]
    sealed: dict[int, memoryview]

    def read_block(self, row: int) -> Bytes:
        """Raise DamageError unless the block has the fingerprint and the length of `row`."""
        if len(block := self._load_block(row)) != self.lengths[row]:
            raise DamageError(f"a block has {len(block)} bytes, but the listing expects {self.lengths[row]}")
        return block

    def _load_block(self, row: int) -> Bytes:
        return open_block(self.keys, self.fingerprints[row], self.sealed[row])


class WriteRequest(Struct):
    """The ranges to write below the directory descriptor `root`."""

    root: int
    ranges: list[TargetRange]
    reader: BlockReader
    offsets: list[int]
    """By row, the block's offset in its file."""
    present_rows: set[int]
    """The blocks that resumed partial files already have at the right offset."""


class WriteResult(Struct):
    """The failed ranges by index, and the `RestoreTracker` records of the others."""

    errors: dict[int, PathError]
    warnings: dict[str, tuple[int, bytes]]
    permission_errors: dict[bytes, str]


def write_ranges(request: WriteRequest) -> WriteResult:
    """Write each range, and apply the metadata if it is a complete file. Stop at one of FATAL_ERRNOS."""
    tracker, errors = RestoreTracker(), {}
    inherited_by_directory: dict[bytes, InheritedMetadata] = {}
    with DirectoryCursor(request.root, create=True) as cursor:
        for range_index, file_range in enumerate(request.ranges):
            try:
                if file_range.descriptor is not None:
                    _write_blocks(file_range.descriptor, request, file_range)
                elif stat.S_ISREG(file_range.task.entry.mode):
                    _write_regular_file(cursor, request, file_range, inherited_by_directory, tracker)
                else:
                    _write_special_file(cursor, file_range.task.entry, tracker)
            except (OSError, DamageError) as error:
                errors[range_index] = PathError.from_error(error)
                if errors[range_index].errno in FATAL_ERRNOS:
                    break
    return WriteResult(errors, tracker.warnings, tracker.permission_errors)


def _write_regular_file(
    cursor: DirectoryCursor,
    request: WriteRequest,
    file_range: TargetRange,
    inherited_by_directory: dict[bytes, InheritedMetadata],
    tracker: RestoreTracker,
) -> None:
    entry, is_new = file_range.task.entry, file_range.task.partial_inode is None
    directory, name = cursor.open_parent(entry.path)
    descriptor = open_partial(directory, name, file_range.task)
    try:
        _write_blocks(descriptor, request, file_range)
        if not is_new or entry.sparse or (entry.lengths and entry.lengths[-1] < 0):
            os.ftruncate(descriptor, entry.size_bytes)
        inherited = None
        if is_new and not (inherited := inherited_by_directory.get(parent := entry.path[: -len(name)])):
            inherited = inherited_by_directory[parent] = InheritedMetadata.from_handle(descriptor)
        apply_metadata(descriptor, entry, tracker, inherited)
    finally:
        os.close(descriptor)


def _write_special_file(cursor: DirectoryCursor, entry: Entry, tracker: RestoreTracker) -> None:
    directory, name = cursor.open_parent(entry.path)
    try:
        if stat.S_ISLNK(entry.mode):
            create_partial(directory, name, partial(os.symlink, entry.target, dir_fd=directory))
        else:
            mode = stat.S_IFMT(entry.mode) | 0o600
            create_partial(directory, name, lambda node: os.mknod(node, mode, entry.device, dir_fd=directory))
    except (ValueError, OverflowError) as error:
        raise OSError(errno.EINVAL, str(error)) from error
    with open_at(directory, make_partial_name(name), os.O_PATH) as descriptor:
        created = os.fstat(descriptor)
        if (stat.S_IFMT(created.st_mode), created.st_nlink) != (stat.S_IFMT(entry.mode), 1):
            raise OSError("it was replaced during the restore")
        apply_metadata(make_proc_path(descriptor), entry, tracker)


def create_partial[Result](directory: int, name: bytes, create: Callable[[bytes], Result]) -> Result:
    """Call `create` with the partial name of `name`, removing a stale file of that name if necessary."""
    partial_name = make_partial_name(name)
    try:
        return create(partial_name)
    except FileExistsError:
        os.unlink(partial_name, dir_fd=directory)
        return create(partial_name)


def open_partial(directory: int, name: bytes, task: RestoreTask) -> int:
    """Create the partial file of `task`, or reopen the one to resume, and return its descriptor."""
    if task.partial_inode is None:
        return create_partial(
            directory, name, lambda file: os.open(file, _CREATE_FLAGS, 0o600, dir_fd=directory)
        )
    with open_at(directory, make_partial_name(name), os.O_RDWR) as descriptor:
        if os.fstat(descriptor).st_ino != task.partial_inode:
            raise OSError(errno.ESTALE, "its partial file was replaced during the restore")
        # It may be complete, with the metadata of another snapshot.
        with suppress(OSError):
            os.chmod(descriptor, 0o600)
            for xattr in set(os.listxattr(descriptor)) - {"security.selinux"}:
                os.removexattr(descriptor, xattr)
        return os.dup(descriptor)


def write_fully(descriptor: int, data: Bytes, offset: int) -> None:
    """Write all of `data` at `offset`, continuing after short writes."""
    written = os.pwrite(descriptor, data, offset)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


def _write_blocks(descriptor: int, request: WriteRequest, file_range: TargetRange) -> None:
    buffer = _WriteBuffer(descriptor, file_range.task, file_range.start_offset)
    for row in file_range.rows:
        if row in request.present_rows:
            buffer.skip_bytes(request.offsets[row], request.reader.lengths[row])
        else:
            buffer.write_block(request.offsets[row], request.reader.read_block(row))
    buffer.flush(file_range.end_offset)


class _WriteBuffer:
    """Gathers writes at ascending offsets into few system calls. The gaps between them become zeros."""

    def __init__(self, descriptor: int, task: RestoreTask, offset: int) -> None:
        self._descriptor = descriptor
        self._is_sparse, self._is_resumed = task.entry.sparse, task.partial_inode is not None
        self._start = self._end = offset
        self._buffers: list[Bytes] = []

    def write_block(self, offset: int, block: Bytes) -> None:
        if not (self._is_sparse and _ZERO_PAGE in (block := bytes(block))):
            self._append(offset, block)
            return
        # Block boundaries depend only on content, so a short hole lies inside a block.
        for start in range(-(offset % _PAGE_BYTES), len(block), _PAGE_BYTES):
            page = block[max(start, 0) : start + _PAGE_BYTES]
            if not _ZERO_PAGE.startswith(page):
                self._append(offset + max(start, 0), page)

    def skip_bytes(self, offset: int, length: int) -> None:
        self.flush(offset)
        self._start = self._end = offset + length

    def flush(self, end_offset: int) -> None:
        if self._buffers:
            written = os.pwritev(self._descriptor, self._buffers, self._start)
            if self._start + written < self._end:
                write_fully(self._descriptor, b"".join(self._buffers)[written:], self._start + written)
            self._buffers = []
        if end_offset > self._end:
            self._write_zeros(self._end, end_offset)
        self._start = self._end = end_offset

    def _append(self, offset: int, data: Bytes) -> None:
        is_full = offset - self._start >= _MAX_WRITE_BYTES or len(self._buffers) >= _MAX_WRITE_BUFFERS
        if is_full or offset != self._end:
            self.flush(offset)
        self._buffers.append(data)
        self._end += len(data)

    def _write_zeros(self, start: int, end: int) -> None:
        # A file without holes gets none: databases and swap files rely on their allocation.
        if not self._is_sparse:
            try:
                os.posix_fallocate(self._descriptor, start, end - start)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        # A resumed partial file may be of another snapshot, which had data here.
        while self._is_resumed and (start := find_next_data(self._descriptor, start, end)) < end:
            data = os.pread(self._descriptor, min(end - start, _MAX_WRITE_BYTES), start)
            if data != bytes(len(data)):
                write_fully(self._descriptor, bytes(len(data)), start)
            start = start + len(data) if data else end
