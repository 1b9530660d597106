"""An administrator's changes to snapshots: forget, undo, hold and expire. BatchGC acts on them."""

from collections.abc import Callable, Sequence

from coldfold_common.errors import ColdfoldError
from coldfold_jobs.finalize import finalize_snapshots
from coldfold_jobs.lifecycle.ingest import ingest_manifests
from coldfold_jobs.lifecycle.reconcile import fail_snapshot, reconcile_state
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobRun, run_job
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot

type SnapshotSelector = Callable[[list[Snapshot]], Sequence[Snapshot]]
"""Selects from all snapshots, including forgotten ones. It is called under the lease."""

CANCELLED = "its upload was cancelled by `coldfold forget`"


def forget_snapshots(
    repository: Repository, select: SnapshotSelector, wait_seconds: float = 0.0
) -> list[Snapshot]:
    """Forget the selected snapshots, and cancel the uploads of those that are unfinished."""

    def mark_forgotten(run: JobRun, selected: Sequence[Snapshot]) -> None:
        for snapshot in selected:
            check_not_held(snapshot)
        if not all(snapshot.is_terminal for snapshot in selected):
            # A snapshot whose receipts are all there becomes ready first, so that undo can restore it.
            finalize_snapshots(run)
            for snapshot in selected:
                if not snapshot.is_terminal:
                    fail_snapshot(run, snapshot, CANCELLED)
            reconcile_state(run)
        for snapshot in selected:
            snapshot.forgotten_at, snapshot.forgotten_by_expiry = snapshot.forgotten_at or run.now, False

    return _update_snapshots(repository, "forget", select, wait_seconds, mark_forgotten)


def undo_forget(
    repository: Repository, select: SnapshotSelector, wait_seconds: float = 0.0
) -> list[Snapshot]:
    """Make the selected snapshots live again. This is possible until BatchGC has dropped them."""

    def clear_forgotten(_: JobRun, selected: Sequence[Snapshot]) -> None:
        for snapshot in selected:
            snapshot.clear_forgotten()

    return _update_snapshots(repository, "forget", select, wait_seconds, clear_forgotten)


def set_hold(
    repository: Repository, select: SnapshotSelector, wait_seconds: float = 0.0, *, held: bool = True
) -> list[Snapshot]:
    """Set or release the hold on the selected snapshots. A hold also undoes `forget`."""

    def update_holds(_: JobRun, selected: Sequence[Snapshot]) -> None:
        for snapshot in selected:
            snapshot.held = held
            if held:
                snapshot.clear_forgotten()

    return _update_snapshots(repository, "hold", select, wait_seconds, update_holds)


def change_expiry(
    repository: Repository, update: SnapshotSelector, wait_seconds: float = 0.0
) -> list[Snapshot]:
    """Commit the changes that `update` makes with `set_expiry`, and return the snapshots that it changed."""
    return _update_snapshots(repository, "expire", update, wait_seconds)


def set_expiry(snapshot: Snapshot, expires: float | None) -> None:
    """Set the expiry of `snapshot`. An earlier date gets an undo period, since it may be a typing error."""
    previous = snapshot.manifest.expires
    if expires is not None and (previous is None or expires < previous):
        snapshot.expiry_is_undoable = True
    elif snapshot.forgotten_by_expiry:
        snapshot.clear_forgotten()
    snapshot.manifest.expires = expires


def check_not_held(snapshot: Snapshot) -> None:
    """Raise ColdfoldError if `snapshot` has a hold."""
    if snapshot.held:
        raise ColdfoldError(
            f"snapshot {snapshot.id} is held: run `coldfold hold --release {snapshot.id}` first"
        )


def _update_snapshots(
    repository: Repository,
    job: str,
    select: SnapshotSelector,
    wait_seconds: float,
    update: Callable[[JobRun, Sequence[Snapshot]], None] = lambda *_: None,
) -> list[Snapshot]:
    """Ingest the pending manifests, so that they can be selected, and then apply `select` and `update`."""

    def select_and_update(run: JobRun) -> list[Snapshot]:
        ingest_manifests(run)
        reconcile_state(run)
        selected = list(select(list(run.state.snapshots.values())))
        update(run, selected)
        return selected

    return run_job(repository, JobReport(job), select_and_update, wait_seconds) or []
