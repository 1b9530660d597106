"""The record of each series, which outlives its snapshots so that `status` can report their absence."""

from collections.abc import Container, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from coldfold_storage.lifecycle import group_by_series
from coldfold_storage.runtime import DAY
from coldfold_storage.snapshots import SeriesKey, Snapshot

HISTORY_DAY_COUNT = 16
"""Enough days with a snapshot to include two weekends of a series that skips them."""


class SeriesRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The backup frequency and retirement of one series."""

    system: str
    series: str
    agent: str = ""
    snapshot_count: int = 0
    """Over its lifetime, dropped snapshots included."""
    last_created: float = 0.0
    daily_intervals: tuple[float, ...] = ()
    """For each recent day with a snapshot, the longest interval in seconds that ended on that day."""
    is_implicit: bool = False
    is_provisional: bool = False
    """All its snapshots have `Manifest.has_unknown_series`, so the record lasts only as long as they do."""
    retired: float | None = None
    retired_set_since: float | None = None
    """The retired set's `SetReport.since`. A republished set has a different value, and is expected."""

    @property
    def key(self) -> SeriesKey:
        return SeriesKey(self.system, self.series, self.agent)


def update_records(
    records: Iterable[SeriesRecord], snapshots: Iterable[Snapshot], recorded_ids: Container[str]
) -> list[SeriesRecord]:
    """Return `records` with the `snapshots` added that are not in `recorded_ids`, or have no record.

    Adding a snapshot revives a retired series, and clears `Snapshot.released` on its earlier snapshots.
    """
    histories = group_by_series(snapshot for snapshot in snapshots if not snapshot.is_manifest_lost)
    by_key = {
        record.key: record for record in records if not record.is_provisional or record.key in histories
    }
    for key, history in histories.items():
        anonymous_key = key._replace(agent="")
        if anonymous_key in by_key and anonymous_key not in histories:
            # Ingestion has given this agent the snapshots of 0.1.0, or they are gone.
            by_key.setdefault(key, replace(by_key.pop(anonymous_key), agent=key.agent))
        record = by_key.get(key)
        added = [snapshot for snapshot in history if record is None or snapshot.id not in recorded_ids]
        if added:
            if record and record.retired is not None:
                for snapshot in history:
                    snapshot.released = False
            by_key[key] = _add_snapshots(record or SeriesRecord(*key, is_provisional=True), added)
    return [by_key[key] for key in sorted(by_key)]


def _add_snapshots(record: SeriesRecord, snapshots: Sequence[Snapshot]) -> SeriesRecord:
    intervals = list(record.daily_intervals)
    previous = record.last_created if record.snapshot_count else None
    for snapshot in snapshots:
        created = snapshot.manifest.created
        if previous is not None and created > previous:
            if intervals and created // DAY == previous // DAY:
                intervals[-1] = max(intervals[-1], created - previous)
            else:
                intervals.append(created - previous)
        previous = created
    manifests = [snapshot.manifest for snapshot in snapshots]
    return SeriesRecord(
        *record.key,
        snapshot_count=record.snapshot_count + len(manifests),
        last_created=manifests[-1].created,
        daily_intervals=tuple(intervals[-HISTORY_DAY_COUNT:]),
        is_implicit=manifests[-1].has_implicit_series,
        is_provisional=record.is_provisional and all(manifest.has_unknown_series for manifest in manifests),
    )
