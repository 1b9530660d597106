"""Records findings in the repository state.

Invalidating a slot is reversible: the recipes keep its fingerprint, and its container stays in quarantine.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np

from coldfold_common.errors import DamageError
from coldfold_jobs.check.affected import find_blocks_at, get_non_listing_faults
from coldfold_jobs.check.findings import EMPTY_INTERVALS, CheckFindings, Inspection
from coldfold_jobs.engines.base import Engine, map_tasks
from coldfold_jobs.engines.routing import split_by_destination
from coldfold_jobs.lifecycle.reconcile import LostBlocks, reconcile_state, revert_to_partial
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobRun, run_job
from coldfold_storage import layout
from coldfold_storage.addresses import get_container_id, get_slot_index
from coldfold_storage.arrays import FINGERPRINT_DTYPE, Fingerprints, Ints, Mask
from coldfold_storage.containers import read_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.lifecycle import record_invalidated_blocks
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import IndexState, RepositoryState, TableFile
from coldfold_storage.store.base import get_stored_size
from coldfold_storage.tables.containers import ContainerColumns, read_containers
from coldfold_storage.tables.index import IndexEntries, read_index_run

_UNIDENTIFIED_FAULT_KEY = layout.DATA
"""The key in `Snapshot.faults` for unreadable slots whose fingerprints are unknown."""
_MAX_CACHED_SLOT_TABLES = 1024


def has_unrecorded_findings(inspection: Inspection, verified_ids: set[str]) -> bool:
    """Return True if `record_findings` would change the state."""
    findings, snapshots = inspection.findings, inspection.state.snapshots
    return bool(
        findings.unreadable_slots
        or findings.verified_slots & Intervals.from_ranges(inspection.state.undecryptable_slots)
        or any(id_ in snapshots and key not in snapshots[id_].faults for id_, key in findings.faults)
        or any(get_non_listing_faults(s) != s.faults for s in snapshots.values() if s.id in verified_ids)
    )


def require_intact_log(inspection: Inspection) -> None:
    """Raise DamageError if the inspected commit or a later one is damaged, which rules out a new commit."""
    commit_numbers = (layout.parse_commit_number(key) or -1 for key in inspection.findings.damage)
    if max(commit_numbers, default=-1) >= inspection.commit.number:
        raise DamageError("the commit log needs `coldfold repair` first")


def record_findings(
    repository: Repository,
    engine: Engine,
    inspection: Inspection,
    verified_ids: set[str],
    wait_seconds: float,
) -> None:
    """Commit the findings in one job run.

    `verified_ids` are the snapshots whose listings have just passed a check with the key.
    """
    findings = inspection.findings
    require_intact_log(inspection)

    def update_state(run: JobRun) -> None:
        state, containers = run.state, inspection.containers
        if state.containers_table.files != inspection.state.containers_table.files:
            containers = read_containers(repository, state.containers_table.files)
        verified = [snapshot for snapshot in state.snapshots.values() if snapshot.id in verified_ids]
        for snapshot in verified:
            snapshot.faults = get_non_listing_faults(snapshot)
        state.mark_slots_decryptable(findings.verified_slots)
        record_faults(state, findings)
        unreadable = _select_still_unreadable(repository, containers, findings)
        invalidate_slots(run, engine, unreadable, findings.undecryptable_slots)
        revert_to_partial(run, verified)
        if findings.undecryptable_slots.to_container_ids() - Intervals.from_points(containers.ids):
            findings.warnings[layout.DATA] = "BatchGC may have moved undecryptable blocks: check again"

    run_job(repository, JobReport("check"), update_state, wait_seconds)


def record_faults(state: RepositoryState, findings: CheckFindings) -> None:
    """Add each fault to its snapshot, if the snapshot still references the damaged object."""
    for (snapshot_id, key), error in findings.faults.items():
        if (snapshot := state.snapshots.get(snapshot_id)) and snapshot.state != "failed":
            is_listing = key.startswith(layout.make_listing_prefix(snapshot.system, snapshot_id))
            if is_listing or any(part.key == key for part in snapshot.parts):
                snapshot.faults[key] = error


def invalidate_slots(
    run: JobRun,
    engine: Engine,
    unreadable: Intervals,
    undecryptable: Intervals,
    abandoned: Intervals = EMPTY_INTERVALS,
) -> None:
    """Mark `unreadable` as damaged, and remove it and the `abandoned` addresses from recipes and the index.

    A slot with an unknown fingerprint stays in the recipes: only putting its container back can recover it.
    """
    snapshots = run.state.snapshots
    resolver = _FingerprintResolver(run.repository, engine, run.state.index, unreadable)
    unidentified = find_blocks_at(run.repository, engine, snapshots.values(), resolver.unknown)
    for snapshot_id, blocks in unidentified.items():
        error = f"{blocks.count_points()} of its blocks are lost, and so are their fingerprints"
        snapshots[snapshot_id].faults[_UNIDENTIFIED_FAULT_KEY] = error
    unreadable -= resolver.unknown
    run.state.mark_slots_damaged(unreadable, undecryptable)
    missing_counts = [(snapshot, _count_missing_blocks(snapshot)) for snapshot in snapshots.values()]
    reconcile_state(run, LostBlocks(unreadable | abandoned, identify=resolver.get_fingerprints))
    for snapshot, previous_count in missing_counts:
        if unreadable and _count_missing_blocks(snapshot) > previous_count:
            record_invalidated_blocks(snapshot)


def _count_missing_blocks(snapshot: Snapshot) -> int:
    return sum(part.missing_count for part in snapshot.parts)


def _select_still_unreadable(
    repository: Repository, containers: ContainerColumns, findings: CheckFindings
) -> Intervals:
    """Return the unreadable slots, except in containers that were removed or put back since the check."""
    damaged = containers.select(findings.unreadable_slots.to_container_ids().contains(containers.ids))

    def is_unchanged(row: int) -> bool:
        size_bytes = get_stored_size(repository.store, damaged.get_key(row))
        return size_bytes == findings.actual_sizes.get(int(damaged.ids[row]), size_bytes)

    mask = list(repository.runtime.map(is_unchanged, range(len(damaged.ids))))
    return findings.unreadable_slots & Intervals.from_points(damaged.ids[mask]).to_addresses()


class _FingerprintResolver:
    """Finds the fingerprints of `addresses` in the hot slot tables, or else in the index."""

    def __init__(
        self, repository: Repository, engine: Engine, index: IndexState, addresses: Intervals
    ) -> None:
        self._store = repository.store
        self._get_table_fingerprints = lru_cache(_MAX_CACHED_SLOT_TABLES)(self._read_table_fingerprints)
        ids = addresses.to_container_ids().to_points()
        tables = repository.runtime.map(self._get_table_fingerprints, ids.tolist())
        requested = addresses & Intervals.from_points(ids[[table is None for table in tables]]).to_addresses()
        files = index.files if requested else ()
        entries = IndexEntries.concatenate(map_tasks(repository, engine, _read_entries, requested, files))
        self._entries = entries.take(np.argsort(entries.addresses))
        self.unknown = requested - Intervals.from_points(entries.addresses)

    def get_fingerprints(self, addresses: Ints) -> tuple[Mask, Fingerprints]:
        """Return which of `addresses` have a known fingerprint, and those fingerprints."""
        is_known = np.zeros(len(addresses), np.bool_)
        fingerprints = np.empty(len(addresses), FINGERPRINT_DTYPE)
        for container_id, rows in split_by_destination(get_container_id(addresses)):
            if (source := self._get_table_fingerprints(container_id)) is not None:
                indexes = get_slot_index(addresses[rows])
                exists = indexes < len(source)
            else:
                source = self._entries.fingerprints
                indexes = np.searchsorted(self._entries.addresses, addresses[rows])
                exists = indexes < np.searchsorted(self._entries.addresses, addresses[rows], "right")
            fingerprints[rows[exists]], is_known[rows[exists]] = source[indexes[exists]], True
        return is_known, fingerprints[is_known]

    def _read_table_fingerprints(self, container_id: int) -> Fingerprints | None:
        with suppress(DamageError):
            return read_slot_table(self._store, container_id).fingerprints
        return None


def _read_entries(addresses: Intervals, repository: Repository, file: TableFile) -> Iterator[IndexEntries]:
    with suppress(DamageError):
        entries = read_index_run(repository.store, file)
        yield entries.filter(addresses.contains(entries.addresses))
