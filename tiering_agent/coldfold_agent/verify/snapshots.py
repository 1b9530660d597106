"""Verifies a snapshot's listing against its recipe, and finds the files that damage affects."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from coldfold_agent.blocks import open_block
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.entries import compute_digest, format_path
from coldfold_agent.listing.locations import iter_block_paths
from coldfold_agent.listing.pages import Page
from coldfold_agent.listing.reader import Listing
from coldfold_agent.restore.recipe import RecipeReader
from coldfold_common.errors import DamageError
from coldfold_storage.intervals import Intervals
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.base import Bytes


def can_decrypt_block(keys: UnlockedKeys, fingerprint: bytes, stored: Bytes) -> bool:
    """Return True if `stored` decrypts to content with `fingerprint`."""
    with suppress(DamageError):
        open_block(keys, fingerprint, stored)
        return True
    return False


def verify_listing(keys: UnlockedKeys, snapshot: Snapshot) -> Intervals:
    """Return the blocks of the entries whose digest differs from that of the recipe's fingerprints.

    Entries with a block that cannot be located are skipped. Raise DamageError if a page is unreadable.
    """
    listing, recipe = Listing(keys, snapshot.manifest), RecipeReader(keys.repository, snapshot)
    list(listing.iter_omissions())
    mismatches: list[tuple[int, int]] = []
    for page_entries in listing.read_pages(range(len(listing.index.pages))):
        if not (entries := [(entry, count) for entry in page_entries if (count := entry.block_count)]):
            continue
        first, end = entries[0][0].first_block, entries[-1][0].first_block + entries[-1][1]
        if not first < end <= snapshot.manifest.block_count:
            raise DamageError(
                f"the listing of snapshot {snapshot.id} names blocks {first} to {end}, but its recipe has "
                f"{snapshot.manifest.block_count}"
            )
        stored = recipe.locate_blocks(np.arange(first, end))
        fingerprints = stored.fingerprints.view(np.uint8).data
        for entry, block_count in entries:
            rows = range(entry.first_block - first, entry.first_block - first + block_count)
            is_located = not stored.errors or stored.errors.keys().isdisjoint(rows)
            if is_located and compute_digest(fingerprints[32 * rows.start : 32 * rows.stop]) != entry.digest:
                mismatches.append((entry.first_block, entry.first_block + block_count))
    return Intervals.from_ranges(mismatches)


def iter_affected_paths(
    keys: UnlockedKeys, snapshot: Snapshot, blocks: Intervals, *, every_page: bool
) -> Iterator[str]:
    """Yield the paths that use `blocks`. With `every_page`, add the path ranges of all unreadable pages."""
    unreadable: list[Page] = []
    with suppress(DamageError):
        listing = Listing(keys, snapshot.manifest)
        paths = iter_block_paths(
            listing, blocks, lambda page, _: unreadable.append(page), every_page=every_page
        )
        yield from map(format_path, paths)
        yield from (f"{format_path(page.first_path)} … {format_path(page.last_path)}" for page in unreadable)
        return
    yield "all of them: the listing is unreadable"
