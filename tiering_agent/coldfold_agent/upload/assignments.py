"""Selects the pending containers that this agent uploads, and those that it releases to the jobs."""

import shutil
from collections import defaultdict

from coldfold_agent.agent import Agent
from coldfold_agent.state_directory import SnapshotDirectory
from coldfold_storage.catalogue import Catalogue
from coldfold_storage.intervals import Intervals
from coldfold_storage.lifecycle import is_complete
from coldfold_storage.plans import get_suppliable_containers
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import OpenPlan, Snapshot
from coldfold_storage.store.locations import parse_location

_MAX_PLANNINGS_FOR_RELEASE = 4
"""Bounds the rounds in which BatchDedup may assign released blocks to the same snapshot again."""
_USABLE_RATIO = 0.9
"""Of the free space. The rest is left for the estimate's error and for commits."""


class Assignments:
    """This agent's view of its system's catalogue."""

    def __init__(self, agent: Agent, catalogue: Catalogue) -> None:
        self._agent = agent
        self.snapshots = {s.id: s for s in catalogue.snapshots if agent.owns_snapshot(s)}
        plans = [plan for plan in catalogue.plans if plan.snapshot_id in self.snapshots]
        forgotten_ids = {s.id for s in self.snapshots.values() if s.forgotten_at is not None}
        self._forgotten_plans = [plan for plan in plans if plan.snapshot_id in forgotten_ids]
        self.plans = [plan for plan in plans if plan.snapshot_id not in forgotten_ids]
        """The open plans of its snapshots that are not forgotten, oldest first."""

    def list_unfinished(self) -> list[Snapshot]:
        """Return its snapshots that are unfinished or have open plans, except forgotten ones."""
        planned_ids = {plan.snapshot_id for plan in self.plans}
        return [
            snapshot
            for snapshot in self.snapshots.values()
            if snapshot.forgotten_at is None and (not snapshot.is_terminal or snapshot.id in planned_ids)
        ]

    def select_required(self, snapshot_id: str) -> Intervals:
        """Return the containers that `snapshot_id` awaits or was asked to upload."""
        snapshot = self.snapshots.get(snapshot_id)
        return Intervals.from_ranges(
            *(plan.pending for plan in self.plans if plan.snapshot_id == snapshot_id),
            *(part.awaited_containers for part in (snapshot.parts if snapshot else ())),
        )

    def select_releasable(self, plan: OpenPlan) -> Intervals:
        """Return the containers of `plan` with blocks that a newer snapshot awaits and could supply."""
        owner_order = self.snapshots[plan.snapshot_id].age_order
        return Intervals.from_ranges(plan.pending) & Intervals.union(
            get_suppliable_containers(snapshot)
            for snapshot in self.snapshots.values()
            if snapshot.age_order > owner_order
            and snapshot.forgotten_at is None
            and not snapshot.is_terminal
            and snapshot.planning_count < _MAX_PLANNINGS_FOR_RELEASE
        )

    def select_cancelled(self) -> Intervals:
        """Return the releasable containers of forgotten snapshots, whose plans 0.1.0 left open."""
        return Intervals.union(map(self.select_releasable, self._forgotten_plans))

    def must_wait_for_spool(self, snapshot_id: str, directory: SnapshotDirectory | None) -> bool:
        """Return True if blocks that are not in the source must stay pending.

        The spool of `snapshot_id` may be intact in another state directory. It is considered lost only if the
        snapshot is older than `deadline_seconds`, and a complete one supersedes it.
        """
        snapshot = self.snapshots[snapshot_id]
        manifest, repository = snapshot.manifest, self._agent.repository
        has_spool = directory is not None and directory.spool.exists()
        expects_spool = manifest.has_spool or (manifest.staged and directory is None)
        if has_spool or not expects_spool or snapshot.is_terminal:
            return False
        return repository.runtime.now() - manifest.created < repository.timeouts.deadline_seconds or not any(
            other.manifest.series == manifest.series
            and other.age_order > snapshot.age_order
            and other.forgotten_at is None
            and is_complete(other)
            for other in self.snapshots.values()
        )


def find_oversized_snapshots(repository: Repository, assignments: Assignments) -> dict[str, str]:
    """Return, by id, an error message for each snapshot whose pending containers exceed the free space."""
    directory = parse_location(repository.location)
    if not isinstance(directory, str):
        return {}
    try:
        available_bytes = shutil.disk_usage(directory).free * _USABLE_RATIO
    except OSError:
        return {}
    container_bytes = repository.config.policy.container_bytes
    bytes_by_snapshot: dict[str, float] = defaultdict(float)
    for plan in assignments.plans:
        stored_ratio = assignments.snapshots[plan.snapshot_id].manifest.parts[plan.part_index].stored_ratio
        pending_bytes = Intervals.from_ranges(plan.pending).count_points() * container_bytes
        bytes_by_snapshot[plan.snapshot_id] += min(plan.size_bytes * stored_ratio, pending_bytes)
    errors = {}
    for snapshot_id, size_bytes in sorted(bytes_by_snapshot.items(), key=lambda item: item[1]):
        if size_bytes <= available_bytes:
            available_bytes -= size_bytes
        else:
            errors[snapshot_id] = (
                f"snapshot {snapshot_id} needs about {size_bytes / 2**20:,.1f} MiB more in {directory}, "
                f"which has {available_bytes / 2**20:,.1f} MiB available; free some space, or run "
                f"`coldfold forget {snapshot_id}`"
            )
    return errors
