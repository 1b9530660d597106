"""The exit code that the command line would give for an in-process error or result."""

from coldfold.workflows import exit_codes

_FUNCTIONS_BY_TYPE_NAME = {
    "Exception": exit_codes.get_error_exit_code,
    "BackupResult": exit_codes.get_backup_exit_code,
    "CheckReport": exit_codes.get_check_exit_code,
    "JobReport": exit_codes.get_job_exit_code,
    "RestoreReport": exit_codes.get_restore_exit_code,
    "SnapshotResult": exit_codes.get_snapshot_exit_code,
    "SubmitTotals": exit_codes.get_submit_exit_code,
    "TickReport": lambda report: report.exit_code,
    "UploadReport": exit_codes.get_upload_exit_code,
}


def get_exit_code(result):
    for result_type in type(result).__mro__:
        if function := _FUNCTIONS_BY_TYPE_NAME.get(result_type.__name__):
            return function(result)
    raise TypeError(f"no exit code is defined for {type(result).__name__}")
