"""Maps findings to the snapshots that they affect, and to the blocks of those snapshots."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from coldfold_common.errors import DamageError
from coldfold_jobs.check.findings import EMPTY_INTERVALS, Inspection
from coldfold_jobs.engines.base import Engine, map_tasks
from coldfold_jobs.recipe_parts import RecipePart, group_recipe_parts, iter_recipe_parts
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS
from coldfold_storage.arrays import compute_offsets
from coldfold_storage.intervals import Intervals
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot


class AffectedSnapshot(NamedTuple):
    """A snapshot that cannot be restored completely, with its unreadable blocks and its faults by key."""

    snapshot: Snapshot
    blocks: Intervals
    faults: dict[str, str]

    @property
    def summary(self) -> str:
        unreadable = [f"{self.blocks.count_points():,} of its blocks cannot be read"] if self.blocks else []
        return "; ".join([*unreadable, *self.faults.values()])


def find_affected_snapshots(
    repository: Repository, engine: Engine, inspection: Inspection, verified_ids: Container[str] = ()
) -> list[AffectedSnapshot]:
    """Return the snapshots with new or recorded damage, except forgotten ones.

    `verified_ids` are the snapshots whose listings have just passed a check with the key.
    """
    snapshots = [s for s in inspection.state.snapshots.values() if s.forgotten_at is None]
    damaged = [snapshot for snapshot in snapshots if snapshot.state == "damaged"]
    unreadable = find_blocks_at(repository, engine, snapshots, inspection.findings.unreadable_slots)
    missing = find_blocks_at(repository, engine, damaged, Intervals.from_points([MISSING_ADDRESS]))
    new_faults: dict[str, dict[str, str]] = defaultdict(dict)
    for (snapshot_id, key), error in inspection.findings.faults.items():
        new_faults[snapshot_id][key] = error

    affected = []
    for snapshot in snapshots:
        faults = get_non_listing_faults(snapshot) if snapshot.id in verified_ids else snapshot.faults
        faults = faults | new_faults[snapshot.id]
        blocks = [by_id[snapshot.id] for by_id in (unreadable, missing) if snapshot.id in by_id]
        if faults or blocks:
            faulty_blocks = Intervals.from_ranges(
                (part.first_block, part.first_block + part.submitted.block_count)
                for part in iter_recipe_parts(snapshot)
                if part.state.key in faults
            )
            affected.append(AffectedSnapshot(snapshot, Intervals.union([faulty_blocks, *blocks]), faults))
    return affected


def get_non_listing_faults(snapshot: Snapshot) -> dict[str, str]:
    """Return the faults that remain once the listing of `snapshot` has passed a check with the key."""
    return {key: error for key, error in snapshot.faults.items() if not key.startswith(layout.LISTINGS)}


def find_blocks_at(
    repository: Repository, engine: Engine, snapshots: Iterable[Snapshot], addresses: Intervals
) -> dict[str, Intervals]:
    """Return by snapshot id the indexes of the blocks at `addresses`, which may include MISSING_ADDRESS."""
    groups = group_recipe_parts(snapshots) if addresses else []
    blocks_by_snapshot: dict[str, list[Intervals]] = defaultdict(list)
    for snapshot_id, blocks in map_tasks(repository, engine, _find_group_blocks, addresses, groups):
        blocks_by_snapshot[snapshot_id].append(blocks)
    return {snapshot_id: Intervals.union(blocks) for snapshot_id, blocks in blocks_by_snapshot.items()}


def _find_group_blocks(
    addresses: Intervals, repository: Repository, parts: list[RecipePart]
) -> Iterator[tuple[str, Intervals]]:
    def find_part_blocks(part: RecipePart) -> Intervals:
        try:
            recipe = part.read(repository.store)
        except DamageError:
            return EMPTY_INTERVALS
        extent_starts, extent_lengths = recipe.extent_starts, recipe.extent_lengths
        # All blocks of a missing extent have the same address.
        is_missing = extent_starts == MISSING_ADDRESS
        extent_ends = extent_starts + np.where(is_missing, 1, extent_lengths)
        extents, _, starts, ends = addresses.clip(extent_starts, extent_ends)
        first_blocks = part.first_block + compute_offsets(extent_lengths)[extents]
        indexes = first_blocks + starts - extent_starts[extents]
        lengths = np.where(is_missing[extents], extent_lengths[extents], ends - starts)
        return Intervals.from_bounds(indexes, indexes + lengths)

    for part, blocks in zip(parts, repository.runtime.map(find_part_blocks, parts), strict=True):
        if blocks:
            yield part.snapshot_id, blocks
