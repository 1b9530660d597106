"""Runs submit, BatchDedup, upload and finalize in one process."""

from dataclasses import replace

import msgspec

from coldfold.workflows.completion import (
    BUSY_SECONDS,
    SnapshotResult,
    complete_with_local_jobs,
    get_snapshot_result,
)
from coldfold.workflows.verification import verify_cached_snapshots
from coldfold_agent.agent import Agent
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.snapshot_writer import SubmitTotals
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_agent.upload.upload import UploadReport
from coldfold_common.errors import ColdfoldError
from coldfold_storage import layout
from coldfold_storage.runtime import MINUTE
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.store.caching import CachingStore
lazy from coldfold_jobs.retention import forget_snapshots

MAX_ATTEMPTS = 3
IDLE_TIMEOUT_SECONDS = MINUTE


class BackupResult(msgspec.Struct):
    """The snapshot and totals of the last attempt, and the uploads of all attempts."""

    snapshot: SnapshotResult
    totals: SubmitTotals
    uploaded: UploadReport
    attempt_count: int


def run_backup(
    agent: Agent,
    request: SubmitRequest,
    idle_timeout_seconds: float = IDLE_TIMEOUT_SECONDS,
    uploaded: UploadReport | None = None,
) -> BackupResult:
    """Back up `request`, retrying if the source changes before its upload. The last attempt is staged."""
    store = CachingStore(agent.repository.store, except_prefixes=(layout.DATA, layout.LISTINGS))
    agent = replace(agent, repository=replace(agent.repository, store=store))
    uploaded, partial_ids = uploaded or UploadReport(), list[str]()
    for attempt in range(1, MAX_ATTEMPTS + 1):
        if request.stage or request.stream:
            verify_cached_snapshots(agent)
        submitted = submit_snapshot(agent, request)
        snapshot_id = submitted.manifest.id
        snapshot = complete_snapshot(agent, snapshot_id, uploaded, idle_timeout_seconds)
        if snapshot.state != "partial" or request.stream or attempt == MAX_ATTEMPTS:
            break
        partial_ids.append(snapshot_id)
        agent.progress.warn(f"the source changed under snapshot {snapshot_id}: making another")
        request = replace(request, stage=request.stage or attempt + 1 == MAX_ATTEMPTS)
        # Snapshots are ordered by creation time, so let a low-resolution clock advance.
        agent.repository.runtime.sleep(0.01)
    if partial_ids and snapshot.state == "ready":
        forget_snapshots(
            agent.repository,
            lambda snapshots: [old for old in snapshots if old.id in partial_ids and not old.held],
            BUSY_SECONDS,
        )
    return BackupResult(get_snapshot_result(agent, snapshot), submitted.totals, uploaded, attempt)


def complete_snapshot(
    agent: Agent, snapshot_id: str, uploaded: UploadReport, idle_timeout_seconds: float = IDLE_TIMEOUT_SECONDS
) -> Snapshot:
    """Run the jobs and uploads for a submitted snapshot, and return it in its resulting state."""
    for snapshot in complete_with_local_jobs(agent, uploaded, snapshot_id, idle_timeout_seconds):
        if snapshot.id == snapshot_id:
            return snapshot
    raise ColdfoldError(
        f"snapshot {snapshot_id} was submitted, but is no longer there: see `coldfold status`"
    )
