"""Gets each block from its cheapest source: a download in progress, a local file, or a new ranged read."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from coldfold_agent.blocks import DecryptionKeys, open_block
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.restore.files import BlockReader
from coldfold_agent.restore.local import LocalBlocks, LocalReader
from coldfold_agent.restore.recipe import RecipeReader, RestoreBatch, StoredBlocks
from coldfold_common.errors import DamageError, NotFoundError
from coldfold_placement.charges import compute_max_gap_bytes, estimate_read_cost
from coldfold_storage.addresses import get_container_id
from coldfold_storage.arrays import Ints, compute_offsets, mark_group_starts
from coldfold_storage.envelope import make_corruption_error
from coldfold_storage.ranged_reads import coalesce_ranges
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import BoundedExecutor, Runtime
from coldfold_storage.store.base import Bytes
from coldfold_storage.store.metered import OperationUsage

MAX_RANGE_BYTES = 32 << 20
_CANCEL_POLL_SECONDS = 0.2
_REQUESTS_IN_FLIGHT = 48
_SPARSE_GAP_BYTES = 1 << 20
_SPARSE_REQUESTS_IN_FLIGHT = 4
"""Bounds the memory for the gaps in coalesced requests. Batches bound only the requested bytes."""
_BATCHES_IN_FLIGHT = 10
"""Times BATCH_BYTES, the most that downloads hold in memory."""
_MAX_THREADS = 4
"""More would only wait for the interpreter lock."""


class SealedBuffer(Protocol):
    """Concatenated encrypted blocks. `key` names their origin in errors."""

    key: str

    def read(self, start: int, end: int) -> Bytes: ...


type BlockSource = tuple[SealedBuffer | bytes | DamageError, int, int]
"""A buffer, the path of a local file or an error; and the block's start and end offsets."""


class _Download:
    """A SealedBuffer whose reads wait for a request."""

    def __init__(self, key: str, future: Future[memoryview], closed: threading.Event) -> None:
        self.key = key
        self._future, self._closed = future, closed
        self._data: memoryview | None = None

    def read(self, start: int, end: int) -> memoryview:
        while self._data is None:
            if self._closed.is_set():
                raise CancelledError
            try:
                self._data = self._future.result(_CANCEL_POLL_SECONDS)
            except TimeoutError:
                if self._future.done():
                    self._data = self._future.result()
        if end > len(self._data):
            raise DamageError(f"its range has {len(self._data)} bytes, expected at least {end}")
        return self._data[start:end]


class Fetcher:
    """Downloads blocks concurrently, coalescing where one request costs less than two.

    With `dry_run` it only counts the requests.
    """

    def __init__(self, repository: Repository, *, egress: bool, dry_run: bool = False) -> None:
        self._store = repository.store
        self._policy = policy = repository.config.policy
        self._egress, self._dry_run = egress, dry_run
        self._max_gaps = [compute_max_gap_bytes(policy, tier, egress) for tier in range(len(policy.classes))]
        self._pool = repository.runtime.create_pool(_REQUESTS_IN_FLIGHT)
        self._sparse_pool = repository.runtime.create_pool(_SPARSE_REQUESTS_IN_FLIGHT)
        self._usage_by_tier: defaultdict[int, OperationUsage] = defaultdict(OperationUsage)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def usage(self) -> OperationUsage:
        return sum(self._usage_by_tier.values(), OperationUsage())

    def estimate_cost_usd(self, total: OperationUsage) -> float:
        """Return the price of `total`. What exceeds this fetcher's usage is priced as metadata."""
        metadata = (self._policy.metadata_policy, 0, total - self.usage)
        containers = ((self._policy, tier, usage) for tier, usage in self._usage_by_tier.items())
        return sum(
            estimate_read_cost(policy, tier, usage.requests, usage.size_bytes, self._egress)
            for policy, tier, usage in (metadata, *containers)
        )

    def start_downloads(self, stored: StoredBlocks, rows: list[int]) -> list[BlockSource]:
        """Request the blocks in `rows` of `stored`, each address once, and return the source of each."""
        if not rows:
            return []
        addresses, firsts, inverse = np.unique(stored.addresses[rows], return_index=True, return_inverse=True)
        unique_rows = np.asarray(rows)[firsts]
        starts, ends, ids = stored.starts[unique_rows], stored.ends[unique_rows], get_container_id(addresses)
        is_first = mark_group_starts(ids)
        tiers = [stored.containers[container_id][1] for container_id in ids[is_first].tolist()]
        # A container stays readable even if its slot table names an unknown tier.
        block_tiers = np.minimum(tiers, len(self._max_gaps) - 1)[np.cumsum(is_first) - 1]
        max_gaps = np.take(self._max_gaps, block_tiers)
        sources: list[BlockSource] = []
        for request in coalesce_ranges(starts, ends, max_gaps, object_ids=ids, window_bytes=MAX_RANGE_BYTES):
            key, tier = stored.containers[int(ids[request.start])][0], int(block_tiers[request.start])
            download = self._start_download(key, tier, starts[request], ends[request])
            sizes = ends[request] - starts[request]
            offsets = zip(compute_offsets(sizes).tolist(), sizes.tolist(), strict=True)
            sources += [(download, offset, offset + size) for offset, size in offsets]
        return [sources[index] for index in inverse.tolist()]

    def close(self) -> None:
        """Cancel all downloads and wake their readers, since a request may be retried for minutes."""
        self._closed.set()
        for pool in (self._pool, self._sparse_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    def _start_download(self, key: str, tier: int, starts: Ints, ends: Ints) -> _Download:
        size_bytes = int(ends[-1] - starts[0])
        with self._lock:
            self._usage_by_tier[tier] += OperationUsage(1, size_bytes)
        if self._dry_run:
            return _Download(key, Future(), self._closed)
        gap_bytes = size_bytes - int((ends - starts).sum())
        pool = self._sparse_pool if gap_bytes > _SPARSE_GAP_BYTES else self._pool
        return _Download(key, pool.submit(self._get_blocks, key, starts, ends, gap_bytes), self._closed)

    def _get_blocks(self, key: str, starts: Ints, ends: Ints, gap_bytes: int) -> memoryview:
        base = int(starts[0])
        data = memoryview(self._store.get(key, base, int(ends[-1])))
        if not gap_bytes:
            return data
        bounds = zip((starts - base).tolist(), (ends - base).tolist(), strict=True)
        return memoryview(b"".join([data[start:end] for start, end in bounds]))


class ResolvedBatch(NamedTuple):
    """A batch with the source of each of its rows."""

    batch: RestoreBatch
    fingerprints: list[bytes]
    sources: list[BlockSource]
    fetched_rows: list[int]
    """The blocks whose download this batch started."""


class BlockResolver:
    """Chooses each block's source, so that no block is downloaded twice."""

    def __init__(self, runtime: Runtime, fetcher: Fetcher, local: LocalBlocks | None = None) -> None:
        self._runtime, self._fetcher, self._local = runtime, fetcher, local
        self.active_sources: dict[bytes, BlockSource] = {}
        """By fingerprint, from a block's request until its batch is released."""

    def map_batches[Result](
        self, function: Callable[[ResolvedBatch], Result], batches: Iterable[RestoreBatch]
    ) -> Generator[tuple[ResolvedBatch, Result]]:
        """Apply `function` on threads and yield the results in order. Downloads run batches ahead."""

        def run_batch(resolved: ResolvedBatch) -> tuple[ResolvedBatch, Result]:
            return resolved, function(resolved)

        thread_count = min(self._runtime.count_cores(), _MAX_THREADS)
        with BoundedExecutor[tuple[ResolvedBatch, Result]](
            self._runtime, thread_count, max_pending=_BATCHES_IN_FLIGHT
        ) as executor:
            try:
                for batch in batches:
                    yield from executor.submit(partial(run_batch, self._resolve_batch(batch)))
                    yield from executor.drain(_BATCHES_IN_FLIGHT - 1)
                    yield from executor.take_completed()
                yield from executor.drain()
            except BaseException:
                self._fetcher.close()
                raise

    def release_batch(self, resolved: ResolvedBatch) -> None:
        """Stop offering the downloads of `resolved` to later batches, which frees their memory."""
        for row in resolved.fetched_rows:
            del self.active_sources[resolved.fingerprints[row]]

    def _resolve_batch(self, batch: RestoreBatch) -> ResolvedBatch:
        stored, active = batch.stored, self.active_sources
        fingerprints: list[bytes] = stored.fingerprints.tolist()
        not_fetched: dict[int, BlockSource] = {row: (error, 0, 0) for row, error in stored.errors.items()}
        if self._local:
            for row, path, offset in self._local.find_blocks(stored.fingerprints):
                not_fetched[row] = (path, offset, offset + batch.lengths[row])
        new_rows = {
            fingerprint: row
            for row, fingerprint in enumerate(fingerprints)
            if fingerprint not in active and row not in not_fetched
        }
        fetched_rows = list(new_rows.values())
        active.update(zip(new_rows, self._fetcher.start_downloads(stored, fetched_rows), strict=True))
        sources = [
            active.get(fingerprint) or not_fetched[row] for row, fingerprint in enumerate(fingerprints)
        ]
        return ResolvedBatch(batch, fingerprints, sources, fetched_rows)


class RefetchingReader(BlockReader):
    """The BlockReader of the main process: waits for downloads, reads local files and retries failures."""

    def __init__(
        self, keys: UnlockedKeys, recipe: RecipeReader, fetcher: Fetcher, resolved: ResolvedBatch
    ) -> None:
        super().__init__(DecryptionKeys.from_keys(keys), resolved.fingerprints, resolved.batch.lengths, {})
        self._unlocked_keys, self._recipe, self._fetcher = keys, recipe, fetcher
        self._block_indexes, self._sources = resolved.batch.block_indexes, list(resolved.sources)
        self._local = LocalReader(keys)
        self.close = self._local.close
        self._has_refetched = False
        self._last_block: tuple[bytes, Bytes] = (b"", b"")

    def export_downloads(self) -> BlockReader:
        """Wait for the downloads, and return a reader of the successful ones for a worker process."""
        sealed = {}
        for row, (origin, start, end) in enumerate(self._sources):
            if not isinstance(origin, (bytes, DamageError)):
                try:
                    sealed[row] = memoryview(origin.read(start, end))
                except DamageError:
                    continue
        return BlockReader(self.keys, self.fingerprints, self.lengths, sealed)

    def _load_block(self, row: int) -> Bytes:
        if (fingerprint := self.fingerprints[row]) != self._last_block[0]:
            try:
                self._last_block = fingerprint, self._read_source(row)
            except DamageError:
                if self._has_refetched and not isinstance(self._sources[row][0], bytes):
                    raise
                self._refetch_blocks(row)
                self._last_block = fingerprint, self._read_source(row)
        return self._last_block[1]

    def _read_source(self, row: int) -> Bytes:
        origin, start, end = self._sources[row]
        if isinstance(origin, bytes):
            return self._local.read_block(origin, start, end, self.fingerprints[row])
        if isinstance(origin, DamageError):
            raise origin.with_traceback(None)
        try:
            return open_block(self._unlocked_keys, self.fingerprints[row], origin.read(start, end))
        except NotFoundError:
            raise
        except DamageError as error:
            raise make_corruption_error(origin.key, f"a block is unreadable, as {error}") from None

    def _refetch_blocks(self, first_row: int) -> None:
        """Download `first_row` and every later row that fails, together, so that their requests coalesce."""
        self._has_refetched = True
        rows = [first_row, *filter(self._find_error, range(first_row + 1, len(self._sources)))]
        while rows:
            snapshot = self._recipe.snapshot
            stored = self._recipe.locate_blocks(self._block_indexes[rows])
            for index, error in stored.errors.items():
                self._sources[rows[index]] = (error, 0, 0)
            fetchable = [index for index in range(len(rows)) if index not in stored.errors]
            sources = self._fetcher.start_downloads(stored, fetchable)
            for index, source in zip(fetchable, sources, strict=True):
                self._sources[rows[index]] = source
            rows = [row for row in rows if isinstance(self._find_error(row), NotFoundError)]
            if rows and not self._recipe.reload_if_moved(snapshot):
                break

    def _find_error(self, row: int) -> DamageError | None:
        try:
            self._read_source(row)
        except DamageError as error:
            return error
        return None
