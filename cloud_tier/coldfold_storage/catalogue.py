"""Reads snapshots without the repository state: from each system's catalogue, and from new manifests."""

import heapq
from collections import Counter, defaultdict
from typing import ClassVar, NamedTuple

from coldfold_common.errors import DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.commits import Commit, read_at_newest_commit
from coldfold_storage.envelope import StoredStruct, make_corruption_error
from coldfold_storage.lifecycle import sort_oldest_first
from coldfold_storage.repository import Repository
from coldfold_storage.series import SeriesRecord
from coldfold_storage.snapshots import MAX_TIMESTAMP, Manifest, OpenPlan, Snapshot
from coldfold_storage.store.base import Store

MAX_MANIFESTS_PER_SYSTEM = 1000
MAX_MANIFEST_BYTES_PER_SYSTEM = 64 << 20


class Catalogue(StoredStruct):
    """The part of the committed state that one system's agents need."""

    max_bytes: ClassVar[int] = 256 << 20
    compressed: ClassVar[bool] = True

    snapshots: list[Snapshot] = []
    plans: list[OpenPlan] = []
    """Oldest first, the order in which to upload them."""
    series: list[SeriesRecord] = []


class CatalogueRoot(StoredStruct):
    """The object through which a commit references the catalogues."""

    catalogues: dict[str, str] = {}
    """The key of each system's catalogue."""


def read_root(store: Store, commit: Commit) -> CatalogueRoot:
    """Read the catalogue root of `commit`, which is empty before the first job has published."""
    return CatalogueRoot.read(store, commit.root_key) if commit.root_key else CatalogueRoot()


def read_catalogues(repository: Repository, system: str | None = None) -> dict[str, Catalogue]:
    """Read the newest catalogue of `system`, or of all systems, by system name."""
    store = repository.store

    def read(commit: Commit) -> dict[str, Catalogue]:
        keys = {
            name: key for name, key in read_root(store, commit).catalogues.items() if system in (None, name)
        }
        catalogues = repository.runtime.map(lambda key: Catalogue.read(store, key), keys.values())
        return dict(zip(keys, catalogues, strict=True))

    return read_at_newest_commit(store, read)


def read_catalogue(repository: Repository, system: str) -> Catalogue:
    """Read the newest catalogue of `system`, which is empty if it has none."""
    return read_catalogues(repository, system).get(system) or Catalogue()


class Referrers(NamedTuple):
    """The parts of a catalogue that reference an object."""

    snapshot: Snapshot | None
    plans: list[OpenPlan]


def find_referrers(repository: Repository, system: str, key: str) -> Referrers:
    """Return the snapshot and the open plans of the newest catalogue that reference `key`.

    `key` is a listing's or a plan's key or prefix. Readers have no lease, so BatchGC may delete an object
    that they are about to read: a missing object is damage only if it still has a referrer.
    """
    catalogue = read_catalogue(repository, system)

    def is_listing_of(snapshot_id: str) -> bool:
        return key.startswith(layout.make_listing_prefix(system, snapshot_id))

    return Referrers(
        next((snapshot for snapshot in catalogue.snapshots if is_listing_of(snapshot.id)), None),
        [plan for plan in catalogue.plans if key.startswith(plan.key) or is_listing_of(plan.snapshot_id)],
    )


class PendingObjects(NamedTuple):
    """The keys of the manifests that no job has ingested."""

    keys: list[str]
    deferred_counts: dict[str, int]
    """By system, how many manifests exceed its bound and are not in `keys`."""


def list_pending_objects(store: Store) -> PendingObjects:
    """List each system's oldest manifests, up to a bound, so that one system cannot overload a job."""
    heaps: dict[str, list[tuple[float, str, int]]] = defaultdict(list)
    sizes_bytes, deferred_counts = Counter[str](), Counter[str]()
    for info in store.list(layout.SUBMITS):
        if names := layout.parse_submit_key(info.key):
            system, heap = names[0], heaps[names[0]]
            heapq.heappush_max(heap, (info.modified, info.key, info.size_bytes))
            sizes_bytes[system] += info.size_bytes
            while len(heap) > MAX_MANIFESTS_PER_SYSTEM or (
                len(heap) > 1 and sizes_bytes[system] > MAX_MANIFEST_BYTES_PER_SYSTEM
            ):
                sizes_bytes[system] -= heapq.heappop_max(heap)[2]
                deferred_counts[system] += 1
    return PendingObjects(sorted(key for heap in heaps.values() for _, key, _ in heap), dict(deferred_counts))


def read_submitted_snapshot(store: Store, key: str) -> Snapshot | None:
    """Return the snapshot of the manifest at `key`: a failed one if it is corrupt, None if it is deleted."""
    if not (names := layout.parse_submit_key(key)):
        return None
    system, snapshot_id = names
    try:
        try:
            manifest = Manifest.read(store, key)
            _check_manifest_names(key, manifest, system, snapshot_id)
            return Snapshot(manifest, "submitted", shortfall=manifest.shortfall)
        except NotFoundError:
            raise
        except DamageError as error:
            created = min(max(store.head(key).modified, 0.0), MAX_TIMESTAMP)
            return Snapshot(Manifest(snapshot_id, system, created), "failed", error=str(error))
    except NotFoundError:
        return None


def _check_manifest_names(key: str, manifest: Manifest, system: str, snapshot_id: str) -> None:
    if (manifest.system, manifest.id) != (system, snapshot_id):
        raise make_corruption_error(
            key, f"it describes snapshot {manifest.system}/{manifest.id}, expected {system}/{snapshot_id}"
        )
    for index, part in enumerate(manifest.parts):
        if part.key != (expected_key := layout.make_recipe_part_key(system, snapshot_id, index)):
            raise make_corruption_error(
                key, f"part {index} has the key {part.key[:200]!r}, expected {expected_key}"
            )


def read_snapshots_and_catalogues(
    repository: Repository, system: str | None = None
) -> tuple[list[Snapshot], dict[str, Catalogue]]:
    """Return the snapshots, oldest first and including forgotten and submitted ones, and the catalogues."""
    store = repository.store
    # Manifests first: a job deletes one only after the commit that ingests it, so none is missed.
    if system:
        keys = [info.key for info in store.list(f"{layout.SUBMITS}{system}/")]
    else:
        keys = list_pending_objects(store).keys
    submitted = repository.runtime.map(lambda key: read_submitted_snapshot(store, key), keys)
    snapshots = {snapshot.id: snapshot for snapshot in submitted if snapshot}
    catalogues = read_catalogues(repository, system)
    for catalogue in catalogues.values():
        snapshots.update((snapshot.id, snapshot) for snapshot in catalogue.snapshots)
    return sort_oldest_first(snapshots.values()), catalogues


def list_snapshots(
    repository: Repository, system: str | None = None, *, forgotten: bool = False
) -> list[Snapshot]:
    """Return the snapshots, oldest first, including those that no job has ingested."""
    snapshots, _ = read_snapshots_and_catalogues(repository, system)
    return [snapshot for snapshot in snapshots if forgotten or snapshot.forgotten_at is None]
