"""Locates the blocks of listing entries in containers, verifies their fingerprints, and batches them.

Readers hold no lease, so BatchGC may move blocks at any time. The recipe is then reloaded.
"""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property, lru_cache, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from coldfold_agent.listing.entries import compute_digest
from coldfold_agent.restore.files import RestoreTask, TargetRange
from coldfold_common.errors import ColdfoldError, DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, get_container_id, get_slot_index, to_extents
from coldfold_storage.arrays import (
    FINGERPRINT_DTYPE,
    Fingerprints,
    Ints,
    compute_offsets,
    expand_ranges,
    find_group_starts,
    mark_group_starts,
)
from coldfold_storage.catalogue import find_referrers, read_root
from coldfold_storage.commits import read_at_newest_commit
from coldfold_storage.containers import SlotTable, read_any_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.snapshots import Snapshot

SOURCE_CHANGED = "its source changed before it was uploaded"
BATCH_BYTES = 16 << 20
_GROUP_BLOCKS = 8192
_GROUP_ENTRIES = 1024
_SLOT_TABLE_CACHE_BYTES = 32 << 20
_SLOT_TABLE_REQUESTS = 32


class BlockNotStoredError(DamageError):
    """A recipe has no valid address for a block."""

    def __init__(self) -> None:
        super().__init__("the repository does not hold all of its blocks")


class StoredBlocks(NamedTuple):
    """Where blocks are stored, as columns with one row for each requested block."""

    fingerprints: Fingerprints
    """Zeros where unknown. Not authenticated until they match the listing's digest."""
    addresses: Ints
    starts: Ints
    ends: Ints
    """With `starts`, the block's byte range in its container."""
    containers: dict[int, tuple[str, int]]
    """By container id, the object key and the tier."""
    errors: dict[int, DamageError]
    """By row, why a block cannot be fetched."""


class RecipeReader:
    """Maps a snapshot's block indexes to container ranges. Thread-safe."""

    def __init__(self, repository: Repository, snapshot: Snapshot) -> None:
        self._repository = repository
        self.snapshot = snapshot
        self._part_starts = np.cumsum([0, *(part.block_count for part in snapshot.manifest.parts)])
        self._slot_tables: OrderedDict[int, SlotTable] = OrderedDict()
        self._slot_table_bytes = 0
        self._get_part = lru_cache(maxsize=3)(self._read_part)
        self._lock = threading.RLock()

    def locate_blocks(self, block_indexes: Ints) -> StoredBlocks:
        """Return the current location of each block."""
        with self._lock:
            while True:
                snapshot = self.snapshot
                stored = self._look_up_addresses(block_indexes)
                self._look_up_slots(stored)
                is_missing = any(isinstance(error, NotFoundError) for error in stored.errors.values())
                if not (is_missing and self.reload_if_moved(snapshot)):
                    return stored

    def reload_if_moved(self, previous: Snapshot) -> bool:
        """Return True if BatchGC has replaced the recipe of `previous`, which explains a missing object."""
        with self._lock:
            if self.snapshot is previous:
                prefix = layout.make_listing_prefix(previous.system, previous.id)
                current = find_referrers(self._repository, previous.system, prefix).snapshot
                if current is None:
                    raise ColdfoldError(f"snapshot {previous.id} was deleted while it was being read")
                if [part.key for part in current.parts] != [part.key for part in previous.parts]:
                    self.snapshot = current
            return self.snapshot is not previous

    def iter_missing_blocks(self) -> Iterator[tuple[Ints, Fingerprints]]:
        """Yield the indexes and fingerprints of the blocks that the repository is known to lack."""
        for part_index, part in enumerate(self.snapshot.parts):
            if not (part.missing_count or part.awaited_containers):
                continue
            if not isinstance(result := self._get_current_part(part_index), DamageError):
                recipe, addresses = result
                missing = recipe.requested.take(addresses[recipe.requested.positions] == MISSING_ADDRESS)
                yield missing.positions + self._part_starts[part_index], missing.fingerprints

    def find_repeated_addresses(self, first_block: int, end_block: int) -> Intervals:
        """Return the addresses that occur more than once from `first_block` to `end_block`."""
        seen = repeated = Intervals.from_ranges()
        for part_index, part in enumerate(self.snapshot.parts):
            start, end = self._part_starts[part_index : part_index + 2]
            if start >= end_block or end <= first_block:
                continue
            if not isinstance(result := self._get_part(part_index, part.key), DamageError):
                firsts, counts = to_extents(result[1][max(first_block - start, 0) : end_block - start])
                starts = np.sort(np.append(seen.starts, firsts))
                ends = np.sort(np.append(seen.ends, firsts + counts))
                overlaps = starts[1:] < ends[:-1]
                repeated |= Intervals.from_bounds(starts[1:][overlaps], ends[:-1][overlaps])
                seen = Intervals.from_bounds(starts, ends)
        return repeated

    def _get_current_part(self, part_index: int) -> tuple[ProcessedRecipe, Ints] | DamageError:
        while True:
            snapshot = self.snapshot
            result = self._get_part(part_index, snapshot.parts[part_index].key)
            if not (isinstance(result, NotFoundError) and self.reload_if_moved(snapshot)):
                return result

    def _read_part(self, part_index: int, key: str) -> tuple[ProcessedRecipe, Ints] | DamageError:
        block_count = self.snapshot.manifest.parts[part_index].block_count
        try:
            recipe = ProcessedRecipe.read_part(self._repository.store, key, block_count)
        except DamageError as error:
            return error
        return recipe, recipe.get_confirmed_addresses(self.snapshot.parts[part_index])

    def _look_up_addresses(self, block_indexes: Ints) -> StoredBlocks:
        block_count, parts = len(block_indexes), self.snapshot.parts
        stored = StoredBlocks(
            fingerprints=np.zeros(block_count, FINGERPRINT_DTYPE),
            addresses=np.full(block_count, MISSING_ADDRESS, np.int64),
            starts=np.zeros(block_count, np.int64),
            ends=np.zeros(block_count, np.int64),
            containers={},
            errors={},
        )
        part_indexes = np.searchsorted(self._part_starts, block_indexes, "right") - 1
        is_in_recipe = part_indexes < len(parts)
        for part_index in part_indexes[mark_group_starts(part_indexes) & is_in_recipe].tolist():
            rows = np.flatnonzero(part_indexes == part_index)
            if isinstance(result := self._get_part(part_index, parts[part_index].key), DamageError):
                stored.errors.update(dict.fromkeys(rows.tolist(), result))
                continue
            recipe, addresses = result
            positions = block_indexes[rows] - self._part_starts[part_index]
            stored.addresses[rows] = addresses[positions]
            # The fingerprint of a block that the repository lacks may still match a local file.
            if len((requested := recipe.requested).positions):
                _, matches, indexes = np.intersect1d(positions, requested.positions, return_indices=True)
                stored.fingerprints[rows[matches]] = requested.fingerprints[indexes]
        return stored

    def _look_up_slots(self, stored: StoredBlocks) -> None:
        order = np.argsort(stored.addresses, kind="stable")
        order = order[stored.addresses[order] != MISSING_ADDRESS]
        container_ids = get_container_id(stored.addresses[order])
        firsts = find_group_starts(container_ids)
        tables = self._iter_slot_tables(container_ids[firsts].tolist())
        for table, rows in zip(tables, np.split(order, firsts[1:]), strict=False):
            if isinstance(table, DamageError):
                stored.errors.update(dict.fromkeys(rows.tolist(), table))
                continue
            rows = rows[get_slot_index(stored.addresses[rows]) < len(table.sizes)]
            slots = get_slot_index(stored.addresses[rows])
            stored.fingerprints[rows] = table.fingerprints[slots]
            stored.starts[rows], stored.ends[rows] = table.offsets[slots], table.offsets[slots + 1]
            stored.containers[table.container_id] = table.container_key, table.tier
        not_stored = BlockNotStoredError()
        for row in np.flatnonzero(stored.ends == stored.starts).tolist():
            stored.errors.setdefault(row, not_stored)

    def _iter_slot_tables(self, container_ids: list[int]) -> Iterator[SlotTable | DamageError]:
        """Yield each container's slot table through an LRU cache, reading the misses concurrently."""
        cache = self._slot_tables
        hits = {container_id: cache.get(container_id) for container_id in container_ids}
        misses = [container_id for container_id, table in hits.items() if not table]
        fetched = self._repository.runtime.map(self._read_slot_table, misses, _SLOT_TABLE_REQUESTS)
        for container_id in container_ids:
            table = hits[container_id] or next(fetched)
            if isinstance(table, SlotTable):
                if cache.pop(container_id, None) is None:
                    self._slot_table_bytes += len(table.encoded)
                cache[container_id] = table
                while self._slot_table_bytes > _SLOT_TABLE_CACHE_BYTES:
                    self._slot_table_bytes -= len(cache.popitem(last=False)[1].encoded)
            yield table

    def _read_slot_table(self, container_id: int) -> SlotTable | DamageError:
        # A generator, so that only a damaged table costs the requests.
        def iter_uploaders() -> Iterator[str]:
            yield from self._uploaders

        try:
            return read_any_slot_table(self._repository.store, container_id, iter_uploaders())
        except DamageError as error:
            return error

    @cached_property
    def _uploaders(self) -> list[str]:
        store = self._repository.store
        systems = read_at_newest_commit(store, partial(read_root, store)).catalogues
        return list(dict.fromkeys((self.snapshot.system, layout.GC_UPLOADER, *systems)))


class RestoreBatch(NamedTuple):
    """File ranges and their blocks, with one row for each block."""

    ranges: list[TargetRange]
    errors: list[tuple[bytes, DamageError]]
    """The paths of the ranges whose fingerprints are unknown or wrong. Such a range has no rows."""
    block_indexes: Ints
    offsets: list[int]
    """Of each block in its file."""
    lengths: list[int]
    stored: StoredBlocks

    def slice_rows(self, start: int, end: int, ranges: list[TargetRange]) -> RestoreBatch:
        """Return the batch of `ranges`, whose blocks are the rows from `start` to `end`."""
        rows, stored = slice(start, end), self.stored
        paths = {file_range.task.entry.path for file_range in ranges} if self.errors else ()
        return RestoreBatch(
            ranges=ranges,
            errors=[(path, error) for path, error in self.errors if path in paths],
            block_indexes=self.block_indexes[rows],
            offsets=self.offsets[rows],
            lengths=self.lengths[rows],
            stored=stored._replace(
                fingerprints=stored.fingerprints[rows],
                addresses=stored.addresses[rows],
                starts=stored.starts[rows],
                ends=stored.ends[rows],
                errors={row - start: error for row, error in stored.errors.items() if start <= row < end},
            ),
        )


def iter_batches(
    runtime: Runtime, recipe: RecipeReader, tasks: Iterable[RestoreTask]
) -> Iterator[RestoreBatch]:
    """Yield `tasks` in batches of about BATCH_BYTES whose fingerprints match the listing's digests."""
    # One worker keeps the slot table cache deterministic, so a dry run predicts the request count.
    with closing(runtime.map(partial(_verify_tasks, recipe), _group_tasks(tasks), workers=1)) as groups:
        for group in groups:
            yield from _split_batch(group, BATCH_BYTES)


def _group_tasks(tasks: Iterable[RestoreTask]) -> Iterator[list[RestoreTask]]:
    group: list[RestoreTask] = []
    block_count = 0
    for task in tasks:
        group.append(task)
        block_count += len(task.entry.lengths)
        if block_count >= _GROUP_BLOCKS or len(group) >= _GROUP_ENTRIES:
            yield group
            group, block_count = [], 0
    if group:
        yield group


def _verify_tasks(recipe: RecipeReader, tasks: list[RestoreTask]) -> RestoreBatch:
    """Return one batch with a range for each task, without the blocks of those whose digest differs."""
    errors: dict[int, DamageError] = {}
    while True:
        batch, error_count = _locate_tasks(recipe, tasks, errors), len(errors)
        fingerprints, width = batch.stored.fingerprints.tobytes(), FINGERPRINT_DTYPE.itemsize
        for task_index, file_range in enumerate(batch.ranges):
            start, end, expected = file_range.start_row, file_range.end_row, file_range.task.entry.digest
            digest = compute_digest(fingerprints[start * width : end * width])
            if digest != expected and task_index not in errors:
                causes = filter(None, map(batch.stored.errors.get, range(start, end)))
                errors[task_index] = next(causes, None) or DamageError(
                    f"the recipe of snapshot {recipe.snapshot.id} has blocks with digest {digest.hex()}, "
                    f"expected {expected.hex()}"
                )
        if len(errors) == error_count:
            return batch


def _locate_tasks(
    recipe: RecipeReader, tasks: list[RestoreTask], errors: dict[int, DamageError]
) -> RestoreBatch:
    entries = [task.entry for task in tasks]
    entry_lengths = [() if index in errors else entry.lengths for index, entry in enumerate(entries)]
    length_counts = np.fromiter(map(len, entry_lengths), np.int64)
    lengths = np.fromiter(chain.from_iterable(entry_lengths), np.int64)
    is_block = lengths > 0
    bounds = np.append(0, np.cumsum(is_block))[np.append(0, np.cumsum(length_counts))]
    byte_sums = np.append(0, np.cumsum(np.abs(lengths)))
    entry_offsets = np.array([entry.offset for entry in entries], np.int64)
    shifts = entry_offsets - byte_sums[compute_offsets(length_counts)]
    offsets = byte_sums[:-1] + np.repeat(shifts, length_counts)
    first_blocks = np.array([entry.first_block for entry in entries], np.int64)
    block_indexes = expand_ranges(first_blocks, np.diff(bounds))
    return RestoreBatch(
        ranges=[
            TargetRange(task, start, end, task.entry.offset, task.entry.end_offset)
            for task, (start, end) in zip(tasks, pairwise(bounds.tolist()), strict=True)
        ],
        errors=[(entries[index].path, error) for index, error in errors.items()],
        block_indexes=block_indexes,
        offsets=offsets[is_block].tolist(),
        lengths=lengths[is_block].tolist(),
        stored=recipe.locate_blocks(block_indexes),
    )


def _split_batch(batch: RestoreBatch, max_bytes: int) -> Iterator[RestoreBatch]:
    """Split `batch` at block boundaries. A file below an eighth of `max_bytes` stays in one batch."""
    byte_sums = [0, *np.cumsum(batch.lengths).tolist()]
    ranges: list[TargetRange] = []
    base = 0
    for file_range in batch.ranges:
        start, end, offset = file_range.start_row, file_range.end_row, file_range.start_offset
        while byte_sums[end] - byte_sums[base] > max_bytes and end > base + 1:
            split = max(bisect_right(byte_sums, byte_sums[base] + max_bytes) - 1, base + 1)
            if ranges and (split <= start or byte_sums[end] - byte_sums[start] < max_bytes // 8):
                split = start
            else:
                start_offset, offset = offset, batch.offsets[split]
                ranges.append(TargetRange(file_range.task, start - base, split - base, start_offset, offset))
            yield batch.slice_rows(base, split, ranges)
            ranges, base, start = [], split, split
        file_range.start_row, file_range.end_row, file_range.start_offset = start - base, end - base, offset
        ranges.append(file_range)
    yield batch.slice_rows(base, len(batch.lengths), ranges)
