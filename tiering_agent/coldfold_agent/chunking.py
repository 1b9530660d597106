"""Splits content into blocks with FastCDC. Boundaries depend only on the bytes, not on holes or threads."""

import errno
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from pyfastcdc import FastCDC

from coldfold_agent.sealing import compute_fingerprint
from coldfold_common.errors import UsageError
from coldfold_storage.config import ChunkSizes
from coldfold_storage.runtime import Runtime
lazy from coldfold_agent.keys.unlocked import UnlockedKeys

WINDOW_BYTES = 4 << 20
MAX_BLOCK_BYTES = 8 << 20
_MAX_WORKERS = 8


class ChunkerParameters(NamedTuple):
    """Everything that block boundaries and fingerprints depend on."""

    sizes: ChunkSizes
    seed: int
    fingerprint_key: bytes


class Block(NamedTuple):
    """A range of content, with its fingerprint."""

    offset: int
    length: int
    fingerprint: bytes
    """Empty for a run of zeros, which is not stored."""
    data: bytes | memoryview


class _Window(NamedTuple):
    start: int
    end: int
    data: bytes
    """Extends one maximum block size past `end`, or to the end of the content. Empty inside a hole."""


def choose_worker_count(runtime: Runtime) -> int:
    """Return the thread count for CPU-bound work. More would only wait for the interpreter lock."""
    return min(runtime.count_cores(), _MAX_WORKERS)


def check_chunk_sizes(sizes: ChunkSizes) -> None:
    """Raise UsageError unless `sizes` are ordered and within their limits."""
    for flag, value, minimum, maximum in (
        ("--min-block", sizes.min_bytes, 64, 1 << 20),
        ("--average-block", sizes.average_bytes, 256, 4 << 20),
        ("--max-block", sizes.max_bytes, 1024, MAX_BLOCK_BYTES),
    ):
        if not minimum <= value <= maximum:
            raise UsageError(f"{flag} is {value:,} bytes; it must be from {minimum:,} to {maximum:,}")
    if not sizes.min_bytes <= sizes.average_bytes <= sizes.max_bytes:
        raise UsageError(
            f"--average-block is {sizes.average_bytes:,} bytes; it must be from --min-block "
            f"({sizes.min_bytes:,}) to --max-block ({sizes.max_bytes:,})"
        )


class Chunker:
    """Splits bytes, files and streams into fingerprinted blocks. Thread-safe."""

    def __init__(self, parameters: ChunkerParameters, runtime: Runtime) -> None:
        self.parameters, self._runtime = parameters, runtime
        sizes, seed, self._key = parameters
        self._min_bytes, self._max_bytes = sizes.min_bytes, sizes.max_bytes
        self._window_bytes = max(WINDOW_BYTES, 2 * sizes.max_bytes)
        self._chunk_buffer = FastCDC(
            sizes.average_bytes,
            min_size=sizes.min_bytes,
            max_size=sizes.max_bytes,
            normalized_chunking=sizes.normalization,
            seed=seed,
        ).cut_buf
        self._zeros = bytes(sizes.max_bytes)
        self._zero_block_bytes = next(self._chunk_buffer(self._zeros)).length

    @classmethod
    def from_keys(cls, keys: UnlockedKeys) -> Self:
        """Create the chunker of the repository that `keys` unlock."""
        seed = int.from_bytes(keys.secrets.chunking[:8], "little") >> 1
        parameters = ChunkerParameters(keys.repository.config.chunking, seed, keys.secrets.fingerprint)
        return cls(parameters, keys.repository.runtime)

    def chunk_bytes(self, content: bytes) -> list[Block]:
        """Split `content` on the calling thread."""
        if 0 < len(content) <= self._min_bytes:
            return [self._make_block(0, content)]
        return self._chunk_window(_Window(0, len(content), content))[1]

    def chunk_file(self, descriptor: int, size_bytes: int) -> Iterator[list[Block]]:
        """Split the first `size_bytes` of a file in parallel. Raise FileTruncatedError if it has fewer."""

        def chunk_range(file_range: tuple[int, int, bool]) -> tuple[_Window, list[Block]]:
            start, end, is_hole = file_range
            expected_bytes = 0 if is_hole else min(end + self._max_bytes, size_bytes) - start
            data = read_fully(descriptor, expected_bytes, start)
            if len(data) < expected_bytes:
                raise FileTruncatedError
            return self._chunk_window(_Window(start, end, data))

        ranges = self._iter_ranges(descriptor, size_bytes)
        return self._resynchronize(self._runtime.map(chunk_range, ranges, choose_worker_count(self._runtime)))

    def chunk_file_of_any_size(self, descriptor: int, size_bytes: int) -> Iterable[list[Block]]:
        """Like `chunk_file`, but a small file is split on this thread and may be shorter than stated."""
        if size_bytes <= WINDOW_BYTES:
            return [self.chunk_bytes(read_fully(descriptor, size_bytes, 0))]
        return self.chunk_file(descriptor, size_bytes)

    def chunk_stream(self, read: Callable[[int], bytes]) -> Iterator[list[Block]]:
        """Split a stream in parallel. `read` may return fewer bytes than requested only at the end."""

        def read_windows() -> Iterator[_Window]:
            start, full_bytes = 0, self._window_bytes + self._max_bytes
            data = read(full_bytes)
            while len(data) == full_bytes:
                yield _Window(start, start + self._window_bytes, data)
                start += self._window_bytes
                data = data[self._window_bytes :] + read(self._window_bytes)
            yield _Window(start, start + len(data), data)

        windows = self._runtime.map(self._chunk_window, read_windows(), choose_worker_count(self._runtime))
        return self._resynchronize(windows)

    def _iter_ranges(self, descriptor: int, size_bytes: int) -> Iterator[tuple[int, int, bool]]:
        start = 0
        while start < size_bytes:
            # A block that starts before this offset contains only zeros.
            hole_end = find_next_data(descriptor, start, size_bytes) - self._max_bytes
            is_hole = hole_end - start >= self._max_bytes
            end = hole_end if is_hole else min(start + self._window_bytes, size_bytes)
            yield start, end, is_hole
            start = end

    def _chunk_window(self, window: _Window) -> tuple[_Window, list[Block]]:
        """Return the blocks that start in `window`, assuming that one starts at its first byte."""
        blocks = []
        start, end, data = window
        for chunk in self._chunk_buffer(data) if data else ():
            if start >= end:
                break
            blocks.append(self._make_block(start, chunk.data))
            start += chunk.length
        return window, blocks

    def _resynchronize(self, windows: Iterable[tuple[_Window, list[Block]]]) -> Iterator[list[Block]]:
        """Chunk from the last true boundary until it meets a candidate's; later candidates are correct."""
        offset = 0
        for window, candidates in windows:
            blocks: list[Block] = []
            if not window.data and offset < window.end:
                length = window.end - offset + (offset - window.end) % self._zero_block_bytes
                blocks.append(Block(offset, length, b"", b""))
                offset += length
            while offset < window.end:
                index = bisect_left(candidates, (offset,))
                if index < len(candidates) and candidates[index].offset == offset:
                    blocks += candidates[index:]
                else:
                    rest = memoryview(window.data)[offset - window.start :]
                    blocks.append(self._make_block(offset, next(self._chunk_buffer(rest)).data))
                offset = blocks[-1].offset + blocks[-1].length
            yield blocks

    def _make_block(self, offset: int, data: bytes | memoryview) -> Block:
        if self._zeros.startswith(data):
            return Block(offset, len(data), b"", b"")
        return Block(offset, len(data), compute_fingerprint(data, self._key), data)


class FileTruncatedError(OSError):
    """A file's size changed while it was read."""

    def __init__(self) -> None:
        super().__init__(errno.ENODATA, "it shrank while it was read")


def read_fully(descriptor: int, size_bytes: int, offset: int) -> bytes:
    """Read `size_bytes` or to the end, repeating the short reads of network and FUSE file systems."""
    data = os.pread(descriptor, size_bytes, offset)
    while len(data) < size_bytes and (
        more := os.pread(descriptor, size_bytes - len(data), offset + len(data))
    ):
        data += more
    return data


def find_next_data(descriptor: int, offset: int, size_bytes: int) -> int:
    """Return the first offset from `offset` that is not in a hole, at most `size_bytes`."""
    try:
        return min(os.lseek(descriptor, offset, os.SEEK_DATA), size_bytes)
    except OSError as error:
        return size_bytes if error.errno == errno.ENXIO else offset
