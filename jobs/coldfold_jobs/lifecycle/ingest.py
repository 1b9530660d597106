"""Adds submitted manifests to the repository state."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import msgpack

from coldfold_jobs.inventory import find_listing_size_errors
from coldfold_jobs.lifecycle.reconcile import fail_snapshot
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobRun
from coldfold_storage import layout
from coldfold_storage.catalogue import read_submitted_snapshot
from coldfold_storage.clock import has_reference_clock
from coldfold_storage.envelope import NewerFormatError
from coldfold_storage.lifecycle import assign_series, group_by_series, sort_oldest_first, update_shortfalls
from coldfold_storage.snapshots import SeriesKey, Snapshot
from coldfold_storage.state import CLOCK_JUMP_SECONDS, RepositoryState

MAX_SNAPSHOTS_PER_SYSTEM = 100_000
MAX_STATE_BYTES_PER_SYSTEM = 128 << 20
"""A quarter of the state's limit and half of a catalogue's, so one system cannot stop all commits."""


def ingest_manifests(run: JobRun) -> None:
    """Add a snapshot for each pending manifest. It fails if the manifest or the listing is damaged."""
    state, store = run.state, run.repository.store
    dropped_ids = state.get_dropped_snapshot_ids()

    def read_manifest(key: str) -> Snapshot | None:
        try:
            snapshot = read_submitted_snapshot(store, key)
        except NewerFormatError as error:
            run.report.record_problem(str(error))
            return None
        run.consumed_keys.append(key)
        if snapshot and snapshot.state == "submitted":
            if snapshot.id in state.abandoned_submits:
                snapshot.error = "its submit stalled for weeks, and its parts were swept"
            else:
                snapshot.error = next(iter(find_listing_size_errors(store, snapshot).values()), "")
        return snapshot

    for system, count in run.inputs.deferred_counts.items():
        run.report.record_problem(
            f"{system} submitted more than one run ingests; {count:,} manifests are deferred"
        )
    keys = _exclude_full_systems(state, run.inputs.manifests, run.report)
    submitted = {
        snapshot.id: snapshot
        for snapshot in run.repository.runtime.map(read_manifest, keys)
        if snapshot and snapshot.id not in state.snapshots and snapshot.id not in dropped_ids
    }
    is_clock_verified = has_reference_clock(run.repository)
    for snapshot in submitted.values():
        age_seconds = run.now - snapshot.manifest.created
        snapshot.expiry_is_undoable = not is_clock_verified and age_seconds > CLOCK_JUMP_SECONDS
        if snapshot.error:
            fail_snapshot(run, snapshot, snapshot.error)
    add_to_histories(state, submitted.values())


def add_to_histories(state: RepositoryState, submitted: Iterable[Snapshot] = ()) -> None:
    """Add `submitted` to `state`, and give each new snapshot its sequence number and its shortfall.

    Snapshots that a job of 0.1.0 ingested have neither, and get both here.
    """
    snapshots = state.snapshots
    added = sort_oldest_first(s for s in snapshots.values() if not s.sequence) + sort_oldest_first(submitted)
    if not added:
        return
    last_sequences = Counter[str]()
    for snapshot in snapshots.values():
        last_sequences[snapshot.system] = max(last_sequences[snapshot.system], snapshot.sequence)
    changed_ids, agent_ids = set(), dict[SeriesKey, str]()
    for snapshot in added:
        state.add_snapshot(snapshot)
        manifest = snapshot.manifest
        last_sequences[snapshot.system] += 1
        snapshot.sequence = last_sequences[snapshot.system]
        changed_ids.add(snapshot.id)
        assignments, manifest.series_assignments = manifest.series_assignments, {}
        for earlier_id, assignment in assignments.items():
            earlier = snapshots.get(earlier_id)
            if earlier and earlier.system == snapshot.system and earlier.manifest.has_unknown_series:
                assign_series(earlier, assignment)
                changed_ids.add(earlier_id)
        if manifest.agent:
            agent_ids.setdefault(manifest.series_key._replace(agent=""), manifest.agent)
    for snapshot in snapshots.values():
        # The agent that continues a series of 0.1.0, which had no agent ids, inherits its history.
        if snapshot.is_terminal and (agent_id := agent_ids.get(snapshot.series_key)):
            snapshot.manifest.agent = agent_id
    for history in group_by_series(snapshots.values()).values():
        if any(snapshot.id in changed_ids for snapshot in history):
            update_shortfalls(history, changed_ids)


def _exclude_full_systems(state: RepositoryState, manifest_keys: list[str], report: JobReport) -> list[str]:
    """Return the manifest keys of the systems that are within their limits. The others stay pending."""
    keys_by_system: dict[str, list[str]] = defaultdict(list)
    for key in manifest_keys:
        keys_by_system[layout.get_system(key)].append(key)
    snapshots_by_system: dict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in state.snapshots.values():
        snapshots_by_system[snapshot.system].append(snapshot)
    for system in list(keys_by_system):
        snapshots = snapshots_by_system[system]
        size_bytes = len(msgpack.encode(snapshots))
        if len(snapshots) >= MAX_SNAPSHOTS_PER_SYSTEM or size_bytes >= MAX_STATE_BYTES_PER_SYSTEM:
            del keys_by_system[system]
            report.record_problem(
                f"{system} has {len(snapshots):,} snapshots with {size_bytes >> 20} MiB of state, and the "
                f"limit is {MAX_SNAPSHOTS_PER_SYSTEM:,} or {MAX_STATE_BYTES_PER_SYSTEM >> 20} MiB: "
                "its submits wait until `coldfold forget` and `coldfold gc` have dropped some"
            )
    return [key for keys in keys_by_system.values() for key in keys]
