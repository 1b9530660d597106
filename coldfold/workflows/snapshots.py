"""Resolves snapshot names, and builds the rows in which the commands print snapshots."""

from datetime import UTC, datetime

import msgspec

from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.lifecycle import is_complete
from coldfold_storage.snapshots import MAX_TIMESTAMP, Snapshot, SnapshotState
lazy from coldfold_agent.agent import Agent
lazy from coldfold_storage.snapshot_selection import find_snapshot, select_snapshot


def to_datetime(seconds: float) -> datetime:
    """Convert seconds since the epoch to UTC, in whole seconds and at most MAX_TIMESTAMP."""
    return datetime.fromtimestamp(int(min(seconds, MAX_TIMESTAMP)), UTC)


def to_optional_datetime(seconds: float | None) -> datetime | None:
    """Convert like `to_datetime`, passing None through."""
    return None if seconds is None else to_datetime(seconds)


class SnapshotRow(msgspec.Struct, kw_only=True):
    """A snapshot as the commands print it."""

    id: str
    system: str
    state: SnapshotState
    series: str
    tags: tuple[str, ...]
    created: datetime
    expires: datetime | None
    held: bool
    forgotten: datetime | None
    file_count: int = msgspec.field(name="files")
    size_bytes: int
    omission_count: int = msgspec.field(name="omissions")
    restores_per_year: float
    error: str = msgspec.field(name="problem")
    complete: bool
    shortfall: str
    agent: str


def build_snapshot_row(snapshot: Snapshot) -> SnapshotRow:
    """Return the row for `snapshot`."""
    manifest = snapshot.manifest
    return SnapshotRow(
        id=snapshot.id,
        system=snapshot.system,
        state=snapshot.state,
        series=manifest.series,
        tags=manifest.tags,
        created=to_datetime(manifest.created),
        expires=to_optional_datetime(manifest.expires),
        held=snapshot.held,
        forgotten=to_optional_datetime(snapshot.forgotten_at),
        file_count=manifest.file_count,
        size_bytes=manifest.size_bytes,
        omission_count=manifest.omission_count,
        restores_per_year=manifest.restores_per_year,
        error=snapshot.error,
        complete=is_complete(snapshot),
        shortfall=snapshot.shortfall,
        agent=manifest.agent,
    )


class SkippedSnapshot(msgspec.Struct):
    """A newer snapshot of the same series that "latest" did not select."""

    id: str
    reason: str


def find_snapshot_to_restore(
    agent: Agent, name: str, series: str | None
) -> tuple[Snapshot, list[SkippedSnapshot]]:
    """Return the snapshot `name` and, for "latest", the skipped newer ones, with a warning each."""
    if name.lower() != "latest":
        return find_snapshot(agent.repository, name, agent.system, series), []
    snapshots = list_snapshots(agent.repository, agent.system)
    latest = select_snapshot(snapshots, name, agent.system, series, agent.id)
    skipped = [
        SkippedSnapshot(snapshot.id, _describe_state(snapshot, latest))
        for snapshot in snapshots
        if snapshot.manifest.series == latest.manifest.series and snapshot.age_order > latest.age_order
    ]
    for newer in skipped:
        agent.progress.warn(
            f"warning: 'latest' passed over the newer snapshot {newer.id}, which is {newer.reason}"
        )
    return latest, skipped


def _describe_state(snapshot: Snapshot, latest: Snapshot) -> str:
    if snapshot.series_key != latest.series_key:
        return "from another agent with the same system name"
    if not snapshot.is_terminal:
        return f"unfinished ({snapshot.state})"
    if snapshot.state == "ready":
        return f"incomplete: {snapshot.shortfall}"
    return f"{snapshot.state}: {snapshot.error}"
