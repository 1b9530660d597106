"""The four stages of BatchDedup, which give every block of a batch an address.

Tasks alternate between groups of recipe parts and buckets of the fingerprint index. A block that the index
lacks gets one owner, the first row whose source can supply it, and only the owner's plan uploads it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldfold_common.errors import DamageError
from coldfold_jobs.dedup.messages import (
    AddressPatch,
    DedupBatch,
    DuplicateReferences,
    LookupRequest,
    LookupResult,
    PartTask,
    ReferenceCodes,
    RepeatedRows,
    UnpatchedExtents,
    UnreadablePart,
    WrittenPlan,
    WrittenRecipe,
    decode_new_blocks,
    encode_new_blocks,
)
from coldfold_jobs.engines.base import Engine, Message, Pipeline, ToDriver
from coldfold_jobs.engines.routing import filter_by_type, split_by_destination
from coldfold_jobs.fingerprints import iter_bucket_slices, sort_fingerprints
from coldfold_jobs.index import BucketFiles
from coldfold_placement.demand import merge_demand_groups
from coldfold_placement.packing import pack_blocks, take_container_ids
from coldfold_placement.tiers import choose_hotter_copy_tiers, choose_tiers
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, from_extents, get_first_address, to_extents
from coldfold_storage.arrays import (
    FINGERPRINT_DTYPE,
    Fingerprints,
    Ints,
    Mask,
    compute_offsets,
    expand_ranges,
    mark_group_starts,
)
from coldfold_storage.plans import UploadPlan
from coldfold_storage.recipes import (
    SIZE_UNIT_BYTES,
    ProcessedRecipe,
    filter_missing_blocks,
    sum_size_units,
    write_part,
)
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import SubmittedPart
from coldfold_storage.tables.index import IndexEntries

MIN_STORED_RATIO = 1 / 8
"""The sampled compression ratio may not hold for the new blocks, and agents build containers in memory."""
_NEW = -1
"""The stored tier of a block that is not stored."""

type _BucketInput = LookupRequest | RepeatedRows
type _PackInput = LookupResult | DuplicateReferences | RepeatedRows
type _WriteInput = UnpatchedExtents | AddressPatch | RepeatedRows | IndexEntries | None
"""None makes a bucket that has no new entries rewrite its index runs."""


def run_stages(
    repository: Repository, engine: Engine, batch: DedupBatch, index_row_count: int
) -> list[UnreadablePart | WrittenPlan | WrittenRecipe | BucketFiles]:
    """Write the upload plans, processed recipes and index runs of `batch`, and return their descriptions."""
    group_count, bucket_count = len(batch.groups), batch.index.bucket_count
    block_count = sum(tasks[-1].rows.stop for tasks in batch.groups)
    return (
        Pipeline.from_inputs([None] * group_count)
        .add_stage(_partition_fingerprints, batch, group_count, block_count)
        .add_stage(_resolve_fingerprints, batch, bucket_count, block_count + index_row_count // 4)
        .add_stage(_pack_new_blocks, batch, group_count, block_count)
        .add_stage(_write_recipes_and_index, batch, group_count + bucket_count, block_count)
        .run(repository, engine)
    )


def get_stored_to_source_ratio(part: SubmittedPart) -> float:
    """Return the expected ratio of stored bytes to source bytes for the blocks of `part`."""
    return max(part.stored_ratio, MIN_STORED_RATIO)


def _partition_fingerprints(
    batch: DedupBatch, repository: Repository, group: int, _inputs: Sequence[None]
) -> Iterator[Message[_BucketInput] | ToDriver[UnreadablePart]]:
    """Stage 1, by group: read the recipes, and send each bucket its fingerprints."""
    code_type = np.min_scalar_type(2 * len(batch.allows_hotter_copies))

    def read_blocks(task: PartTask) -> LookupRequest | UnreadablePart:
        try:
            blocks = task.read_blocks(repository.store)
        except DamageError as error:
            return UnreadablePart(task.snapshot_index, str(error))
        references = np.full(len(blocks.units), 2 * task.snapshot_index, code_type)
        if blocks.unavailable_at_source is not None:
            references += blocks.unavailable_at_source
        rows = np.arange(task.rows.start, task.rows.start + len(references), dtype=np.uint32)
        return LookupRequest(group, blocks.fingerprints, rows, references)

    results = list(repository.runtime.map(read_blocks, batch.groups[group]))
    yield from map(ToDriver, filter_by_type(UnreadablePart, results))
    (_, fingerprints, rows, references), repeats = _sort_and_reduce(group, results)
    # Sent even if empty, so that the group has a task in the later stages.
    yield group % batch.index.bucket_count, repeats
    for bucket, selected in iter_bucket_slices(fingerprints, batch.index.bits):
        yield bucket, LookupRequest(group, fingerprints[selected], rows[selected], references[selected])


def _sort_and_reduce(group: int, results: Sequence[object]) -> tuple[LookupRequest, RepeatedRows]:
    """Sort by fingerprint and remove repeats, so that a very frequent block overloads no bucket."""
    no_rows = np.empty(0, np.uint32)
    empty = LookupRequest(group, np.empty(0, FINGERPRINT_DTYPE), no_rows, np.empty(0, np.uint8))
    parts = [empty, *filter_by_type(LookupRequest, results)]
    order, fingerprints, is_sent = sort_fingerprints(np.concatenate([part.fingerprints for part in parts]))
    rows = np.concatenate([part.rows for part in parts]).take(order)
    references = np.concatenate([part.reference_codes for part in parts]).take(order)
    if is_sent.all():
        return LookupRequest(group, fingerprints, rows, references), RepeatedRows(group, no_rows, no_rows)
    is_sent |= mark_group_starts(references)
    requested, repeated = np.flatnonzero(is_sent), np.flatnonzero(~is_sent)
    request = LookupRequest(group, fingerprints.take(requested), rows[requested], references[requested])
    return request, RepeatedRows(group, rows[repeated], request.rows[np.cumsum(is_sent)[repeated] - 1])


class _References(NamedTuple):
    """The rows that reference each distinct fingerprint: `counts` of them from `starts`, in batch order."""

    snapshots: ReferenceCodes
    starts: Ints
    counts: Ints


def _resolve_fingerprints(
    batch: DedupBatch, repository: Repository, bucket: int, payloads: Sequence[_BucketInput]
) -> Iterator[Message[_PackInput]]:
    """Stage 2, by bucket: find each fingerprint in the index, or choose its owner and its tier."""
    for repeats in filter_by_type(RepeatedRows, payloads):
        yield repeats.group, repeats
    requests = sorted(filter_by_type(LookupRequest, payloads), key=lambda request: request.group)
    if not requests:
        return
    offsets = compute_offsets(np.array([len(request.rows) for request in requests]))
    order, fingerprints, is_first = sort_fingerprints(
        np.concatenate([request.fingerprints for request in requests]), batch.index.bits
    )
    codes = np.concatenate([request.reference_codes for request in requests]).take(order)
    starts = np.flatnonzero(is_first)
    references = _References(codes >> 1, starts, np.diff(starts, append=len(order)))
    is_shared = len(starts) < len(order)
    values, stored_tiers = batch.index.look_up_fingerprints(
        repository, bucket, fingerprints.take(starts) if is_shared else fingerprints
    )

    owners = _find_owners(starts, (codes & 1).astype(np.bool_))
    is_owned = _plan_uploads(batch, references, owners, values, stored_tiers)

    if is_shared:
        distinct_indexes = np.cumsum(is_first) - 1
        values = values[distinct_indexes]
        is_duplicate = is_owned[distinct_indexes] & (owners[distinct_indexes] != np.arange(len(order)))
        duplicates = np.flatnonzero(is_duplicate)
        values[duplicates] = MISSING_ADDRESS
        batch_rows = np.concatenate(
            [request.rows + batch.group_first_rows[request.group] for request in requests]
        ).take(order)
        owner_rows = batch_rows[owners[distinct_indexes[duplicates]]]
        for group, selected in split_by_destination(batch.find_groups(owner_rows)):
            rows = (owner_rows[selected] - batch.group_first_rows[group]).astype(np.uint32)
            yield group, DuplicateReferences(rows, batch_rows[duplicates[selected]])

    unsorted_values = np.empty_like(values)
    unsorted_values[order] = values
    for request, offset in zip(requests, offsets, strict=True):
        request_values = unsorted_values[offset : offset + len(request.rows)]
        yield request.group, LookupResult(bucket, request.rows, request_values)


def _find_owners(starts: Ints, is_unavailable: Mask) -> Ints:
    """Return each fingerprint's first row whose source can supply it, or the row count if there is none."""
    if not is_unavailable.any():
        return starts
    row_count = len(is_unavailable)
    return np.minimum.reduceat(np.where(is_unavailable, row_count, np.arange(row_count)), starts)


def _plan_uploads(
    batch: DedupBatch, references: _References, owners: Ints, values: Ints, stored_tiers: NDArray[np.int8]
) -> Mask:
    """Replace the `values` of blocks that must be uploaded with their codes, and return a mask of them."""
    has_owner = owners < len(references.snapshots)
    is_owned: Mask = (values == MISSING_ADDRESS) & has_owner
    new = np.flatnonzero(is_owned)
    if len(batch.policy.classes) == 1:
        values[new] = encode_new_blocks(np.zeros(1, np.int8), is_copy=False)
        return is_owned
    cold = np.flatnonzero((values != MISSING_ADDRESS) & (stored_tiers > 0) & has_owner)
    new_tiers = _choose_block_tiers(batch, references, new, np.full(len(new), _NEW, np.int8))
    values[new] = encode_new_blocks(new_tiers, is_copy=False)

    tiers = _choose_block_tiers(batch, references, cold, stored_tiers[cold])
    hotter = np.flatnonzero(tiers < stored_tiers[cold])
    hotter = hotter[batch.allows_hotter_copies[references.snapshots[owners[cold[hotter]]]]]
    values[cold[hotter]] = encode_new_blocks(tiers[hotter], is_copy=True)
    is_owned[cold[hotter]] = True
    return is_owned


def _choose_block_tiers(
    batch: DedupBatch, references: _References, chosen: Ints, stored_tiers: NDArray[np.int8]
) -> NDArray[np.int8]:
    """Return the best tier for the distinct fingerprints `chosen`, which are all new or all stored."""
    starts, counts = references.starts[chosen], references.counts[chosen]
    snapshots = references.snapshots[starts].astype(np.int64)

    def choose_group_tiers(snapshot_indexes: Ints, group_starts: Ints, current: Ints) -> NDArray[np.int8]:
        demand = merge_demand_groups(batch.demand.take(snapshot_indexes), group_starts)
        block_bytes = batch.mean_stored_bytes[snapshot_indexes[group_starts]]
        if (current == _NEW).all():
            return choose_tiers(batch.policy, demand, block_bytes)
        return choose_hotter_copy_tiers(batch.policy, demand, block_bytes, current)

    # Most blocks have one reference, and then the tier depends only on the snapshot and the stored tier.
    width = len(batch.policy.classes) + 1
    cases = snapshots * width + (stored_tiers - _NEW)
    seen = np.flatnonzero(np.bincount(cases))
    by_case = np.zeros(len(batch.mean_stored_bytes) * width, np.int8)
    by_case[seen] = choose_group_tiers(seen // width, np.arange(len(seen)), seen % width + _NEW)
    tiers: NDArray[np.int8] = by_case[cases]

    shared = np.flatnonzero(counts > 1)
    if len(shared):
        counts = counts[shared]
        snapshot_indexes = references.snapshots[expand_ranges(starts[shared], counts)].astype(np.int64)
        is_start = np.zeros(len(snapshot_indexes), np.bool_)
        is_start[compute_offsets(counts)] = True
        distinct = is_start | mark_group_starts(snapshot_indexes)
        current = stored_tiers[shared].astype(np.int64)
        group_starts = np.flatnonzero(is_start[distinct])
        tiers[shared] = choose_group_tiers(snapshot_indexes[distinct], group_starts, current)
    return tiers


def _pack_new_blocks(
    batch: DedupBatch, repository: Repository, group: int, payloads: Sequence[_PackInput]
) -> Iterator[Message[_WriteInput] | ToDriver[WrittenPlan]]:
    """Stage 3, by group: pack the new blocks into containers in file order, and write the upload plans."""
    tasks, results = batch.groups[group], filter_by_type(LookupResult, payloads)
    row_count = tasks[-1].rows.stop
    values = np.full(row_count, MISSING_ADDRESS, np.int64)
    for result in results:
        values[result.rows] = result.values
    fingerprints, tiers = np.empty(row_count, FINGERPRINT_DTYPE), np.empty(row_count, np.int8)

    owning_tasks = [task for task in tasks if (values[task.rows] < MISSING_ADDRESS).any()]
    write_plan = partial(_write_plan, batch, repository, values, fingerprints, tiers)
    yield from map(ToDriver, repository.runtime.map(write_plan, owning_tasks))

    for result in results:
        rows = result.rows[result.values < MISSING_ADDRESS].astype(np.int64)
        if len(rows):
            yield len(batch.groups) + result.bucket, IndexEntries(fingerprints, values, tiers).take(rows)
    if batch.index.rewrites_all:
        for bucket in range(group, batch.index.bucket_count, len(batch.groups)):
            yield len(batch.groups) + bucket, None

    if duplicates := filter_by_type(DuplicateReferences, payloads):
        owner_rows, batch_rows = map(np.concatenate, zip(*duplicates, strict=True))
        for other_group, selected in split_by_destination(batch.find_groups(batch_rows)):
            rows = (batch_rows[selected] - batch.group_first_rows[other_group]).astype(np.uint32)
            yield other_group, AddressPatch(rows, values[owner_rows[selected]])
    yield group, UnpatchedExtents(*to_extents(values))
    yield from ((group, repeats) for repeats in filter_by_type(RepeatedRows, payloads))


def _write_plan(
    batch: DedupBatch,
    repository: Repository,
    values: Ints,
    fingerprints: Fingerprints,
    tiers: NDArray[np.int8],
    task: PartTask,
) -> WrittenPlan:
    """Write the upload plan of `task`, and fill its rows of `values`, `fingerprints` and `tiers`."""
    blocks = task.read_blocks(repository.store)
    values, tiers = values[task.rows], tiers[task.rows]
    fingerprints[task.rows][: len(blocks.units)] = blocks.fingerprints
    new = np.flatnonzero(values < MISSING_ADDRESS)
    new_tiers, copy_count = decode_new_blocks(values[new])
    tiers[new] = new_tiers

    rows_by_tier = [new[new_tiers == tier] for tier in range(len(batch.policy.classes))]
    unit_bytes = SIZE_UNIT_BYTES * get_stored_to_source_ratio(task.submitted)

    def count_slots(rows: Ints) -> Ints:
        sizes_bytes = (blocks.units[rows] * unit_bytes).astype(np.int64)
        return np.diff(pack_blocks(batch.policy, sizes_bytes), append=len(rows))

    slot_counts = np.concatenate([count_slots(rows) for rows in rows_by_tier if len(rows)])
    ids = take_container_ids(task.container_ids, len(slot_counts), task.submitted.key)
    rows = np.concatenate(rows_by_tier)
    values[rows] = expand_ranges(get_first_address(np.arange(ids.start, ids.stop)), slot_counts)

    key = layout.make_run_object_key(batch.run_number, "plan", repository.runtime.generate_name())
    UploadPlan.from_columns(
        ids.start,
        slot_counts,
        tiers[rows[compute_offsets(slot_counts)]],
        rows if blocks.positions is None else blocks.positions[rows],
        fingerprints[task.rows].take(rows),
    ).write(repository.store, key)
    return WrittenPlan(
        snapshot_index=task.snapshot_index,
        part_index=task.part_index,
        key=key,
        containers=[(ids.start, ids.stop)],
        block_count=len(rows),
        copy_count=copy_count,
        size_bytes=sum_size_units(blocks.units[new]),
    )


def _write_recipes_and_index(
    batch: DedupBatch, repository: Repository, task_index: int, payloads: Sequence[_WriteInput]
) -> Iterator[ToDriver[WrittenRecipe | UnreadablePart | BucketFiles]]:
    """Stage 4: groups write their processed recipes, and buckets their new index runs."""
    if (bucket := task_index - len(batch.groups)) >= 0:
        yield ToDriver(batch.index.write_bucket(repository, bucket, filter_by_type(IndexEntries, payloads)))
        return
    (extents,) = filter_by_type(UnpatchedExtents, payloads)
    (repeats,) = filter_by_type(RepeatedRows, payloads)
    addresses = from_extents(*extents)
    for patch in filter_by_type(AddressPatch, payloads):
        addresses[patch.rows] = patch.addresses
    addresses[repeats.rows] = addresses[repeats.lookup_rows]
    write_recipe = partial(_write_recipe, batch, repository, addresses)
    yield from map(ToDriver, filter(None, repository.runtime.map(write_recipe, batch.groups[task_index])))


def _write_recipe(
    batch: DedupBatch, repository: Repository, addresses: Ints, task: PartTask
) -> WrittenRecipe | UnreadablePart | None:
    """Write the processed recipe of `task`. Return None if a planned part has gained no address."""
    store, part_addresses = repository.store, addresses[task.rows]
    if task.processed_key is None:
        recipe = ProcessedRecipe.from_addresses(part_addresses)
    elif np.all(part_addresses == MISSING_ADDRESS):
        return None
    else:
        try:
            old_recipe = ProcessedRecipe.read_part(store, task.processed_key, task.submitted.block_count)
        except DamageError as error:
            return UnreadablePart(task.snapshot_index, str(error))
        patched = old_recipe.expand_addresses()
        positions = filter_missing_blocks(patched, old_recipe.requested).positions
        patched[positions] = part_addresses[: len(positions)]
        recipe = ProcessedRecipe.from_addresses(patched, old_recipe.requested)
    key = layout.make_run_object_key(batch.run_number, "recipe", repository.runtime.generate_name())
    state = write_part(store, key, recipe, batch.pending)
    return WrittenRecipe(task.snapshot_index, task.part_index, state)
