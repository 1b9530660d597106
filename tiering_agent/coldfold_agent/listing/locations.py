"""Maps a snapshot's blocks to the files that contain them, reading only the listing pages involved."""

from collections.abc import Iterator

import numpy as np

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import Entry
from coldfold_agent.listing.reader import Listing, OnDamage
from coldfold_storage.addresses import MISSING_ADDRESS
from coldfold_storage.arrays import Ints, find_group_starts
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.snapshots import Snapshot

type BlockLocation = tuple[Entry, int, int]
"""A file's entry, and the block's offset and length in that file."""


def locate_blocks(
    listing: Listing, block_indexes: Ints, on_damage: OnDamage
) -> Iterator[BlockLocation | None]:
    """Yield the location of each of `block_indexes`, or None if its listing page is damaged."""
    if not len(block_indexes):
        return
    first_blocks = _get_first_blocks(listing)
    page_indexes = first_blocks.searchsorted(block_indexes, "right") - 1
    starts = find_group_starts(page_indexes)
    groups = np.split(block_indexes - first_blocks[page_indexes], starts[1:])
    pages = listing.read_pages(page_indexes[starts].tolist(), on_damage)
    for entries, indexes in zip(pages, groups, strict=True):
        locations = [(entry, offset, length) for entry in entries for offset, length in entry.iter_blocks()]
        yield from [locations[index] if index < len(locations) else None for index in indexes.tolist()]


def iter_block_paths(
    listing: Listing, blocks: Intervals, on_damage: OnDamage, *, every_page: bool = False
) -> Iterator[bytes]:
    """Yield the path of each file that contains any of `blocks`, once and in listing order.

    `every_page` reads the other pages too, so that `on_damage` receives every damaged one.
    """
    first_blocks = _get_first_blocks(listing)
    end_blocks = np.append(first_blocks, listing.index.block_count)[1:]
    page_indexes = np.flatnonzero(blocks.overlaps(first_blocks, end_blocks) | every_page)
    previous_path = None
    for entries in listing.read_pages(page_indexes.tolist(), on_damage):
        starts = np.array([entry.first_block for entry in entries], np.int64)
        counts = np.array([entry.block_count for entry in entries], np.int64)
        for row in np.flatnonzero(blocks.overlaps(starts, starts + counts) & (counts > 0)).tolist():
            if entries[row].path != previous_path:
                yield (previous_path := entries[row].path)


def _get_first_blocks(listing: Listing) -> Ints:
    return np.array([page.first_block for page in listing.index.pages], np.int64)


def iter_lost_paths(agent: Agent, snapshot: Snapshot) -> Iterator[bytes]:
    """Yield the paths of the files that `snapshot` cannot restore, because blocks are missing or pending."""
    missing_blocks, first_block = [], 0
    for submitted, part in zip(snapshot.manifest.parts, snapshot.parts, strict=True):
        if part.missing_count or part.awaited_containers:
            recipe = ProcessedRecipe.read_part(agent.repository.store, part.key, submitted.block_count)
            indexes = np.flatnonzero(recipe.get_confirmed_addresses(part) == MISSING_ADDRESS)
            missing_blocks.append(Intervals.from_points(first_block + indexes))
        first_block += submitted.block_count
    listing, blocks = Listing(agent.keys, snapshot.manifest), Intervals.union(missing_blocks)
    yield from iter_block_paths(listing, blocks, lambda _, error: agent.progress.warn(str(error)))
