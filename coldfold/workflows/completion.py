"""Completes a system's snapshots, with the jobs running in this process or elsewhere."""

from collections.abc import Collection
from datetime import datetime

import msgspec

from coldfold.tuning import release_free_memory
from coldfold.workflows.status import find_pending_snapshot
from coldfold_agent import state_directory
from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import format_path
from coldfold_agent.listing.locations import iter_lost_paths
from coldfold_agent.progress import MAX_REPORTED_PATHS
from coldfold_agent.upload.assignments import Assignments, find_oversized_snapshots
from coldfold_agent.upload.upload import UploadReport, upload_containers
from coldfold_common.errors import ColdfoldError
from coldfold_storage.catalogue import Catalogue, list_snapshots, read_catalogue, read_catalogues
from coldfold_storage.intervals import Intervals
from coldfold_storage.runtime import MINUTE
from coldfold_storage.snapshots import Snapshot, SnapshotState
lazy from coldfold_jobs.dedup.batch import run_batch_dedup
lazy from coldfold_jobs.engines.local import LocalEngine
lazy from coldfold_jobs.finalize import run_finalize, take_over_blocks
lazy from coldfold_jobs.report import JobReport

BUSY_SECONDS = 30 * MINUTE
"""How long to wait for the lease. It exceeds the takeover timeout of a dead owner."""
_MAX_DEDUP_RUNS = 20
_MAX_POLL_SECONDS = 15.0


class SnapshotResult(msgspec.Struct):
    """The state of a snapshot after a command, and what it still waits for."""

    id: str
    state: SnapshotState
    error: str = msgspec.field(default="", name="problem")
    lost_paths: list[str] = msgspec.field(default_factory=list, name="lost")
    """Files that a partial snapshot cannot restore."""
    waits_for_job: str | None = None
    waits_for_systems: list[str] = []
    deadline: datetime | None = None


def get_snapshot_result(agent: Agent, snapshot: Snapshot) -> SnapshotResult:
    """Describe `snapshot`, and warn of each file that it has lost."""
    result = SnapshotResult(snapshot.id, snapshot.state, snapshot.error)
    if snapshot.state == "partial":
        for path in map(format_path, iter_lost_paths(agent, snapshot)):
            agent.progress.warn(f"lost from snapshot {snapshot.id}: {path}")
            if len(result.lost_paths) < MAX_REPORTED_PATHS:
                result.lost_paths.append(path)
    elif not snapshot.is_terminal and (pending := find_pending_snapshot(agent.repository, snapshot.id)):
        result.waits_for_job, result.deadline = pending.waits_for_job, pending.deadline
        result.waits_for_systems = [s for s in pending.waits_for_systems if s != agent.system]
        if pending.waits_for_systems == [agent.system]:
            # This run has uploaded what it could, so the receipts are not ingested yet.
            result.waits_for_job = pending.waits_for_job or "finalize"
    return result


def complete_with_local_jobs(
    agent: Agent, uploaded: UploadReport, requested_id: str | None = None, idle_timeout_seconds: float = 0.0
) -> list[Snapshot]:
    """Run the jobs and uploads until this agent has nothing left to do, and return the system's snapshots.

    `requested_id` goes first, and no failure of a resumed snapshot affects it. Blocks that it awaits from
    other agents are uploaded here once those have shown no progress for `idle_timeout_seconds`.
    """
    jobs = _LocalJobs(agent, uploaded)
    jobs.plan(requested_id)
    for snapshot in Assignments(agent, jobs.catalogue).list_unfinished():
        if snapshot.id != requested_id and not snapshot.is_terminal:
            agent.warn_once(
                f"resuming the unfinished snapshot {snapshot.id} of series {snapshot.manifest.series}"
                f"{' after this one' if requested_id else ''}; "
                f"to cancel it, run `coldfold forget {snapshot.id}`"
            )
    if requested_id is None:
        jobs.resume_unfinished()
    else:
        jobs.finish_requested(requested_id, idle_timeout_seconds)
        try:
            jobs.resume_unfinished(requested_id)
        except (ColdfoldError, OSError) as error:
            agent.warn_once(f"cannot finish an earlier snapshot: {error}")
    state_directory.delete_obsolete_state(agent, jobs.catalogue.snapshots)
    return jobs.catalogue.snapshots


def complete_with_remote_jobs(agent: Agent, uploaded: UploadReport, timeout_seconds: float) -> list[Snapshot]:
    """Upload as plans appear, until this agent's unfinished snapshots are finished, and return those."""
    repository, poller = agent.repository, _Poller(agent)
    deadline = repository.runtime.now() + timeout_seconds
    snapshots = [
        snapshot
        for snapshot in list_snapshots(repository, agent.system)
        if agent.owns_snapshot(snapshot) and not snapshot.is_terminal
    ]
    while True:
        upload_containers(agent, uploaded=uploaded)
        current = {snapshot.id: snapshot for snapshot in list_snapshots(repository, agent.system)}
        snapshots = [current[snapshot.id] for snapshot in snapshots if snapshot.id in current]
        if all(snapshot.is_terminal or snapshot.id in uploaded.deferred_snapshots for snapshot in snapshots):
            state_directory.delete_obsolete_state(agent, list(current.values()))
            return snapshots
        if uploaded.problems or not poller.sleep_before(deadline):
            return snapshots


class _LocalJobs:
    """Alternates the jobs and this agent's uploads in one process."""

    def __init__(self, agent: Agent, uploaded: UploadReport) -> None:
        self._agent, self._uploaded = agent, uploaded
        self.catalogue = Catalogue()

    def plan(self, preferred_id: str | None) -> None:
        repository = self._agent.repository
        self._agent.progress.begin_step("Finding the new blocks")
        release_free_memory()
        engine = LocalEngine(repository.runtime)
        report = run_batch_dedup(
            repository, engine, BUSY_SECONDS, preferred_snapshot_id=preferred_id, verify_containers=True
        )
        release_free_memory()
        self._apply_report(report)

    def finish_requested(self, snapshot_id: str, timeout_seconds: float) -> None:
        """Take over from each agent at most once, so that two backups cannot displace each other forever."""
        poller, displaced_names = _Poller(self._agent), set[str]()
        while self._upload_and_replan(snapshot_id):
            owners = self._load_blocking_snapshots(snapshot_id)
            if poller.sleep_unless_idle(
                [(owner.id, owner.inactivity_start) for owner in owners], timeout_seconds
            ):
                continue
            names = {owner.uploader_name for owner in owners}
            if names <= displaced_names:
                return
            displaced_names |= names
            self._agent.progress.warn(
                f"no progress from {', '.join(sorted(names))} for {timeout_seconds:g} s: "
                "uploading the shared blocks from this system"
            )
            take_over_blocks(self._agent.repository, snapshot_id, BUSY_SECONDS)
            self.plan(snapshot_id)

    def resume_unfinished(self, finished_id: str | None = None) -> None:
        """Upload the other snapshots, except any that would fill the repository's file system."""
        assignments = Assignments(self._agent, self.catalogue)
        if any(snapshot.id != finished_id for snapshot in assignments.list_unfinished()):
            errors_by_snapshot = find_oversized_snapshots(self._agent.repository, assignments)
            self._upload_and_replan(None, errors_by_snapshot)
            if errors_by_snapshot:
                raise ColdfoldError("; ".join(errors_by_snapshot.values()))

    def _upload_and_replan(self, requested_id: str | None, skipped_ids: Collection[str] = ()) -> bool:
        """Return True if `requested_id`, or without it any snapshot of this agent, is still unfinished."""
        agent = self._agent
        for _ in range(_MAX_DEDUP_RUNS):
            if self._list_unfinished(requested_id):
                upload_containers(
                    agent, self.catalogue, self._uploaded, requested_id=requested_id, skipped_ids=skipped_ids
                )
                agent.progress.begin_step("Confirming")
                self._apply_report(run_finalize(agent.repository, BUSY_SECONDS))
            pending = [s for s in self._list_unfinished(requested_id) if not s.is_terminal]
            if not any(snapshot.is_planning_due for snapshot in pending):
                break
            self.plan(requested_id)
        return bool(pending)

    def _list_unfinished(self, requested_id: str | None) -> list[Snapshot]:
        unfinished = Assignments(self._agent, self.catalogue).list_unfinished()
        return [snapshot for snapshot in unfinished if requested_id in (None, snapshot.id)]

    def _load_blocking_snapshots(self, snapshot_id: str) -> list[Snapshot]:
        """Return the snapshots of other agents whose open plans `snapshot_id` awaits."""
        awaited = Assignments(self._agent, self.catalogue).select_required(snapshot_id)
        owners: list[Snapshot] = []
        for catalogue in read_catalogues(self._agent.repository).values():
            ids = {
                plan.snapshot_id for plan in catalogue.plans if Intervals.from_ranges(plan.pending) & awaited
            }
            owners += (s for s in catalogue.snapshots if s.id in ids and not self._agent.owns_snapshot(s))
        return owners

    def _apply_report(self, report: JobReport) -> None:
        """Print the problems of a job that has run, and reload the catalogue."""
        for problem in report.problems:
            self._agent.warn_once(problem)
        self.catalogue = read_catalogue(self._agent.repository, self._agent.system)


class _Poller:
    """Sleeps between polls, with exponential backoff."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._seconds = 0.25
        self._last_change: tuple[object, float] | None = None

    def sleep_before(self, deadline: float) -> bool:
        """Sleep once, not past `deadline`. Return False if `deadline` has passed."""
        runtime = self._agent.repository.runtime
        if (remaining_seconds := deadline - runtime.now()) <= 0:
            return False
        self._agent.progress.begin_step("Waiting for the jobs and other systems")
        runtime.sleep(min(self._seconds, remaining_seconds))
        self._seconds = min(self._seconds * 1.5, _MAX_POLL_SECONDS)
        return True

    def sleep_unless_idle(self, progress_marker: object, timeout_seconds: float) -> bool:
        """Sleep once. Return False if `progress_marker` has not changed for `timeout_seconds`."""
        if self._last_change is None or self._last_change[0] != progress_marker:
            self._last_change = (progress_marker, self._agent.repository.runtime.now())
        return self.sleep_before(self._last_change[1] + timeout_seconds)
