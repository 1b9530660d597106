"""Reads the scanned files, or a stream, into segments.

Small files are read in batches by the task `read_small_files`. Large files, block devices, streams and
files that the task could not read are read one at a time, in windows.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from blake3 import blake3
from msgspec.structs import replace

from coldfold_agent.agent import Agent
from coldfold_agent.chunking import Block, Chunker, FileTruncatedError, choose_worker_count
from coldfold_agent.listing.entries import Omission
from coldfold_agent.paths import Descriptor, open_source
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.submit.cache import encode_batch, read_rows
from coldfold_agent.submit.consistent_reads import (
    SMALL_FILE_BYTES,
    ConsistentReader,
    FileToRead,
    ReadFilesRequest,
    read_small_file,
    read_small_files,
)
from coldfold_agent.submit.contents import (
    NO_CONTENT,
    ScanItem,
    Segment,
    get_file_signature,
    iter_segments,
    split_into_blocks,
)
from coldfold_agent.submit.request import StreamSource
from coldfold_agent.submit.scan import iter_omissions
from coldfold_agent.submit.staging import StagedFile, Staging
from coldfold_common.errors import ColdfoldError

_BATCH_BYTES = 4 << 20
_ITEM_OVERHEAD_BYTES = 2 << 10
_TINY_FILE_BYTES = 256 << 10
"""Reading a file up to this size takes mostly system calls, which a second thread only slows down."""
_MAX_ATTEMPTS = 3
_TICK_NS = 50 * 10**6
_COARSE_TICK_NS = 2 * 10**9


@dataclass
class _ReadBatch:
    items: list[ScanItem | Omission] = field(default_factory=list)
    tiny_files: list[ScanItem] = field(default_factory=list)
    """The unread items up to _TINY_FILE_BYTES."""
    small_files: list[ScanItem] = field(default_factory=list)
    """The other unread items up to SMALL_FILE_BYTES."""
    staged_files: list[StagedFile] = field(default_factory=list)
    cached_bytes: int = 0
    file_count: int = 0


class _SpilledContent:
    """The segments of one pass over a file, written to `spill_file` because the pass may prove to be torn."""

    def __init__(self, spill_file: IO[bytes], blocks: Iterable[Block]) -> None:
        self._spill_file, self._size_bytes, hasher = spill_file, 0, blake3()
        spill_file.seek(0)
        for segment in iter_segments(blocks):
            self._size_bytes += sum(map(abs, segment.lengths))
            hasher.update(encoded := encode_batch([segment]))
            try:
                spill_file.write(encoded)
            except OSError as error:
                raise ColdfoldError(f"cannot write to the state directory: {error.strerror}") from error
        self._end_offset, self._digest = spill_file.tell(), hasher.digest()

    def __len__(self) -> int:
        return self._size_bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SpilledContent) and self._digest == other._digest

    def iter_items(self, item: ScanItem) -> Iterator[ScanItem]:
        for segment in read_rows(self._spill_file, self._end_offset, list[Segment]):
            yield replace(item, segment=segment, size_bytes=self._size_bytes, was_read=True)


class SourceReader:
    """Reads the sources of a submit that began at `start_ns`, by the file system's clock, and stages them."""

    def __init__(
        self, agent: Agent, executor: TaskExecutor, staging: Staging | None, spill_dir: Path, start_ns: int
    ) -> None:
        self._runtime, self._progress = agent.repository.runtime, agent.progress
        self._chunker, self._consistent_reader = Chunker.from_keys(agent.keys), ConsistentReader(start_ns)
        self._executor, self._staging, self._start_ns = executor, staging, start_ns
        self._open_spill_file = partial(tempfile.SpooledTemporaryFile, 4 << 20, dir=str(spill_dir))

    def read_files(self, items: Iterable[ScanItem | Omission]) -> Generator[ScanItem | Omission]:
        """Yield `items` in order, each with a segment. An unreadable file becomes an omission."""
        batches = map(self._start_batch, _group_into_batches(items))
        for batch in self._runtime.map(self._finish_batch, batches, choose_worker_count(self._runtime)):
            for item in batch.items:
                if isinstance(item, ScanItem) and item.segment is None:
                    yield from self._read_in_windows(item)
                else:
                    yield item
            self._progress.advance(batch.cached_bytes, batch.file_count)

    def read_stream(self, stream: StreamSource) -> Generator[ScanItem]:
        """Yield the parent directories of the path of `stream`, then its segments. It must not be empty."""
        path, now_ns = stream.get_path(), round(self._runtime.now() * 10**9)
        names = path.split(b"/")
        for depth in range(2, len(names)):
            stat_result = _make_stat_result(stat.S_IFDIR | 0o700, now_ns)
            yield ScanItem(b"/".join(names[:depth]), stat_result, segment=NO_CONTENT)
        item = ScanItem(path, _make_stat_result(stat.S_IFREG | 0o600, now_ns), "stream")
        with self._open_spill_file() as spill_file:
            with stream.open() as read:
                content = self._spill_windows(item, self._chunker.chunk_stream(read), spill_file)
            if not len(content):
                raise ColdfoldError("the stream was empty, so no snapshot was made")
            yield from content.iter_items(item)

    def _start_batch(self, batch: _ReadBatch) -> _ReadBatch:
        """Read the tiny files on the scanning thread, unless a worker process is faster."""
        if not self._executor.should_use_worker(len(batch.tiny_files)):
            batch.staged_files = self._run_read_task(batch.tiny_files, in_worker=False)
            batch.tiny_files = []
        return batch

    def _finish_batch(self, batch: _ReadBatch) -> _ReadBatch:
        """Read the remaining small files and stage the batch, on any thread."""
        batch.staged_files += self._run_read_task(batch.tiny_files, in_worker=True)
        batch.staged_files += self._run_read_task(batch.small_files, in_worker=False)
        if self._staging:
            self._staging.add(batch.staged_files)
            batch.staged_files.clear()
        return batch

    def _run_read_task(self, items: list[ScanItem], *, in_worker: bool) -> list[StagedFile]:
        """Set the content of those `items` that the task can read, and return the blocks to stage."""
        if not items:
            return []
        files = list(map(self._describe_file, items))
        request = ReadFilesRequest(files, self._chunker.parameters, self._start_ns)
        contents = self._executor.run(read_small_files, request, in_worker=in_worker)
        staged_files = []
        for item, file, content in zip(items, files, contents, strict=True):
            if content:
                item.segment, item.size_bytes, item.was_read = content.segment, content.size_bytes, True
                item.xattrs, item.signature = content.xattrs, file.signature if content.is_cacheable else None
                if content.staged_data:
                    staged_files.append((item, split_into_blocks(content.segment, content.staged_data)))
        self._progress.advance(sum(item.size_bytes for item in items))
        return staged_files

    def _describe_file(self, item: ScanItem) -> FileToRead:
        stat_result, staging = item.stat_result, self._staging
        return FileToRead(
            path=item.path,
            follow_symlink=item.origin == "named",
            signature=get_file_signature(stat_result),
            device=stat_result.st_dev,
            is_recent=self._is_recent(stat_result.st_ctime_ns),
            is_staged=staging is not None and staging.should_stage(item),
        )

    def _is_recent(self, ctime_ns: int) -> bool:
        """Return True if `ctime_ns` may be in the current tick of the file system's clock."""
        return ctime_ns > self._start_ns - (_TICK_NS if ctime_ns % 10**7 else _COARSE_TICK_NS)

    def _read_in_windows(self, item: ScanItem) -> Iterator[ScanItem | Omission]:
        with self._open_spill_file() as spill_file:
            try:
                with Descriptor(open_source(item.path, item.origin == "named")) as descriptor:
                    content = self._read_with_retries(item, descriptor, spill_file)
            except OSError as error:
                yield from iter_omissions(item, error)
            else:
                yield from content.iter_items(item)

    def _read_with_retries(self, item: ScanItem, descriptor: int, spill_file: IO[bytes]) -> _SpilledContent:
        def read_pass(descriptor: int, size_bytes: int) -> _SpilledContent:
            if size_bytes > SMALL_FILE_BYTES:
                return self._spill_windows(item, self._chunker.chunk_file(descriptor, size_bytes), spill_file)
            blocks = self._chunker.chunk_bytes(read_small_file(descriptor, size_bytes))
            return self._spill_windows(item, [blocks], spill_file)

        for attempt in range(_MAX_ATTEMPTS):
            item.stat_result = stat_result = os.fstat(descriptor)
            if stat.S_ISBLK(stat_result.st_mode) and item.origin == "named":
                write_counters = _read_write_counters(stat_result.st_rdev)
                content = read_pass(descriptor, os.lseek(descriptor, 0, os.SEEK_END))
                if _read_write_counters(stat_result.st_rdev) == write_counters:
                    return content
                continue
            if not stat.S_ISREG(stat_result.st_mode):
                raise OSError(errno.EBUSY, "its file type changed during the backup")
            file = self._describe_file(item)
            with suppress(FileTruncatedError):
                if result := self._consistent_reader.read(descriptor, file, read_pass, attempt):
                    content, item.xattrs, is_cacheable = result
                    item.signature = file.signature if is_cacheable else None
                    return content
        reason = "it kept changing while it was read; back up a dump of it, or a file-system snapshot"
        raise OSError(errno.EBUSY, reason)

    def _spill_windows(
        self, item: ScanItem, windows: Iterable[list[Block]], spill_file: IO[bytes]
    ) -> _SpilledContent:
        staging = self._staging if self._staging and self._staging.should_stage(item) else None

        def process_window(blocks: list[Block]) -> list[Block]:
            if staging:
                staging.add([(item, blocks)])
            if blocks:
                self._progress.advance(blocks[-1].offset + blocks[-1].length - blocks[0].offset)
            return blocks

        if staging:
            windows = self._runtime.map(process_window, windows, choose_worker_count(self._runtime))
        else:
            windows = map(process_window, windows)
        return _SpilledContent(spill_file, chain.from_iterable(windows))


def _group_into_batches(items: Iterable[ScanItem | Omission]) -> Iterator[_ReadBatch]:
    batch, batch_bytes = _ReadBatch(), 0
    for item in items:
        batch.items.append(item)
        batch_bytes += _ITEM_OVERHEAD_BYTES
        if isinstance(item, ScanItem) and (segment := item.segment) is not NO_CONTENT:
            size_bytes = item.stat_result.st_size
            if segment is None or not segment.offset:
                batch.file_count += 1
                batch.cached_bytes += item.size_bytes
            if segment is not None:
                batch_bytes += len(segment.fingerprints)
            elif size_bytes <= SMALL_FILE_BYTES and stat.S_ISREG(item.stat_result.st_mode):
                (batch.tiny_files if size_bytes <= _TINY_FILE_BYTES else batch.small_files).append(item)
                batch_bytes += size_bytes
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch, batch_bytes = _ReadBatch(), 0
    yield batch


def _read_write_counters(device: int) -> list[bytes]:
    """Return the counts of sectors written to and discarded on a block device; [] if sysfs lacks them."""
    try:
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_bytes().split()
    except FileNotFoundError:
        return []
    return counters[6:7] + counters[13:14]


def _make_stat_result(mode: int, mtime_ns: int) -> os.stat_result:
    fields = (mode, 0, 0, 1, os.geteuid(), os.getegid(), 0, 0, 0, 0)
    return os.stat_result(fields, {"st_mtime_ns": mtime_ns, "st_blocks": 0, "st_rdev": 0})
