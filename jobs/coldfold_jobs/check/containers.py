"""Cross-checks recipes, the index, the containers table, slot tables and the object list of data/.

Stage 1 reads the recipes and the index, and routes their addresses to ranges of container ids. Stage 2 reads
the slot tables of each range and compares. No container is read.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldfold_common.errors import DamageError
from coldfold_jobs.check.findings import CheckFindings, Inspection, get_slot_addresses, record_damage
from coldfold_jobs.engines.base import Engine, Message, Pipeline, ToDriver
from coldfold_jobs.engines.routing import ContainerRanges, filter_by_type
from coldfold_jobs.fingerprints import get_leading_words
from coldfold_jobs.index import make_index_entries
from coldfold_jobs.inventory import format_size_error, list_containers, match_listing
from coldfold_jobs.recipe_parts import RecipePart, group_recipe_parts
from coldfold_storage import layout
from coldfold_storage.addresses import MAX_SLOTS, MISSING_ADDRESS, get_container_id, get_first_address
from coldfold_storage.arrays import Ints, find_group_starts
from coldfold_storage.containers import SlotTable, read_slot_table
from coldfold_storage.envelope import make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import UploadPlan
from coldfold_storage.recipes import ProcessedRecipe, UnprocessedRecipe
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import OpenPlan, SubmittedPart
from coldfold_storage.state import TableFile
from coldfold_storage.store.base import Store, get_stored_size
from coldfold_storage.tables.containers import ContainerColumns, ContainerRow
from coldfold_storage.tables.index import IndexEntries, read_index_run

MIN_RANGE_CONTAINERS = 1 << 11
MAX_RANGES = 256
"""Bounds the shuffle, in which each index file sends a message to each range."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _CheckContext(NamedTuple):
    ranges: ContainerRanges
    pending_ids: Intervals
    invalid_addresses: Intervals
    bucket_bits: int
    damaged_slots: Intervals
    scheduled_ids: Intervals
    """The containers that are scheduled for deletion."""
    is_table_complete: bool
    is_state_reconstructed: bool


class _RangeRows(NamedTuple):
    """One range of the containers table, and of the object list of data/."""

    recorded: ContainerColumns
    listed: ContainerColumns


class _IndexChecksums(NamedTuple):
    """For each container, an order-independent checksum of its index entries.

    The index is sorted by fingerprint and slot tables by address. Comparing sums avoids shuffling entries.
    """

    container_ids: Ints
    sums: NDArray[np.uint64]

    def sum_by_container(self) -> _IndexChecksums:
        order = np.argsort(self.container_ids)
        container_ids = self.container_ids.take(order)
        starts = find_group_starts(container_ids)
        return _IndexChecksums(container_ids[starts], np.add.reduceat(self.sums.take(order), starts))


type _RoutingInput = list[RecipePart] | TableFile | OpenPlan | SubmittedPart | Message[_RangeRows]
type _RangePayload = _RangeRows | _IndexChecksums | Intervals


def cross_check_containers(
    repository: Repository, engine: Engine, inspection: Inspection, scheduled_ids: Intervals
) -> list[CheckFindings]:
    """Run both stages. `scheduled_ids` are the containers that are scheduled for deletion."""
    state, recorded, listed = inspection.state, inspection.containers, list_containers(repository.store)
    ids = np.union1d(recorded.ids, listed.ids)
    ranges = ContainerRanges.from_ids(ids, max(MIN_RANGE_CONTAINERS, len(ids) // MAX_RANGES))
    row_pairs = zip(ranges.split_containers(recorded), ranges.split_containers(listed), strict=True)
    snapshots = state.snapshots.values()
    inputs: list[_RoutingInput] = [
        *group_recipe_parts(snapshots),
        *state.index.files,
        *state.plans,
        *(part for snapshot in snapshots if not snapshot.is_terminal for part in snapshot.manifest.parts),
        *enumerate(_RangeRows(*pair) for pair in row_pairs),
    ]
    context = _CheckContext(
        ranges=ranges,
        pending_ids=state.get_pending_containers(),
        invalid_addresses=Intervals.from_ranges(state.index.invalid_addresses),
        bucket_bits=state.index.bits,
        damaged_slots=Intervals.from_ranges(state.damaged_slots),
        scheduled_ids=scheduled_ids,
        is_table_complete=inspection.is_table_complete,
        is_state_reconstructed=inspection.is_state_reconstructed,
    )
    pipeline = Pipeline.from_inputs(inputs).add_stage(_read_and_route, context)
    return pipeline.add_stage(_check_range, context, len(ranges.first_ids)).run(repository, engine)


def read_recipe_copy(store: Store, part: RecipePart, key: str) -> ProcessedRecipe:
    """Read the copy `key` of a recipe part, which is the primary or its replica, without any fallback."""
    try:
        recipe = ProcessedRecipe.decode(part.state.key, store.get(key, 0, ProcessedRecipe.max_bytes))
    except DamageError as error:
        raise DamageError(key + str(error).removeprefix(key).removeprefix(part.state.key)) from error
    block_count, expected_count = int(recipe.extent_lengths.sum()), part.submitted.block_count
    if block_count != expected_count:
        raise make_corruption_error(key, f"it has {block_count} blocks, expected {expected_count}")
    return recipe


def _read_and_route(
    context: _CheckContext, repository: Repository, _: int, inputs: Sequence[_RoutingInput]
) -> Iterator[Message[_RangePayload] | ToDriver[CheckFindings]]:
    (source,), store, findings = inputs, repository.store, CheckFindings()
    if isinstance(source, TableFile):
        with record_damage(findings.damage, source.key):
            container_ids, sums = _read_index_checksums(context, store, source)
            for range_index, rows in context.ranges.route(container_ids):
                yield range_index, _IndexChecksums(container_ids[rows], sums[rows])
    elif isinstance(source, OpenPlan):
        with record_damage(findings.damage, source.key):
            UploadPlan.read(store, source.key)
    elif isinstance(source, SubmittedPart):
        with record_damage(findings.warnings, source.key):
            UnprocessedRecipe.read_part(store, source)
    elif isinstance(source, list):
        used = Intervals.union(repository.runtime.map(partial(_check_recipe, store, findings), source))
        used -= context.pending_ids.to_addresses()
        for range_index, rows in context.ranges.route(get_container_id(used.starts)):
            yield range_index, Intervals(used.starts[rows], used.ends[rows])
    else:
        yield source
    if findings.damage or findings.warnings:
        yield ToDriver(findings)


def _check_recipe(store: Store, findings: CheckFindings, part: RecipePart) -> Intervals:
    """Check both copies of a recipe part, and return the addresses that it uses."""
    primary_key = part.state.key
    keys, copies = (primary_key, layout.make_recipe_copy_key(primary_key)), []
    for key in keys:
        with record_damage(findings.damage, key):
            copies.append((key, read_recipe_copy(store, part, key)))
    if primary_key not in dict(copies):
        findings.faults[part.snapshot_id, primary_key] = findings.damage[primary_key]
    if not copies:
        return Intervals.from_ranges()
    key, recipe = copies[0]
    missing_count = int(recipe.extent_lengths[recipe.extent_starts == MISSING_ADDRESS].sum())
    if missing_count != part.state.missing_count:
        # A job that cannot read a recipe records all its blocks as missing.
        message = f"{key} has {missing_count} missing blocks, expected {part.state.missing_count}"
        findings.damage.setdefault(key, message)
    if not findings.damage.keys().isdisjoint(keys):
        findings.recipes_to_rewrite[part.snapshot_id, part.part_index] = key
    return recipe.get_stored_addresses()


def _read_index_checksums(context: _CheckContext, store: Store, file: TableFile) -> _IndexChecksums:
    """Check the order of an index file, and return the checksums of its confirmed containers."""
    entries = read_index_run(store, file)
    words = get_leading_words(entries.fingerprints)
    if unsorted_count := np.count_nonzero(words[1:] < words[:-1]):
        raise make_corruption_error(file.key, f"{unsorted_count} of its rows are out of order")
    first, last = (words[[0, -1]] >> np.uint64(64 - context.bucket_bits)).tolist()
    if not first == last == file.bucket:
        raise make_corruption_error(file.key, f"it spans buckets {first} to {last}, expected {file.bucket}")
    entries = entries.filter(~context.invalid_addresses.contains(entries.addresses))
    hashes = _hash_entries(entries)
    ids, sums = _IndexChecksums(get_container_id(entries.addresses), hashes).sum_by_container()
    is_confirmed = ~context.pending_ids.contains(ids)
    return _IndexChecksums(ids[is_confirmed], sums[is_confirmed])


def _hash_entries(entries: IndexEntries) -> NDArray[np.uint64]:
    hashes = (entries.addresses * 128 + entries.tiers).view(np.uint64)
    for word in entries.fingerprints.view("<u8").reshape(-1, 4).T:
        hashes *= _HASH_MULTIPLIER
        hashes ^= word
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _check_range(
    context: _CheckContext, repository: Repository, _: int, payloads: Sequence[_RangePayload]
) -> Iterator[ToDriver[CheckFindings]]:
    checker = _RangeChecker(context, repository.store, payloads)
    results = repository.runtime.map(checker.check_container, checker.container_ids)
    findings = CheckFindings().merge(filter(None, results))
    findings.is_index_inconsistent |= not set(checker.container_ids).issuperset(checker.index_sums)
    yield ToDriver(findings)


class _RangeChecker:
    """Compares each container of one range with the messages that stage 1 sent to that range."""

    def __init__(self, context: _CheckContext, store: Store, payloads: Sequence[_RangePayload]) -> None:
        ((recorded, listed),) = filter_by_type(_RangeRows, payloads)
        self._context, self._store, self._listed = context, store, listed
        self._used = Intervals.union(filter_by_type(Intervals, payloads))
        self._rows = {row.id: row for row in recorded.iter_rows()}
        self._matched_rows = set(recorded.select(match_listing(recorded, listed)).iter_rows())
        empty = _IndexChecksums(np.empty(0, np.int64), np.empty(0, np.uint64))
        columns = map(np.concatenate, zip(empty, *filter_by_type(_IndexChecksums, payloads), strict=True))
        indexed_ids, sums = _IndexChecksums(*columns).sum_by_container()
        self.index_sums = dict(zip(indexed_ids.tolist(), sums.tolist(), strict=True))
        # A container outside the table is garbage unless a recipe uses it or it is quarantined.
        quarantined_ids = context.damaged_slots.to_container_ids() & Intervals.from_points(listed.ids)
        live_ids = self._used.to_container_ids() | quarantined_ids
        self.container_ids: list[int] = np.union1d(recorded.ids, live_ids.to_points()).tolist()

    def check_container(self, container_id: int) -> CheckFindings | None:
        """Return the findings about one container, or None if there are none."""
        context, row = self._context, self._rows.get(container_id)
        key = layout.make_slot_table_key(container_id)
        used = get_slot_addresses(container_id) & self._used
        if row is None and context.scheduled_ids.contains(np.array([container_id]))[0]:
            message = f"a recipe uses {key}, which is scheduled for deletion"
            return CheckFindings(damage={key: message}, unreadable_slots=used)
        findings, table = CheckFindings(), None
        with record_damage(findings.damage, key):
            table = read_slot_table(self._store, container_id)
        if not table:
            findings.without_slot_table = Intervals.from_points([container_id])

        expected_row = self._derive_row(container_id, table)
        if expected_row != row:
            findings.corrected_rows[container_id] = expected_row
            if context.is_table_complete:
                findings.damage.setdefault(key, f"the containers table does not agree with {key}")
        self._check_size(expected_row, table, findings)
        invalid = used & context.damaged_slots
        has_valid_slots = container_id in self.index_sums
        if table:
            valid_addresses = self._check_index_entries(table, findings)
            has_valid_slots, is_used = len(valid_addresses) > 0, used.contains(valid_addresses)
            if np.count_nonzero(is_used) != used.count_points():
                invalid = used - Intervals.from_points(valid_addresses)
            if context.is_state_reconstructed:
                # Only the unreadable state recorded which unused slots had failed a check, so none is reused.
                findings.undecryptable_slots = Intervals.from_points(valid_addresses[~is_used])
        if invalid:
            findings.unreadable_slots |= invalid
            findings.damage.setdefault(key, f"recipes use {invalid.count_points()} invalid slots of {key}")
        if row and not used and not has_valid_slots:
            # Neither a recipe nor the index references it, so damage to it affects nothing.
            findings.damage, findings.unreadable_slots = {}, Intervals.from_ranges()
        is_intact = table and not (findings.damage or findings.corrected_rows or findings.actual_sizes)
        return None if is_intact and not findings.is_index_inconsistent else findings

    def _derive_row(self, container_id: int, table: SlotTable | None) -> ContainerRow:
        """Derive the expected row of the containers table from the slot table, or else the object list."""
        row = self._rows.get(container_id)
        described = table and (table.uploader, table.tier, len(table.sizes))
        if row and described in (None, (row.uploader, row.tier, row.slot_count)):
            return row
        listed = self._listed.select(self._listed.ids == container_id)
        listed_rows = [entry for entry in listed.iter_rows() if not table or entry.uploader == table.uploader]
        row = listed_rows[-1] if listed_rows else ContainerRow(container_id, layout.GC_UPLOADER, 0, 0.0, 0, 0)
        row = row._replace(slot_count=MAX_SLOTS)
        if table:
            row = ContainerRow.from_slot_table(table, row.created)
        if match_listing(ContainerColumns.from_rows([row]), listed)[0]:
            self._matched_rows.add(row)
        return row

    def _check_size(self, row: ContainerRow, table: SlotTable | None, findings: CheckFindings) -> None:
        if row in self._matched_rows:
            return
        # An object list may have gaps, so only a request for the key itself counts as evidence.
        key = layout.make_container_key(row.uploader, row.id)
        size_bytes = get_stored_size(self._store, key)
        if size_bytes == row.size_bytes:
            return
        findings.actual_sizes[row.id] = size_bytes
        findings.damage[key] = format_size_error(key, size_bytes, row.size_bytes)
        if size_bytes is None:
            findings.unreadable_slots = get_slot_addresses(row.id)
        else:
            findings.resized_containers = Intervals.from_points([row.id])
            if table:
                truncated_slots = np.flatnonzero((table.offsets[1:] > size_bytes) & (table.sizes > 0))
                findings.unreadable_slots = Intervals.from_points(get_first_address(row.id) + truncated_slots)
        findings.unreadable_slots -= self._context.damaged_slots

    def _check_index_entries(self, table: SlotTable, findings: CheckFindings) -> Ints:
        """Compare the valid slots of `table` with the index, and return their addresses."""
        entries = make_index_entries(table)
        is_valid = (table.sizes > 0) & ~self._context.damaged_slots.contains(entries.addresses)
        expected_sum = int(_hash_entries(entries)[is_valid].sum())
        findings.is_index_inconsistent = expected_sum != self.index_sums.get(table.container_id, 0)
        return entries.addresses[is_valid]
