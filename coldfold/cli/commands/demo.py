"""The `coldfold demo` command."""

import sys
from pathlib import Path
lazy from tempfile import TemporaryDirectory

from coldfold.cli.options import Json
from coldfold.cli.output import format_size, print_json, print_line
lazy from coldfold.workflows.demo import DemoBackup, run_demo

_ROW_FORMAT = "{:>3}  {:<6}  {:<16}  {:>5}  {:>9}  {:>9}"


def handle_demo(as_json: Json = False) -> None:
    """Back up and restore two systems in a temporary directory. Needs no account or passphrase.

    Example: coldfold demo
    """
    with TemporaryDirectory(prefix="coldfold-demo-") as temporary:
        directory = Path(temporary).resolve()
        if as_json:
            print_json(run_demo(directory))
            return
        print_line(
            "Two systems each back up most of Python's standard library, and a tar of it, for three days."
        )
        print()
        print_line(_ROW_FORMAT.format("DAY", "SYSTEM", "SNAPSHOT", "FILES", "SIZE", "UPLOADED"))
        report = run_demo(directory, _print_backup)
    print()
    print_line(
        f"Backed up {format_size(report.size_bytes)}; the encrypted repository holds "
        f"{format_size(report.stored_bytes)}, {1 - report.stored_bytes / report.size_bytes:.0%} less."
    )
    print_line(
        f"Restored all {len(report.backups)} snapshots: {report.compared_files:,} files match byte for byte."
    )
    print_line(
        f"Rolling web back to day 1 downloads {format_size(report.assisted_restore_bytes)} "
        f"with --reuse of its files, not {format_size(report.full_restore_bytes)}."
    )


def _print_backup(backup: DemoBackup) -> None:
    sizes = map(format_size, (backup.size_bytes, backup.uploaded_bytes))
    print_line(_ROW_FORMAT.format(backup.day, backup.system, backup.snapshot, f"{backup.files:,}", *sizes))
    sys.stdout.flush()
