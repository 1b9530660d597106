"""Streams one file of a snapshot, or a byte range of it, in order."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import chain, dropwhile, takewhile
from tempfile import TemporaryFile

import numpy as np

from coldfold_agent.agent import Agent
from coldfold_agent.chunking import read_fully
from coldfold_agent.listing.entries import Entry, format_file_type, format_path, make_path_sort_key
from coldfold_agent.listing.reader import Listing
from coldfold_agent.restore.fetching import (
    BlockResolver,
    BlockSource,
    Fetcher,
    RefetchingReader,
    ResolvedBatch,
)
from coldfold_agent.restore.files import RestoreTask, write_fully
from coldfold_agent.restore.recipe import (
    SOURCE_CHANGED,
    BlockNotStoredError,
    RecipeReader,
    RestoreBatch,
    iter_batches,
)
from coldfold_agent.restore.request import check_restorable
from coldfold_agent.restore.scratch import ScratchList
from coldfold_agent.selection import PathSelection
from coldfold_common.errors import ColdfoldError, DamageError, LostFileError
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.base import Bytes

_MAX_CACHED_BYTES = 1 << 30
_MAX_CACHED_BLOCKS = 1 << 18
_ZEROS = memoryview(bytes(1 << 20))


def stream_file(
    agent: Agent,
    snapshot: Snapshot,
    path: bytes,
    write: Callable[[Bytes], object],
    offset: int = 0,
    length: int | None = None,
    *,
    egress: bool = True,
) -> int:
    """Pass the content of `path` to `write`, and return the byte count. Only verified bytes are written."""
    check_restorable(snapshot)
    listing, display_path = Listing(agent.keys, snapshot.manifest), format_path(path)
    pages = listing.find_pages_for_path(path)
    entry = next(_iter_segments(listing, pages[:1], path), None)
    if entry is None:
        message = f"snapshot {snapshot.id} has no {display_path}"
        for omission in PathSelection([display_path]).iter_omissions(listing):
            if (path + b"/").startswith(omission.path + b"/"):
                raise LostFileError(f"{message}: {format_path(omission.path)} was {omission.reason}")
        raise ColdfoldError(f"{message}: see `coldfold ls`")
    if not entry.is_file:
        raise ColdfoldError(f"{display_path} is {format_file_type(entry.mode)}, not a file")
    end = entry.size_bytes if length is None else min(offset + length, entry.size_bytes)
    if offset >= end:
        return 0
    agent.progress.set_total(end - offset)
    try:
        with (
            closing(_read_segments(listing, pages, path, offset, end)) as segments,
            closing(Fetcher(agent.repository, egress=egress)) as fetcher,
        ):
            _stream_segments(agent, snapshot, fetcher, segments, offset, end, write)
    except DamageError as error:
        if snapshot.state == "partial" and isinstance(error, BlockNotStoredError):
            raise LostFileError(f"{display_path} is lost: {SOURCE_CHANGED}") from None
        raise DamageError(f"cannot read {display_path}: {error}") from error
    return end - offset


def _iter_segments(listing: Listing, pages: range, path: bytes) -> Iterator[Entry]:
    sort_key, entries = make_path_sort_key(path), chain.from_iterable(listing.read_pages(pages))
    remaining = dropwhile(lambda entry: make_path_sort_key(entry.path) < sort_key, entries)
    return takewhile(lambda entry: entry.path == path, remaining)


def _read_segments(listing: Listing, pages: range, path: bytes, start: int, end: int) -> ScratchList[Entry]:
    """Return the segments from `start` to `end`. A binary search skips the other pages of a large file."""

    def read_first_offset(page: int) -> int:
        return next((entry.offset for entry in _iter_segments(listing, range(page, page + 1), path)), end)

    first_page = bisect_right(pages, start, lo=1, key=read_first_offset) - 1 if start else 0
    segments, offset = ScratchList(list[Entry]), start
    for segment in _iter_segments(listing, pages[first_page:], path):
        if segment.offset <= offset < (segment_end := segment.end_offset):
            segments.append(segment, len(segment.lengths))
            offset = segment_end
        if offset >= end:
            return segments
    raise DamageError(f"its entries in the listing end at byte {offset}, expected {end}")


def _stream_segments(
    agent: Agent,
    snapshot: Snapshot,
    fetcher: Fetcher,
    segments: ScratchList[Entry],
    start: int,
    end: int,
    write: Callable[[Bytes], object],
) -> None:
    runtime, recipe = agent.repository.runtime, RecipeReader(agent.repository, snapshot)

    def trim_batch(batch: RestoreBatch) -> RestoreBatch:
        for _, error in batch.errors:
            raise error
        offsets, lengths = batch.offsets, batch.lengths
        first_row = bisect_right(range(len(offsets)), start, key=lambda row: offsets[row] + lengths[row])
        return batch.slice_rows(first_row, max(bisect_left(offsets, end), first_row), [])

    def read_blocks(resolved: ResolvedBatch) -> list[Bytes]:
        with closing(RefetchingReader(agent.keys, recipe, fetcher, resolved)) as reader:
            return list(map(reader.read_block, range(len(resolved.sources))))

    first, last = next(iter(segments)), next(reversed(segments))
    repeated = recipe.find_repeated_addresses(first.first_block, last.first_block + last.block_count)
    resolver, position = BlockResolver(runtime, fetcher), start
    batches = map(trim_batch, iter_batches(runtime, recipe, map(RestoreTask, segments)))
    with ExitStack() as stack, closing(resolver.map_batches(read_blocks, batches)) as results:
        cache = _RepeatedBlockCache(stack)
        for resolved, blocks in results:
            batch_start = position
            for offset, block in zip(resolved.batch.offsets, blocks, strict=True):
                _write_zeros(write, offset - position)
                write(memoryview(block)[max(start - offset, 0) : end - offset])
                position = min(offset + len(block), end)
            agent.progress.advance(position - batch_start)
            resolver.release_batch(resolved)
            rows = np.array(resolved.fetched_rows, np.int64)
            for row in rows[repeated.contains(resolved.batch.stored.addresses[rows])].tolist():
                if source := cache.add_block(resolved.sources[row]):
                    resolver.active_sources[resolved.fingerprints[row]] = source
    _write_zeros(write, end - position)


def _write_zeros(write: Callable[[Bytes], object], size_bytes: int) -> None:
    for offset in range(0, size_bytes, len(_ZEROS)):
        write(_ZEROS[: size_bytes - offset])


class _RepeatedBlockCache:
    """A SealedBuffer of the blocks that recur in the stream, whose output cannot be read back."""

    key = "a temporary file"

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._size_bytes = self._block_count = 0

    def add_block(self, source: BlockSource) -> BlockSource | None:
        origin, start, end = source
        is_full = self._size_bytes >= _MAX_CACHED_BYTES or self._block_count >= _MAX_CACHED_BLOCKS
        if is_full or isinstance(origin, bytes | DamageError):
            return None
        with suppress(OSError, DamageError):
            write_fully(self._descriptor, origin.read(start, end), self._size_bytes)
            self._size_bytes += end - start
            self._block_count += 1
            return self, self._size_bytes - (end - start), self._size_bytes
        return None

    def read(self, start: int, end: int) -> bytes:
        return read_fully(self._descriptor, end - start, start)

    @cached_property
    def _descriptor(self) -> int:
        return self._stack.enter_context(TemporaryFile()).fileno()
