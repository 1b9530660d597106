"""The committed state of a repository, and every operation that changes its fields.

Catalogues and Delta logs are derived from it. A job changes its own copy in memory, and the changes take
effect together at its commit.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.commits import Commit
from coldfold_storage.envelope import StoredStruct
from coldfold_storage.runtime import DAY
from coldfold_storage.series import SeriesRecord
from coldfold_storage.snapshots import OpenPlan, Ranges, Snapshot
from coldfold_storage.store.base import Store
lazy from coldfold_storage.intervals import Intervals

CLOCK_JUMP_SECONDS = 14 * DAY
"""A longer gap between two runs may be a clock that jumped ahead."""


class TableFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One Parquet file of a table. `bucket` applies to the index only."""

    key: str
    size_bytes: int
    row_count: int = msgspec.field(name="rows")
    checksum: int
    bucket: int = 0


class TableState(msgspec.Struct):
    """The current files of a Delta table."""

    files: tuple[TableFile, ...] = ()
    version: int = -1
    """The version of the Delta log entry that lists exactly `files`."""
    log_checksums: tuple[int, ...] = ()
    """The checksums of that entry and of its checkpoint."""

    @property
    def row_count(self) -> int:
        return sum(file.row_count for file in self.files)

    def replace_files(self, files: Iterable[TableFile]) -> None:
        self.files = tuple(files)

    def record_log_entry(self, version: int, checksums: Iterable[int]) -> None:
        """Record the Delta log entry that lists the current files."""
        self.version, self.log_checksums = version, tuple(checksums)


class IndexState(TableState):
    """The current files of the fingerprint index."""

    bits: int = 0
    """The number of leading fingerprint bits that select a bucket."""
    invalid_addresses: Ranges = msgspec.field(default_factory=list, name="void")
    """Addresses whose entries lookups must ignore. A rewrite of all buckets removes those entries."""
    has_copies: bool = False
    """True if some fingerprint may have two addresses."""

    def invalidate_entries(self, addresses: Intervals) -> None:
        """Exclude the entries for `addresses` from lookups."""
        self.invalid_addresses = _add_ranges(self.invalid_addresses, addresses)

    def replace_buckets(self, bits: int, files: Iterable[TableFile], purged: Intervals | None = None) -> None:
        """Make `files` the whole index. `purged` are invalid addresses that no file has an entry for."""
        self.bits, self.files = bits, tuple(files)
        if purged:
            self.invalid_addresses = _subtract_ranges(self.invalid_addresses, purged)

    def set_has_copies(self, *, has_copies: bool) -> None:
        """Record the result of BatchGC's search for fingerprints with two addresses."""
        self.has_copies = has_copies


class DeletionList(StoredStruct):
    """The keys of the objects that one `PendingDeletion` covers."""

    compressed: ClassVar[bool] = True

    keys: list[str]


class PendingDeletion(msgspec.Struct, frozen=True):
    """Objects to delete `grace_seconds` after `time`. Their keys are never used again."""

    list_key: str = msgspec.field(name="names")
    """The key of a `DeletionList`."""
    time: float
    grace_seconds: float
    size_bytes: int = 0
    snapshots: tuple[str, ...] = ()
    """The ids of the dropped snapshots whose listings are included. Their manifests are ignored."""

    def is_due(self, now: float, grace_seconds: float | None = None) -> bool:
        """Return True if the grace period has ended. `grace_seconds` overrides the recorded period."""
        grace_seconds = self.grace_seconds if grace_seconds is None else grace_seconds
        return grace_seconds == 0 or now >= self.time + grace_seconds

    def read_keys(self, store: Store) -> list[str]:
        """Read the keys to delete. A corrupt list has none: the next sweep finds its objects again."""
        try:
            return DeletionList.read(store, self.list_key).keys
        except DamageError:
            return []


class ScrubCursor(msgspec.Struct, frozen=True):
    """The position of the rotating scrub."""

    next_id: int = 0
    pass_end_id: int = 0
    """The current pass ends before this container id."""
    started: float | None = None
    """When the last run started, or the first container was confirmed. The budget accrues from here."""


class RepositoryState(StoredStruct):
    """Everything that the jobs know about a repository. Change it only through its methods."""

    max_bytes: ClassVar[int] = 512 << 20
    compressed: ClassVar[bool] = True

    snapshots: dict[str, Snapshot] = {}
    plans: list[OpenPlan] = []
    index: IndexState = msgspec.field(default_factory=IndexState)
    containers_table: TableState = msgspec.field(default_factory=TableState)
    snapshots_table: TableState = msgspec.field(default_factory=TableState)
    damaged_slots: Ranges = []
    """Addresses in stored containers that failed a check."""
    undecryptable_slots: Ranges = msgspec.field(default_factory=list, name="doubted_slots")
    """The damaged slots that only a check with the key can clear, since their checksums may match."""
    overdue_uploaders: dict[str, float] = msgspec.field(default_factory=dict, name="late_systems")
    """By `Snapshot.uploader_name`, when an agent last missed a deadline. It is asked for blocks last."""
    pending_deletions: list[PendingDeletion] = msgspec.field(default_factory=list, name="condemned")
    abandoned_submits: list[str] = []
    """The ids of snapshots whose parts were swept before their manifests arrived."""
    catalogues: dict[str, tuple[str, int]] = {}
    """By system, the key of its catalogue and a checksum of the content, to avoid rewriting it unchanged."""
    time: float = 0.0
    """The start time of the run that published this state."""
    scrub_cursor: ScrubCursor = ScrubCursor()
    series: list[SeriesRecord] = []
    """Derived by `StatePublisher.record_series`, and kept when a series has no snapshot left."""

    # Snapshots and upload plans

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Add `snapshot`, or replace the one with its id."""
        self.snapshots[snapshot.id] = snapshot

    def drop_snapshots(self, snapshot_ids: Collection[str]) -> Intervals:
        """Remove the snapshots and their plans. Return the ids of the containers that were still pending."""
        abandoned = self.get_pending_containers(snapshot_ids)
        self.close_containers(abandoned)
        for snapshot_id in snapshot_ids:
            del self.snapshots[snapshot_id]
        return abandoned

    def copy_without_snapshots(self, snapshot_ids: Collection[str]) -> RepositoryState:
        """Return a shallow copy without these snapshots, for previews. It must not be committed."""
        return replace(self, snapshots={s.id: s for s in self.snapshots.values() if s.id not in snapshot_ids})

    def abandon_submit(self, snapshot_id: str) -> bool:
        """Make the snapshot fail if its manifest ever arrives. Return False if this was already recorded."""
        if is_new := snapshot_id not in self.abandoned_submits:
            self.abandoned_submits.append(snapshot_id)
        return is_new

    def add_plan(self, plan: OpenPlan, *, has_copies: bool = False) -> None:
        """Append `plan`. `has_copies` means that it gives a second address to an indexed fingerprint."""
        self.plans.append(plan)
        self.index.has_copies |= has_copies

    def get_pending_containers(self, snapshot_ids: Collection[str] | None = None) -> Intervals:
        """Return the ids of the containers that await upload, by default for all snapshots."""
        return Intervals.from_ranges(
            *(plan.pending for plan in self.plans if snapshot_ids is None or plan.snapshot_id in snapshot_ids)
        )

    def close_containers(self, container_ids: Intervals) -> None:
        """Remove confirmed or abandoned containers from the plans, and drop the plans that become empty."""
        if container_ids:
            plans = (replace(p, pending=_subtract_ranges(p.pending, container_ids)) for p in self.plans)
            self.plans = [plan for plan in plans if plan.pending]

    def mark_overdue(self, uploader_name: str, now: float) -> None:
        self.overdue_uploaders[uploader_name] = now

    def clear_overdue(self, uploader_name: str) -> None:
        """Record that an agent has no pending uploads left."""
        self.overdue_uploaders.pop(uploader_name, None)

    # Slots and the index

    def mark_slots_damaged(self, addresses: Intervals, undecryptable: Intervals) -> None:
        """Record that `addresses` failed a check, and which of them failed decryption."""
        self.damaged_slots = _add_ranges(self.damaged_slots, addresses)
        self.undecryptable_slots = _add_ranges(self.undecryptable_slots, undecryptable & addresses)

    def mark_slots_decryptable(self, addresses: Intervals) -> None:
        """Record that `addresses` passed a check with the key. They stay damaged until `restore_slots`."""
        self.undecryptable_slots = _subtract_ranges(self.undecryptable_slots, addresses)

    def restore_slots(self, addresses: Intervals) -> None:
        """Record that `addresses` are intact. The index must be rebuilt for lookups to find them."""
        self.damaged_slots = _subtract_ranges(self.damaged_slots, addresses)

    def remove_slots(self, addresses: Intervals) -> None:
        """Invalidate the index entries of removed containers, and discard their damage records."""
        self.damaged_slots = _subtract_ranges(self.damaged_slots, addresses)
        self.undecryptable_slots = _subtract_ranges(self.undecryptable_slots, addresses)
        self.index.invalidate_entries(addresses)

    def get_quarantined_containers(self) -> Intervals:
        """Return the ids of the containers with damaged slots, or none if no snapshot may need them.

        BatchGC retains them: the check may have been wrong, and such a slot may be a block's last copy.
        """
        is_needed = any(s.state == "damaged" or s.has_invalidated_blocks for s in self.snapshots.values())
        return Intervals.from_ranges(self.damaged_slots if is_needed else []).to_container_ids()

    def clear_index(self) -> None:
        """Empty the index before a rebuild. It counts as having copies until the next BatchGC."""
        self.index = IndexState(version=self.index.version, bits=self.index.bits, has_copies=True)

    # Deletions

    def schedule_deletion(self, deletion: PendingDeletion) -> None:
        """Append `deletion`, whose `DeletionList` must be stored."""
        self.pending_deletions.append(deletion)

    def remove_deletions(self, completed: Collection[PendingDeletion]) -> None:
        """Remove the entries whose objects have been deleted."""
        self.pending_deletions = [entry for entry in self.pending_deletions if entry not in completed]

    def replace_deletion_list(self, corrupt_key: str, empty_list_key: str) -> None:
        """Point the entry whose `DeletionList` is corrupt at an empty list."""
        self.pending_deletions = [
            replace(entry, list_key=empty_list_key, size_bytes=0) if entry.list_key == corrupt_key else entry
            for entry in self.pending_deletions
        ]

    def get_dropped_snapshot_ids(self) -> set[str]:
        """Return the ids of the dropped snapshots whose listings may still be stored."""
        return {snapshot_id for entry in self.pending_deletions for snapshot_id in entry.snapshots}

    # Clock and scrub

    def record_run_time(self, previous_time: float, now: float, *, is_clock_verified: bool) -> None:
        """Record `now` as the time of this run. After a clock jump, make every snapshot's expiry undoable.

        `previous_time` is the time of the newest commit, for a state that records none.
        """
        if not is_clock_verified and now - (self.time or previous_time) > CLOCK_JUMP_SECONDS:
            for snapshot in self.snapshots.values():
                snapshot.expiry_is_undoable = True
        self.time = now

    def correct_future_times(self, now: float) -> None:
        """Undo expiry by a clock that ran ahead, and restart the timeouts that it dated after `now`.

        Creation and expiry dates stay, so accepting a wrong clock shortens no snapshot's lifetime.
        """
        for snapshot in self.snapshots.values():
            if snapshot.forgotten_by_expiry and now < (snapshot.manifest.expires or 0.0):
                snapshot.clear_forgotten()
            snapshot.deadline_start = snapshot.deadline_start and min(snapshot.deadline_start, now)
            snapshot.inactivity_start = snapshot.inactivity_start and min(snapshot.inactivity_start, now)
        self.plans = [replace(plan, planned_at=min(plan.planned_at, now)) for plan in self.plans]
        self.pending_deletions = [replace(e, time=min(e.time, now)) for e in self.pending_deletions]

    def start_scrub(self, now: float) -> None:
        """Spend the scrub's accrued budget: it accrues again from `now`."""
        self.scrub_cursor = replace(self.scrub_cursor, started=now)

    def advance_scrub(self, next_id: int, pass_end_id: int) -> None:
        """Move the scrub cursor to the container `next_id`."""
        self.scrub_cursor = replace(self.scrub_cursor, next_id=next_id, pass_end_id=pass_end_id)

    def get_seconds_since_scrub(self, now: float) -> float:
        """Return the time for which the scrub's budget has accrued.

        It is one day if the start is unknown, as in 0.1.0, or was recorded by a clock far ahead.
        """
        started = self.scrub_cursor.started
        if not self.containers_table.files:
            return 0.0
        return DAY if started is None or started > now + DAY else max(now - started, 0.0)

    # Derived objects

    def replace_series(self, records: Iterable[SeriesRecord]) -> None:
        self.series = list(records)

    def replace_catalogues(self, catalogues: dict[str, tuple[str, int]]) -> None:
        self.catalogues = catalogues

    def discard_views(self, min_version: int) -> None:
        """Force the next commit to rewrite the catalogues and the snapshots table.

        Later Delta log entries get versions above `min_version`, so they cannot collide with a lost state's.
        """
        self.catalogues, self.snapshots_table.files = {}, ()
        for table in self.get_tables().values():
            table.version = max(table.version, min_version)

    def get_tables(self) -> dict[str, TableState]:
        """Return the Delta tables by name."""
        return {"index": self.index, "containers": self.containers_table, "snapshots": self.snapshots_table}

    def iter_referenced_keys(self) -> Iterator[str]:
        """Yield the key of every object under runs/ and of every table file that this state needs."""
        for snapshot in self.snapshots.values():
            for part in snapshot.parts:
                yield from (part.key, layout.make_recipe_copy_key(part.key))
        yield from (plan.key for plan in self.plans)
        yield from (file.key for table in self.get_tables().values() for file in table.files)
        yield from (entry.list_key for entry in self.pending_deletions)
        yield from (key for key, _ in self.catalogues.values())


def read_state(store: Store, commit: Commit) -> RepositoryState:
    """Read the state of `commit`, which is empty before the first job has published."""
    return RepositoryState.read(store, commit.state_key) if commit.state_key else RepositoryState()


def _add_ranges(ranges: Ranges, added: Intervals) -> Ranges:
    return (Intervals.from_ranges(ranges) | added).to_ranges()


def _subtract_ranges(ranges: Ranges, removed: Intervals) -> Ranges:
    return (Intervals.from_ranges(ranges) - removed).to_ranges()
