"""Enumerates the processed recipe parts of snapshots, and groups them into tasks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from coldfold_jobs.engines.routing import group_by_weight
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.snapshots import PartState, Snapshot, SubmittedPart
from coldfold_storage.store.base import Store

MAX_TASK_BLOCKS = 1 << 24
MAX_TASK_PARTS = 512


class RecipePart(NamedTuple):
    """One part of a planned snapshot's recipe, with its entries in the manifest and the repository state."""

    snapshot_id: str
    part_index: int
    first_block: int
    """The index of its first block in the snapshot."""
    submitted: SubmittedPart
    state: PartState

    def read(self, store: Store) -> ProcessedRecipe:
        """Read the processed recipe, or its replica. Raise DamageError if neither is valid."""
        return ProcessedRecipe.read_part(store, self.state.key, self.submitted.block_count)


def iter_recipe_parts(*snapshots: Snapshot) -> Iterator[RecipePart]:
    """Yield the parts of `snapshots` in order. A snapshot that has not been planned has none."""
    for snapshot in snapshots:
        first_block = 0
        for part_index, state in enumerate(snapshot.parts):
            submitted = snapshot.manifest.parts[part_index]
            yield RecipePart(snapshot.id, part_index, first_block, submitted, state)
            first_block += submitted.block_count


def group_recipe_parts(snapshots: Iterable[Snapshot]) -> list[list[RecipePart]]:
    """Group the parts of `snapshots` in order, one group for each task."""
    parts = iter_recipe_parts(*snapshots)
    return group_by_weight(parts, lambda part: part.submitted.block_count, MAX_TASK_BLOCKS, MAX_TASK_PARTS)
