"""Copies live blocks into new containers in their old order, and writes recipes with the new addresses.

It copies ciphertext, so it needs no key.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_jobs.engines.base import Engine, map_tasks
from coldfold_jobs.engines.routing import group_by_weight
from coldfold_jobs.gc.mark import read_root_recipe
from coldfold_jobs.gc.plan import ContainerRewrite
from coldfold_jobs.gc.remap import Moves, Remap
from coldfold_jobs.recipe_parts import RecipePart, group_recipe_parts
from coldfold_jobs.run import JobRun
from coldfold_placement.charges import compute_max_gap_bytes
from coldfold_placement.packing import (
    CONTAINERS_PER_REWRITE_TASK,
    count_ids_to_reserve,
    pack_blocks,
    take_container_ids,
)
from coldfold_storage import layout
from coldfold_storage.addresses import get_first_address, get_slot_index
from coldfold_storage.arrays import Fingerprints, Ints, Tiers, expand_ranges
from coldfold_storage.containers import build_container, read_slot_table
from coldfold_storage.envelope import compute_checksum, make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.lease import MAX_CONTAINERS_WRITTEN
from coldfold_storage.ranged_reads import coalesce_ranges
from coldfold_storage.repository import Repository
from coldfold_storage.tables.containers import ContainerRow

MAX_TASK_CONTAINERS = 256
_TRANSFER_THREADS = 4


class _RewriteTask(NamedTuple):
    rewrites: list[ContainerRewrite]
    container_ids: range
    is_first: bool


class RewriteResult(NamedTuple):
    """One task's result: the ids of the containers that it copied, and the containers that it wrote."""

    old: list[int]
    new: list[ContainerRow]
    moves: Moves
    problems: list[str]


class _LiveBlocks(NamedTuple):
    addresses: Ints
    fingerprints: Fingerprints
    tiers: Tiers
    blocks: list[memoryview]


class _RepointContext(NamedTuple):
    run_number: int
    remaps: Sequence[Remap]
    removed: Intervals


def rewrite_containers(
    run: JobRun, engine: Engine, rewrites: list[ContainerRewrite], deadline: float
) -> tuple[list[RewriteResult], bool]:
    """Execute `rewrites`, and return the results and whether every task ran.

    Only the first task may start after `deadline`, and at most MAX_CONTAINERS_WRITTEN ids are reserved.
    """
    task_bytes = CONTAINERS_PER_REWRITE_TASK * run.policy.container_bytes
    groups = group_by_weight(rewrites, lambda rewrite: rewrite.live_bytes, task_bytes, MAX_TASK_CONTAINERS)
    tasks: list[_RewriteTask] = []
    available_id_count = MAX_CONTAINERS_WRITTEN
    for group in groups:
        block_count = sum(int((rewrite.ends - rewrite.starts).sum()) for rewrite in group)
        id_count = count_ids_to_reserve(run.policy, block_count, sum(r.live_bytes + 1 for r in group))
        if (available_id_count := available_id_count - id_count) < 0:
            break
        tasks.append(_RewriteTask(group, run.reserve_container_ids(id_count), is_first=not tasks))
    results = map_tasks(run.repository, engine, _rewrite_group, deadline, tasks)
    return results, len(results) == len(groups)


def _rewrite_group(deadline: float, repository: Repository, task: _RewriteTask) -> Iterator[RewriteResult]:
    """Copy one group of containers. The result goes to the driver, so it may differ between attempts."""
    if repository.runtime.now() > deadline and not task.is_first:
        return
    policy = repository.config.policy
    reads = repository.runtime.map(partial(_read_live_blocks, repository), task.rewrites, _TRANSFER_THREADS)
    live_blocks, problems = dict[int, _LiveBlocks](), list[str]()
    for rewrite, result in zip(task.rewrites, reads, strict=True):
        if isinstance(result, DamageError):
            problems.append(f"{result}: run `coldfold check --checksums`")
        else:
            live_blocks[rewrite.container] = result
    if not live_blocks:
        yield RewriteResult([], [], Moves.concatenate([]), problems)
        return
    addresses, fingerprints, tiers = (
        np.concatenate([live[column] for live in live_blocks.values()]) for column in range(3)
    )
    blocks = [block for live in live_blocks.values() for block in live.blocks]
    sizes = np.array(list(map(len, blocks)))
    contents = [
        rows[start:end]
        for rows in (np.flatnonzero(tiers == tier) for tier in np.unique(tiers))
        for start, end in pairwise([*pack_blocks(policy, sizes[rows]), len(rows)])
    ]
    ids = take_container_ids(task.container_ids, len(contents), f"rewriting container {min(live_blocks):x}")

    def write_container(id_and_rows: tuple[int, Ints]) -> ContainerRow:
        container, rows = id_and_rows
        tier = int(tiers[rows[0]])
        table, data = build_container(
            container, layout.GC_UPLOADER, tier, fingerprints[rows], [blocks[row] for row in rows]
        )
        repository.store.create(table.container_key, data, policy.get_class_label(tier))
        repository.store.create(layout.make_slot_table_key(container), table.encoded)
        return ContainerRow.from_slot_table(table, repository.runtime.now())

    new = list(repository.runtime.map(write_container, zip(ids, contents, strict=True), _TRANSFER_THREADS))
    old_addresses = addresses[np.concatenate(contents)]
    new_addresses = expand_ranges(get_first_address(np.array(ids)), np.array(list(map(len, contents))))
    moves = Moves.concatenate([Moves(old_addresses, new_addresses, np.ones(len(blocks), np.int64))])
    yield RewriteResult(list(live_blocks), new, moves, problems)


def _read_live_blocks(repository: Repository, rewrite: ContainerRewrite) -> _LiveBlocks | DamageError:
    """Read the live blocks of a container. If any is corrupt, return the error, so that it stays."""
    policy, counts = repository.config.policy, rewrite.ends - rewrite.starts
    addresses = expand_ranges(rewrite.starts, counts)
    slots = get_slot_index(addresses)
    blocks = []
    try:
        table = read_slot_table(repository.store, rewrite.container)
        starts, ends = table.offsets[slots], table.offsets[slots + 1]
        gap_bytes = compute_max_gap_bytes(policy, table.tier, policy.gc_pays_egress)
        for request in coalesce_ranges(starts, ends, gap_bytes):
            offset = int(starts[request][0])
            data = memoryview(repository.store.get(table.container_key, offset, int(ends[request][-1])))
            # Copied if the range is mostly garbage, so that the task holds little more than its live bytes.
            is_sparse = 2 * (ends[request] - starts[request]).sum() < len(data)
            bounds = np.column_stack([slots[request], starts[request] - offset, ends[request] - offset])
            for slot, start, stop in bounds.tolist():
                block = data[start:stop]
                if not table.is_intact(slot, block):
                    actual, expected = compute_checksum(block), int(table.checksums[slot])
                    reason = f"slot {slot} has checksum {actual:x}, expected {expected:x}"
                    raise make_corruption_error(table.container_key, reason)
                blocks.append(memoryview(bytes(block)) if is_sparse else block)
    except DamageError as error:
        return error
    return _LiveBlocks(addresses, table.fingerprints[slots], np.repeat(rewrite.tiers, counts), blocks)


def repoint_recipes(run: JobRun, engine: Engine, remaps: Sequence[Remap], removed: Intervals) -> None:
    """Apply `remaps` to every recipe. Raise ColdfoldError if one still uses a `removed` address."""
    snapshots, context = run.state.snapshots, _RepointContext(run.number, remaps, removed)
    groups = group_recipe_parts(snapshots.values())
    for part, key in map_tasks(run.repository, engine, _repoint_group, context, groups):
        snapshots[part.snapshot_id].parts[part.part_index] = replace(part.state, key=key)


def _repoint_group(
    context: _RepointContext, repository: Repository, parts: list[RecipePart]
) -> Iterator[tuple[RecipePart, str]]:
    def repoint_part(part: RecipePart) -> tuple[RecipePart, str] | None:
        old_recipe = recipe = read_root_recipe(repository.store, part)
        for remap in context.remaps:
            recipe = remap.apply_to_recipe(recipe)
        if used := recipe.get_stored_addresses() & context.removed:
            raise ColdfoldError(
                f"{part.state.key} still uses {used.count_points()} slots that GC would delete, "
                "so nothing was changed"
            )
        if recipe is old_recipe:
            return None
        key = layout.make_run_object_key(context.run_number, "recipe", repository.runtime.generate_name())
        recipe.write(repository.store, key)
        return part, key

    return filter(None, repository.runtime.map(repoint_part, parts))
