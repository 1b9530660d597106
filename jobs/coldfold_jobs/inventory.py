"""Compares the containers table and manifests with the store's object lists. It reads no object."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, starmap
from typing import NamedTuple

import numpy as np

from coldfold_common.errors import NotFoundError
from coldfold_storage import layout
from coldfold_storage.arrays import Ints, Mask
from coldfold_storage.envelope import make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.base import ObjectInfo, Store
from coldfold_storage.tables.containers import ContainerColumns

_BATCH_OBJECTS = 1 << 16


class ListingPart(NamedTuple):
    """One object of a snapshot's encrypted listing, as the manifest describes it."""

    snapshot_id: str
    key: str
    size_bytes: int
    checksum: int | None


def build_inventory(
    store: Store, containers: ContainerColumns, pending: Intervals, next_container_id: int
) -> tuple[Intervals, list[ObjectInfo]]:
    """List data/ and slots/ in batches, and return the ids of the faulty `containers`, and the orphans.

    A faulty container is missing, resized or without a slot table. An orphan is neither known nor `pending`.
    An id from `next_container_id` on is not an orphan: a key that may be used later must never be deleted.
    """
    is_stored, has_slot_table = np.zeros((2, len(containers.ids)), np.bool_)
    orphans: list[ObjectInfo] = []
    for prefix in (layout.DATA, layout.SLOTS):
        for objects, ids in iter_container_batches(store, prefix):
            rows, is_known = _find_rows(containers, ids)
            is_orphan = ~is_known & ~pending.contains(ids) & (ids < next_container_id)
            orphans += (objects[index] for index in np.flatnonzero(is_orphan))
            if prefix == layout.DATA:
                is_stored |= match_listing(containers, _to_columns(objects, ids))
            else:
                has_slot_table[rows[is_known]] = True
    return Intervals.from_points(containers.ids[~(is_stored & has_slot_table)]), orphans


def iter_container_batches(store: Store, prefix: str) -> Iterator[tuple[list[ObjectInfo], Ints]]:
    """Yield the containers or slot tables under `prefix` in batches, with their container ids."""
    parsed = ((info, layout.parse_container_id(info.key)) for info in store.list(prefix))
    for batch in batched((pair for pair in parsed if pair[1] is not None), _BATCH_OBJECTS, strict=False):
        yield [info for info, _ in batch], np.array([container_id for _, container_id in batch], np.int64)


def list_containers(store: Store, prefix: str = layout.DATA) -> ContainerColumns:
    """Return the containers under `prefix`. Their tiers and slot counts, which are not listed, are 0."""
    return ContainerColumns.concatenate(starmap(_to_columns, iter_container_batches(store, prefix)))


def match_listing(containers: ContainerColumns, listed: ContainerColumns) -> Mask:
    """Return, by row of `containers`, whether `listed` has its id with the same uploader and size."""
    rows, is_known = _find_rows(containers, listed.ids)
    rows, listed = rows[is_known], listed.select(is_known)
    is_equal = containers.uploaders[rows] == listed.uploaders
    is_equal &= containers.sizes_bytes[rows] == listed.sizes_bytes
    is_listed = np.zeros(len(containers.ids), np.bool_)
    is_listed[rows[is_equal]] = True
    return is_listed


def list_sizes(store: Store, prefix: str) -> dict[str, int]:
    """Return the size of each object under `prefix`, by key."""
    return {info.key: info.size_bytes for info in store.list(prefix)}


def iter_listing_parts(snapshots: Iterable[Snapshot]) -> Iterator[ListingPart]:
    """Yield the listing parts of `snapshots`, except failed ones."""
    for manifest in (snapshot.manifest for snapshot in snapshots if snapshot.state != "failed"):
        checksums = dict(enumerate(manifest.listing_checksums))
        for part_index, size_bytes in enumerate(manifest.listing_bytes):
            key = layout.make_listing_part_key(manifest.system, manifest.id, part_index)
            yield ListingPart(manifest.id, key, size_bytes, checksums.get(part_index))


def find_listing_size_errors(
    store: Store, snapshot: Snapshot, listed_sizes: Mapping[str, int] | None = None
) -> dict[str, str]:
    """Return an error by key for each listing part of `snapshot` that is missing or has another size.

    It makes no request if all parts match `listed_sizes`. Otherwise it lists the snapshot's prefix, because
    the jobs' role may not read these objects.
    """
    parts = list(iter_listing_parts([snapshot]))
    if all((listed_sizes or {}).get(part.key) == part.size_bytes for part in parts):
        return {}
    sizes = list_sizes(store, layout.make_listing_prefix(snapshot.system, snapshot.id))
    return {
        part.key: format_size_error(part.key, sizes.get(part.key), part.size_bytes)
        for part in parts
        if sizes.get(part.key) != part.size_bytes
    }


def format_size_error(key: str, size_bytes: int | None, expected_bytes: int) -> str:
    """Return the message for an object with the wrong size, or a missing one if `size_bytes` is None."""
    if size_bytes is None:
        return str(NotFoundError(key))
    return str(make_corruption_error(key, f"it has {size_bytes:,} bytes, expected {expected_bytes:,}"))


def _find_rows(containers: ContainerColumns, ids: Ints) -> tuple[Ints, Mask]:
    """Return the row of each of `ids` in `containers`, and whether that row exists."""
    rows = np.searchsorted(containers.ids, ids)
    return rows, np.searchsorted(containers.ids, ids, "right") > rows


def _to_columns(objects: list[ObjectInfo], ids: Ints) -> ContainerColumns:
    return ContainerColumns(
        ids=ids,
        uploaders=np.array([sys.intern(info.key.split("/")[1]) for info in objects], np.object_),
        tiers=np.zeros(len(ids), np.int8),
        created=np.array([info.modified for info in objects], np.float64),
        sizes_bytes=np.array([info.size_bytes for info in objects], np.int64),
        slot_counts=np.zeros(len(ids), np.int64),
    )
