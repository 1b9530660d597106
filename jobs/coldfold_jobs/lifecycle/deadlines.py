"""Finds the snapshots and containers whose agents have missed a deadline."""

from collections import defaultdict
from dataclasses import dataclass, field

from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import get_suppliable_containers
from coldfold_storage.snapshots import Ranges, Snapshot
from coldfold_storage.state import RepositoryState
from coldfold_storage.timeouts import Timeouts

_BACKOFF_FACTOR = 4
_MAX_BACKOFF_EXPONENT = 8


def record_progress(state: RepositoryState, active_ids: set[str], now: float) -> None:
    """Restart the inactivity timeout of the active snapshots. Call it before their containers are closed.

    An agent uploads its plans in order, so progress on one also counts for those queued behind it.
    """
    active_by_system: dict[str, dict[str, Snapshot]] = defaultdict(dict)
    for plan in state.plans:
        snapshot = state.snapshots[plan.snapshot_id]
        if snapshot.id in active_ids:
            active_by_system[snapshot.system][snapshot.manifest.agent] = snapshot
        if any(_may_share_agent(snapshot, earlier) for earlier in active_by_system[snapshot.system].values()):
            snapshot.inactivity_start = now


def clear_overdue_uploaders(state: RepositoryState, active_ids: set[str]) -> None:
    """Clear the overdue mark of each active snapshot's agent, if it has no pending uploads."""
    pending_names = {state.snapshots[plan.snapshot_id].uploader_name for plan in state.plans}
    pending_names |= {s.uploader_name for s in state.snapshots.values() if s.needs_replanning}
    for snapshot in map(state.snapshots.__getitem__, active_ids):
        # The bare system name is the key for its snapshots from 0.1.0.
        for name in {snapshot.uploader_name, snapshot.system} - pending_names:
            state.clear_overdue(name)


def find_inactive_snapshots(state: RepositoryState, timeouts: Timeouts, now: float) -> list[Snapshot]:
    """Return the snapshots whose agents have uploaded nothing for `Timeouts.inactivity_seconds`."""
    last_planned = {plan.snapshot_id: plan.planned_at for plan in state.plans}
    return [
        state.snapshots[snapshot_id]
        for snapshot_id, planned_at in last_planned.items()
        if _has_elapsed(state.snapshots[snapshot_id].inactivity_start, timeouts.inactivity_seconds, now)
        and _has_elapsed(planned_at, min(timeouts.deadline_seconds, timeouts.inactivity_seconds), now)
    ]


def propagate_inactivity(state: RepositoryState, failing: Snapshot) -> None:
    """Carry the inactivity of `failing` over to its agent's other snapshots, which inherit its blocks."""
    for snapshot in state.snapshots.values():
        if (
            _may_share_agent(snapshot, failing)
            and snapshot.inactivity_start is None
            and snapshot.deadline_start
        ):
            snapshot.inactivity_start = max(snapshot.deadline_start, failing.inactivity_start or 0.0)


def is_blocked_by_other_uploaders(state: RepositoryState, snapshot: Snapshot) -> bool:
    """Return True if `snapshot` awaits a container that another agent must upload."""
    awaited = Intervals.from_ranges(*(part.awaited_containers for part in snapshot.parts))
    name = snapshot.uploader_name
    foreign = (p.pending for p in state.plans if state.snapshots[p.snapshot_id].uploader_name != name)
    return bool(awaited and awaited & Intervals.from_ranges(*foreign))


def is_blocked_only_by_overdue_uploaders(state: RepositoryState, snapshot: Snapshot) -> bool:
    """Return True if `snapshot` awaits only blocks that its agent lacks and overdue agents must upload."""
    if not any(part.fallback_containers for part in snapshot.parts):
        return False
    overdue_names = state.overdue_uploaders.keys() - {snapshot.uploader_name, snapshot.system}
    pending = Intervals.from_ranges(
        *(p.pending for p in state.plans if state.snapshots[p.snapshot_id].uploader_name in overdue_names)
    )
    return not any(
        Intervals.from_ranges(part.awaited_containers)
        - (Intervals.from_ranges(part.fallback_containers) & pending)
        for part in snapshot.parts
    )


def find_overdue_containers(state: RepositoryState, timeouts: Timeouts, now: float) -> dict[str, Intervals]:
    """Return, by the id of their snapshot, the containers that another agent has awaited for too long.

    A waiter that is itself overdue displaces only an owner that shows no progress. Otherwise an offline
    agent would keep taking blocks from a slow but active one.
    """
    old_plans = [
        plan
        for plan in state.plans
        if _has_elapsed(plan.planned_at, min(timeouts.stall_seconds, timeouts.deadline_seconds), now)
    ]
    if not old_plans:
        return {}
    waiters = _collect_waiters(state, timeouts, now)
    pending_by_condition: dict[tuple[str, float, float, bool], Ranges] = defaultdict(list)
    for plan in old_plans:
        inactivity_start = state.snapshots[plan.snapshot_id].inactivity_start
        last_progress = now if inactivity_start is None else inactivity_start
        age_seconds, has_started = now - plan.planned_at, last_progress > plan.planned_at
        pending_by_condition[plan.snapshot_id, age_seconds, now - last_progress, has_started] += plan.pending
    overdue: dict[str, Intervals] = {}
    for (snapshot_id, age_seconds, idle_seconds, has_started), pending in pending_by_condition.items():
        awaited: list[Ranges] = []
        for name, waiter in waiters.items():
            if name == state.snapshots[snapshot_id].uploader_name:
                continue
            may_displace = idle_seconds >= timeouts.deadline_seconds or name not in state.overdue_uploaders
            if age_seconds >= timeouts.deadline_seconds and may_displace:
                awaited.append(waiter.past_deadline)
            has_stalled = min(age_seconds, idle_seconds) >= waiter.stall_seconds
            if has_stalled and not (waiter.was_displaced and has_started):
                awaited.append(waiter.suppliable)
        if containers := Intervals.from_ranges(pending) & Intervals.from_ranges(*awaited):
            overdue[snapshot_id] = containers | overdue.get(snapshot_id, containers)
    return overdue


def find_blocking_containers(state: RepositoryState, waiter: Snapshot) -> dict[str, Intervals]:
    """Return, by the id of their snapshot, other agents' containers whose blocks `waiter` could supply."""
    pending_by_snapshot: dict[str, Ranges] = defaultdict(list)
    for plan in state.plans:
        if not _may_share_agent(state.snapshots[plan.snapshot_id], waiter):
            pending_by_snapshot[plan.snapshot_id] += plan.pending
    suppliable = get_suppliable_containers(waiter)
    return {
        snapshot_id: containers
        for snapshot_id, pending in pending_by_snapshot.items()
        if (containers := Intervals.from_ranges(pending) & suppliable)
    }


@dataclass
class _Waiter:
    """What the uploading snapshots of one agent await."""

    stall_seconds: float = 0.0
    """How long an owner may show no progress before this agent displaces it."""
    was_displaced: bool = False
    """It may be offline, so until the deadline it does not displace an owner that has begun to upload."""
    suppliable: Ranges = field(default_factory=list)
    past_deadline: Ranges = field(default_factory=list)


def _collect_waiters(state: RepositoryState, timeouts: Timeouts, now: float) -> dict[str, _Waiter]:
    waiters: dict[str, _Waiter] = defaultdict(_Waiter)
    for snapshot in state.snapshots.values():
        if snapshot.state != "uploading":
            continue
        waiter = waiters[snapshot.uploader_name]
        # Exponential backoff, or two agents that run less often than the timeout displace each other forever.
        exponent = min(snapshot.displacement_count, _MAX_BACKOFF_EXPONENT)
        backoff_seconds = timeouts.stall_seconds * _BACKOFF_FACTOR**exponent
        waiter.stall_seconds = max(waiter.stall_seconds, min(backoff_seconds, timeouts.deadline_seconds))
        if snapshot.displacement_count and snapshot.uploader_name in state.overdue_uploaders:
            waiter.was_displaced = True
        waiter.suppliable += get_suppliable_containers(snapshot).to_ranges()
        if _has_elapsed(snapshot.deadline_start, timeouts.deadline_seconds, now):
            waiter.past_deadline += (ranges for part in snapshot.parts for ranges in part.awaited_containers)
    return waiters


def _may_share_agent(first: Snapshot, second: Snapshot) -> bool:
    """Return True if one agent may upload both. Any agent of a system uploads its snapshots from 0.1.0."""
    return first.system == second.system and len({first.manifest.agent, second.manifest.agent} - {""}) < 2


def _has_elapsed(since: float | None, seconds: float, now: float) -> bool:
    return since is not None and now - since >= seconds
