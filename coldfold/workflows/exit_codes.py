"""The documented exit codes, and the mapping of errors and results to them."""

from collections.abc import Iterable

from coldfold_common.errors import BusyError, DamageError, LostFileError, UsageError, WrongPassphraseError
lazy from coldfold.workflows.backup import BackupResult
lazy from coldfold.workflows.check import CheckReport
lazy from coldfold.workflows.completion import SnapshotResult
lazy from coldfold_agent.restore.request import RestoreReport
lazy from coldfold_agent.submit.snapshot_writer import SubmitTotals
lazy from coldfold_agent.upload.upload import UploadReport
lazy from coldfold_jobs.report import JobReport

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_OMISSIONS = 3
EXIT_WRONG_PASSPHRASE = 4
EXIT_BUSY = 5
EXIT_DAMAGE = 6
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143

_CODES_BY_ERROR_TYPE = {
    UsageError: EXIT_USAGE,
    LostFileError: EXIT_OMISSIONS,
    WrongPassphraseError: EXIT_WRONG_PASSPHRASE,
    BusyError: EXIT_BUSY,
    DamageError: EXIT_DAMAGE,
}
_CODES_BY_SNAPSHOT_STATE = {"ready": 0, "failed": EXIT_FAILURE, "damaged": EXIT_DAMAGE}


def get_error_exit_code(error: Exception) -> int:
    """Return the code of the error's type, or EXIT_FAILURE if the type has none."""
    codes = (code for error_type, code in _CODES_BY_ERROR_TYPE.items() if isinstance(error, error_type))
    return next(codes, EXIT_FAILURE)


def get_worst_exit_code(codes: Iterable[int]) -> int:
    """Return the most severe of `codes`. Any failure outranks omissions."""
    return max(codes, key=lambda code: (code not in (0, EXIT_OMISSIONS), code), default=0)


def get_snapshot_exit_code(snapshot: SnapshotResult) -> int:
    """Map the snapshot's state to a code. A partial or unfinished snapshot counts as omissions."""
    return _CODES_BY_SNAPSHOT_STATE.get(snapshot.state, EXIT_OMISSIONS)


def get_submit_exit_code(totals: SubmitTotals) -> int:
    """Return EXIT_OMISSIONS if a path was not saved or the snapshot is incomplete."""
    return _choose_exit_code(omissions=totals.omission_count or totals.shortfall)


def get_upload_exit_code(report: UploadReport, snapshots: Iterable[SnapshotResult] = ()) -> int:
    """Return the code of an upload. Invalid slots are ignored if the awaited `snapshots` became ready."""
    if not report.problems and (codes := [get_snapshot_exit_code(snapshot) for snapshot in snapshots]):
        return get_worst_exit_code(codes)
    return _choose_exit_code(
        damage=report.problems, omissions=report.invalid_slot_count or report.deferred_snapshots
    )


def get_backup_exit_code(result: BackupResult) -> int:
    """Return the code of a backup. Damage found by the upload is ignored if the snapshot is ready."""
    if result.snapshot.state != "ready" and result.uploaded.problems:
        return EXIT_DAMAGE
    return get_snapshot_exit_code(result.snapshot) or get_submit_exit_code(result.totals)


def get_restore_exit_code(report: RestoreReport) -> int:
    """Return the code of a restore. Permissions that could not be set count as omissions."""
    return _choose_exit_code(damage=report.damage, omissions=report.omitted or report.permission_errors)


def get_job_exit_code(report: JobReport) -> int:
    """Return the code of a job or a repair. Inputs that it skipped count as omissions."""
    return _choose_exit_code(damage=report.damage_found, omissions=report.problems)


def get_check_exit_code(report: CheckReport) -> int:
    """Return the code of a check. Objects that the store did not return count as omissions."""
    return _choose_exit_code(damage=report.damage or report.affected, omissions=report.unread)


def _choose_exit_code(*, damage: object = False, omissions: object = False) -> int:
    return EXIT_DAMAGE if damage else EXIT_OMISSIONS if omissions else 0
