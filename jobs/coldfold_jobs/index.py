"""The fingerprint index as tasks use it: read a bucket at a time, and extended with sorted runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldfold_common.errors import ColdfoldError
from coldfold_jobs.engines.base import Message
from coldfold_jobs.fingerprints import find_matches, get_leading_words, iter_bucket_slices, sort_fingerprints
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, get_first_address
from coldfold_storage.arrays import Fingerprints, Ints
from coldfold_storage.containers import SlotTable
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import PlannedContainer
from coldfold_storage.repository import Repository
from coldfold_storage.state import IndexState, TableFile
from coldfold_storage.tables.index import IndexEntries, read_index_run, write_index_run

MAX_RUNS = 6
"""A bucket's runs are merged only once it has this many: reading a few more costs less than merging early."""
_READER_THREADS = 3
_TARGET_TASK_COUNT = 32


class BucketFiles(NamedTuple):
    """A task's result: all runs of the bucket, oldest first."""

    bucket: int
    files: tuple[TableFile, ...]


def choose_rows_per_task(row_count: int, max_rows: int) -> int:
    """Return a task size up to `max_rows`. It is smaller for small jobs, which may share an agent's host."""
    return min(max(max_rows // 4, -(-row_count // _TARGET_TASK_COUNT), 1), max_rows)


def choose_bucket_bits(entry_count: int, max_entries: int) -> int:
    """Return how many leading fingerprint bits split `entry_count` entries into task-sized buckets."""
    return max(-(-entry_count // choose_rows_per_task(entry_count, max_entries)) - 1, 0).bit_length()


def make_index_entries(container: SlotTable | PlannedContainer) -> IndexEntries:
    """Return an entry for each slot of `container`, filled or not."""
    addresses = get_first_address(container.container_id) + np.arange(len(container.fingerprints))
    return IndexEntries(container.fingerprints, addresses, np.full(len(addresses), container.tier, np.int8))


class IndexView:
    """The committed index, split into `2 ** bits` buckets, or into its current number if that is larger."""

    def __init__(self, index: IndexState, bits: int, run_number: int, *, rewrite: bool = False) -> None:
        self.bits = max(bits, index.bits)
        self.bucket_count = 1 << self.bits
        self.rewrites_all = rewrite or self.bits > index.bits
        """If True, `write_bucket` must be called for every bucket."""
        self.invalid_addresses = Intervals.from_ranges(index.invalid_addresses)
        self._run_number = run_number
        self._added_bits = self.bits - index.bits
        self._files: dict[int, list[TableFile]] = defaultdict(list)
        for file in index.files:
            self._files[file.bucket].append(file)

    def look_up_fingerprints(
        self, repository: Repository, bucket: int, distinct: Fingerprints
    ) -> tuple[Ints, NDArray[np.int8]]:
        """Return the address and tier of the hottest, then newest, copy of each fingerprint.

        `distinct` must be sorted. A fingerprint that has no valid entry gets MISSING_ADDRESS.
        """
        addresses = np.full(len(distinct), MISSING_ADDRESS, np.int64)
        tiers = np.full(len(distinct), np.iinfo(np.int8).max, np.int8)
        keys = get_leading_words(distinct)
        for run in self._read_runs(repository, bucket, self._get_runs(bucket)):
            for rows, run_rows in find_matches(distinct, keys, run.fingerprints):
                address, tier, best_tier = run.addresses[run_rows], run.tiers[run_rows], tiers[rows]
                better = (tier < best_tier) | ((tier == best_tier) & (address > addresses[rows]))
                better &= ~self.invalid_addresses.contains(address)
                if not better.all():
                    rows, address, tier = rows[better], address[better], tier[better]
                addresses[rows], tiers[rows] = address, tier
        return addresses, tiers

    def read_bucket(self, repository: Repository, bucket: int) -> IndexEntries:
        """Return the valid entries of `bucket`, sorted by fingerprint."""
        return self._merge_runs(repository, bucket, self._get_runs(bucket), [])

    def write_bucket(self, repository: Repository, bucket: int, added: Sequence[IndexEntries]) -> BucketFiles:
        """Write `added` as a new run, merged with the newest runs if there are too many."""
        runs = self._get_runs(bucket)
        added_rows = sum(len(entries.addresses) for entries in added)
        kept_count = 0 if self.rewrites_all else _count_runs_to_keep(runs, added_rows)
        entries = self._merge_runs(repository, bucket, runs[kept_count:], added)
        files = runs[:kept_count]
        if len(entries.addresses):
            key = layout.make_table_file_key("index", self._run_number, repository.runtime.generate_name())
            files.append(write_index_run(repository.store, key, bucket, entries))
        return BucketFiles(bucket, tuple(files))

    def route_entries(self, entries: IndexEntries) -> Iterator[Message[IndexEntries]]:
        """Sort `entries` and send each bucket its share."""
        entries = entries.take(sort_fingerprints(entries.fingerprints).order)
        for bucket, rows in iter_bucket_slices(entries.fingerprints, self.bits):
            yield bucket, entries.slice_rows(rows.start, rows.stop)

    def update_state(self, index: IndexState, written: Iterable[BucketFiles]) -> None:
        """Record the results of `write_bucket` in `index`."""
        files = {bucket: tuple(runs) for bucket, runs in self._files.items()} if not self.rewrites_all else {}
        changed = dict(written)
        if self.rewrites_all and len(changed) != self.bucket_count:
            raise ColdfoldError(f"only {len(changed)} of {self.bucket_count} index buckets were written")
        all_files = tuple(file for _, runs in sorted((files | changed).items()) for file in runs)
        purged = self.invalid_addresses if self.rewrites_all else None
        index.replace_buckets(self.bits, all_files, purged=purged)

    def _get_runs(self, bucket: int) -> list[TableFile]:
        return self._files.get(bucket >> self._added_bits, [])

    def _read_runs(
        self, repository: Repository, bucket: int, files: Sequence[TableFile]
    ) -> Iterator[IndexEntries]:
        read_run = partial(read_index_run, repository.store)
        for run in repository.runtime.map(read_run, files, _READER_THREADS):
            if self._added_bits:
                rows = dict(iter_bucket_slices(run.fingerprints, self.bits)).get(bucket, slice(0, 0))
                run = run.slice_rows(rows.start, rows.stop)
            yield run

    def _merge_runs(
        self, repository: Repository, bucket: int, files: Sequence[TableFile], added: Sequence[IndexEntries]
    ) -> IndexEntries:
        valid = [
            run.filter(~self.invalid_addresses.contains(run.addresses))
            for run in self._read_runs(repository, bucket, files)
        ]
        if len(valid) == 1 and not added:
            return valid[0]
        entries = IndexEntries.concatenate([*valid, *added])
        order, fingerprints, _ = sort_fingerprints(entries.fingerprints, self.bits)
        return IndexEntries(fingerprints, entries.addresses.take(order), entries.tiers.take(order))


def _count_runs_to_keep(runs: Sequence[TableFile], added_rows: int) -> int:
    """Return how many old runs stay. Only runs of similar size merge, to bound write amplification."""
    kept_count, merged_rows = len(runs), added_rows
    if kept_count < MAX_RUNS:
        return kept_count
    while kept_count and (kept_count > MAX_RUNS - 2 or runs[kept_count - 1].row_count <= 2 * merged_rows):
        kept_count -= 1
        merged_rows += runs[kept_count].row_count
    return kept_count
