"""The lifecycle of a snapshot: every state transition, and the definition of a complete snapshot.

No other module assigns `Snapshot.state`.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from coldfold_storage.snapshots import (
    Manifest,
    PartState,
    SeriesAssignment,
    SeriesKey,
    Snapshot,
    SnapshotState,
)

TRANSITIONS: dict[SnapshotState, tuple[SnapshotState, ...]] = {
    "submitted": ("uploading", "failed"),
    "uploading": ("ready", "partial", "damaged", "failed"),
    "ready": ("damaged",),
    "partial": ("ready", "damaged"),
    "damaged": ("ready", "partial"),
    "failed": (),
}
"""The states that each state may change to."""

SHRINK_FACTOR = 4
"""A snapshot is incomplete if its baseline has more than this many times its files or bytes."""


def is_complete(snapshot: Snapshot) -> bool:
    """Return True if all of `snapshot` restores, and it lacks nothing that its baseline has.

    Expiry, calendars, `forget`, `latest` and `status` all use this definition.
    """
    return snapshot.state == "ready" and not snapshot.shortfall


def may_become_complete(snapshot: Snapshot) -> bool:
    """Return True if `snapshot` is complete, or will be once its blocks are uploaded."""
    return is_complete(snapshot) or not (snapshot.is_terminal or snapshot.shortfall)


def sort_oldest_first(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Sort each system's `snapshots` by sequence, and interleave the systems by creation time."""
    by_system: dict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.age_order):
        by_system[snapshot.system].append(snapshot)
    return list(heapq.merge(*by_system.values(), key=lambda s: (s.manifest.created, s.id)))


def group_by_series(snapshots: Iterable[Snapshot]) -> dict[SeriesKey, list[Snapshot]]:
    """Return the history of each series, oldest first."""
    histories: dict[SeriesKey, list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.age_order):
        histories[snapshot.series_key].append(snapshot)
    return dict(histories)


def select_last_copies(snapshots: Iterable[Snapshot]) -> set[str]:
    """Return the ids of the snapshots that do not expire, because they may be the last copy of some data.

    In each series these are the last complete snapshot and, where they are newer, the last restorable one,
    the last ready one, and the last that a repair would make complete. A snapshot of unknown series may be
    the only one of its sources.
    """
    last_copies = []
    restorable = (s for s in snapshots if s.forgotten_at is None and s.is_restorable)
    for history in group_by_series(restorable).values():
        last_copies += history[-1:]
        last_copies += [snapshot for snapshot in history if snapshot.state == "ready"][-1:]
        last_copies += select_baselines(history)
        last_copies += (snapshot for snapshot in history if snapshot.manifest.has_unknown_series)
    return {snapshot.id for snapshot in last_copies if not snapshot.released}


def occupies_calendar_period(snapshot: Snapshot, *, for_incomplete: bool) -> bool:
    """Return True if `snapshot` represents its day, week, month or year, so that a later one need not.

    An incomplete snapshot leaves its periods open for a complete one, but not for more incomplete ones.
    """
    if snapshot.forgotten_at is not None:
        return False
    return snapshot.state != "failed" if for_incomplete else may_become_complete(snapshot)


def select_baselines(history: Iterable[Snapshot]) -> list[Snapshot]:
    """Return the snapshots that the successor of `history` (one series, oldest first) is compared with.

    These are the last complete snapshot and, if it is newer, the last one that an upload or a repair may
    still make complete.
    """
    candidates = [
        snapshot
        for snapshot in history
        if snapshot.forgotten_at is None and snapshot.state != "failed" and not snapshot.shortfall
    ]
    last_complete = [snapshot for snapshot in candidates if is_complete(snapshot)][-1:]
    return last_complete + [snapshot for snapshot in candidates[-1:] if not is_complete(snapshot)]


def find_shortfall(manifest: Manifest, baselines: Iterable[Snapshot], compared_ids: Collection[str]) -> str:
    """Return what `manifest` lacks relative to `baselines`, or "". Needs no key.

    The agent compares the listings, and records its result in `manifest.shortfall`. For a baseline outside
    `compared_ids`, the number of omissions approximates that comparison.
    """
    if manifest.accepts_shrink or manifest.shortfall:
        return manifest.shortfall
    for baseline in baselines:
        previous = baseline.manifest
        if manifest.file_count * SHRINK_FACTOR < previous.file_count:
            return (
                f"it has {manifest.file_count:,} files, and snapshot {baseline.id} has "
                f"{previous.file_count:,}"
            )
        # An unstaged backup that never finished was interrupted, often over a large file included by mistake.
        is_interrupted = not (baseline.is_terminal or previous.staged)
        if not is_interrupted and manifest.size_bytes * SHRINK_FACTOR < previous.size_bytes:
            return f"it has under a quarter of the bytes of snapshot {baseline.id}"
        if baseline.id not in compared_ids and manifest.omission_count > previous.omission_count:
            return f"it omits more paths than snapshot {baseline.id}"
    return ""


def update_shortfalls(history: Iterable[Snapshot], snapshot_ids: Collection[str]) -> None:
    """Set the `shortfall` of each of `snapshot_ids` in `history`, which is one series, oldest first."""
    baselines: list[Snapshot] = []
    for snapshot in history:
        manifest = snapshot.manifest
        if snapshot.id in snapshot_ids and not manifest.has_unknown_series and snapshot.state != "failed":
            snapshot.shortfall = find_shortfall(manifest, baselines, manifest.baseline_ids)
        if not manifest.has_unknown_series:
            baselines = select_baselines([*baselines, snapshot])


def assign_series(snapshot: Snapshot, assignment: SeriesAssignment) -> None:
    """Move a snapshot that `has_unknown_series` to its series. `update_shortfalls` must follow."""
    snapshot.manifest = replace(snapshot.manifest, **assignment._asdict())


def mark_planned(snapshot: Snapshot, parts: list[PartState]) -> None:
    """Record the processed recipe `parts` from the first BatchDedup of `snapshot`."""
    _set_state(snapshot, "uploading", "")
    snapshot.parts = parts


def mark_failed(snapshot: Snapshot, reason: str) -> None:
    """Give up a snapshot that never became restorable, and release its blocks."""
    _set_state(snapshot, "failed", reason)
    snapshot.parts, snapshot.needs_replanning = [], False


def mark_damaged(snapshot: Snapshot, reason: str) -> None:
    """Record that stored blocks of a restorable `snapshot` failed a check."""
    _set_state(snapshot, "damaged", reason)


def record_invalidated_blocks(snapshot: Snapshot) -> None:
    """Record that a check has invalidated slots that `snapshot` used, so that they stay in quarantine.

    An uploading snapshot can still supply the blocks. If it ends with blocks missing, it becomes damaged.
    """
    if snapshot.state == "uploading":
        snapshot.has_invalidated_blocks = True
    elif snapshot.state == "partial":
        mark_damaged(snapshot, "some of its blocks failed a check")


def mark_partial(snapshot: Snapshot) -> None:
    """Record that a damaged `snapshot` has its damaged blocks back, and lacks only those never supplied."""
    missing_count = sum(part.missing_count for part in snapshot.parts)
    _set_state(snapshot, "partial", f"no system could supply {missing_count} of its blocks")


def update_state(snapshot: Snapshot, *, is_blocked: bool) -> None:
    """Derive the state of a planned `snapshot` from its faults and its missing and awaited blocks.

    `is_blocked` means that only overdue systems could supply the containers that it awaits.
    """
    state = snapshot.state
    if state in ("submitted", "failed"):
        return
    is_waiting = snapshot.awaits_containers
    missing_count = sum(part.missing_count for part in snapshot.parts)
    if snapshot.faults and (snapshot.is_terminal or not is_waiting):
        mark_damaged(snapshot, next(iter(snapshot.faults.values())))
    elif not is_waiting and not missing_count:
        _set_state(snapshot, "ready", "")
        snapshot.needs_replanning = False
    elif state == "ready" or (state == "damaged" and missing_count):
        mark_damaged(snapshot, f"{missing_count} of its blocks failed a check")
    elif state != "damaged" and not snapshot.needs_replanning and (not is_waiting or is_blocked):
        count_text = "some" if is_waiting else missing_count
        if snapshot.has_invalidated_blocks:
            mark_damaged(snapshot, f"{count_text} of its blocks failed a check")
        else:
            _set_state(snapshot, "partial", f"no system could supply {count_text} of its blocks")


def _set_state(snapshot: Snapshot, state: SnapshotState, error: str) -> None:
    if state != snapshot.state and state not in TRANSITIONS[snapshot.state]:
        raise ValueError(f"snapshot {snapshot.id} cannot change from {snapshot.state} to {state}")
    snapshot.state, snapshot.error = state, error
    snapshot.has_invalidated_blocks &= not snapshot.is_terminal
