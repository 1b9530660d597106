"""The finalize job: confirms receipts, enforces deadlines and updates snapshot states, without an engine."""

from functools import partial

from coldfold_jobs.lifecycle.deadlines import (
    clear_overdue_uploaders,
    find_blocking_containers,
    find_inactive_snapshots,
    find_overdue_containers,
    propagate_inactivity,
    record_progress,
)
from coldfold_jobs.lifecycle.receipts import confirm_receipts
from coldfold_jobs.lifecycle.reconcile import LostBlocks, fail_snapshot, reconcile_state
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobInputs, JobRun, run_job
from coldfold_storage.intervals import Intervals
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import DAY
from coldfold_storage.tables.containers import (
    MAX_FILE_ROWS,
    ContainerColumns,
    ContainerRow,
    read_containers,
    write_containers,
)

MAX_SMALL_TABLE_FILES = 8
"""At this many small files, the containers table merges them into the next one."""


def run_finalize(repository: Repository, wait_seconds: float = 0.0) -> JobReport:
    """Run `finalize_snapshots` as a job, unless there is nothing to do."""
    report = JobReport("finalize")
    run_job(repository, report, finalize_snapshots, wait_seconds, partial(needs_finalizing, repository))
    return report


def take_over_blocks(repository: Repository, snapshot_id: str, wait_seconds: float) -> JobReport:
    """Revoke the containers that `snapshot_id` awaits from other agents. BatchDedup must follow."""

    def revoke_blocking_containers(run: JobRun) -> None:
        finalize_snapshots(run)
        if snapshot := run.state.snapshots.get(snapshot_id):
            blocking = find_blocking_containers(run.state, snapshot)
            reconcile_state(run, LostBlocks(_revoke_containers(run, blocking)))

    report = JobReport("finalize")
    run_job(repository, report, revoke_blocking_containers, wait_seconds)
    return report


def needs_finalizing(repository: Repository, inputs: JobInputs) -> bool:
    """Return True if there is a receipt, a deletion that is due, or a missed deadline."""
    state, now = inputs.state, repository.runtime.now()
    return bool(
        inputs.receipts
        or any(deletion.is_due(now) for deletion in state.pending_deletions)
        or find_inactive_snapshots(state, repository.timeouts, now)
        or find_overdue_containers(state, repository.timeouts, now)
    )


def finalize_snapshots(run: JobRun) -> None:
    """Confirm the uploaded containers, fail inactive snapshots, and revoke overdue containers."""
    state, timeouts = run.state, run.repository.timeouts
    with run.report.time_stage("receipts"):
        confirmed = confirm_receipts(run)
        _append_containers(run, confirmed.containers)
        record_progress(state, confirmed.active_snapshot_ids, run.now)
        state.close_containers(confirmed.closed_ids)
        clear_overdue_uploaders(state, confirmed.active_snapshot_ids)

        for snapshot in find_inactive_snapshots(state, timeouts, run.now):
            propagate_inactivity(state, snapshot)
            days = timeouts.inactivity_seconds / DAY
            fail_snapshot(run, snapshot, f"its agent uploaded nothing for {days:g} days")
        overdue = find_overdue_containers(state, timeouts, run.now)
        confirmed.lost_blocks.addresses |= _revoke_containers(run, overdue)
        reconcile_state(run, confirmed.lost_blocks)


def _revoke_containers(run: JobRun, containers_by_snapshot: dict[str, Intervals]) -> Intervals:
    """Close the containers and mark their agents overdue. Return the addresses for `reconcile_state`."""
    owners = [run.state.snapshots[snapshot_id] for snapshot_id in containers_by_snapshot]
    for owner in owners:
        owner.displacement_count += 1
    for name in sorted({owner.uploader_name for owner in owners}):
        run.state.mark_overdue(name, run.now)
        run.report.record_problem(
            f"{name} missed its deadline; other systems will be asked for the blocks they share"
        )
    revoked = Intervals.union(containers_by_snapshot.values())
    run.state.close_containers(revoked)
    run.report.add_count("containers_abandoned", revoked.count_points())
    return revoked.to_addresses()


def _append_containers(run: JobRun, confirmed: list[ContainerRow]) -> None:
    if not confirmed:
        return
    run.report.add_count("containers_confirmed", len(confirmed))
    run.report.add_count("bytes_confirmed", sum(container.size_bytes for container in confirmed))
    table, rows = run.state.containers_table, ContainerColumns.from_rows(confirmed)
    if not table.files:
        run.state.advance_scrub(next_id=0, pass_end_id=0)
        run.state.start_scrub(run.now)
    kept_files, small_files = table.files, [f for f in table.files if f.row_count < MAX_FILE_ROWS // 16]
    if len(small_files) >= MAX_SMALL_TABLE_FILES:
        rows = ContainerColumns.concatenate([rows, read_containers(run.repository, small_files)])
        kept_files = tuple(file for file in kept_files if file not in small_files)
    new_files = write_containers(run.repository, run.number, rows, run.policy.class_names)
    table.replace_files(kept_files + new_files)
